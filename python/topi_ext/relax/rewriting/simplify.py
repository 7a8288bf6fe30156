"""Takes out the copies that differentiation and importers leave, and spells sums and small powers plainly."""

import functools

from tvm import relax

from .graph import ELEMENTWISE, Graph, dtype_of, is_tensor, number_in, op_name, static_shape, with_arguments


def simplify(graph: Graph) -> None:
    for var, call in graph.calls():
        if (simpler := _simpler(graph, call)) is not None:
            graph.replace({var: simpler})


def _simpler(graph: Graph, call: relax.Call) -> relax.Expr | None:
    name = op_name(call)
    if name == "grad.no_grad":
        return call.args[0]
    if name == "astype" and is_tensor(call.args[0]):
        sources = (call.args[0], graph.unwidened(call.args[0]))
        if (same := next((source for source in sources if dtype_of(source) == dtype_of(call)), None)) is not None:
            return same
    if name == "power" and (exponent := number_in(call.args[1])) in (1, 2, 3):
        return functools.reduce(relax.op.multiply, [call.args[0]] * int(exponent))
    if name in ELEMENTWISE:
        return _broadcast_last(graph, call)
    if name not in ("reshape", "broadcast_to", "collapse_sum_to", "collapse_sum_like"):
        return None
    old, new = static_shape(call.args[0]), static_shape(call)
    if old is None or new is None:
        return None
    if old == new:
        return call.args[0]
    if name.startswith("collapse") and len(new) <= len(old):
        padded = (1,) * (len(old) - len(new)) + new
        if axes := [axis for axis, (before, after) in enumerate(zip(old, padded)) if before != after]:
            return relax.op.reshape(relax.op.sum(call.args[0], axes, keepdims=True), list(new))
    return None


def _broadcast_last(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """TVM would fold the gradient of a mean into a constant as large as the mean's input."""
    if (shape := static_shape(call)) is None or "broadcast_to" not in map(op_name, map(graph.value, call.args)):
        return None
    narrow = (value.args[0] if op_name(value := graph.value(one)) == "broadcast_to" else one for one in call.args)
    result = graph.bb.emit(with_arguments(call, *narrow))
    return result if static_shape(result) == shape else relax.op.broadcast_to(result, list(shape))
