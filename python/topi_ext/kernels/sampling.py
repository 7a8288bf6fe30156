"""Linear sampling of an image between its pixels, with zeros outside. Definitions and kernels share this."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from tvm import tirx

from ..runtime.lengths import Length
from .builder import Array, Expr, all_of, cast, dot, held, let, maximum, row_major
from .memory import move
from .pixel_rows import Rows

Corner = tuple[int, ...]


def _sides(length: Expr) -> range:
    """A run-time length is at least 2."""
    return range(2 if isinstance(length, Length) else min(2, length))


def corners(size: Sequence[Expr]) -> list[Corner]:
    return list(itertools.product(*map(_sides, size)))


def corner_steps(size: Sequence[Expr]) -> list[Expr]:
    """Each corner's distance from the first, in pixels of a flat image."""
    return [dot(corner, row_major(size)) for corner in corners(size)]


def touches_image(size: Sequence[Expr], position: Sequence[Expr], with_edge: bool = False) -> Expr:
    """Whether a sample touches the image. False for a NaN. At the edge, -1, it has a gradient but no value."""
    ends = [cast(length, "float32") if isinstance(length, Length) else float(length) for length in size]
    return all_of(*(all_of(at >= -1.0 if with_edge else at > -1.0, at < end) for at, end in zip(position, ends)))


class Sample:
    """A box of two pixels an axis round `position`, pushed inside the image so that reading it needs no checks.

    A pixel that is no neighbour of the position gets the weight zero, and a NaN position makes every weight NaN.
    `bind` names a value that is used several times.
    """

    def __init__(
        self, size: Sequence[Expr], position: Sequence[Expr], bind: Callable[[Expr], Expr] = lambda value: value
    ) -> None:
        self.size, self.position = size, [bind(at) for at in position]
        self._dtype = str(self.position[0].ty)
        self._starts = [bind(self._start(at, length)) for at, length in zip(self.position, size)]
        self.first = [start.astype("int32") for start in self._starts]
        self._shares = [
            [bind(self._tent(at - (start + side))) for side in _sides(length)]
            for at, start, length in zip(self.position, self._starts, size)
        ]

    def _number(self, value: float) -> Expr:
        return tirx.const(value, self._dtype)

    def _start(self, at: Expr, length: Expr) -> Expr:
        last = maximum(length - 2, 0)
        if isinstance(last, int):
            spare = max(0, last.bit_length() - 24)  # Past 2^24 the nearest float may lie outside the image.
            last = last >> spare << spare
        return tirx.floor(tirx.min(tirx.Select(at > 0.0, at, self._number(0)), cast(last, self._dtype)))

    def _tent(self, distance: Expr) -> Expr:
        share = self._number(1) - tirx.abs(distance)
        return tirx.Select(share < 0.0, self._number(0), share)

    def weight(self, corner: Corner) -> Expr:
        return _product(shares[side] for shares, side in zip(self._shares, corner))

    def slope(self, corner: Corner, axis: int) -> Expr:
        """The weight's derivative along an axis: the forward difference, at a whole number."""
        at = self.position[axis]
        ahead = self._starts[axis] + corner[axis] - tirx.floor(at)
        flat = tirx.Select(tirx.isnan(at), at, self._number(0))
        sign = tirx.Select(ahead == 0.0, self._number(-1), tirx.Select(ahead == 1.0, self._number(1), flat))
        return _product(sign if i == axis else self._shares[i][side] for i, side in enumerate(corner))


def first_corner(image: Expr, sample: Sample) -> Expr:
    """The row of a sample's first corner, among those of a chun"""
    return held(image * math.prod(sample.size) + dot(sample.first, row_major(sample.size)))


def load_corners(
    to: Array, at: Expr, image: Rows, steps: Sequence[Expr], first: Expr, column: Expr, width: int
) -> None:
    """Loads `width` channels from `column` on, of each corner that lies `steps` from the row `first`."""
    start = let(image.index(first, column))
    for corner, step in enumerate(steps):
        move(to, at + corner * width, image.array, start + cast(step, str(start.ty)) * image.width, width)


def blend(values: Array, at: Expr, weights: Sequence[Expr], width: int, lane: Expr) -> Expr:
    """One channel of a sample, from what `load_corners` gave."""
    return total(weight * cast(values[at + i * width + lane], "float32") for i, weight in enumerate(weights))


def total(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


def _product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.mul, factors)
