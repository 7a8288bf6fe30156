"""A counting sort of points that may crowd an image, or several levels of images whose sizes only the device knows.

A point's cell is the pixel at or before it on each axis, or else the first. So pixel p is touched by cells p - 1 and p.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from ..runtime.workload import TensorSpec
from . import builder as k
from .builder import Array, Expr
from .cell_sort import FIRST_CELL, CountingSort, Located, Record
from .prefix_sums import prefix_sums, totals_spec
from .taps import clamped, like

POINTS_PER_BUCKET = 4  # On average, a cell with several buckets has at least so many points in each.


class Level(NamedTuple):
    """One image of a slab, which is all that one group of channels samples in one member of the batch.

    Ranking a record takes a step for each other in its bucket, so a dense level splits each cell into several buckets.
    """

    size: Sequence[Expr]
    buckets: Expr  # Of a cell. A power of two.
    first_bucket: Expr = 0  # Within the slab.
    first_pixel: Expr = 0

    @property
    def volume(self) -> Expr:
        return math.prod(self.size[1:], start=self.size[0])

    @property
    def capacity(self) -> Expr:
        """A cell with more records is overfull. They are then in no fixed order."""
        return 256 + 128 * self.buckets


class Point(NamedTuple):
    """What an operator says of one of its samples."""

    slab: Expr
    level: Level
    serial: Expr  # Its low bits choose the bucket, so they should differ between the points of a cell.
    record: Record


class PointSort(CountingSort):
    """The records lie in the order of their slabs, levels, cells and buckets, with no gaps."""

    def __init__(self, points: Expr, slabs: Expr, buckets_per_slab: Expr, rank: int, ranked: bool) -> None:
        super().__init__(points, slabs * buckets_per_slab + 1, rank, ranked)  # The last counter ends the last run.
        self.slabs, self._buckets_per_slab = slabs, buckets_per_slab

    @property
    def scratch(self) -> list[TensorSpec]:
        return [*super().scratch, totals_spec(self._padded_counters)]

    @property
    def _padded_counters(self) -> Expr:
        return super().scratch[0].size

    def first_counter(self, slab: Expr, level: Level, cell: Expr) -> Expr:
        return k.held(slab * self._buckets_per_slab + level.first_bucket + cell * level.buckets + FIRST_CELL)

    def locate(self, number: Expr, source: Point) -> Located:
        level, cell, is_near = source.level, 0, True
        for at, length in zip(source.record.position, level.size):
            is_near = k.all_of(is_near, at > like(at, -1), at < like(at, length))
            cell = cell * length + k.minimum(tirx.floor(clamped(at, 0, length)).astype("int32"), length - 1)
        first = self.first_counter(source.slab, level, k.held(cell))

        def is_overfull(starts: Array, _: Expr) -> Expr:
            return k.held(starts[first + level.buckets] - starts[first] > level.capacity)

        counter = k.held(first + (source.serial & (level.buckets - 1)))
        return Located(number, k.held(is_near), counter, source.record, is_overfull)

    def _counts_to_starts(self, scratch: dict[str, Array]) -> None:
        prefix_sums(scratch["starts"], self._padded_counters, scratch["totals"])
