"""A tile of a pooling, reduced in registers along one axis after another.

Width comes first and depth last, so that a tie goes to the first pixel in row-major order.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.pairs import Words
from .compute import pixel_number
from .tiling import Tiling
from .workload import MAX, PLACE


class _Partial(NamedTuple):
    """Words of values that are reduced along some axes, and for a maximum the winners' places along those."""

    values: Array
    places: Array | None


class Forward(Tiling):
    def emit(self, data: Array, result: Array, index: Array | None = None) -> None:
        self.is_max = self.w.mode == MAX
        self.words = Words(self.w.dtype if self.is_max else "float32")
        self.row_words = self.row_elements // self.words.lanes
        for _ in self.each_thread():
            done = self._reduce(data)
            self.store(result, self._maxima(done) if self.is_max else self._means(done))
            if index is not None:
                self.store(index, self._winners(done))
                self._rename_nans(data, index, done.values)

    def _partial(self, words: int) -> _Partial:
        places = k.local("places", words, "uint32") if self.w.index else None
        return _Partial(k.local("partial", words, self.words.word), places)

    def _reduce(self, data: Array) -> _Partial:
        plane_words = self.tile[1] * self.row_words
        planes, done = self._partial(self.spans[0] * plane_words), self._partial(self.tile[0] * plane_words)
        for depth in k.unrolled(self.spans[0]):
            (plane,) = self.load_planes([data], depth, -math.inf if self.is_max else 0.0)
            self._reduce_axis(1, self._reduce_width(plane), self.row_words, planes, depth * plane_words)
        self._reduce_axis(0, planes, plane_words, done, 0)
        return done

    def _reduce_width(self, plane: Array) -> _Partial:
        axis, row, lanes = self.axes[2], self.source_row(plane.dtype), self.words.lanes
        rows = self._partial(self.spans[1] * self.row_words)
        for height in k.unrolled(self.spans[1]):
            for word in k.unrolled(self.row_words):
                numbers = [word * lanes + lane for lane in range(lanes)]
                elements = [(number // self.channels, number % self.channels) for number in numbers]
                first = self.words.labels(*(self._first_tap(2, column) for column, _ in elements))
                for tap, is_first in _taps(axis.taps):
                    at = [height * row.size + row.index(axis.pixel(column, tap), c) for column, c in elements]
                    value = k.cast(self.words.read(plane, *at), self.words.word)
                    place = first if is_first else self.words.labels(tap)
                    self._combine(rows, height * self.row_words + word, value, place, is_first)
        return rows

    def _reduce_axis(self, number: int, source: _Partial, words: int, to: _Partial, start: Expr) -> None:
        """`source` has so many `words` for each of its pixels along the axis."""
        axis, places_a_tap = self.axes[number], math.prod(later.taps for later in self.axes[number + 1 :])
        for window in k.unrolled(self.tile[number]):
            for word in k.unrolled(words):
                for tap, is_first in _taps(axis.taps):
                    at = (axis.pixel(window, tap) + axis.before) * words + word
                    own = self.words.labels((self._first_tap(number, window) if is_first else tap) * places_a_tap)
                    place = source.places and source.places[at] + own
                    self._combine(to, start + window * words + word, source.values[at], place, is_first)

    def _first_tap(self, number: int, window: Expr) -> Expr:
        """It wins if all values are -inf. Only the first few windows of a tile can begin in the padding."""
        axis = self.axes[number]
        if not axis.before:
            return 0
        return k.select(window * axis.stride < axis.before, axis.first_tap(self.origin[number] + window), 0)

    def _combine(self, into: _Partial, at: Expr, value: Expr, place: Expr, is_first: bool) -> None:
        (values, places), value = into, k.held(value)
        if places:
            places[at] = place if is_first else self.words.label_of_larger(values[at], value, places[at], place)
        values[at] = value if is_first else self.words.larger(values[at], value) if self.is_max else values[at] + value

    def _maxima(self, done: _Partial) -> Callable[..., None]:
        def fill(row: Array, number: Expr, _: list[Expr]) -> None:
            for word in k.unrolled(self.row_words):
                move(row, word * self.words.lanes, done.values, number * self.row_words + word, self.words.lanes)

        return fill

    def _means(self, done: _Partial) -> Callable[..., None]:
        deep, high, wide = (self.shares(axis, self.origin[axis], self.tile[axis]) for axis in range(3))

        def fill(row: Array, number: Expr, _: list[Expr]) -> None:
            share = deep[number // self.tile[1]] * high[number % self.tile[1]]
            for i in k.unrolled(self.row_elements):
                row[i] = done.values[number * self.row_elements + i] * (share * wide[i // self.channels])

        return fill

    def _winners(self, done: _Partial) -> Callable[..., None]:
        def fill(row: Array, number: Expr, at: list[Expr]) -> None:
            assert done.places
            for i in k.unrolled(self.row_elements):
                place = k.held(self.words.label(done.places, number * self.row_words, i))
                row[i] = self._index([*at, self.origin[2] + i // self.channels], place)

        return fill

    def _index(self, windows: list[Expr], place: Expr) -> Expr:
        return place if self.w.index == PLACE else pixel_number(self.w, windows[-len(self.w.size) :], place, "int32")

    def _rename_nans(self, data: Array, index: Array, maxima: Array) -> None:
        """A window's last NaN wins it. That is rare, so a slow search mends the index afterwards."""
        top, lanes = k.local("top", 1, maxima.dtype), k.local("lanes", self.words.lanes, data.dtype)
        top[0] = maxima[0]
        for i in k.unrolled(maxima.size - 1):
            top[0] = self.words.larger(top[0], maxima[i + 1])
        move(lanes, 0, top, 0, lanes.size)
        with k.when(k.any_of(*(tirx.isnan(k.cast(lanes[i], "float32")) for i in range(lanes.size)))):
            kernel = [axis.taps for axis in self.axes]
            for item in k.serial(math.prod(self.tile) * self.channels * math.prod(kernel)):
                *own, channel, place = k.unravel(item, [*self.tile, self.channels, math.prod(kernel)])
                windows = [k.held(start + n) for start, n in zip(self.origin, own)]
                taps = k.unravel(place, kernel)
                pixels = [k.held(axis.pixel(*at)) for axis, *at in zip(self.axes, windows, taps)]
                image = [self.image, self.channel + channel]
                with k.when(k.all_of(*map(k.within, [*windows, *pixels], [*self.result.size, *self.source.size]))):
                    value = k.held(k.cast(data[data.offset([*image, *pixels], self.source.strides)], "float32"))
                    with k.when(tirx.isnan(value)):
                        index[index.offset([*image, *windows], self.result.strides)] = self._index(windows, place)


def _taps(count: int) -> Iterator[tuple[Expr, bool]]:
    """Each tap, and whether it is the first."""
    yield 0, True
    for tap in k.unrolled(count - 1):
        yield tap + 1, False
