"""A dataflow block as a graph, in which a rewrite gives variables new values."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any

import tvm_ffi
from tvm import ir, relax

from ...runtime.workload import FLOAT_DTYPES, accumulator
from ..layer import plain

# Each element of the result comes from those in its place, after broadcasting.
_ELEMENTWISE = """abs add astype ceil clip cos divide equal erf exp floor greater greater_equal isnan less less_equal
log logical_and logical_not logical_or maximum minimum multiply negative not_equal power round rsqrt sigmoid sign sin
sqrt square subtract tanh where nn.gelu nn.gelu_tanh nn.leakyrelu nn.relu nn.silu nn.softplus"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
# A pure packed call has effects in practice, as an assertion.
_WITH_EFFECTS = ("call_tir_inplace", "call_inplace_packed", "call_pure_packed")
_GROUPED = {"Codegen", "Composite", "Primitive"}  # Marks of a function that another pass has made one kernel of.


def op_name(value: Any) -> str:
    """Without "relax.". It is empty unless the value is a call of an op."""
    is_op = isinstance(value, relax.Call) and isinstance(value.op, ir.Op)
    return value.op.name.removeprefix("relax.") if is_op else ""


def is_tensor(expr: relax.Expr) -> bool:
    return isinstance(expr.ty, relax.TensorType) and expr.ty.dtype is not None


def dtype_of(tensor: relax.Expr) -> str:
    return str(tensor.ty.dtype)


def static_shape(expr: relax.Expr) -> tuple[int, ...] | None:
    lengths = plain(getattr(expr.ty.shape, "values", None)) if is_tensor(expr) else None
    return lengths if lengths is not None and all(isinstance(length, int) for length in lengths) else None


def bytes_of(tensor: relax.Expr) -> float:
    """Infinite unless its shape is static."""
    shape = static_shape(tensor)
    return math.inf if shape is None else math.prod(shape) * tvm_ffi.dtype(dtype_of(tensor)).bits / 8


def number_in(expr: relax.Expr) -> Any:
    """The value of a scalar constant, or else None."""
    if isinstance(expr, ir.GenericConst) and static_shape(expr) == ():
        return float(expr.value.numpy()[()])
    return value if isinstance(value := plain(expr), int | float) else None


def with_arguments(call: relax.Call, *args: relax.Expr) -> relax.Call:
    return relax.Call(call.op, list(args), call.attrs, span=call.span)


def reduced_axes(call: relax.Call) -> list[int]:
    rank = call.args[0].ty.ndim
    return list(range(rank)) if call.attrs.axis is None else sorted(axis % rank for axis in plain(call.attrs.axis))


def _under_one_name(values: dict[relax.Var, relax.Expr]) -> dict[relax.Var, relax.Expr]:
    """Readers skip what only renames a value or unpacks a tuple. `CanonicalizeBindings` would also lose shapes."""
    same: dict[relax.Expr, relax.Expr] = {}
    bb = relax.BlockBuilder()

    def renamed(expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.TupleGetItem):
            whole = renamed(expr.tuple_value)
            pack = values.get(whole, whole)
            return pack.fields[expr.index] if isinstance(pack, relax.Tuple) else bb.normalize(whole[expr.index])
        if not isinstance(expr, relax.Call | relax.Tuple):
            return same.get(expr, expr)
        old = list(expr.args if isinstance(expr, relax.Call) else expr.fields)
        new = list(map(renamed, old))
        if all(one.same_as(other) for one, other in zip(old, new)):
            return expr
        if isinstance(expr, relax.Tuple):
            return relax.Tuple(new)
        return bb.normalize(relax.Call(expr.op, new, expr.attrs, expr.ty_args, span=expr.span))

    for var in values:
        values[var] = value = renamed(values[var])
        if isinstance(value, relax.Var | ir.GenericConst) and tvm_ffi.structural_equal(var.ty, value.ty):
            same[var] = value
    return values


