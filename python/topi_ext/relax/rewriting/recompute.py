"""Computes a cheap value again in each kernel that reads it, where that reads no more than the value itself would.

TVM stores whatever two kernels read. For a 16-bit hardswish, that is four float32 tensors kept for the backward pass.
"""

from typing import NamedTuple

from tvm import relax

from .graph import ELEMENTWISE, Graph, bytes_of, is_tensor, op_name, static_shape, with_arguments

_CHEAP = ELEMENTWISE | {"broadcast_to"}
_FUSING = _CHEAP | {"sum", "mean"}  # TVM makes one kernel of these and the cheap ops before them.
_MOST_OPS = 64  # In one value's expression, with a shared operand counted each time.
_ROOM_FOR_VECTORS = 1.1


class _Recipe(NamedTuple):
    sources: frozenset[relax.Expr]  # The stored tensors that it reads.
    ops: int


def recompute_cheap_values(graph: Graph) -> None:
    recipes: dict[relax.Expr, _Recipe] = {}
    for var, call in graph.calls():
        if op_name(call) in _CHEAP and graph.is_local(var) and static_shape(var) is not None:
            parts = [recipes.get(one) or _Recipe(frozenset([one]), 0) for one in call.args if is_tensor(one)]
            recipe = _Recipe(frozenset().union(*(one.sources for one in parts)), 1 + sum(one.ops for one in parts))
            readers = [op_name(graph.values[one]) for one in graph.readers(var)]
            pays = len(readers) == 1 or sum(map(bytes_of, recipe.sources)) <= bytes_of(var) * _ROOM_FOR_VECTORS
            if pays and recipe.ops <= _MOST_OPS and _FUSING.issuperset(readers):
                recipes[var] = recipe

    def with_own_copies(call: relax.Call, copies: dict[relax.Expr, relax.Var]) -> relax.Call:
        for one in call.args:
            if one in recipes and one not in copies:
                copies[one] = graph.bb.emit(with_own_copies(graph.values[one], copies))
        return with_arguments(call, *(copies.get(one, one) for one in call.args))

    stored = ((var, call) for var, call in graph.calls() if var not in recipes)
    graph.replace({var: with_own_copies(call, {}) for var, call in stored if any(one in recipes for one in call.args)})
