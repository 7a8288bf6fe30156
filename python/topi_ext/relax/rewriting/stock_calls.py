"""Spells Relax's own ops as ours, so that the other rewrites know only those."""

import contextlib

from tvm import relax

from ...runtime.workload import accumulator
from .. import ops
from ..stock import Unsupported, translate
from ..views import as_dtype
from .graph import Graph, dtype_of, op_name, static_shape


def as_our_calls(graph: Graph) -> None:
    for var, call in graph.calls():
        if call.op.name in ops.STOCK and call.args[0].ty.vdevice is None:  # That device may have no templates.
            with contextlib.suppress(Unsupported):
                if not (translation := translate(call)).only_differentiates:
                    graph.replace({var: translation.emit(graph.bb, call)})


def frozen_norms_in_pieces(graph: Graph) -> None:
    """Batch norm in evaluation is then a scale and a shift, which a convolution can take over."""
    for var, call in graph.calls():
        if op_name(call) == "nn.batch_norm" and not call.attrs.training and static_shape(call.args[0]) is not None:
            graph.replace({var: relax.Tuple([_frozen_norm(graph.bb, call), *call.args[3:]])})


def _frozen_norm(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    (data, *vectors), attrs = call.args, call.attrs
    wide, along = accumulator(dtype_of(data)), [-1, *[1] * (data.ty.ndim - 1 - attrs.axis % data.ty.ndim)]
    weight, bias, mean, variance = (bb.emit(relax.op.reshape(as_dtype(bb, one, wide), along)) for one in vectors)
    result = (as_dtype(bb, data, wide) - mean) * relax.op.rsqrt(variance + relax.const(attrs.epsilon, wide))
    result = result * weight if attrs.scale else result
    return as_dtype(bb, bb.emit(result + bias if attrs.center else result), dtype_of(data))
