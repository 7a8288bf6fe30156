"""One axis of a resize as a banded matrix, cut into dense windows for the fused kernel's tables."""

import functools
from typing import NamedTuple

import numpy as np

from ...autotvm.space import require
from .filters import Filter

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
def windows(found: Filter | None, transposed: bool, tile: int) -> Windows:
    """None stands for a missing axis."""
    if found is None:
        return Windows(np.zeros(1, np.int32), np.ones((1, 1, 1), np.float32))
    require(max(found.n, found.m * found.taps) <= MOST_ENTRIES, "would need too long a table")
    pixels, weights = found.on_host()
    used = weights != 0
    outs = np.broadcast_to(np.arange(found.m)[:, None], used.shape)
    results, sources = (pixels[used], outs[used]) if transposed else (outs[used], pixels[used])
    length, source_length = (found.n, found.m) if transposed else (found.m, found.n)
    tiles = -(-length // tile)
    first, span = spans(results // tile, sources, tiles, source_length)
    require(tiles * span * tile <= MOST_ENTRIES, "would need too long a table")
    dense = np.zeros((tiles, span, tile), np.float32)
    np.add.at(dense, (results // tile, sources - first[results // tile], results % tile), weights[used])
    return Windows(first, dense)


@functools.lru_cache(1024)
def column_tiles(found: Filter, transposed: bool, tile: int, align: int) -> tuple[np.ndarray, int]:
    """The source run that holds the windows of each `tile` results."""
    each = windows(found, transposed, 1)
    owners = np.tile(np.arange(len(each.first)) // tile, 2)
    ends = np.concatenate([each.first, each.first + each.span - 1])
    return spans(owners, ends, int(owners.max()) + 1, found.m if transposed else found.n, align)
