"""Lengths that depend on run-time sizes, as plain data: a number, a size's name, or (operation, left, right)."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from tvm import tirx

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Min": min,
    "Max": max,
}


def formula(length: Any) -> Any:
    if isinstance(length, tirx.IntImm):
        return int(length)
    if isinstance(length, tirx.Cast):
        return formula(length.value)
    if isinstance(length, tirx.Var):
        return str(length.name)
    if type(length).__name__ not in _OPERATIONS:
        raise ValueError(f"a run-time length may use only +, -, *, //, min and max, got {length}")
    return (type(length).__name__, formula(length.a), formula(length.b))


def evaluate(length: Any, sizes: Mapping[str, int]) -> int:
    if isinstance(length, int):
        return length
    if isinstance(length, str):
        return sizes[length]
    name, left, right = length
    return _OPERATIONS[name](evaluate(left, sizes), evaluate(right, sizes))
