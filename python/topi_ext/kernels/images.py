"""Images in either layout, and rows of their pixels in registers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..runtime.lengths import Length, known_factor
from ..runtime.workload import CHANNELS_LAST, INT32_LIMIT
from .builder import Array, Expr, all_of, any_of, held, let, local, select, unrolled, when
from .memory import load_or, move, vector_width


class Image(NamedTuple):
    """A batch of images with three spatial axes. Missing ones lead, with length 1."""

    batch: Expr
    channels: int
    size: tuple[Expr, ...]
    layout: str
    dtype: str

    @property
    def channels_last(self) -> bool:
        return self.layout == CHANNELS_LAST and self.channels > 1

    @property
    def strides(self) -> list[Expr]:
        """Of the image, the channel, depth, height and width."""
        _, height, width = self.size
        volume = math.prod(self.size)
        channel, pixel = (1, self.channels) if self.channels_last else (volume, 1)
        return [self.channels * volume, channel, height * width * pixel, width * pixel, pixel]

    def let(self, value: Expr) -> Expr:
        """For an index or a condition. With run-time sizes, TVM's rewriting of those only adds instructions."""
        return held(value) if isinstance(self.size[-1], Length) else let(value)


def three_axes(values: Sequence[Expr], missing: int = 1) -> tuple[Expr, ...]:
    return (*[missing] * (3 - len(values)), *values)


class RegisterRow:
    """Some pixels of one row, for a run of `channels` channels, moved in the widest accesses that are aligned.

    `columns` count from an origin in `origins`. The first channel is a multiple of `channel_step`.
    """

    def __init__(self, image: Image, columns: Sequence[int], origins: range, channels: int, channel_step: int) -> None:
        self.image, self.origins, self.channels, self.channel_step = image, origins, channels, channel_step
        self.accesses: list[tuple[int, int, int]] = []  # Column, channel, element count.
        if image.channels_last:
            width = vector_width(image.dtype, channels, channel_step, image.channels)
            self.accesses = [(column, c, width) for column in columns for c in range(0, channels, width)]
            self._low, self._span = columns[0], columns[-1] + 1 - columns[0]
        else:
            width = vector_width(image.dtype, origins.step, image.size[-1])
            covers = [_cover([c for c in columns if c // width == n]) for n in sorted({c // width for c in columns})]
            self.accesses = [(column, c, count) for c in range(channels) for column, count in covers]
            self._low = columns[0] // width * width
            self._span = (columns[-1] // width + 1) * width - self._low
        self.size = self._span * channels

    def index(self, column: Expr, channel: Expr) -> Expr:
        """Where an element lies in the registers."""
        if self.image.channels_last:
            return (column - self._low) * self.channels + channel
        return channel * self._span + column - self._low

    def _place(self, array: Array, corner: Sequence[Expr], valid: Expr) -> tuple[Expr, Callable[[int], Expr]]:
        """The corner's index, and a test of whether a column is inside."""
        start, origin, length = array.offset(corner, self.image.strides), corner[-1], self.image.size[-1]

        def after_start(column: int) -> Expr:
            return any_of(column >= 0, origin + column >= 0)

        if isinstance(length, Length):
            # One comparison with a constant for each column, or for each run of them that is in or out together.
            room, run = (
                held(select(valid, length - origin, -INT32_LIMIT)),
                math.gcd(self.origins.step, known_factor(length)),
            )
            return held(start), lambda column: all_of(after_start(column), room > column // run * run)
        start, valid, last = let(start), let(valid), self.origins[-1]
        return start, lambda column: all_of(
            valid, all_of(after_start(column), any_of(last + column < length, origin + column < length))
        )

    def load(
        self,
        wide: Array,
        at: Expr,
        array: Array,
        corner: Sequence[Expr],
        valid: Expr,
        channels_left: Expr | None = None,
        outside: float = 0.0,
    ) -> None:
        """Reads the row from `corner` (image, channel, depth, height, origin) into wide[at:]."""
        raw, strides = local("raw", self.size, array.dtype), self.image.strides
        start, inside = self._place(array, corner, valid)
        for column, channel, count in self.accesses:
            index = start + (channel * strides[1] + column * strides[-1])
            exists = all_of(inside(column), channels_left is None or channel < channels_left)
            read = functools.partial(load_or, outside) if outside else move
            read(raw, self.index(column, channel), array, index, count, exists)
        for i in unrolled(self.size):
            wide[at + i] = raw[i]

    def store(self, array: Array, corner: Sequence[Expr], raw: Array, channels_left: Expr | None = None) -> None:
        """Writes the part of `raw` that lies inside the image, and among the first `channels_left` channels."""
        strides = self.image.strides
        start, inside = self._place(array, corner, True)
        for column, channel, count in self.accesses:
            with when(all_of(inside(column), channels_left is None or channel < channels_left)):
                index = start + (channel * strides[1] + column * strides[-1])
                move(array, index, raw, self.index(column, channel), count)


def _cover(columns: Sequence[int]) -> tuple[int, int]:
    """The shortest aligned run, a power of two long, that holds these columns."""
    count = 1
    while columns[0] // count != columns[-1] // count:
        count *= 2
    return columns[0] // count * count, count
