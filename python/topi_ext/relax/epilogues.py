"""Moves an addition and an activation into the op before them, where that takes a `residual` and an `activation`."""

import collections
from typing import Any

import tvm_ffi
from tvm import ir, relax

from ..ops.operator import FORWARD
from .layer import OPS, attributes

_ACTIVATIONS = {"relax.nn.relu": "relu", "relax.nn.silu": "silu", "relax.nn.leakyrelu": "leaky_relu"}
_LEAK = 0.01  # The only slope that "leaky_relu" has.


def with_epilogues(function: relax.Function) -> relax.Function:
    """The function has one dataflow block, and has not been differentiated."""
    if not all(isinstance(binding, relax.VarBinding) for binding in function.body.blocks[0].bindings):
        return function
    values = _values_of(function)
    for var, value in values.items():  # An importer packs an op's outputs into a tuple of its own.
        if isinstance(value, relax.TupleGetItem) and isinstance(packed := values.get(value.tuple_value), relax.Tuple):
            values[var] = packed.fields[value.index]
    function = _with_values(function, values)
    graph = _Graph(_values_of(function), function.body.body)
    for var in list(graph.values):
        graph.fuse(var)
    return _with_values(function, {var: graph.values[var] for var in graph.in_order()})


def _values_of(function: relax.Function) -> dict[relax.Var, relax.Expr]:
    return {binding.var: binding.value for binding in function.body.blocks[0].bindings}


def _with_values(function: relax.Function, values: dict[relax.Var, relax.Expr]) -> relax.Function:
    """Without those that nothing reads."""
    block = relax.DataflowBlock([relax.VarBinding(var, value) for var, value in values.items()])
    body = relax.SeqExpr([block], function.body.body)
    changed = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
    return relax.analysis.remove_all_unused(changed)


def _name(value: Any) -> str | None:
    return value.op.name if isinstance(value, relax.Call) and isinstance(value.op, ir.Op) else None


class _Graph:
    def __init__(self, values: dict[relax.Var, relax.Expr], result: relax.Expr) -> None:
        self.values = values
        self._readers = collections.defaultdict(list)
        for value in (*values.values(), result):
            for var in self._reads(value):
                self._readers[var].append(value)

    def _reads(self, value: relax.Expr) -> list[relax.Var]:
        return [var for var in relax.analysis.free_vars(value) if var in self.values]

    def _private(self, var: relax.Expr) -> relax.Expr | None:
        """The value of a variable that is read once."""
        value = self.values.get(var) if len(self._readers[var]) == 1 else None
        return self._private(value) if isinstance(value, relax.Var) else value

    def fuse(self, var: relax.Var) -> None:
        """If it is an activation that can be moved."""
        call = self.values[var]
        activation = _ACTIVATIONS.get(_name(call) or "")
        if not activation or (activation == "leaky_relu" and abs(float(call.attrs.alpha) - _LEAK) > 1e-9):
            return
        readings = [(call.args[0], None)]
        if _name(added := self._private(call.args[0])) == "relax.add":
            left, right = added.args  # type: ignore[union-attr]
            readings = [(left, right), (right, left)] if tvm_ffi.structural_equal(left.ty, right.ty) else []
        for result, residual in readings:
            if (source := self._source(result)) is not None and not self._depends_on(residual, source):
                old, op = self.values[source], OPS[self.values[source].op.name]
                given = op.arguments_of(old) | attributes(old) | {"residual": residual, "activation": activation}
                self.values[source], self.values[var] = relax.BlockBuilder().normalize(op.call(**given)), result
                return

    def _source(self, result: relax.Expr) -> relax.Var | None:
        """The call with no epilogue yet, of whose outputs this is the first and nothing else is."""
        item = self._private(result)
        if not (isinstance(item, relax.TupleGetItem) and item.index == 0):
            return None
        op = OPS.get(_name(call := self.values.get(item.tuple_value)) or "")
        if not (op and op.pass_name == FORWARD and "activation" in op.function.signature.parameters):
            return None
        is_alone = sum(getattr(one, "index", 0) == 0 for one in self._readers[item.tuple_value]) == 1
        is_bare = "residual" not in op.arguments_of(call) and "activation" not in attributes(call)
        return item.tuple_value if is_alone and is_bare else None

    def _depends_on(self, value: relax.Expr | None, source: relax.Var) -> bool:
        seen, pending = set(), [] if value is None else self._reads(value)
        while pending:
            if (var := pending.pop()) not in seen:
                seen.add(var)
                pending += self._reads(self.values[var])
        return source in seen

    def in_order(self) -> list[relax.Var]:
        """As before, except that a call now waits for a residual that used to come after it, and its readers too."""
        placed: dict[relax.Var, None] = {}
        waiting: list[relax.Var] = []
        for var in self.values:
            waiting.append(var)
            while ready := [one for one in waiting if all(read in placed for read in self._reads(self.values[one]))]:
                placed |= dict.fromkeys(ready)
                waiting = [one for one in waiting if one not in placed]
        return list(placed)
