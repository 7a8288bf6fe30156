"""Moves an addition and an activation into the op before them, where that takes a `residual` and an `activation`."""

import tvm_ffi
from tvm import relax

from ...ops.operator import FORWARD
from ..layer import OPS, attributes
from .activations import activation_of, cast_of
from .graph import Graph, dtype_of, op_name


def fuse_into_norms(graph: Graph) -> None:
    """Of two norms whose results are added, the later takes the sum."""
    for var, call in graph.calls(backwards=True):
        op = OPS.get(call.op.name)
        if op and op.pass_name == FORWARD and "activation" in op.function.signature.parameters:
            is_bare = "residual" not in op.arguments_of(call) and "activation" not in attributes(call)
            if is_bare and (result := _result_of(graph, var)) is not None:
                _fuse(graph, var, result)


def _result_of(graph: Graph, outputs: relax.Var) -> relax.Var | None:
    """The one variable through which the first of the outputs is read."""
    readers = graph.readers(outputs)
    firsts = [one for one in readers if getattr(graph.values[one], "index", 0) == 0]
    is_alone = graph.is_local(outputs) and len(firsts) == 1 and isinstance(graph.values[firsts[0]], relax.TupleGetItem)
    return firsts[0] if is_alone else None


def _fuse(graph: Graph, outputs: relax.Var, result: relax.Var) -> None:
    argument, residual, dtype = result, None, dtype_of(result)
    if (total := graph.only_reader(result)) is not None and op_name(graph.values[total]) == "add":
        others = [one for one in graph.values[total].args if not one.same_as(result)]
        if others and tvm_ffi.structural_equal(others[0].ty, result.ty) and not graph.depends_on(others[0], outputs):
            argument, residual = total, others[0]
    widened = cast_of(graph, argument, dtype)
    if not (found := activation_of(graph, argument if widened is None else widened)):
        return
    activation, last = found
    if dtype_of(last) != dtype:
        last = cast_of(graph, last, dtype)
    if last is None or dtype_of(last) != dtype:
        return  # The graph wants the wide result.
    call = graph.values[outputs]
    fused = OPS[call.op.name].changed(call, residual=residual, activation=activation)
    graph.replace({outputs: fused, last: result})
