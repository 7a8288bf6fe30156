"""The pixels that a point reads along each axis, and their weights. Definitions and kernels share this.

Unlike a `Sample`, a tap keeps its place when it lies outside the image, so any filter and any length will do.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from . import builder as k
from .builder import Expr

Bind = Callable[[Expr], Expr]  # Names a value that is used several times.


def unbound(value: Expr) -> Expr:
    return value


def like(value: Expr, number: Expr) -> Expr:
    """`number` in the dtype of `value`."""
    return k.cast(number, str(value.ty.dtype))


def choose(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """As `k.select`, for values that are safe to work out either way. It needs no branch."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return tirx.Select(condition, if_true, if_false)


def clamped(position: Expr, low: Expr, high: Expr) -> Expr:
    """A NaN becomes `low`."""
    low = like(position, low)
    return tirx.min(tirx.Select(position > low, position, low), like(position, high))


def is_finite(value: Expr) -> Expr:
    return tirx.abs(value) <= tirx.max_value(str(value.ty.dtype))


def zero_unless_nan(value: Expr) -> Expr:
    return tirx.Select(tirx.isnan(value), value, like(value, 0))


class Tap(NamedTuple):
    pixel: Expr  # Always within the axis.
    inside: Expr  # Whether the tap itself is. If not, it reads zero.
    weight: Expr
    slope: Expr  # The weight's derivative by the position.


def tap_at(pixel: Expr, length: Expr, weight: Expr, slope: Expr, bind: Bind) -> Tap:
    pixel = bind(pixel)
    nearest = bind(k.minimum(k.maximum(pixel, 0), length - 1))
    return Tap(nearest, k.equal(nearest, pixel), bind(weight), slope)


class LinearTaps:
    """The two pixels round a position. A NaN makes both weights and slopes NaN, and lies outside."""

    def __init__(self, position: Expr, length: Expr, bind: Bind) -> None:
        self._length, self._bind = length, bind
        near, self.nan = bind(clamped(position, -2, length + 1)), bind(zero_unless_nan(position))
        low = bind(tirx.floor(near))
        self._first, self._fraction = bind(low.astype("int32")), bind(near - low + self.nan)

    def tap(self, side: Expr) -> Tap:
        """At a whole number, the slopes give the forward difference."""
        is_first, one = k.equal(side, 0), like(self.nan, 1)
        weight, slope = choose(is_first, one - self._fraction, self._fraction), choose(is_first, -one, one)
        return tap_at(self._first + side, self._length, weight, slope + self.nan, self._bind)


class Corner(NamedTuple):
    """A tap on each axis."""

    pixel: Expr  # In the flat image, and always within it.
    inside: Expr
    weight: Expr
    slopes: list[Expr]  # By the position along each axis.
    takes_gradient: Expr  # Whether it adds to the image's gradient.


def corner_of(taps: Sequence[Tap], size: Sequence[Expr]) -> Corner:
    def product(factors: Sequence[Expr]) -> Expr:
        return math.prod(factors[1:], start=factors[0])

    weights, pixel, inside = [tap.weight for tap in taps], taps[0].pixel, k.all_of(*(tap.inside for tap in taps))
    for tap, length in zip(taps[1:], size[1:]):
        pixel = pixel * length + tap.pixel
    slopes = [product([*weights[:axis], tap.slope, *weights[axis + 1 :]]) for axis, tap in enumerate(taps)]
    return Corner(pixel, inside, product(weights), slopes, inside)
