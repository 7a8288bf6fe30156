"""The sizes of float32 values, and the powers of two that even them out."""

from tvm import tirx

from .builder import Expr
from .registers import held
from .taps import is_finite

_BIAS = 127  # Of a float32's exponent.


def largest_finite(value: Expr, largest: Expr) -> Expr:
    """Raises `largest` to the size of `value`, if that is finite."""
    size = held(tirx.abs(value))
    return held(tirx.max(largest, tirx.Select(is_finite(size), size, 0.0)))


def raised_to(size: Expr, top: Expr) -> list[Expr]:
    """The power of two that gives a float32 `size` the exponent of `top`, and its inverse. Both are 1 for a zero."""
    gap = (tirx.reinterpret("int32", held(top)) >> 23) - (tirx.reinterpret("int32", size) >> 23)
    shift = held(tirx.Select(size > 0, tirx.min(gap, _BIAS - 1), 0))
    return [held(tirx.reinterpret("float32", one << 23)) for one in (_BIAS + shift, _BIAS - shift)]
