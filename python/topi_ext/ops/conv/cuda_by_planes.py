"""A channels-last convolution on channels-first copies, for a template whose work far outweighs them."""

import dataclasses

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels.pixel_rows import in_other_layout
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, INT32_LIMIT
from ..epilogue import Reads, operand_kinds
from ..operator import BACKWARD_WEIGHT
from .rewrite import Rewrite
from .workload import ConvWorkload


class ByPlanes(Rewrite):
    prefix = "by_planes"
    fuses = defers_to_shared = True

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        require(w.layout == w.result_layout == CHANNELS_LAST, "gains only on channels-last images")
        require(w.nbytes <= INT32_LIMIT, "would copy too much")
        return dataclasses.replace(w, layout=CHANNELS_FIRST)

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        inner, of_weights = self.inner_workload(workload), workload.direction == BACKWARD_WEIGHT
        are_images = [True, of_weights, *(kind is Reads.IMAGE for kind in operand_kinds(workload.epilogue))]
        copies = (
            in_other_layout(tensor, CHANNELS_LAST, f"{inner.op}_{spec.name}_planes") if is_image else tensor
            for tensor, spec, is_image in zip(inputs, inner.inputs, are_images)
        )
        outs = self.inner.compute(cfg, inner, target, *copies)
        return outs if of_weights else [in_other_layout(outs[0], CHANNELS_FIRST, f"{inner.op}_rows")]
