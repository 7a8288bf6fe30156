"""The input's gradient from sorted samples: each pixel adds up the cells round it, with the same bits every time."""

import itertools
import math
from collections.abc import Iterator

from tvm import tirx

from ...kernels import builder as k
from ...kernels.atomics import take
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_block
from ...kernels.memory import move
from ...kernels.pixel_rows import Rows
from ...kernels.resources import MULTIPROCESSORS
from ...kernels.warp import LANES
from .cell_sort import CROWDED_PIXELS, CellSort, Record

_IN_FLIGHT = 4
_THREADS, _CROWD_THREADS = 128, 256
_RESIDENT = 7  # With no bound, the compiler saves registers by loading one record at a time.


def _share(position: Expr, pixel: Expr) -> Expr:
    return 1.0 - tirx.abs(position - k.cast(pixel, "float32"))


class Gather:
    def __init__(self, sort: CellSort, scratch: dict[str, Array], out: Rows) -> None:
        self.sort, self.packing, self.out, self.size = sort, sort.packing, out, sort.packing.w.size
        self.starts, self.records, self.columns = scratch["starts"], scratch["records"], scratch["columns"]
        self.crowded = scratch["arrivals"]  # Free once the sort is done.
        self.width = self.packing.vector
        self.vectors = self.packing.group_width // self.width

    def _batch(self, first: Expr, step: int, end: Expr, column: Expr) -> Iterator[tuple[Record, Array, int]]:
        """Loads several records and their columns' gradients, which are zero past `end`."""
        indices = [first + i * step for i in range(_IN_FLIGHT)]
        found = [self.sort.read(self.records, k.minimum(index, end - 1)) for index in indices]
        grads = k.local("grads", _IN_FLIGHT * self.width, self.columns.dtype)
        for i, (index, record) in enumerate(zip(indices, found)):
            move(grads, i * self.width, self.columns, record.row + column, self.width, index < end)
        return ((record, grads, i * self.width) for i, record in enumerate(found))

    def _write(self, image: Expr, pixel: Expr, column: Expr, sums: Array) -> None:
        done = k.local("done", self.width, self.out.array.dtype)
        for v in k.unrolled(self.width):
            done[v] = sums[v]
        move(self.out.array, self.out.index(image * self.packing.volume + pixel, column), done, 0, self.width)

    def walk(self, run: int) -> None:
        """A thread walks down `run` pixels, so that each pair of cells serves the pixels above and below it.

        Pixels beside a crowded pair are only listed, for `crowds`.
        """
        sort, packing, width = self.sort, self.packing, self.width
        *depth, height, across = self.size
        grid = [sort.images, packing.w.offset_groups, math.prod(depth), k.ceil_div(height, run), across, self.vectors]
        with k.launch(k.ceil_div(math.prod(grid), _THREADS), _THREADS, _RESIDENT) as (block, thread):
            n, group, z, stretch, x, vector = k.unravel(block * _THREADS + thread, grid)
            column = k.let(group * packing.group_width + vector * width)
            step, top = k.let(packing.column_step(column)), k.let(stretch * run)
            above, below = k.local("above", width, "float32"), k.local("below", width, "float32")
            skipped = k.local("skipped", 1, "int32")  # A bit for each line of cells, the latest lowest.
            below.clear()
            skipped.clear()
            for line in k.serial(k.let(k.select(n < sort.images, k.minimum(run, height - top) + 1, 0))):
                y = k.let(top + line)
                for v in k.unrolled(width):
                    above[v] = below[v]
                    below[v] = 0
                skipped[0] = skipped[0] % 2 * 2
                for side in k.serial(2 if depth else 1):
                    cell = sort.cell(n, group, [z + side, y, x][-len(self.size) :])
                    first, end = k.let(self.starts[cell]), k.let(self.starts[cell + 2])
                    crowded = k.let(end - first > sort.crowd)
                    skipped[0] = skipped[0] | k.cast(crowded, "int32")
                    for turn in k.serial(k.let(k.select(crowded, 0, (end - first + _IN_FLIGHT - 1) // _IN_FLIGHT))):
                        for record, grads, at in self._batch(first + turn * _IN_FLIGHT, 1, end, step):
                            both = record.scale * _share(record.position[-1], x)
                            both = k.let(both * _share(record.position[0], z) if depth else both)
                            upper = k.let(both * (k.cast(y, "float32") - record.position[-2]))
                            lower = k.let(both - upper)
                            for v in k.unrolled(width):
                                grad = k.let(k.cast(grads[at + v], "float32"))
                                above[v] += upper * grad
                                below[v] += lower * grad
                with k.when(line > 0):
                    pixel = k.let((z * height + y - 1) * across + x)
                    self._write(n, pixel, column, above)
                    with k.when(k.all_of(skipped[0] > 0, k.equal(vector, 0))):
                        listed = (n * packing.w.offset_groups + group) * packing.volume + pixel
                        self.crowded[take(self.starts, CROWDED_PIXELS)] = listed

    def crowds(self) -> None:
        """A block takes a vector of a listed pixel, whose records are in no fixed order.

        It finds the largest term, then rounds each to a grid so fine that float64 only just adds them exactly.
        """
        sort, packing, width, w = self.sort, self.packing, self.width, self.packing.w
        blocks, terms = 2 * MULTIPROCESSORS, packing.pixels * w.taps
        if isinstance(terms, int):
            resolution = 2.0 ** (52 - terms.bit_length())
        else:
            resolution = k.cast(2.0**51, "float64") / k.cast(terms, "float64")
        with k.launch(blocks, _CROWD_THREADS, 2) as (block, thread):
            (stage,) = k.shared((width * _CROWD_THREADS // LANES, "float64"))
            items = k.let(self.starts[CROWDED_PIXELS] * self.vectors)
            for turn in k.serial(k.let(k.share_of(items, block, blocks))):
                entry, vector = k.unravel(turn * blocks + block, [1, self.vectors])
                n, group, *pixel = k.unravel(k.let(self.crowded[entry]), [sort.images, w.offset_groups, *self.size])
                column = k.let(group * packing.group_width + vector * width)
                largest, units = k.local("largest", width, "float32"), k.local("units", width, "float64")
                sums = k.local("sums", width, "float64")
                for v in k.unrolled(width):
                    largest[v] = 2.0**-126
                    sums[v] = 0
                for v, term in self._terms(n, group, pixel, column, thread):
                    size = k.let(tirx.abs(term))  # An infinity or a NaN needs no grid.
                    largest[v] = tirx.Select(k.all_of(size > largest[v], size <= 3.4e38), size, largest[v])
                across_block(largest, stage, thread, _CROWD_THREADS, tirx.max)
                for v in k.unrolled(width):
                    units[v] = k.cast(resolution, "float64") / k.cast(largest[v], "float64")
                for v, term in self._terms(n, group, pixel, column, thread):
                    sums[v] += tirx.nearbyint(k.cast(term, "float64") * units[v])
                across_block(sums, stage, thread, _CROWD_THREADS)
                with k.when(k.equal(thread, 0)):
                    for v in k.unrolled(width):
                        largest[v] = sums[v] / units[v]
                    self._write(n, k.dot(pixel, k.row_major(self.size)), column, largest)

    def _terms(
        self, n: Expr, group: Expr, pixel: list[Expr], column: Expr, thread: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """This thread's share of a pixel's terms, for each channel of a vector."""
        sides, stride = [2] * (len(pixel) - 1), _IN_FLIGHT * _CROWD_THREADS
        for line in k.serial(math.prod(sides)):
            beside = itertools.zip_longest(pixel, k.unravel(line, sides), fillvalue=0)
            cell = self.sort.cell(n, group, [at + side for at, side in beside])
            first, end = k.let(self.starts[cell] + thread), k.let(self.starts[cell + 2])
            for turn in k.serial(k.let((end - first + stride - 1) // stride)):
                for record, grads, at in self._batch(
                    first + turn * stride, _CROWD_THREADS, end, self.packing.column_step(column)
                ):
                    weight = k.let(math.prod(map(_share, record.position, pixel), start=record.scale))
                    for v in k.unrolled(self.width):
                        yield v, k.let(weight * k.cast(grads[at + v], "float32"))
