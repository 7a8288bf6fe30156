"""The elementwise stages that a user puts after an operator: as its epilogue, or else as one kernel."""

import itertools
from collections.abc import Sequence
from typing import Any

from tvm import s_tir, te, tirx

from ..runtime.schedule import stages
from .arguments import take_apart

Steps = list[tuple[str, te.Tensor | None]]  # Each step's name, and its operand.


def as_epilogue(result: te.Tensor, out: te.Tensor, layout: str) -> Steps | None:
    """The steps that make `out` of an operator's `result`. None unless all the stages between them are such steps."""
    if out == result:
        return []
    is_elementwise = isinstance(out.op, te.ComputeOp) and not out.op.reduce_axis and len(out.op.body) == 1
    if not is_elementwise or (_shape(out), out.dtype) != (_shape(result), result.dtype):
        return None
    return _Stage(result, out, layout).steps(out.op.body[0])


def _shape(tensor: te.Tensor) -> list[int | None]:
    return [int(length) if isinstance(length, tirx.IntImm) else None for length in tensor.shape]


def _is_zero(value: Any) -> bool:
    return isinstance(value, tirx.FloatImm | tirx.IntImm) and value.value == 0


def _arguments(value: Any, function: str) -> Sequence[Any]:
    """Empty unless it is a call of that function."""
    return list(value.args) if getattr(getattr(value, "op", None), "name", "").endswith(f".{function}") else []


class _Stage:
    def __init__(self, result: te.Tensor, out: te.Tensor, layout: str) -> None:
        self._result, self._layout = result, layout
        self._axes = list(zip((axis.var for axis in out.op.axis), _shape(out)))

    def steps(self, value: Any) -> Steps | None:
        if (tensor := self._image(value)) is not None:
            return as_epilogue(self._result, tensor, self._layout)
        for inner, name, operand in self._readings(value):
            is_earlier = name == "relu" or (operand is not None and self._result not in stages([operand]))
            if is_earlier and (before := self.steps(inner)) is not None:
                return [*before, (name, operand)]
        return None

    def _readings(self, value: Any) -> list[tuple[Any, str, te.Tensor | None]]:
        """The ways to read it as a step: the value that goes in, the step's name, and its operand if that fits."""
        pairs = [(value.a, value.b), (value.b, value.a)] if isinstance(value, tirx.Add | tirx.Mul | tirx.Max) else []
        if isinstance(value, tirx.Max):
            return [(inner, "relu", None) for inner, other in pairs if _is_zero(other)]
        if isinstance(value, tirx.Mul):
            return [(inner, "scale", self._vector(other)) for inner, other in pairs]
        if isinstance(value, tirx.Add):
            finders = {"bias": self._vector, "add": self._image}
            return [(inner, name, find(other)) for inner, other in pairs for name, find in finders.items()]
        is_select = isinstance(value, tirx.Select)
        parts = (
            [value.condition, value.true_value, value.false_value] if is_select else _arguments(value, "if_then_else")
        )
        if parts and isinstance(parts[0], tirx.GT) and _is_zero(parts[0].b) and _is_zero(parts[2]):
            return [(parts[1], "mask", self._image(parts[0].a))]
        return []

    def _image(self, value: Any) -> te.Tensor | None:
        """The tensor of the stage's own shape that `value` reads, element for element."""
        return self._read_along(value, self._axes, self._result.ndim)

    def _vector(self, value: Any) -> te.Tensor | None:
        """The tensor that it reads by the channel alone."""
        return self._read_along(value, [take_apart(self._layout, self._axes)[1]], None)

    def _read_along(self, value: Any, axes: Sequence[tuple[Any, Any]], ndim: int | None) -> te.Tensor | None:
        tensor, *index = _arguments(value, "tensor_load") or [None]
        if tensor is None or tensor.dtype != self._result.dtype or ndim not in (None, tensor.ndim):
            return None
        if ndim and _shape(tensor) != _shape(self._result):
            return None
        own, wanted = ([pair for pair in pairs if pair[1] != 1] for pairs in (zip(index, _shape(tensor)), axes))
        is_same = len(own) == len(wanted) and all(a.same_as(b) and n == m for (a, n), (b, m) in zip(own, wanted))
        return tensor if is_same else None


def merge_after(s: s_tir.Schedule, results: Sequence[te.Tensor]) -> None:
    """Inlines each elementwise stage that follows an operator's `results` into its reader, if that is one too."""

    def is_elementwise(block: Any) -> bool:
        return {variable.iter_type for variable in s.get(block).iter_vars} == {tirx.IterVar.DataPar}

    def is_later(block: Any) -> bool:
        """A hand-written kernel does not say what it reads, so whatever comes before one stays."""
        return bool(s.get(block).iter_vars) and s.get(block).name_hint not in {result.op.name for result in results}

    parameters, blocks = list(s.mod["main"].params), s.get_child_blocks(s.get_sblock("root"))
    for block in reversed(list(itertools.takewhile(is_later, reversed(blocks)))):
        readers, writes = s.get_consumers(block), s.get(block).writes
        is_output = any(region.source.same_as(parameter) for region in writes for parameter in parameters)
        if len(readers) == 1 and is_elementwise(block) and is_elementwise(readers[0]) and not is_output:
            s.compute_inline(block)
