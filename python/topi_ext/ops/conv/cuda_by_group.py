"""A grouped convolution as its dense per-group problem, run once for each group in one shared workspace."""

import dataclasses
from typing import Any

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels.builder import round_up, row_major
from ...runtime.workload import CHANNELS_FIRST, INT32_LIMIT, TensorSpec
from ..operator import BACKWARD_WEIGHT
from .rewrite import Rewrite, in_turns
from .workload import ConvWorkload

_ALIGNMENT = 64  # Elements, so that every group's slice is aligned as a tensor of its own would be.


class ByGroup(Rewrite):
    prefix = "by_group"

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        require(min(w.in_channels, w.out_channels) >= 32, "would be slow on under 32 channels a group")
        require(w.nbytes <= INT32_LIMIT, "would copy too much")
        return dataclasses.replace(w, groups=1)

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        dense, (out,) = self.inner_workload(workload), workload.outputs
        image_axis = 1 if workload.layout == CHANNELS_FIRST else len(out.shape) - 1
        kernel_axis = len(out.shape) - 1 if workload.kernel_layout == "KIO" else 0
        axes = (
            [image_axis, image_axis, kernel_axis]
            if workload.direction == BACKWARD_WEIGHT
            else [image_axis, kernel_axis, image_axis]
        )
        slices = [_split(*item, workload.groups, out.name) for item in zip(inputs, dense.inputs, axes)]
        (part,) = dense.outputs
        spec = TensorSpec(f"{out.name}_groups", (workload.groups, round_up(part.size, _ALIGNMENT)), part.dtype)
        parts = in_turns(self.inner.program(cfg, dense, target), workload.groups, slices, spec)

        def joined(*index: Any) -> Any:
            at, width = list(index), part.shape[axes[2]]
            group, at[axes[2]] = at[axes[2]] // width, at[axes[2]] % width
            return parts(group, sum(i * stride for i, stride in zip(at, row_major(part.shape))))

        return [te.compute(out.shape, joined, out.name)]


def _split(tensor: te.Tensor, part: TensorSpec, axis: int, groups: int, prefix: str) -> te.Tensor:
    """As [group, the flat part]."""

    def element(group: Any, flat: Any) -> Any:
        at = [flat // stride % length for stride, length in zip(row_major(part.shape), part.shape)]
        at[axis] += group * part.shape[axis]
        return tensor(*at)

    return te.compute((groups, round_up(part.size, _ALIGNMENT)), element, f"{prefix}_{part.name}")
