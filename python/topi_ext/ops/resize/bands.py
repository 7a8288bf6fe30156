"""Each axis of a resize as a banded matrix, cut into dense windows that are compiled into the fused kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...autotvm.space import require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import ConstantTable
from .filters import MOST_FLOAT32_TERMS, Filter

MOST_ENTRIES = 1 << 17  # Tables are compiled into the kernel, and long ones slow its build.


class Windows(NamedTuple):
    """For each tile of result pixels: the first source pixel that it reads, and weights [tile, source, result]."""

    first: np.ndarray
    weights: np.ndarray

    @property
    def span(self) -> int:
        return self.weights.shape[1]


def spans(results: np.ndarray, sources: np.ndarray, tiles: int, length: int, align: int = 1) -> tuple[np.ndarray, int]:
    """Equally long runs inside `length`, one for each tile in `results`, that hold its `sources`."""
    low, high = np.full(tiles, length), np.zeros(tiles, np.int64)
    np.minimum.at(low, results, sources)
    np.maximum.at(high, results, sources)
    # A tile that reads nothing takes its neighbour's place, so that the runs keep their order.
    low = np.minimum.accumulate(low[::-1])[::-1] // align * align
    span = -(-max(1, int((high + 1 - low).max())) // align) * align
    return np.minimum(low, length - span).astype(np.int32), span


@functools.lru_cache(1024)
def windows(axis_filter: Filter | None, transposed: bool, tile: int) -> Windows:
    """None stands for a missing axis."""
    if axis_filter is None:
        return Windows(np.zeros(1, np.int32), np.ones((1, 1, 1), np.float32))
    require(max(axis_filter.n, axis_filter.m * axis_filter.taps) <= MOST_ENTRIES, "would need too long a table")
    pixels, weights = axis_filter.on_host()
    used = weights != 0
    outs = np.broadcast_to(np.arange(axis_filter.m)[:, None], used.shape)
    results, sources = (pixels[used], outs[used]) if transposed else (outs[used], pixels[used])
    length, source_length = (axis_filter.n, axis_filter.m) if transposed else (axis_filter.m, axis_filter.n)
    tiles = -(-length // tile)
    first, span = spans(results // tile, sources, tiles, source_length)
    require(tiles * span * tile <= MOST_ENTRIES, "would need too long a table")
    require(span <= MOST_FLOAT32_TERMS, "would add too many terms in float32")
    dense = np.zeros((tiles, span, tile), np.float32)
    np.add.at(dense, (results // tile, sources - first[results // tile], results % tile), weights[used])
    return Windows(first, dense)


@functools.lru_cache(1024)
def column_tiles(axis_filter: Filter, transposed: bool, tile: int, align: int) -> tuple[np.ndarray, int]:
    """The source run that holds the windows of each `tile` results."""
    each = windows(axis_filter, transposed, 1)
    owners = np.tile(np.arange(len(each.first)) // tile, 2)
    ends = np.concatenate([each.first, each.first + each.span - 1])
    return spans(owners, ends, int(owners.max()) + 1, axis_filter.m if transposed else axis_filter.n, align)


class CompiledBands:
    """The windows of a tile's planes and rows, and of single columns. `axes` are depth, height and width.

    Rows are read in chunks of `in_flight`, and a column's weights `per_read` at a time.
    """

    def __init__(self, axes: Sequence[Filter | None], transposed: bool, tile: Sequence[int], most_rows: int) -> None:
        self._width_filter, self._transposed, self._tile = axes[2], transposed, tile
        self._windows = [windows(axis_filter, transposed, n) for axis_filter, n in zip(axes, (*tile[:2], 1))]
        self.spans = [one.span for one in self._windows]
        self.chunks = k.ceil_div(self.spans[1], most_rows)
        self.in_flight = k.ceil_div(self.spans[1], self.chunks)
        self.per_read = min(4, 1 << (self.spans[2] - 1).bit_length())

    def run(self, align: int) -> int:
        """The source pixels that hold the windows of a tile's columns."""
        return column_tiles(self._width_filter, self._transposed, self._tile[2], align)[1]

    def locate(self, place: Sequence[Expr], align: int) -> tuple[list[Expr], list[Expr]]:
        """A tile's first source pixel, and how many planes and rows it reads."""
        starts = column_tiles(self._width_filter, self._transposed, self._tile[2], align)[0]
        firsts = [one.first for one in self._windows[:2]] + [starts]
        return [_look_up(first, at) for first, at in zip(firsts, place)], self.spans[:2]

    def column_window(self, column: Expr) -> tuple[Expr, Expr]:
        return _look_up(self._windows[2].first, column), self.spans[2]

    def plane_weights(self, tile: Expr, plane: Expr) -> Array:
        return _read(self._windows[0].weights, tile * self.spans[0] + plane, self._tile[0])

    def row_weights(self, tile: Expr, chunk: Expr, row: Expr) -> Array:
        padded = np.pad(self._windows[1].weights, ((0, 0), (0, -self.spans[1] % self.in_flight), (0, 0)))
        return _read(padded, (tile * self.chunks + chunk) * self.in_flight + row, self._tile[1])

    def column_weights(self, column: Expr, read: Expr) -> Array:
        padded = np.pad(self._windows[2].weights[:, :, 0], ((0, 0), (0, -self.spans[2] % self.per_read)))
        table = padded.reshape(len(padded), -1, self.per_read).swapaxes(0, 1)
        return _read(table, read * len(padded) + column, self.per_read)


def _read(table: np.ndarray, entry: Expr, count: int) -> Array:
    """An entry of `count` values."""
    values = k.local("entry", count, str(table.dtype))
    ConstantTable(table).read(values, 0, entry * count, count)
    return values


def _look_up(table: np.ndarray, entry: Expr) -> Expr:
    """An integer, with no load where the table is a straight line between its clamped ends."""
    low, high = int(table[0]), int(table[-1])
    middle = len(table) // 2
    step = int(table[middle] - table[middle - 1])
    origin = int(table[middle]) - middle * step
    if np.array_equal(table, np.clip(origin + step * np.arange(len(table)), low, high)):
        return k.let(k.minimum(k.maximum(entry * step + origin, low), high))
    return k.let(_read(table, entry, 1)[0])