class Graph:
    """It drops the values that nothing reads any more. New expressions are built with `bb`."""

    def __init__(self, block: relax.DataflowBlock, bb: relax.BlockBuilder) -> None:
        self.bb, self._order = bb, [binding.var for binding in block.bindings]
        self.values: dict[relax.Var, relax.Expr] = {}
        self._reads: dict[relax.Var, list[relax.Var]] = {}
        self._readers: dict[relax.Var, dict[relax.Var, None]] = collections.defaultdict(dict)
        self._bind(_under_one_name({binding.var: binding.value for binding in block.bindings}))
        bb._begin_dataflow_block()

    def calls(self, backwards: bool = False) -> Iterator[tuple[relax.Var, relax.Call]]:
        """The block's own variables that are still calls of an op when their turn comes."""
        for var in reversed(self._order) if backwards else self._order:
            if op_name(self.values.get(var)):
                yield var, self.values[var]

    def readers(self, var: relax.Var) -> list[relax.Var]:
        return list(self._readers[var])

    def is_local(self, var: relax.Expr) -> bool:
        """Whether the block computes it, and nothing outside reads it."""
        return isinstance(var, relax.DataflowVar) and var in self.values

    def only_reader(self, var: relax.Var) -> relax.Var | None:
        return self.readers(var)[0] if self.is_local(var) and len(self._readers[var]) == 1 else None

    def depends_on(self, value: relax.Expr, source: relax.Var) -> bool:
        seen, pending = set(), [source]
        while pending:
            if (var := pending.pop()) not in seen:
                seen.add(var)
                pending += self._readers[var]
        return value in seen

    def value(self, expr: relax.Expr) -> relax.Expr:
        """Looks through other names for it, and through tuples that only pack it."""
        while True:
            if isinstance(expr, relax.Var) and expr in self.values:
                expr = self.values[expr]
            elif isinstance(expr, relax.TupleGetItem) and isinstance(pack := self.value(expr.tuple_value), relax.Tuple):
                expr = pack.fields[expr.index]
            else:
                return expr

    def unwidened(self, tensor: relax.Expr) -> relax.Expr:
        """The 16-bit tensor of which this is a cast to float32, or else itself."""
        cast = self.value(tensor)
        is_float = op_name(cast) == "astype" and dtype_of(cast.args[0]) in FLOAT_DTYPES
        return cast.args[0] if is_float and accumulator(dtype_of(cast.args[0])) == dtype_of(tensor) else tensor

    def replace(self, changes: dict[relax.Var, relax.Expr]) -> None:
        """Each new value has its variable's type."""
        values = {var: self.bb.normalize(expr) for var, expr in changes.items()}
        self._bind({binding.var: binding.value for binding in self.bb._end_block().bindings} | values)
        self.bb._begin_dataflow_block()

    def _bind(self, values: dict[relax.Var, relax.Expr]) -> None:
        maybe_unread = list(values)
        for var, value in values.items():
            maybe_unread += self._unbind(var)
            self.values[var], self._reads[var] = value, list(relax.analysis.free_vars(value))
            for read in self._reads[var]:
                self._readers[read][var] = None
        while maybe_unread:
            if self.is_local(var := maybe_unread.pop()) and not self._readers[var]:
                maybe_unread += self._unbind(var)

    def _unbind(self, var: relax.Var) -> list[relax.Var]:
        """Returns what it read."""
        self.values.pop(var, None)
        reads = self._reads.pop(var, [])
        for read in reads:
            del self._readers[read][var]
        return reads

    def finish(self) -> relax.DataflowBlock:
        """In the old order, except that whatever a value now reads comes just before it."""
        self.bb._end_block()
        placed: dict[relax.Var, None] = {}
        pending = [var for var in reversed(self._order) if var in self.values]
        while pending:
            if missing := [read for read in self._reads[pending[-1]] if read in self.values and read not in placed]:
                pending += reversed(missing)
            else:
                placed.setdefault(pending.pop())
        return relax.DataflowBlock([relax.VarBinding(var, self.values[var]) for var in placed])


Rewrite = Callable[[Graph], None]


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, mod: ir.IRModule, rewrite: Rewrite) -> None:
        super().__init__(mod)
        self._rewrite = rewrite

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        if any(isinstance(one, relax.MatchCast) or op_name(one.value) in _WITH_EFFECTS for one in block.bindings):
            return block  # Its order matters: a `match_cast` defines lengths.
        self._rewrite(graph := Graph(block, self.builder_))
        return graph.finish()


def rewritten(mod: ir.IRModule, *rewrites: Rewrite) -> ir.IRModule:
    """Applies each in turn to all dataflow blocks."""
    for rewrite in rewrites:
        rewriter = _Rewriter(mod, rewrite)
        for name, function in mod.functions_items():
            if isinstance(function, relax.Function) and _GROUPED.isdisjoint(function.attrs.keys()):
                rewriter.builder_.update_func(name, rewriter.visit_expr(function))
        mod = rewriter.builder_.get()
    return mod
