"""The value's gradient by a sort and a gather, which a table on the device shares out between the levels.

A coarse level has as many points as a fine one in far fewer pixels, so it gets more buckets a cell and teams a pixel.
"""

import functools
from collections.abc import Callable

from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.cell_sort import Record
from ...kernels.memory import move, store
from ...kernels.point_gather import POINTS_PER_SPLIT, PointGather, Slots, Teams
from ...kernels.point_sort import POINTS_PER_BUCKET, Level, Point, PointSort
from ...kernels.warp import LANES
from ...runtime.workload import INT32_ELEMENTS, TensorSpec
from .geometry import level_of
from .teams import Operands, read_levels, read_point
from .workload import AttentionWorkload

_ROW = 8  # A level's words in the table, as `_write_table` lists them.
_FIRST_SLOT = 6


class SortedPoints:
    """A slab is one head of one image."""

    def __init__(self, w: AttentionWorkload, cfg: ConfigEntity) -> None:
        self._w, vector, points = w, cfg["pixel_vector"].val, w.queries * w.all_points
        lanes = min(LANES, 1 << (w.channels // vector - 1).bit_length())
        self._teams = Teams(w.channels, vector, lanes, cfg["in_flight"].val)
        slabs, per_warp = w.batch * w.heads, self._teams.per_warp
        # Whatever the sizes of the levels, they have no more buckets and slots than these.
        buckets = w.pixels + points // POINTS_PER_BUCKET
        self._slots = k.minimum(w.pixels + points // POINTS_PER_SPLIT, w.pixels * per_warp) + len(w.points) * per_warp
        self._sort = PointSort(slabs * points, slabs, buckets, 2, ranked=w.deterministic)

    @property
    def scratch(self) -> list[TensorSpec]:
        return [*self._sort.scratch, TensorSpec("levels", (len(self._w.points), _ROW), "int32")]

    @property
    def fits(self) -> bool:
        threads = self._sort.slabs * (self._slots + LANES) * self._teams.lanes * self._teams.parts
        return max(threads, *(spec.size for spec in self.scratch)) <= INT32_ELEMENTS

    def sort(self, operands: Operands, scratch: dict[str, Array], meanwhile: Callable[[], None]) -> None:
        """`meanwhile` launches other work, to run beside the last of the sort's kernels."""
        table = scratch["levels"]
        first = functools.partial(self._write_table, operands.shapes, table)
        self._sort.run(functools.partial(self._point, operands, table), scratch, first, meanwhile)

    def gather(self, grad: Array, out: Array, scratch: dict[str, Array]) -> None:
        w, table = self._w, scratch["levels"]

        def slots_at(slot: Expr) -> Slots:
            later = (k.cast(slot < table[level * _ROW + _FIRST_SLOT], "int32") for level in range(len(w.points) - 1))
            return self._row(table, k.held(sum(later)))[0]

        def write(slab: Expr, pixel: Expr, column: Expr, sums: list[Expr]) -> None:
            (n, head), done = k.divide(slab, w.heads), k.local("done", len(sums), out.dtype)
            for v, one in enumerate(sums):
                done[v] = one
            store(out, ((n * w.pixels + pixel) * w.heads + head) * w.channels + column, done, 0, len(sums))

        PointGather(self._sort, self._teams, self._slots, slots_at, scratch, grad, write).launch()

    def _write_table(self, shapes: Array, table: Array) -> None:
        """The last level, which is mostly the coarsest and so the slowest, gets the first slots."""
        w, per_warp = self._w, self._teams.per_warp
        with k.launch(1, LANES) as (_, thread), k.when(k.equal(thread, 0)):
            (extents, are_valid), first_bucket, first_slot = read_levels(w, shapes), 0, 0
            for level, (height, width, first_pixel) in reversed(list(enumerate(extents))):
                volume, points = k.held(height * width), w.queries * w.points[level]
                buckets = k.held(1 << _doublings(volume, points // POINTS_PER_BUCKET, 28))
                split_bits = _doublings(volume, points // POINTS_PER_SPLIT, per_warp.bit_length() - 1)
                row = [height, width, buckets, first_bucket, first_pixel, split_bits, first_slot, are_valid]
                for place, word in enumerate(row):
                    table[level * _ROW + place] = word
                first_bucket = k.held(first_bucket + volume * buckets)
                first_slot = k.held(first_slot + ((volume << split_bits) + (per_warp - 1) & -per_warp))

    def _row(self, table: Array, level: Expr) -> tuple[Slots, Expr]:
        """Also whether the levels are valid."""
        words = k.local("level", _ROW, "int32")
        move(words, 0, table, level * _ROW, _ROW)
        height, width, *others, split_bits, first_slot, are_valid = (k.held(words[at]) for at in range(_ROW))
        return Slots(Level((height, width), *others), split_bits, first_slot), are_valid > 0

    def _point(self, operands: Operands, table: Array, number: Expr) -> Point:
        w = self._w
        item, point = map(k.held, k.divide(number, w.all_points))
        n, query, head = k.unravel(item, [w.batch, w.queries, w.heads])
        slots, are_valid = self._row(table, k.held(level_of(w, point)))
        position, weight = read_point(w, operands, number, slots.level.size, are_valid)
        return Point(n * w.heads + head, slots.level, query * 5 + point, Record(item * w.channels, weight, position))


def _doublings(volume: Expr, limit: Expr, most: int) -> Expr:
    """How often `volume` can be doubled without passing `limit`, up to `most` times."""
    count = k.local("doublings", 1, "int32")
    count[0] = 0
    for bit in k.unrolled(most):
        count[0] += k.cast(volume <= k.cast(limit, "int32") >> bit + 1, "int32")
    return k.held(count[0])
