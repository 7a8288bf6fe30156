"""What an operator does to each of its sums before it narrows and stores it, as a chain of named steps."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

from ..runtime.workload import TensorSpec, accumulator
from .activations import ACTIVATIONS
from .arguments import lay_out, take_apart

Epilogue = tuple[str, ...]


class Reads(enum.Enum):
    NOTHING = enum.auto()
    CHANNELS = enum.auto()  # A vector, with a value for each channel.
    IMAGE = enum.auto()  # A tensor with the result's shape and layout.


class Step(NamedTuple):
    """Both functions take the value, and the operand if it reads one."""

    reads: Reads
    expression: Callable[..., Any]
    reference: Callable[..., np.ndarray]
    is_wide: bool = False  # Its operand has the dtype of the sums, and not the result's.


def _zero_like(value: Any) -> Any:
    return tirx.const(0, str(value.ty))


STEPS = {
    "scale": Step(Reads.CHANNELS, lambda value, scale: value * scale, np.multiply),
    "bias": Step(Reads.CHANNELS, lambda value, bias: value + bias, np.add),
    "add": Step(Reads.IMAGE, lambda value, other: value + other, np.add),
    "relu": Step(Reads.NOTHING, lambda value: te.max(value, _zero_like(value)), lambda value: np.maximum(value, 0)),
    # The gradient of a ReLU, from its saved output.
    "mask": Step(
        Reads.IMAGE,
        lambda value, saved: tirx.Select(saved > 0, value, _zero_like(value)),
        lambda value, saved: np.where(saved > 0, value, 0),
    ),
    # Unlike "relu" and "mask", which are TE's `max` and `>`, these let a NaN through.
    **{f"{name}_activation": Step(Reads.NOTHING, one.value, one.reference) for name, one in ACTIVATIONS.items()},
    "relu_gradient": Step(
        Reads.IMAGE,
        lambda value, saved: ACTIVATIONS["relu"].gradient(saved, value),
        lambda value, saved: np.where(saved <= 0, 0, value),
    ),
}
STEPS |= {f"wide_{name}": STEPS[name]._replace(is_wide=True) for name in ("scale", "bias")}


def operand_kinds(epilogue: Epilogue) -> list[Reads]:
    """Of the further inputs, which follow the operator's own."""
    return [STEPS[name].reads for name in epilogue if STEPS[name].reads is not Reads.NOTHING]


def operand_specs(epilogue: Epilogue, result: TensorSpec, layout: str) -> list[TensorSpec]:
    shapes = {Reads.CHANNELS: take_apart(layout, result.shape)[1:2], Reads.IMAGE: result.shape}
    return [
        TensorSpec(
            f"{name}{place or ''}", shapes[step.reads], accumulator(result.dtype) if step.is_wide else result.dtype
        )
        for place, name in enumerate(epilogue)
        if (step := STEPS[name]).reads in shapes
    ]


def apply(epilogue: Epilogue, value: Any, operands: Sequence[Any]) -> Any:
    """On one element, in the dtype of `value`."""
    remaining = (operand.astype(str(value.ty)) for operand in operands)
    for reads, expression, *_ in map(STEPS.__getitem__, epilogue):
        value = expression(value) if reads is Reads.NOTHING else expression(value, next(remaining))
    return value


def define(epilogue: Epilogue, value: Any, tensors: Sequence[te.Tensor], index: Sequence[Any], layout: str) -> Any:
    """The same in a tensor expression, for the result's element at `index`. A vector may have axes of length 1."""
    channel = take_apart(layout, index)[1]
    operands = [
        tensor(*index) if kind is Reads.IMAGE else tensor(*(0 if int(n) == 1 else channel for n in tensor.shape))
        for tensor, kind in zip(tensors, operand_kinds(epilogue))
    ]
    return apply(epilogue, value, operands)


def reference(epilogue: Epilogue, result: np.ndarray, arrays: Sequence[np.ndarray], layout: str) -> np.ndarray:
    remaining = (array.astype(np.float64) for array in arrays)
    shapes = {Reads.CHANNELS: lay_out(layout, 1, -1, [1] * (result.ndim - 2)), Reads.IMAGE: result.shape}
    for reads, _, step, _ in map(STEPS.__getitem__, epilogue):
        result = step(result) if reads is Reads.NOTHING else step(result, next(remaining).reshape(shapes[reads]))
    return result
