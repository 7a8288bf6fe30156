"""float32 values as float16 times a power of two that they share. They keep the 11 bits that TF32 would."""

from collections.abc import Iterable

from tvm import tirx

from .builder import Expr
from .registers import held

TOP = 15  # The largest comes to just under 2^15. Those over 2^29 times smaller lose bits.
_LARGEST = 3.4028234e38
_BIAS = 127  # Of a float32's exponent.


def is_finite(value: Expr) -> Expr:
    return tirx.abs(value) <= _LARGEST


def largest_finite(values: Iterable[Expr], start: Expr = 0.0) -> Expr:
    """In size. The others stay what they are in float16."""
    for size in map(held, map(tirx.abs, values)):
        start = held(tirx.max(start, tirx.Select(size <= _LARGEST, size, 0.0)))
    return start


def factor_and_unit(largest: Expr) -> list[Expr]:
    """What to multiply the values by, and its inverse."""
    exponent = held(tirx.max(tirx.reinterpret("int32", largest) >> 23, TOP))
    return [held(tirx.reinterpret("float32", one << 23)) for one in (253 + TOP - exponent, exponent + 1 - TOP)]


def raised_to(size: Expr, top: Expr) -> list[Expr]:
    """The power of two that gives a float32 `size` the exponent of `top`, and its inverse. Both are 1 for a zero."""
    gap = (tirx.reinterpret("int32", held(top)) >> 23) - (tirx.reinterpret("int32", size) >> 23)
    shift = held(tirx.Select(size > 0, tirx.min(gap, _BIAS - 1), 0))
    return [held(tirx.reinterpret("float32", one << 23)) for one in (_BIAS + shift, _BIAS - shift)]
