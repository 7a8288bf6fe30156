"""A channels-first weight gradient, on channels-last copies of its two images.

Rows of pixels that are no multiple of 16 bytes long are slow to read in place.
"""

import dataclasses
import math

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array
from ...kernels.memory import VECTOR_BYTES
from ...kernels.pixel_rows import Channels, Chunk, Repacker
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, INT32_LIMIT, TensorSpec, itemsize
from .rewrite import Rewrite
from .workload import ConvWorkload


class ByRows(Rewrite):
    prefix = "by_rows"
    fuses = True

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        first = [size for name, size in (("data", w.size), ("grad", w.out_size)) if w.layout_of(name) == CHANNELS_FIRST]
        is_ragged = any(size[-1] * itemsize(w.dtype) % VECTOR_BYTES for size in first)
        require(is_ragged, "gains only on channels-first rows that are not aligned")
        require(w.nbytes <= INT32_LIMIT, "would copy too much")
        return dataclasses.replace(w, layout=CHANNELS_LAST, mixed_layouts=False)

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        inner = self.inner_workload(workload)
        copies = (
            _as_rows(image, spec._replace(name=f"{inner.op}_{spec.name}_rows"))
            if workload.layout_of(spec.name) == CHANNELS_FIRST
            else image
            for image, spec in zip(inputs, inner.inputs)
        )
        return self.inner.compute(cfg, inner, target, *copies)


def _as_rows(image: te.Tensor, spec: TensorSpec) -> te.Tensor:
    batch, *size, channels = spec.shape
    repacker = Repacker(spec.name, CHANNELS_FIRST, math.prod(size), Channels(channels, channels, channels), spec.dtype)

    def emit(source: Array, rows: Array) -> None:
        repacker.pack(source, {spec.name: rows}, Chunk(0, batch))

    return k.extern(spec.name, [image], [spec], emit)[0]
