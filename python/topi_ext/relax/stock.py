"""Relax's own ops as calls of topi_ext's."""

from tvm import relax

from . import ops
from .gradients import Partials
from .layer import resolve, same_length, shape_of
from .translation import Translation


class Unsupported(ValueError):
    """A call of a stock op that is no workload of ours."""


def translate(call: relax.Call) -> Translation:
    """Raises `Unsupported`, naming the argument or attribute."""
    try:
        translation = ops.STOCK[call.op.name](call)
        got = shape_of("result", resolve(translation.stand_in()).output_types[0])
        if not all(map(same_length, got, translation.output.our_shape("result"))):
            raise ValueError(f"out_layout {translation.output.theirs} must divide the result's shape {list(got)}")
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from None
    return translation


def translated_partials(bb: relax.BlockBuilder, call: relax.Call, grad: relax.Expr) -> Partials:
    try:
        translation = translate(call)
    except Unsupported as reason:
        raise ValueError(f"{call.op.name} has no gradient here: {reason}") from None
    return translation.partials(bb, call, grad)
