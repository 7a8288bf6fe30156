"""Recognises an activation, which an importer may have split into several ops."""

import math
from collections.abc import Iterator
from typing import Any

from tvm import relax

from ...ops.activations import LEAK
from ...runtime.workload import accumulator
from .graph import Graph, dtype_of, number_in, op_name

_X = "x"  # The activation's argument. A call is a tuple of its op and its arguments.
_SHIFTED = ("add", _X, 3)
_FORMS = (
    ("relu", ("nn.relu", _X)),
    ("relu6", ("clip", _X, 0, 6)),
    ("leaky_relu", ("nn.leakyrelu", _X)),
    ("silu", ("nn.silu", _X)),
    ("silu", ("multiply", _X, ("sigmoid", _X))),
    ("hardswish", ("divide", ("multiply", _X, ("clip", ("clip", _SHIFTED, 0, math.inf), -math.inf, 6)), 6)),
    ("hardswish", ("multiply", _X, ("divide", ("clip", _SHIFTED, 0, 6), 6))),
)
_MOST_OPS = 5  # In a form.


def activation_of(graph: Graph, x: relax.Var) -> tuple[str, relax.Var] | None:
    """The name and the result of the activation that is all that reads `x`, if there is one."""
    for result in _later(graph, x):
        for name, form in _FORMS:
            inside: set[relax.Var] = set()
            if _matches(graph, form, result, x, inside):
                hidden = (inside - {result}) | {x}
                if all(graph.is_local(var) and inside.issuperset(graph.readers(var)) for var in hidden):
                    return name, result
    return None


def cast_of(graph: Graph, x: relax.Var, dtype: str) -> relax.Var | None:
    """The cast that is all that reads `x`, if it is to `dtype` or to that of its sums."""
    reader = graph.only_reader(x)
    is_cast = reader is not None and op_name(graph.values[reader]) == "astype"
    return reader if is_cast and dtype_of(reader) in (dtype, accumulator(dtype)) else None


def _later(graph: Graph, x: relax.Var) -> Iterator[relax.Var]:
    """A path of readers. Any will do, since all paths through a form end in its result."""
    for _ in range(_MOST_OPS):
        if not (readers := graph.readers(x)):
            return
        yield (x := readers[0])


def _matches(graph: Graph, form: Any, expr: relax.Expr, x: relax.Var, inside: set[relax.Var]) -> bool:
    if not isinstance(form, tuple):
        return expr.same_as(x) if form == _X else number_in(expr) == form
    call = graph.values.get(expr) if isinstance(expr, relax.Var) else None
    if call is None or op_name(call) != form[0]:
        return False
    if form[0] == "nn.leakyrelu" and not math.isclose(call.attrs.alpha, LEAK, rel_tol=1e-6):
        return False
    orders = [list(call.args), *[list(call.args)[::-1]] * (form[0] in ("add", "multiply"))]
    inside.add(expr)
    return any(all(_matches(graph, part, arg, x, inside) for part, arg in zip(form[1:], args)) for args in orders)
