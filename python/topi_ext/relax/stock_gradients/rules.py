"""The table of gradient rules, and what they share."""

from collections.abc import Callable
from typing import TypeAlias

from tvm import ir, relax
from tvm.relax import op

from ..gradients import Partials
from ..layer import same_length, shape_of
from ..views import as_dtype, widened

# From the builder, the call, its result and that one's gradient. Arguments after the last partial get none.
Rule: TypeAlias = Callable[[relax.BlockBuilder, relax.Call, relax.Expr, relax.Expr], Partials]
RULES: dict[str, Rule] = {}
TVMS_RULES = {name: ir.Op.get(f"relax.{name}").get_attr("FPrimalGradient") for name in ("concat", "matmul")}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys((f"relax.{name}" for name in names), function))
        return function

    return enter


def like(tensor: relax.Expr, value: float) -> relax.Expr:
    return relax.const(value, str(tensor.ty.dtype))


def fitted(bb: relax.BlockBuilder, grad: relax.Expr, operand: relax.Expr) -> relax.Expr:
    """Summed over the axes along which `operand` was broadcast."""
    grad = bb.emit(grad)
    ours, theirs = shape_of("gradient", grad.ty), shape_of("operand", operand.ty)
    if len(ours) == len(theirs) and all(map(same_length, ours, theirs)):
        return grad
    return as_dtype(bb, bb.emit(op.collapse_sum_to(widened(bb, grad), operand.ty.shape)), str(grad.ty.dtype))


def along_axis(axis: int, tensor: relax.Expr) -> list[int]:
    """The shape in which a vector broadcasts along this axis."""
    return [-1, *[1] * (tensor.ty.ndim - 1 - axis % tensor.ty.ndim)]
