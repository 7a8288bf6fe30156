"""From a grid's coordinate to the pixels that it reads along one axis, by PyTorch's rules."""

import math
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels.builder import Expr
from ...kernels.taps import Bind, LinearTaps, Tap, choose, clamped, is_finite, like, tap_at, zero_unless_nan

BILINEAR, NEAREST, BICUBIC = MODES = ("bilinear", "nearest", "bicubic")
ZEROS, BORDER, REFLECTION = PADDINGS = ("zeros", "border", "reflection")  # Both are in the order of PyTorch's numbers.
TAPS = {BILINEAR: 2, NEAREST: 1, BICUBIC: 4}  # Along each axis.
CUBIC_ALPHA = -0.75
_OUTSIDE = -2  # No tap of this position is in the image.


class Position(NamedTuple):
    at: Expr  # In pixels.
    slope: Expr  # Its derivative by the coordinate.


class SampledAxis(NamedTuple):
    length: Expr
    mode: str
    padding: str
    align_corners: bool
    drops_nan: bool
    bind: Bind

    def position(self, coordinate: Expr) -> Position:
        """Bicubic sampling pads each tap, and the other modes the position itself."""
        span = like(coordinate, self.length - 1 if self.align_corners else self.length)
        half, one = like(coordinate, 0.5), like(coordinate, 1)
        at = (coordinate + one) * (span * half)
        if self.align_corners and self.length == 1:  # TVM takes any product with 0 for 0.
            at = choose(is_finite(coordinate), like(at, 0), like(at, math.nan))
        found = Position(self.bind(at if self.align_corners else at - half), span * half)
        if self.mode == BICUBIC:
            return found
        at, slope = self._padded(found)
        if self.drops_nan:
            at = self.bind(choose(tirx.isnan(at), like(at, _OUTSIDE if self.padding == ZEROS else 0), at))
        return Position(at, slope)

    def _padded(self, position: Position) -> Position:
        if self.padding == ZEROS:
            return position
        at, slope = self._reflected(position) if self.padding == REFLECTION else position
        is_free = k.all_of(at > like(at, 0), at < like(at, self.length - 1))
        kept = clamped(at, 0, self.length - 1) + zero_unless_nan(at)
        return Position(self.bind(kept), choose(is_free, slope, like(at, 0)))

    def _reflected(self, position: Position) -> Position:
        at, slope = position
        edge = like(at, 0 if self.align_corners else -0.5)
        span = like(at, k.maximum(self.length - 1, 1) if self.align_corners else self.length)
        distance, period = self.bind(tirx.abs(at - edge)), span + span
        within = self.bind(distance - tirx.floor(distance / period) * period)
        forwards = choose(at < edge, -slope, slope)
        folded = choose(within < span, within, period - within) + edge
        return Position(self.bind(folded), choose(within < span, forwards, -forwards))

    def taps(self, at: Expr) -> "LinearTaps | _NearestTap | _CubicTaps":
        if self.mode == BILINEAR:
            return LinearTaps(at, self.length, self.bind)
        return (_NearestTap if self.mode == NEAREST else _CubicTaps)(self, at)


class _NearestTap(NamedTuple):
    axis: SampledAxis
    at: Expr

    def tap(self, side: Expr) -> Tap:
        at, length = self.at, self.axis.length
        pixel = tirx.nearbyint(clamped(at, -2, length + 1)).astype("int32")
        return tap_at(pixel, length, like(at, 1) + zero_unless_nan(at), like(at, 0), self.axis.bind)


class _CubicTaps:
    def __init__(self, axis: SampledAxis, at: Expr) -> None:
        if axis.padding != REFLECTION:  # Further out, all taps read the same.
            at = axis.bind(clamped(at, -4, axis.length + 3) + zero_unless_nan(at))
        self._axis, self._low = axis, axis.bind(tirx.floor(at))
        self._fraction = axis.bind(at - self._low)

    def tap(self, side: Expr) -> Tap:
        axis, step = self._axis, like(self._low, side - 1)
        at = axis._padded(Position(axis.bind(self._low + step), like(step, 1))).at
        d, is_near = axis.bind(tirx.abs(self._fraction - step)), k.any_of(k.equal(side, 1), k.equal(side, 2))
        a = CUBIC_ALPHA
        cubed, squared, linear, constant = (
            choose(is_near, like(d, near), like(d, far))
            for near, far in zip((a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a))
        )
        weight = ((cubed * d + squared) * d + linear) * d + constant
        slope = (like(d, 3) * cubed * d + like(d, 2) * squared) * d + linear
        pixel = clamped(at, -1, axis.length).astype("int32")
        return tap_at(pixel, axis.length, weight, choose(side < 2, slope, -slope), axis.bind)
