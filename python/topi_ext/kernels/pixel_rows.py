"""Images as rows of channels, one for each pixel, which is the form that gathers and matrix products want."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import te

from ..runtime.lengths import Length
from ..runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, TensorSpec, itemsize
from . import builder as k
from .builder import Array, Expr
from .memory import move, vector_width


@dataclass(frozen=True)
class Chunk:
    """Some consecutive images of a batch."""

    first: Expr
    count: Expr


def chunks(batch: Expr, size: Expr) -> Iterator[Chunk]:
    """A loop on the host, round launches. For a run-time batch that loop is the `extern`'s own."""
    if isinstance(batch, Length):
        yield Chunk(k.TURN * size, k.minimum(size, batch - k.TURN * size))
        return
    for turn in k.serial(batch // size):
        yield Chunk(turn * size, size)
    if batch % size:
        yield Chunk(batch // size * size, batch % size)


@dataclass(frozen=True)
class Channels:
    """`count` channels in runs, each of which is padded with zeros to `padded_run`."""

    count: int
    run: int
    padded_run: int

    @property
    def width(self) -> int:
        return self.count // self.run * self.padded_run

    @property
    def is_padded(self) -> bool:
        return self.run != self.padded_run

    def unpacked(self, column: Expr) -> tuple[Expr, Expr]:
        """Whether a column holds a channel, and which."""
        if not self.is_padded:
            return True, column
        run, within = k.divide(column, self.padded_run)
        return within < self.run, run * self.run + within


@dataclass(frozen=True)
class Rows:
    """The pixels of a chunk, which start at row `first` of `array`."""

    array: Array
    first: Expr
    width: int

    def index(self, pixel: Expr, column: Expr) -> Expr:
        return self.array.offset([self.first, pixel, column], [self.width, self.width, 1])


@dataclass(frozen=True)
class Planes(Rows):
    """The same, with each run of `plane` columns in an array of its own, of `count` rows."""

    plane: int
    count: Expr

    def index(self, pixel: Expr, column: Expr) -> Expr:
        run, within = k.unravel(column, [self.width // self.plane, self.plane])
        return self.array.offset([run, pixel, within], [self.count * self.plane, self.plane, 1])


class InPlace(NamedTuple):
    """A chunk of an image tensor in its own layout, addressed as rows are."""

    array: Array
    layout: str
    volume: Expr
    channels: Channels
    chunk: Chunk

    def runs(self, image: Expr, pixel: Expr, column: Expr, count: int) -> Iterator[tuple[int, int, Expr, Expr]]:
        """`count` columns, in runs that are neighbours in memory: each one's start, length, existence and index."""
        last, channels = self.layout == CHANNELS_LAST, self.channels.count
        strides = [channels * self.volume, *((channels, 1) if last else (1, self.volume))]
        run = count if last and not self.channels.is_padded else 1
        for start in range(0, count, run):
            exists, channel = self.channels.unpacked(column + start)
            yield start, run, exists, self.array.offset([self.chunk.first + image, pixel, channel], strides)

    def read(self, image: Expr, pixel: Expr, column: Expr, count: int, valid: Expr = True) -> Array:
        """`count` columns from a multiple of that, or zeros."""
        values = k.local("values", count, self.array.dtype)
        for start, run, exists, index in self.runs(image, pixel, column, count):
            move(values, start, self.array, index, run, k.all_of(valid, exists))
        return values

    def write(
        self, image: Expr, pixel: Expr, column: Expr, values: Sequence[Expr], put: Callable[..., None] = move
    ) -> None:
        """`put` is `move` or `store`."""
        done = k.local("done", len(values), self.array.dtype)
        for i, value in enumerate(values):
            done[i] = value
        for start, run, exists, index in self.runs(image, pixel, column, len(values)):
            with k.when(exists):
                put(self.array, index, done, start, run)


class Repacker(NamedTuple):
    """Moves chunks of an image tensor to and from rows in scratch, unless it already lies as rows."""

    name: str  # Of the scratch tensor.
    layout: str
    volume: Expr
    channels: Channels
    dtype: str
    plane: int | None = None  # Given one, it always copies, to `Planes`.

    @property
    def copies(self) -> bool:
        return bool(self.plane) or self.layout != CHANNELS_LAST or self.channels.is_padded

    def scratch(self, images: Expr) -> list[TensorSpec]:
        return [TensorSpec(self.name, (images * self.volume, self.channels.width), self.dtype)] * self.copies

    def rows(self, image: Array, scratch: dict[str, Array], chunk: Chunk) -> Rows:
        if self.plane:
            return Planes(scratch[self.name], 0, self.channels.width, self.plane, chunk.count * self.volume)
        if self.copies:
            return Rows(scratch[self.name], 0, self.channels.width)
        return Rows(image, k.cast(chunk.first, "int64") * self.volume, self.channels.width)

    def pack(self, image: Array, scratch: dict[str, Array], chunk: Chunk) -> Rows:
        rows = self.rows(image, scratch, chunk)
        if self.copies:
            self._copy(image, rows, chunk, to_rows=True)
        return rows

    def unpack(self, image: Array, scratch: dict[str, Array], chunk: Chunk) -> None:
        if self.copies:
            self._copy(image, self.rows(image, scratch, chunk), chunk, to_rows=False)

    def _copy(self, image: Array, rows: Rows, chunk: Chunk, to_rows: bool) -> None:
        """A thread transposes a small block in registers. A warp covers whole sectors on both sides."""
        last, in_place = self.layout == CHANNELS_LAST, InPlace(image, self.layout, self.volume, self.channels, chunk)
        columns = vector_width(image.dtype, rows.width)
        pixels = 1 if last else vector_width(image.dtype, self.volume)
        lanes = 1 if last else max(8, 32 // (pixels * itemsize(image.dtype)))
        grid = [chunk.count, k.ceil_div(self.volume, lanes * pixels), rows.width // columns, lanes]
        with k.launch(k.ceil_div(math.prod(grid), 128), 128) as (block, thread):
            n, stretch, vector, lane = k.unravel(block * 128 + thread, grid)
            pixel = k.let((stretch * lanes + lane) * pixels)
            by_channel = k.local("by_channel", columns * pixels, image.dtype)
            row = k.local("row", columns, rows.array.dtype)

            def move_image() -> None:
                for c, run, exists, index in in_place.runs(n, pixel, vector * columns, columns):
                    if to_rows:
                        move(by_channel, c * pixels, image, index, run * pixels, exists)
                    else:
                        with k.when(exists):
                            move(image, index, by_channel, c * pixels, run * pixels)

            with k.when(k.all_of(n < chunk.count, pixel < self.volume)):
                if to_rows:
                    move_image()
                for p in k.unrolled(pixels):
                    index = rows.index(n * self.volume + pixel + p, vector * columns)
                    if to_rows:
                        for c in k.unrolled(columns):
                            row[c] = by_channel[c * pixels + p]
                        move(rows.array, index, row, 0, columns)
                    else:
                        move(row, 0, rows.array, index, columns)
                        for c in k.unrolled(columns):
                            by_channel[c * pixels + p] = row[c]
                if not to_rows:
                    move_image()


def in_other_layout(image: te.Tensor, layout: str, name: str) -> te.Tensor:
    """A copy of a whole tensor that lies in `layout`."""
    (_, (batch, *axes), dtype), is_last = TensorSpec.of(image), layout == CHANNELS_LAST
    channels, size = (axes[-1], axes[:-1]) if is_last else (axes[0], axes[1:])
    repacker = Repacker(name, CHANNELS_FIRST, math.prod(size), Channels(channels, channels, channels), dtype)

    def emit(source: Array, copy: Array) -> None:
        if is_last:
            repacker.unpack(copy, {name: source}, Chunk(0, batch))
        else:
            repacker.pack(source, {name: copy}, Chunk(0, batch))

    shape = (batch, channels, *size) if is_last else (batch, *size, channels)
    return k.extern(name, [image], [TensorSpec(name, shape, dtype)], emit)[0]
