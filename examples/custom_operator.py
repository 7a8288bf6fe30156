"""Registers, tunes and dispatches an operator of your own. It runs on a GPU, or on the CPU."""

import numpy as np
import tvm
from tvm import te

from topi_ext import autotvm

TRIALS = 8
LOG = "matmul.jsonl"


@autotvm.register_topi_compute("tutorial/matmul")
def matmul(cfg, a, b):
    (rows, depth), columns = a.shape, b.shape[1]
    cfg.add_flop(2 * rows * depth * columns)
    k = te.reduce_axis((0, depth), "k")
    return te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k), "product")


@autotvm.register_topi_schedule("tutorial/matmul")
def schedule_matmul(cfg, outs):
    s = autotvm.create_schedule(outs)
    i, j, k = s.get_loops(s.get_sblock("product"))
    cfg.define_split("tile_i", i, num_outputs=2, max_factor=8)
    cfg.define_split("tile_j", j, num_outputs=2, max_factor=64)
    (outer_i, inner_i), (outer_j, inner_j) = cfg["tile_i"].apply(s, i), cfg["tile_j"].apply(s, j)
    if tvm.target.Target.current().kind.name == "cuda":
        s.reorder(outer_i, outer_j, inner_i, inner_j, k)
        for loop, axis in zip(
            (outer_i, outer_j, inner_i, inner_j), ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x")
        ):
            s.bind(loop, axis)
    else:
        s.reorder(outer_i, outer_j, k, inner_i, inner_j)
        s.parallel(outer_i)
        s.vectorize(inner_j)
    return s


device = tvm.cuda() if tvm.cuda().exist else tvm.cpu()
target = tvm.target.Target.from_device(device)
a, b = te.placeholder((128, 256), "float32", "a"), te.placeholder((256, 192), "float32", "b")

task = autotvm.task.create("tutorial/matmul", (a, b), target)
tuner = autotvm.XGBTuner(task)
tuner.tune(TRIALS, autotvm.measure_option(), callbacks=[autotvm.callback.log_to_file(LOG)])
print(f"Best: {tuner.best_config}, {tuner.best_flops / 1e9:.1f} GFLOP/s")

with autotvm.apply_history_best(LOG), target:
    s = schedule_matmul(matmul(a, b))
module = tvm.compile(s.mod, target)

left, right = (np.random.default_rng(0).random(shape, "float32") for shape in ((128, 256), (256, 192)))
product = tvm.runtime.empty((128, 192), "float32", device)
module["main"](tvm.runtime.tensor(left, device), tvm.runtime.tensor(right, device), product)
np.testing.assert_allclose(product.numpy(), left @ right, rtol=1e-4)
print("The product matches NumPy's")
