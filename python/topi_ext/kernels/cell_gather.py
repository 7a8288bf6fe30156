"""The image's gradient from sorted samples: each pixel adds up the cells round it, with the same bits every time."""

import math

from . import builder as k
from .builder import Array, Expr
from .cell_sort import IN_FLIGHT, CellSort, pixel_share
from .deferred_pixels import defer_pixel
from .memory import move
from .pixel_rows import Rows

_THREADS = 128
_RESIDENT = 7  # With no bound, the compiler saves registers by loading one record at a time.


class CellGather:
    def __init__(self, sort: CellSort, scratch: dict[str, Array], grads: Array, out: Rows) -> None:
        self.sort, self.sampling, self.out, self.size = sort, sort.sampling, out, sort.sampling.size
        self.scratch, self.starts = scratch, scratch["starts"]
        self.grads, self.width = grads, self.sampling.vector
        self.vectors = self.sampling.group_width // self.width

    def write(self, image: Expr, pixel: Expr, column: Expr, sums: Array) -> None:
        done = k.local("done", self.width, self.out.array.dtype)
        for v in k.unrolled(self.width):
            done[v] = sums[v]
        move(self.out.array, self.out.index(image * self.sampling.volume + pixel, column), done, 0, self.width)

    def walk(self, run: int) -> None:
        """A thread walks down `run` pixels, so that each pair of cells serves the pixels above and below it.

        Pixels beside an overfull pair are deferred to `DeferredPixels`.
        """
        sort, sampling, width = self.sort, self.sampling, self.width
        *depth, height, across = self.size
        grid = [sampling.images, sampling.groups, math.prod(depth), k.ceil_div(height, run), across, self.vectors]
        with k.launch(k.ceil_div(math.prod(grid), _THREADS), _THREADS, _RESIDENT) as (block, thread):
            n, group, z, stretch, x, vector = k.unravel(block * _THREADS + thread, grid)
            column = k.let(group * sampling.group_width + vector * width)
            step, top = k.let(sampling.column_step(column)), k.let(stretch * run)
            above, below = k.local("above", width, "float32"), k.local("below", width, "float32")
            skipped = k.local("skipped", 1, "int32")  # A bit for each line of cells, the latest lowest.
            below.clear()
            skipped.clear()
            for line in k.serial(k.let(k.select(n < sampling.images, k.minimum(run, height - top) + 1, 0))):
                y = k.let(top + line)
                for v in k.unrolled(width):
                    above[v] = below[v]
                    below[v] = 0
                skipped[0] = skipped[0] % 2 * 2
                for side in k.serial(2 if depth else 1):
                    cell = sort.cell(n, group, [z + side, y, x][-len(self.size) :])
                    first, end = k.let(self.starts[cell]), k.let(self.starts[cell + 2])
                    overfull = k.let(end - first > sort.capacity)
                    skipped[0] = skipped[0] | k.cast(overfull, "int32")
                    for turn in k.serial(k.let(k.select(overfull, 0, (end - first + IN_FLIGHT - 1) // IN_FLIGHT))):
                        for record, grads, at in sort.batch(
                            self.scratch, self.grads, first + turn * IN_FLIGHT, 1, end, step
                        ):
                            both = record.scale * pixel_share(record.position[-1], x)
                            both = k.let(both * pixel_share(record.position[0], z) if depth else both)
                            upper = k.let(both * (k.cast(y, "float32") - record.position[-2]))
                            lower = k.let(both - upper)
                            for v in k.unrolled(width):
                                grad = k.let(k.cast(grads[at + v], "float32"))
                                above[v] += upper * grad
                                below[v] += lower * grad
                with k.when(line > 0):
                    pixel = k.let((z * height + y - 1) * across + x)
                    self.write(n, pixel, column, above)
                    with k.when(k.all_of(skipped[0] > 0, k.equal(vector, 0))):
                        defer_pixel(sort, self.scratch, n, group, pixel)
