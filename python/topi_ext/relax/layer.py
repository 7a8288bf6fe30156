"""A TE operator as a Relax op, and a call of one as a workload."""

import contextvars
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, relax, sym, te, tirx

from ..ops import arguments
from ..ops.catalog import OPERATORS
from ..ops.function import TensorFunction
from ..ops.operator import Axis, Operator
from ..runtime.workload import Workload, accumulator
from . import settings

PREFIX = "topi_ext."  # Of every op's name.
SHAPE_OPERAND = "input_shape"  # An argument, and no attribute, since its batch may be symbolic.
_GIVEN = "given_operands"  # An attribute with the names of a call's arguments, if it skips an optional one.
_USUAL_BOXES = 512  # To choose a kernel for, where their number is symbolic.
# The name of the model's layer that an importer is converting. Its calls keep it, in their span.
imported_name = contextvars.ContextVar("imported_name", default="")


class Layer(NamedTuple):
    """One call. Where a length is symbolic, `workload` has a number in its place."""

    workload: Any
    inputs: list[relax.Expr]  # In the workload's order. A pyramid's levels come one by one.
    input_axes: list[Axis]
    output_axis: Axis
    lengths: dict[Axis, Any]
    gives_tuple: bool
    vdevice: Any
    fixed_outputs: frozenset[str] = frozenset()  # Those whose first axis is not the `output_axis`.

    @property
    def is_chunked(self) -> bool:
        return not isinstance(self.lengths[Axis.BATCH], int)

    @property
    def kernel_workload(self) -> Workload:
        """What one launch computes. A chunk's share of a weight gradient stays wide until all are added."""
        if not (self.is_chunked and self.output_axis is Axis.WEIGHTS):
            return self.workload
        dtype = self.workload.dtype
        return dataclasses.replace(self.workload, out_dtype=arguments.other_dtype(accumulator(dtype), dtype))

    @property
    def output_types(self) -> list[relax.TensorType]:
        def first(name: str, length: int) -> Any:
            return length if name in self.fixed_outputs else self.lengths.get(self.output_axis, length)

        return [
            relax.TensorType([first(name, shape[0]), *shape[1:]], dtype, self.vdevice)
            for name, shape, dtype in self.workload.outputs
        ]

    @property
    def result_type(self) -> ir.Type:
        return relax.TupleType(self.output_types) if self.gives_tuple else self.output_types[0]


class RelaxOp:
    """A pass of an operator. Its tensors become the call's arguments, and the rest of its arguments attributes."""

    def __init__(self, operator: Operator, pass_name: str, function: TensorFunction) -> None:
        self.operator, self.pass_name, self.function = operator, pass_name, function
        described = operator.passes[pass_name]
        self._result = operator.operands[described.gives[0]].first_axis
        known = {name: operator.operands[name].first_axis for name in described.reads} | {SHAPE_OPERAND: self._result}
        # In the function's order.
        self.operands = {name: known[name] for name in function.signature.parameters if name in known}

    def call(self, *args: Any, **keywords: Any) -> relax.Call:
        given = dict(self.function.signature.bind(*args, **keywords).arguments)
        given = {name: value for name, value in given.items() if value is not None}
        optional = [name for name, operand in self.operator.operands.items() if operand.optional]
        if missing := [name for name in self.operands if name not in (*given, *optional)]:
            raise TypeError(f"{missing[0]} must be given, got None")
        names = [name for name in self.operands if name in given]
        operands = [_operand(name, given.pop(name)) for name in names]
        attrs = {name: plain(value) for name, value in given.items()}
        attrs |= {} if names == list(self.operands)[: len(names)] else {_GIVEN: " ".join(names)}
        span = ir.Span(ir.SourceName(name), 0, 0, 0, 0) if (name := imported_name.get()) else None
        return relax.Call(PREFIX + self.function.name, operands, attrs, span=span)

    def changed(self, call: relax.Call, **changes: Any) -> relax.Call:
        """The call with other values for some of its arguments, under the same layer's name."""
        made = self.call(**self.arguments_of(call) | attributes(call) | changes)
        return relax.Call(made.op, made.args, made.attrs, span=call.span)

    def arguments_of(self, call: relax.Call) -> dict[str, relax.Expr]:
        """By operand."""
        skips = call.attrs is not None and _GIVEN in call.attrs
        return dict(zip(str(call.attrs[_GIVEN]).split() if skips else self.operands, call.args))

    def resolve(self, call: relax.Call) -> Layer:
        """Raises TypeError or ValueError, naming the argument, if the call is no workload."""
        chosen, tensors = settings.current(), _Tensors()
        defaults = {"allow_tf32": chosen.allow_tf32, "deterministic": chosen.deterministic}
        keywords = {name: value for name, value in defaults.items() if name in self.function.signature.parameters}
        keywords |= attributes(call)
        for name, operand in self.arguments_of(call).items():
            keywords[name] = tensors.stand_in(name, operand, operand.ty, self.operands[name])
        workload, inputs, finish = self.function.describe(**keywords)
        outputs = [spec.placeholder() for spec in workload.outputs]
        result = finish(outputs)
        gives_tuple = isinstance(result, list)
        if not all(tensor in tensors.sources for tensor in inputs) or not (gives_tuple or result is outputs[0]):
            raise ValueError("kernel_layout may have no axis of groups in Relax: reshape the kernel")
        exprs, axes = zip(*(tensors.sources[tensor] for tensor in inputs))
        fixed = frozenset(spec.name for spec in workload.outputs if self._is_fixed(spec.name.removesuffix("_grad")))
        lengths = tensors.lengths
        layer = Layer(workload, list(exprs), list(axes), self._result, lengths, gives_tuple, tensors.vdevice, fixed)
        if fixed and layer.is_chunked:  # Chunks of the batch would not add up to them.
            raise ValueError(f"data must have a static batch, got {lengths[Axis.BATCH]}")
        return layer

    def _is_fixed(self, name: str) -> bool:
        operand = self.operator.operands.get(name)
        return operand is not None and operand.first_axis is Axis.WEIGHTS and self._result is not Axis.WEIGHTS


