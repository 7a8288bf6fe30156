"""A channels-first weight gradient, on channels-last copies of its two images.

Rows of pixels that are no multiple of 16 bytes long are slow to read in place.
"""

import dataclasses

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels.memory import VECTOR_BYTES
from ...kernels.pixel_rows import in_other_layout
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, INT32_LIMIT, itemsize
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
            in_other_layout(image, CHANNELS_FIRST, f"{inner.op}_{spec.name}_rows")
            if workload.layout_of(spec.name) == CHANNELS_FIRST
            else image
            for image, spec in zip(inputs, inner.inputs)
        )
        return self.inner.compute(cfg, inner, target, *copies)
