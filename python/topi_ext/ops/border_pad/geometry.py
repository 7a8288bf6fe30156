"""Which pixel each padded position copies along one axis, and which positions copy each pixel."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...kernels import builder as k
from ...kernels.builder import Expr

REFLECT, REPLICATE, CIRCULAR = MODES = ("reflect", "replicate", "circular")


class Copies(NamedTuple):
    """The positions that hold one pixel."""

    total: Expr
    position: Callable[[Expr], Expr]  # From a copy's number, which is under the total.


class PaddedAxis(NamedTuple):
    """Negative padding crops. Circular padding wraps what is left, and the other modes see the whole axis."""

    mode: str
    length: Any = 1
    before: int = 0
    after: int = 0

    @property
    def padded_length(self) -> Any:
        return self.length + (self.before + self.after)

    @property
    def kept_length(self) -> Any:
        return self.length + (min(self.before, 0) + min(self.after, 0))

    def source(self, position: Expr) -> Expr:
        pixel, last = position - self.before, self.length - 1
        if self.mode == REPLICATE:
            early, late = 0, last
        elif self.mode == REFLECT:
            early, late = -pixel, 2 * last - pixel
        else:
            early, late = pixel + self.kept_length, pixel - self.kept_length
        inside = k.select(self.after > 0 and pixel > last, late, pixel)
        return k.select(self.before > 0 and pixel < 0, early, inside)

    def copies(self, pixel: Expr, let: Callable[[Expr], Expr] = lambda value: value) -> Copies:
        """`let` is applied to the values that are used more than once."""
        own, last, end = pixel + self.before, self.length - 1, self.padded_length
        if self.before == self.after == 0:
            return Copies(1, lambda _: pixel)
        if self.mode == REPLICATE:
            first = let(k.select(k.equal(pixel, 0), 0, k.maximum(own, 0)))
            stop = k.select(k.equal(pixel, last), end, k.minimum(own + 1, end))
            return Copies(let(k.maximum(stop - first, 0)), lambda number: first + number)
        is_kept = k.any_of(min(self.before, self.after) >= 0, k.all_of(own >= 0, own < end))
        if self.mode == REFLECT:
            early, late = self.before - pixel, 2 * last + self.before - pixel
            may_lead, may_trail = pixel > 0, pixel < last
        else:
            early, late = own - self.kept_length, own + self.kept_length
            may_lead = may_trail = is_kept
        leads = self.before > 0 and k.all_of(may_lead, k.within(early, end))
        trails = self.after > 0 and k.all_of(may_trail, k.within(late, end))
        kept, led = (let(k.select(exists, 1, 0)) for exists in (is_kept, leads))

        def position(number: Expr) -> Expr:
            return k.select(number < kept, own, k.select(number < kept + led, early, late))

        return Copies(let(kept + led + k.select(trails, 1, 0)), position)
