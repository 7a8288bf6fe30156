"""A convolution on channels-last copies of the channels-first images that it reads.

Rows of pixels that are no multiple of 16 bytes long are slow to read in place, and a small source is cheap to copy.
"""

import dataclasses

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels.memory import VECTOR_BYTES
from ...kernels.pixel_rows import in_other_layout
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, INT32_LIMIT, itemsize
from ..operator import BACKWARD_WEIGHT
from .rewrite import Rewrite
from .workload import ConvWorkload


class ByRows(Rewrite):
    prefix = "by_rows"
    fuses = defers_to_shared = True

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        of_weights, read = w.direction == BACKWARD_WEIGHT, _copied(w)
        is_ragged = any(w.inputs[place].shape[-1] * itemsize(w.dtype) % VECTOR_BYTES for place in read)
        is_small = bool(read) and not of_weights and 3 * w.inputs[0].size <= w.outputs[0].size
        require(is_ragged or is_small, "gains only on channels-first images that are small or have unaligned rows")
        require(w.nbytes <= INT32_LIMIT, "would copy too much")
        is_mixed = not of_weights and w.result_layout == CHANNELS_FIRST
        return dataclasses.replace(w, layout=CHANNELS_LAST, mixed_layouts=is_mixed)

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        inner, tensors = self.inner_workload(workload), list(inputs)
        for place in _copied(workload):
            name = f"{inner.op}_{inner.inputs[place].name}_rows"
            tensors[place] = in_other_layout(inputs[place], CHANNELS_FIRST, name)
        return self.inner.compute(cfg, inner, target, *tensors)


def _copied(w: ConvWorkload) -> list[int]:
    """Their places among the inputs."""
    images = w.inputs[: 2 if w.direction == BACKWARD_WEIGHT else 1]
    return [place for place, spec in enumerate(images) if w.layout_of(spec.name) == CHANNELS_FIRST]
