"""From placeholders to a tuned, compiled gradient of a depthwise convolution. It runs on a GPU, or on the CPU."""

import numpy as np
import tvm
from tvm import te

import topi_ext
from topi_ext import autotvm

TRIALS = 8
LOG = "depthwise.jsonl"

device = tvm.cuda() if tvm.cuda().exist else tvm.cpu()
target = tvm.target.Target.from_device(device)
grad = te.placeholder((8, 28, 28, 64), "float32", "grad")
kernel = te.placeholder((3, 3, 1, 64), "float32", "kernel")
args = (grad, kernel, (8, 28, 28, 64), 1, "SAME", 1, 64, "NHWC")

task = autotvm.task.create("conv2d_backward_data", args, target)
print(task.config_space)
autotvm.XGBTuner(task).tune(
    n_trial=TRIALS,
    measure_option=autotvm.measure_option(builder=autotvm.LocalBuilder(), runner=autotvm.LocalRunner()),
    callbacks=[autotvm.callback.progress_bar(TRIALS), autotvm.callback.log_to_file(LOG)],
)

with autotvm.apply_history_best(LOG), target:
    out = topi_ext.cuda.conv2d_backward_data(*args)
    s = topi_ext.cuda.schedule_conv2d_backward_data([out])
module = tvm.compile(s.mod, target)

ones = [tvm.runtime.tensor(np.ones([int(n) for n in tensor.shape], "float32"), device) for tensor in (grad, kernel)]
result = tvm.runtime.empty((8, 28, 28, 64), "float32", device)
module["main"](*ones, result)
print("Taps that reach a corner, an edge and the middle:", *result.numpy()[0, [0, 0, 9], [0, 9, 9], 0])
