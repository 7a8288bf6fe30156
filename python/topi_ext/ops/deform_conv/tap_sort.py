"""Samples sorted by tap and by cell, whose records point to the output's gradient and not to columns."""

from typing import Any

from ...kernels import builder as k
from ...kernels.atomics import take
from ...kernels.builder import Array, Expr
from ...kernels.cell_sort import FIRST_CELL, CellSort, Located
from ...kernels.pixel_rows import Chunk
from ...runtime.workload import INT32_LIMIT
from .packing import Packing
from .tap_samples import TapSample, sampling


class TapSort(CellSort):
    """Each tap of an offset group has cells of its own. None counts as overfull."""

    def __init__(self, packing: Packing) -> None:
        w = packing.w
        by_tap = sampling(packing, w.batch)._replace(groups=w.offset_groups * w.taps, samples_per_group=packing.pixels)
        super().__init__(by_tap, w.deterministic)
        self._packing, self.capacity, self.chunk = packing, INT32_LIMIT // 2, Chunk(0, w.batch)
        self._first_claim = FIRST_CELL + self.counters
        self.counters += w.batch * by_tap.groups

    def tap_cell(self, image: Expr, group: Expr, tap: Expr, coordinates: list[Expr]) -> Expr:
        return self.cell(image, group * self._packing.w.taps + tap, coordinates)

    def locate(self, number: Expr, source: Any) -> Located:
        packing, (image, pixel, group, tap, record) = self._packing, source
        record = record._replace(row=(image * packing.pixels + pixel) * packing.filters.width)
        return super().locate(number, TapSample(image, pixel, group * packing.w.taps + tap, tap, record))

    def _claim(self, starts: Array, line: Expr, count: Expr) -> Expr:
        """Each tap of each image has its own room. With one counter, so many lines would wait for each other."""
        plane = k.divide(line, self.cells[2])[0]
        return plane * self._packing.pixels + take(starts, self._first_claim + plane, count)
