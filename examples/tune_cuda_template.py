"""Tunes a CUDA convolution template of your own, in the manner of autotvm's tutorials. It needs a GPU."""

import logging
import math

import numpy as np
import tvm
from tvm import te, topi

from topi_ext import autotvm

TRIALS = 48
LOG = "conv2d.jsonl"
LAYER = (8, 64, 28, 64)  # Batch, input channels, image side and output channels.


@autotvm.template("tutorial/conv3x3")
def conv3x3(batch, channels, side, filters):
    image = te.placeholder((batch, channels, side, side), "float32", "image")
    weights = te.placeholder((filters, channels, 3, 3), "float32", "weights")
    out = topi.nn.conv2d_nchw(image, weights, stride=1, padding=1, dilation=1)
    s, cfg = autotvm.create_schedule(out.op), autotvm.get_config()
    padded, sums = s.get_sblock("pad_temp"), s.get_sblock(out.name)

    # Each spatial loop becomes three: over thread blocks, over their threads, and inside one thread.
    n, f, y, x, c, dy, dx = s.get_loops(sums)
    for name, loop, most in (("tile_f", f, 16), ("tile_y", y, 7), ("tile_x", x, 14)):
        cfg.define_split(name, loop, num_outputs=3, max_factor=most)
    cfg.define_split("tile_c", c, num_outputs=2, max_factor=8)
    cfg.define_knob("unroll", [0, 256])
    _, thread_counts, tile = zip(*(cfg[name].size for name in ("tile_f", "tile_y", "tile_x")))
    if math.prod(thread_counts) > 1024 or math.prod(tile) > 64:
        raise autotvm.InstantiationError("needs too many threads or registers")

    blocks, threads, own = zip(*(cfg[f"tile_{name}"].apply(s, loop) for name, loop in zip("fyx", (f, y, x))))
    step, c_in_step = cfg["tile_c"].apply(s, c)
    s.reorder(n, *blocks, *threads, step, c_in_step, dy, dx, *own)
    block, thread = s.fuse(n, *blocks), s.fuse(*threads)
    s.bind(block, "blockIdx.x")
    s.bind(thread, "threadIdx.x")
    s.reverse_compute_at(s.cache_write(sums, 0, "local"), thread)

    # A block's threads together copy the operands of one step into shared memory.
    for operand in (0, 1):
        copy = s.cache_read(sums, operand, "shared")
        s.compute_at(copy, step)
        _, _, _, *below_step = s.get_loops(copy)
        _, copier = s.split(s.fuse(*below_step), [None, math.prod(thread_counts)])
        s.bind(copier, "threadIdx.x")
    s.compute_inline(padded)
    s.decompose_reduction(sums, step)
    s.annotate(block, "pragma_auto_unroll_max_step", cfg["unroll"].val)
    return s, [image, weights, out]


def main():
    logging.basicConfig(format="%(message)s")
    logging.getLogger("autotvm").setLevel(logging.DEBUG)  # A line for each trial.

    task = autotvm.task.create("tutorial/conv3x3", LAYER, "cuda")
    print(f"{len(task.config_space):,} configs")
    tuner = autotvm.tuner.XGBTuner(task, loss_type="rank")
    tuner.tune(TRIALS, autotvm.measure_option(), callbacks=[autotvm.callback.log_to_file(LOG)])
    print(f"Best: {tuner.best_config}, {tuner.best_flops / 1e9:.0f} GFLOP/s")

    with autotvm.apply_history_best(LOG), task.target:
        s, tensors = conv3x3(*LAYER)
    arrays = [tvm.runtime.tensor(np.ones([int(n) for n in one.shape], "float32"), tvm.cuda()) for one in tensors]
    tvm.compile(s.mod, task.target)["main"](*arrays)
    taps = arrays[-1].numpy()[0, 0] / LAYER[1]
    print("Taps that reach a corner, an edge and the middle:", *taps[[0, 0, 9], [0, 9, 9]])


if __name__ == "__main__":
    main()
