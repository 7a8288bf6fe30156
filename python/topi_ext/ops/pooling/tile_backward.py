"""A tile of a pooling's gradient: each pixel sums, in registers, over the windows that hold it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.pairs import PAIRED_LABELS, add_where_equal
from ...kernels.registers import cleared
from .tiling import Tiling
from .workload import PLACE


class _Windows(NamedTuple):
    """One row of windows. `terms` are their gradients as [column, channel]."""

    terms: Array
    winners: Array | None  # Those of the whole plane, as `load_planes` gives them.
    height: Expr


class Backward(Tiling):
    def emit(self, grad: Array, *others: Array) -> None:
        *indices, result = others
        self.kernel = [axis.taps for axis in self.axes]
        for _ in self.each_thread():
            self.sums = cleared("sums", math.prod(self.tile) * self.channels, "float32")
            starts = [start + found[0] for start, found in zip(self.source_origin, self.sources)]
            shares = [] if indices else [self.shares(axis, starts[axis], self.spans[axis]) for axis in range(3)]
            for depth in k.unrolled(self.spans[0]):
                # A branch around absent windows saves their work, and keeps the compiler from delaying the loads.
                with k.when(not self.skips_rows or self.source_exists(0, depth)):
                    self._add_plane(self.load_planes([grad, *indices], depth), depth, shares)
            self.store(result, self._fill)

    def _fill(self, row: Array, number: Expr, _: list[Expr]) -> None:
        for i in k.unrolled(self.row_elements):
            row[i] = self.sums[number * self.row_elements + i]

    def _add_plane(self, planes: list[Array], depth: Expr, shares: list[Array]) -> None:
        for height in k.unrolled(self.spans[1]):
            with k.when(not self.skips_rows or self.source_exists(1, height)):
                terms = k.local("terms", self.spans[2] * self.channels, "float32")
                for i in k.unrolled(terms.size):
                    terms[i] = planes[0][self._in_plane(planes[0], height, i)]
                    if shares:
                        terms[i] *= shares[0][depth] * shares[1][height] * shares[2][i // self.channels]
                windows = _Windows(terms, None if shares else planes[1], height)
                for plane_tap, plane in self._pixels_of(0, depth):
                    for row_tap, row in self._pixels_of(1, height):
                        for tap in range(self.kernel[2]):  # Not a loop of TVM's, which misdivides its negative.
                            self._add_tap(windows, [plane_tap, row_tap, tap], [plane, row])

    def _in_plane(self, plane: Array, height: Expr, element: Expr) -> Expr:
        row = self.source_row(plane.dtype)
        return height * row.size + row.index(self.sources[2][0] + element // self.channels, element % self.channels)

    def _pixels_of(self, number: int, source: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The taps of a window that fall in the tile along an axis, each with its pixel."""
        axis = self.axes[number]
        for tap in k.unrolled(axis.taps):
            pixel = axis.pixel(self.sources[number][0] + source, tap)
            with k.when(k.within(pixel, self.tile[number])):
                yield tap, pixel

    def _add_tap(self, windows: _Windows, taps: list[Expr], row: list[Expr]) -> None:
        """Adds to one row of the tile what the windows give it through one of their places."""
        axis, (terms, winners, height) = self.axes[2], windows
        window = k.ceil_div(-axis.pixel(0, taps[2]), axis.stride)  # The first whose tap falls in the tile.
        first, count = (window - self.sources[2][0]) * self.channels, self.source_steps[2] * self.channels
        place = k.dot(taps, k.row_major(self.kernel))

        def pixel(i: Expr) -> list[Expr]:
            return [*row, axis.pixel(window + i // self.channels, taps[2])]

        def target(i: Expr) -> Expr:
            return k.dot([*pixel(i), i % self.channels], k.row_major([*self.tile, self.channels]))

        pairs = count // 2 * (self.w.index == PLACE and math.prod(self.kernel) <= PAIRED_LABELS)
        for n in k.unrolled(pairs):
            assert winners
            both = [2 * n, 2 * n + 1]
            places = [self._in_plane(winners, height, first + i) for i in both]
            add_where_equal(self.sums, [*map(target, both)], [terms[first + i] for i in both], winners, places, place)
        for n in k.unrolled(count - 2 * pairs):
            i = 2 * pairs + n
            wanted = place if self.w.index == PLACE else self._number(pixel(i))
            with k.when(winners is None or k.equal(winners[self._in_plane(winners, height, first + i)], wanted)):
                self.sums[target(i)] += terms[first + i]

    def _number(self, pixel: list[Expr]) -> Expr:
        """PyTorch's index of a pixel of the tile."""
        return k.dot([start + at for start, at in zip(self.origin, pixel)], k.row_major(self.result.size))
