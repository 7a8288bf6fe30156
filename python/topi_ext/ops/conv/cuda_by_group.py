"""A grouped convolution as its dense per-group problem, run once for each group in one shared workspace."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels.builder import round_up, row_major
from ...runtime.build import Program
from ...runtime.schedule import has_root, stage
from ...runtime.workload import CHANNELS_FIRST, INT32_LIMIT, TensorSpec
from ..operator import BACKWARD_WEIGHT
from .rewrite import Rewrite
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
        parts = _each_group(self.inner.program(cfg, dense, target), slices, part, f"{out.name}_groups")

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


def _each_group(program: Program, inputs: Sequence[te.Tensor], part: TensorSpec, name: str) -> te.Tensor:
    """Inlines the program in a loop on the host, with its parameters pointing at one group's slices."""
    groups = int(inputs[0].shape[0])
    body = program.func.body.block.body if has_root(program.func) else program.func.body

    def loop(ins: Sequence[Any], outs: Sequence[Any]) -> tirx.Stmt:
        group = tirx.Var("group", "int32")
        starts = [tirx.address_of(tirx.BufferLoad(buffer, [group, 0])) for buffer in (*ins, outs[0])]
        pointers = [*starts, *(scratch.data for scratch in outs[1:])]
        views = [tirx.DeclBuffer(parameter, data=pointer) for parameter, pointer in zip(program.func.params, pointers)]
        return tirx.For(group, 0, groups, tirx.ForKind.SERIAL, tirx.SeqStmt([*views, body]))

    parts = TensorSpec(name, (groups, round_up(part.size, _ALIGNMENT)), part.dtype)
    return stage(name, inputs, [parts, *program.scratch], loop)[0]
