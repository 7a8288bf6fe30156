"""Extracts, tunes, compiles and trains a small network in Relax. It runs on a GPU, or on the CPU."""

import numpy as np
import tvm
from tvm import relax

import topi_ext.relax
from topi_ext import autotvm

TASKS_TUNED, TRIALS = 2, 3
LOG = "network.jsonl"
STEPS, LEARNING_RATE = 10, 0.1

topi_ext.relax.register()
device = tvm.cuda() if tvm.cuda().exist else tvm.cpu()
target = tvm.target.Target.from_device(device)

# The network learns to upsample its input's absolute value.
rng = np.random.default_rng(0)
images = rng.standard_normal((4, 4, 8, 8), "float32")
wanted = np.abs(images).repeat(2, 2).repeat(2, 3)
shapes = {"offsets_and_mask": (27, 4, 1, 1), "deformable": (8, 4, 3, 3), "grouped": (4, 4, 3, 3)}
initial = {name: 0.15 * rng.standard_normal(shape, "float32") for name, shape in shapes.items()}

x, y = (relax.Var(name, relax.TensorType(array.shape, "float32")) for name, array in (("x", images), ("y", wanted)))
w = {name: relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in shapes.items()}
bb = relax.BlockBuilder()
with bb.function("main", [x, y, *w.values()]):
    with bb.dataflow():
        offsets_and_mask = bb.emit(relax.op.split(relax.op.nn.conv2d(x, w["offsets_and_mask"]), [18], axis=1))
        offset, mask = offsets_and_mask[0], relax.op.sigmoid(offsets_and_mask[1])
        features = topi_ext.relax.op.deformable_conv2d(x, offset, w["deformable"], padding=1, mask=mask)
        features = relax.op.image.resize2d(relax.op.nn.relu(features), (16, 16), method="linear")
        error = bb.emit(relax.op.nn.conv2d(features, w["grouped"], padding=1, groups=2) - y)
        loss = bb.emit_output(relax.op.sum(error * error / relax.const(wanted.size, "float32")))
    bb.emit_func_output(loss)
mod = relax.transform.Gradient("main", list(w.values()))(bb.get())

tasks = autotvm.task.extract_from_program(mod["main_adjoint"], target=target)
for task in tasks:
    print(f"{task.count} x {task.name}")
measure = autotvm.measure_option()
for task in sorted(tasks, key=lambda task: -task.count * task.flop)[:TASKS_TUNED]:
    autotvm.RandomTuner(task).tune(TRIALS, measure, callbacks=[autotvm.callback.log_to_file(LOG)])

with autotvm.apply_history_best(LOG):
    step = relax.VirtualMachine(tvm.compile(mod, target), device)["main_adjoint"]

weights, losses = list(initial.values()), []
for number in range(STEPS):
    loss, gradients = step(*(tvm.runtime.tensor(array, device) for array in (images, wanted, *weights)))
    weights = [weight - LEARNING_RATE * gradient.numpy() for weight, gradient in zip(weights, gradients)]
    losses.append(loss.numpy().item())
    print(f"Step {number}: loss {losses[-1]:.5f}")
