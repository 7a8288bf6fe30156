"""How the windows of a pooling lie along one axis."""

from typing import Any, NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels.builder import Expr


def window_count(length: Any, reach: int, stride: int, padding: tuple[int, int], ceil_mode: bool) -> Any:
    """With `ceil_mode`, the last window may overhang the padding, but not start in it. `length` may be symbolic."""
    before, after = padding
    slack = min(after - reach + stride - 1, -1) if ceil_mode else after - reach
    return (length + before + slack) // stride + 1


class WindowAxis(NamedTuple):
    """The defaults are those of a missing axis."""

    length: Any = 1
    windows: Any = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """The pixels that a window spans."""
        return (self.taps - 1) * self.dilation + 1

    def pixel(self, window: Expr, tap: Expr) -> Expr:
        return window * self.stride + tap * self.dilation - self.before

    def first_tap(self, window: Expr) -> Expr:
        """The first that is past the leading padding, or else the last."""
        return k.minimum(self._taps_before(0, window), self.taps - 1) if self.before else 0

    def divisor(self, window: Expr, counts_padding: bool) -> Expr:
        """This axis's factor in the number by which an average divides. It is never zero."""
        end = k.minimum(self._taps_before(self.length + self.after * counts_padding, window), self.taps)
        return k.maximum(end if counts_padding else end - self._taps_before(0, window), 1)

    def _taps_before(self, pixel: Expr, window: Expr) -> Expr:
        distance = k.maximum(pixel - self.pixel(window, 0), 0) + (self.dilation - 1)
        return distance // self.dilation if isinstance(distance, int) else tirx.truncdiv(distance, self.dilation)
