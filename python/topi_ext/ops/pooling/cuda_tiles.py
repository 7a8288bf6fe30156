"""Pooling and its gradient from register tiles, with no shared memory and no atomics.

Neighbouring threads read the same halo, which the L1 cache serves. `tiling.py` shares out the work.
"""

import math

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.images import three_axes
from ...kernels.memory import VECTOR_BYTES, vector_width
from ...kernels.resources import launch_features, set_default
from ...runtime.target import capability
from ...runtime.workload import INT32_ELEMENTS, itemsize
from ..operator import FORWARD
from .tile_backward import Backward
from .tile_forward import Forward
from .tiling import channels_of_a_pixel, three_window_axes
from .workload import MAX, PIXEL, PoolWorkload

# All of a tile's loops are unrolled, so these limit its code.
_LONGEST_REACH, _MOST_LOADS, _MOST_TERMS = 32, 400, 4096


def _kernel(w: PoolWorkload, cfg: ConfigEntity) -> Forward | Backward:
    return (Forward if w.direction == FORWARD else Backward)(w, cfg)


class Tiles(Template):
    name = "pool_tiles.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: PoolWorkload, target: Target) -> None:
        w, axes, is_forward = workload, three_window_axes(workload), workload.direction == FORWARD
        require(w.batch != 0, "takes no empty batch")
        require(w.dtype != "float64", "computes in 32-bit registers")
        require(w.mode != MAX or capability(target) >= 80, "needs compute capability 8.0")
        require(
            max(max(axis.reach, axis.stride, axis.before) for axis in axes) <= _LONGEST_REACH, "has too long a window"
        )
        require(math.prod(w.size) <= INT32_ELEMENTS, "numbers an image's pixels in 32 bits")
        channels, full = channels_of_a_pixel(w), VECTOR_BYTES // itemsize(w.dtype)
        size = three_axes(w.out_size if is_forward else w.size)
        for name, axis, length in zip(("depth", "height", "width"), axes, size):
            step = 1 if is_forward else axis.stride
            cfg.define_knob(
                name, [step * n for n in (1, 2, 4, 8) if step * n < 2 * length or n <= 1 + (name == "width")]
            )
        cfg.define_knob("channels", [n for n in (8, 4, 2, 1) if n <= full and channels % n == 0])
        cfg.define_knob("threads", [128, 256])
        cfg.define_knob("skips_rows", [0] if is_forward else [0, 1])
        set_default(self, cfg, w, target, _wishes(w))

    def features(self, cfg: ConfigEntity, workload: PoolWorkload, target: Target) -> dict[str, float]:
        w, kernel = workload, _kernel(workload, cfg)
        is_forward, results = w.direction == FORWARD, math.prod(kernel.tile) * kernel.channels
        in_pairs = is_forward and w.mode == MAX and itemsize(w.dtype) == 2
        require(not (in_pairs and kernel.row_elements % 2), "splits a pair")
        rows = [kernel.source_row(spec.dtype) for spec in w.inputs]
        loads = math.prod(kernel.spans[:2]) * sum(len(row.accesses) for row in rows)
        terms = results * math.prod(w.kernel) // math.prod(w.stride)
        if is_forward:
            terms = math.prod(kernel.spans[:2]) * kernel.row_elements * w.kernel[-1]
        require(loads <= _MOST_LOADS and terms <= _MOST_TERMS, "would have too much code")
        plane_bytes = kernel.spans[1] * kernel.spans[2] * kernel.channels * sum(itemsize(s.dtype) for s in w.inputs)
        held = results * (len(w.outputs) if is_forward else 1) // (1 + in_pairs)
        registers = 24 + held + min(plane_bytes // 4, 96)
        return {
            **launch_features(target, kernel.blocks, kernel.threads, 0, registers),
            "loads_per_result": loads / results,
            "terms_per_result": terms / results,
            "rereads": math.prod(kernel.spans) / math.prod(kernel.source_steps),
            "tile_use": math.prod(kernel.result.size) / math.prod(kernel.counts) / math.prod(kernel.tile),
        }

    def compute(self, cfg: ConfigEntity, workload: PoolWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        return k.extern(workload.op, inputs, workload.outputs, _kernel(workload, cfg).emit)


def _wishes(w: PoolWorkload) -> list[dict[str, int]]:
    """A thread stores at most one vector of a row, or its warp's stores would leave gaps. Windows that overlap much
    get a larger tile, which shares their work, but past some 1,500 instructions a kernel waits for its own code."""
    is_forward, is_narrow = w.direction == FORWARD, itemsize(w.dtype) == 2
    deep, high, wide = (axis.reach > 2 * axis.stride for axis in three_window_axes(w))
    channels, pair = channels_of_a_pixel(w), 2 if w.op == "max_pool" and is_narrow else 1
    widest = "int64" if w.index == PIXEL and (is_forward or channels > 1) else w.dtype
    if channels == 1:
        width = max(vector_width(widest, (w.out_size if is_forward else w.size)[-1]), pair)
        width = min(width, 4) if high else width
        first = {"height": (8 if width == 1 else 4) if high else 1 if width == 8 else 2}
        if deep:
            depth = 4 if not is_forward else 2 if not is_narrow else 8 if w.out_size[0] <= 8 else 4
            first = {"depth": depth, "height": 1 + is_forward, "skips_rows": int(not is_forward)}
        first["width"] = width
    else:
        vector = vector_width(widest, channels)
        if deep:
            own = min(vector, 4) if not is_forward else vector if is_narrow else min(vector, 2)
            first = {"depth": 1 + is_forward, "height": 2, "width": 2 if is_forward else 4, "channels": own}
        elif high or wide:
            own = min(vector, 2 if is_forward and not is_narrow else 4)
            first = {"height": 4, "width": 8 // max(own, 2), "channels": own}
        else:
            first = {"height": 2, "width": pair if vector == 1 else 1, "channels": vector}
    smaller = [(name, n) for n in (2, 1) for name in ("depth", "channels", "height", "width")]
    return [first, *({name: n} for name, n in smaller if n < first.get(name, 1))]
