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
from .workload import MAX, PoolWorkload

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
        cfg.define_knob("lanes", [32, 8] if channels >= 64 else [32])
        cfg.define_knob("threads", [128, 256])
        cfg.define_knob("fence", [0] if is_forward else [0, 1, 2])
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
    """Wide accesses first. Windows that overlap get a larger tile, which shares their work."""
    is_forward, channels = w.direction == FORWARD, channels_of_a_pixel(w)
    deep, high, wide = (axis.reach > 2 * axis.stride for axis in three_window_axes(w))
    if channels == 1:
        width = max(vector_width(w.dtype, (w.out_size if is_forward else w.size)[-1]), 4 if wide else 2)
        first = {"width": width, "height": 4 if high else 2, "depth": 2 if deep else 1}
    else:
        vector = vector_width(w.dtype, channels)
        first = {"channels": 2 if high else vector, "width": 4 if wide else 2, "height": 4 if high else 1}
        first["depth"] = 2 if deep else 1
    return [
        first,
        {"depth": 1},
        {"height": 2},
        {"height": 1},
        {"channels": 2},
        {"width": 2},
        {"width": 1},
        {"channels": 1},
    ]
