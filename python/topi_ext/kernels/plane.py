"""Eight channels of a whole 2-D image in shared memory, which a warp reads and adds to with no bank conflicts.

Each square of 2 x 2 pixels fills the 32 banks, so the four corners of any sample do too. Each lane goes through its own
sample's words in another order, and so no two lanes ever meet in a bank.
"""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from . import builder as k
from .builder import Array, Expr
from .memory import move
from .registers import held
from .sampling import total, touches_image

CHANNELS, HALF = 8, 4
_CORNERS = 4


def upper_half_first(lane: Expr) -> Expr:
    """1 for a lane that holds channels 4 to 7 before channels 0 to 3, and else 0."""
    return lane >> 1 & 1


def swapped(values: Sequence[Expr], distance: int, condition: Expr) -> list[Expr]:
    """Where `condition` holds, each value changes places with the one `distance` away."""
    return [held(tirx.Select(condition, values[i ^ distance], values[i])) for i in range(len(values))]


class Plane:
    """The layout, which has a border of one pixel. A slot is the place of a pixel's eight words."""

    def __init__(self, size: Sequence[int]) -> None:
        self.size, (self.height, self.width) = size, (length + 2 for length in size)
        self.pitch = _CORNERS * k.ceil_div(self.width, 2)  # From two lines to the next two.
        self.slots = k.ceil_div(self.height, 2) * self.pitch

    def slot(self, y: Expr, x: Expr) -> Expr:
        return held((y >> 1) * self.pitch + (y & 1) * 2 + (x >> 1) * _CORNERS + (x & 1))

    def halves(self, thread: Expr, threads: int, border: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Deals out half pixels: whether each is in the image, its flat pixel there, its slot and its first channel."""
        lengths = [length + 2 * border for length in self.size]
        for item in k.shared_out(2 * math.prod(lengths), thread, threads, unroll=True):
            *place, half = map(held, k.unravel(item, [*lengths, 2]))
            y, x = (at - border for at in place)
            inside = k.any_of(not border, k.all_of(*map(k.within, (y, x), self.size)))
            yield inside, y * self.size[1] + x, self.slot(y + 1, x + 1), half * HALF


class Box:
    """The four pixels round a position, in the order in which a lane visits them. Only one that `is_near` has any."""

    def __init__(self, plane: Plane, position: Sequence[Expr], lane: Expr) -> None:
        self.lane, self.is_near = lane, held(touches_image(plane.size, position, with_edge=True))
        self._if_far = held(total(tirx.Select(tirx.isnan(at), at, 0.0) for at in position))
        firsts, sides, self._flips, self._shares = [], [], [], []
        for at, odd, pitch, step in zip(position, (lane >> 2 & 1, lane & 1), (plane.pitch, _CORNERS), (2, 1)):
            at, odd = held(tirx.Select(self.is_near, at, 0.0)), held(odd)
            below = held(tirx.floor(at))
            first = held(k.cast(below, "int32") + 1)
            flip = held((first ^ odd) & 1) > 0
            firsts.append(first)
            sides.append([held((first + 1 - parity >> 1) * pitch + parity * step) for parity in (odd, held(1 - odd))])
            self._flips.append(flip)
            self._shares.append(swapped([1.0 - (at - below), at - below], 1, flip))
        self.cell = held(firsts[0] * plane.width + firsts[1])
        self.slots = [held(line + column) for line in sides[0] for column in sides[1]]

    @property
    def weights(self) -> list[Expr]:
        return [down * across for down in self._shares[0] for across in self._shares[1]]

    def if_near(self, value: Expr) -> Expr:
        """Or else zero, or NaN for a position that is."""
        return tirx.Select(self.is_near, value, self._if_far)

    def read(self, words: Array) -> Iterator[Array]:
        """Each corner's channels, with their halves as `upper_half_first` says."""
        for slot in self.slots:
            values = k.local("corner", CHANNELS, "float32")
            for half in range(2):
                start = held((upper_half_first(self.lane) ^ half) * HALF)
                move(values, half * HALF, words, slot * CHANNELS + start, HALF)
            yield values

    def slopes_and_value(self, corners: Sequence[Expr]) -> list[Expr]:
        """Of the bilinear blend of a value for each corner."""
        down, across = self._shares
        lines = [held(k.dot(corners[at : at + 2], across)) for at in (0, 2)]
        steps = [lines[1] - lines[0], k.dot([corners[1] - corners[0], corners[3] - corners[2]], down)]
        slopes = [tirx.Select(flip, -step, step) for flip, step in zip(self._flips, map(held, steps))]
        return [self.if_near(value) for value in (*slopes, k.dot(lines, down))]
