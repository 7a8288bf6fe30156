"""Schedules TVM's own kernels for CUDA where it would crash, or give a wrong one."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, s_tir, te, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from ..runtime.schedule import has_root, schedule_rest
from ..runtime.target import is_cuda
from ..runtime.workload import accumulator
from .views import as_dtype

_WIDEST_TILE = 64


def _is_whole_product(func: tirx.PrimFunc) -> bool:
    """The GEMV rule takes any sum of products, and writes past the end of a result that ends in part of a tile."""
    s = s_tir.Schedule(func)
    blocks = map(s.get, s.get_child_blocks(s.get_sblock("root")))
    widths = [
        block.writes[0].region[-1].extent for block in blocks if "matmul" in block.name_hint and block.writes[0].region
    ]
    return bool(widths) and all(isinstance(width, tirx.IntImm) and int(width) % _WIDEST_TILE == 0 for width in widths)


class _Guarded(dlight.ScheduleRule):
    """A rule that declines a function which it would crash on, such as a sum over an axis of length 1."""

    def __init__(self, rule: dlight.ScheduleRule) -> None:
        self.rule = rule

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        try:
            if isinstance(self.rule, dlight.gpu.GEMV) and not _is_whole_product(func):
                return None
            return self.rule.apply(func, target, tunable)
        except Exception:  # They fail by assertions, and by errors of the schedule's primitives.
            return None


class _Plain(dlight.ScheduleRule):
    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        return schedule_rest(s_tir.Schedule(func), target) if has_root(func) else None


def take_gradient(
    stock: Callable[[relax.BlockBuilder, relax.Call], relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """TVM's is a loop on the host, whatever the target. On a GPU each element looks through the indices instead."""
    target, (grad, data, indices) = Target.current(allow_none=True), call.args
    if target is None or not is_cuda(target) or call.attrs.axis is None:
        return stock(bb, call)
    axis, wide = int(call.attrs.axis) % data.ty.ndim, accumulator(str(grad.ty.dtype))

    def compute(grad: te.Tensor, data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        place = [te.reduce_axis((0, length), f"place{number}") for number, length in enumerate(indices.shape)]

        def total(*at: Any) -> Any:
            term = grad(*at[:axis], *place, *at[axis + 1 :]).astype(wide)
            return te.sum(tirx.Select(indices(*place).astype("int64") == at[axis], term, tirx.const(0, wide)), place)

        return te.compute(data.shape, total, "take_gradient")

    return as_dtype(bb, bb.emit_te(compute, grad, data, indices), str(grad.ty.dtype))


def with_plain_schedules(
    make_passes: Callable[[Target], list[tvm.transform.Pass]],
) -> Callable[[Target], list[tvm.transform.Pass]]:
    """The passes, where a function that no rule can schedule gets a kernel for each of its stages."""

    def guarded(one: tvm.transform.Pass) -> tvm.transform.Pass:
        if not isinstance(one, dlight.ApplyDefaultSchedule):
            return one
        return dlight.ApplyDefaultSchedule(*map(_Guarded, one.rules), _Plain())

    return lambda target: list(map(guarded, make_passes(target)))