OPS = {
    PREFIX + function.name: RelaxOp(operator, name, function)
    for operator in OPERATORS
    for name, described in operator.passes.items()
    for function in described.functions
}


def resolve(call: relax.Call) -> Layer:
    return OPS[call.op.name].resolve(call)


def calls_in(expr: relax.Expr, op_names: Collection[str]) -> list[relax.Call]:
    """Each comes after those that it reads."""
    calls = []

    def visit(node: relax.Expr) -> None:
        if isinstance(node, relax.Call) and isinstance(node.op, ir.Op) and node.op.name in op_names:
            calls.append(node)

    relax.analysis.post_order_visit(expr, visit)
    return calls


def name_of(call: relax.Call) -> str:
    """That of the layer in the model that it was imported from, or an empty one."""
    span = call.span
    return str(span.source_name.name) if span is not None and span.source_name is not None and not span.line else ""


def attributes(call: relax.Call) -> dict[str, Any]:
    items = call.attrs.items() if call.attrs is not None else ()
    return {str(name): plain(value) for name, value in items if name != _GIVEN}


def plain(value: Any) -> Any:
    """TVM's and NumPy's containers and constants as Python's."""
    if isinstance(value, relax.ShapeExpr):
        return plain(value.values)
    if arguments.is_sequence(value):
        return tuple(map(plain, value))
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, str | ir.PrimType) else value


def known_lengths(value: Any) -> tuple[Any, ...] | None:
    """A tensor's, static or symbolic. None if its shape is unknown, or the value is no tensor."""
    ty = getattr(value, "ty", None)
    return plain(getattr(ty.shape, "values", None)) if isinstance(ty, relax.TensorType) else None


def shape_of(name: str, ty: ir.Type) -> tuple[Any, ...]:
    """A tensor's lengths or a shape's values: numbers where they are static."""
    values = getattr(ty.shape, "values", None) if isinstance(ty, relax.TensorType) else ty.values
    if values is None:
        raise ValueError(f"{name} must have a known shape, got {ty}: give it one with match_cast")
    return tuple(
        plain(length if isinstance(length, tirx.IntImm) else sym.Analyzer().simplify(length)) for length in values
    )


def _operand(name: str, value: Any) -> relax.Expr:
    if isinstance(value, relax.Expr):
        return value
    if not arguments.is_sequence(value):
        raise TypeError(f"{name} must be a Relax expression, got {type(value).__name__}")
    if name == SHAPE_OPERAND and not any(arguments.is_sequence(v) or isinstance(v, relax.ShapeExpr) for v in value):
        return relax.ShapeExpr(list(value))
    return relax.Tuple([_operand(name, item) for item in value])


class _Tensors:
    """Static placeholders for a call's operands, and what each stands for."""

    def __init__(self) -> None:
        self.sources: dict[te.Tensor, tuple[relax.Expr, Axis]] = {}
        self.lengths: dict[Axis, Any] = {}
        self.vdevice = None

    def stand_in(self, name: str, operand: relax.Expr, ty: ir.Type, axis: Axis) -> Any:
        if isinstance(ty, relax.TupleType):
            fields = enumerate(ty.fields)
            return [self.stand_in(name, relax.TupleGetItem(operand, at), field, axis) for at, field in fields]
        if not isinstance(ty, relax.ShapeType if name == SHAPE_OPERAND else relax.TensorType):
            raise TypeError(f"{name} must be a {'shape' if name == SHAPE_OPERAND else 'tensor'}, got {ty}")
        shape = self._static(name, shape_of(name, ty), axis)
        if name == SHAPE_OPERAND:
            return shape
        if ty.dtype is None:
            raise TypeError(f"{name} must have a known dtype, got {ty}")
        tensor = te.placeholder(shape, str(ty.dtype), name)
        self.sources[tensor], self.vdevice = (operand, axis), self.vdevice or ty.vdevice
        return tensor

    def _static(self, name: str, shape: Sequence[Any], axis: Axis) -> tuple[int, ...]:
        static = list(shape)
        if shape and axis is not Axis.WEIGHTS:
            known = self.lengths.setdefault(axis, shape[0])
            # -1 is that length too: Relax's `Gradient` fails on a shape with a symbolic one among a call's arguments.
            if not (same_length(known, shape[0]) or same_length(-1, shape[0])):
                raise ValueError(f"{name} must have the other arguments' {axis.value}, {known}, got {shape[0]}")
            usual: Mapping[Axis, int] = {Axis.BATCH: settings.current().chunk, Axis.BOXES: _USUAL_BOXES}
            static[0] = known if isinstance(known, int) else usual[axis]
        if not all(isinstance(length, int) for length in static):
            allowed = "" if axis is Axis.WEIGHTS else f" but for its {axis.value}"
            raise ValueError(f"{name} must have a static shape{allowed}, got {list(shape)}")
        return tuple(static)


def same_length(a: Any, b: Any) -> bool:
    if isinstance(a, int) or isinstance(b, int):
        return isinstance(a, int) and isinstance(b, int) and a == b
    return bool(sym.Analyzer().can_prove_equal(a, b))
