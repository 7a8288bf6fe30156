"""The image's gradient at the pixels that a gather defers: those beside an overfull cell of a `CellSort`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

from tvm import tirx

from . import builder as k
from .atomics import take
from .builder import Array, Expr
from .butterfly import across_block
from .cell_sort import DEFERRED_PIXELS, IN_FLIGHT, CellSort, pixel_share
from .resources import MULTIPROCESSORS
from .warp import LANES

THREADS = 256


def defer_pixel(sort: CellSort, scratch: dict[str, Array], image: Expr, group: Expr, pixel: Expr) -> None:
    listed = (image * sort.sampling.groups + group) * sort.sampling.volume + pixel
    scratch["members"][take(scratch["starts"], DEFERRED_PIXELS)] = listed


def sums_in_any_order(
    terms: Callable[[], Iterator[tuple[Expr, Expr]]], most: Expr, width: int, stage: Array, thread: Expr
) -> Array:
    """`width` sums over a block, of up to `most` terms each. `terms` gives this thread's, as (sum, term).

    It finds the largest term, then rounds each to a grid so fine that float64 only just adds them exactly.
    `stage` is shared memory, with a float64 for each sum and warp.
    """
    if isinstance(most, int):
        resolution = 2.0 ** (52 - most.bit_length())
    else:
        resolution = k.cast(2.0**51, "float64") / k.cast(most, "float64")
    largest, units = k.local("largest", width, "float32"), k.local("units", width, "float64")
    sums = k.local("sums", width, "float64")
    for v in k.unrolled(width):
        largest[v] = 2.0**-126
        sums[v] = 0
    for v, term in terms():
        size = k.let(tirx.abs(term))  # An infinity or a NaN needs no grid.
        largest[v] = tirx.Select(k.all_of(size > largest[v], size <= 3.4e38), size, largest[v])
    across_block(largest, stage, thread, THREADS, tirx.max)
    for v in k.unrolled(width):
        units[v] = k.cast(resolution, "float64") / k.cast(largest[v], "float64")
    for v, term in terms():
        sums[v] += tirx.nearbyint(k.cast(term, "float64") * units[v])
    across_block(sums, stage, thread, THREADS)
    for v in k.unrolled(width):
        largest[v] = sums[v] / units[v]
    return largest


class DeferredPixels:
    def __init__(
        self, sort: CellSort, scratch: dict[str, Array], grads: Array, write: Callable[[Expr, Expr, Expr, Array], None]
    ) -> None:
        """`write(image, pixel, column, sums)` stores a vector of the gradient."""
        self.sort, self.sampling, self.size = sort, sort.sampling, sort.sampling.size
        self.scratch, self.starts, self.write = scratch, scratch["starts"], write
        self.grads, self.width = grads, self.sampling.vector
        self.vectors = self.sampling.group_width // self.width

    def launch(self) -> None:
        """A block takes a vector of a listed pixel, whose records are in no fixed order."""
        sort, sampling, width = self.sort, self.sampling, self.width
        blocks, terms = 2 * MULTIPROCESSORS, sampling.samples_per_group
        if isinstance(terms, int) and terms <= sort.capacity:
            return
        with k.launch(blocks, THREADS, 2) as (block, thread):
            (stage,) = k.shared((width * THREADS // LANES, "float64"))
            items = k.let(self.starts[DEFERRED_PIXELS] * self.vectors)
            for turn in k.serial(k.let(k.share_of(items, block, blocks))):
                entry, vector = k.unravel(turn * blocks + block, [1, self.vectors])
                n, group, *pixel = k.unravel(
                    k.let(self.scratch["members"][entry]), [sampling.images, sampling.groups, *self.size]
                )
                column = k.let(group * sampling.group_width + vector * width)
                own_terms = functools.partial(self._terms, n, group, pixel, column, thread)
                sums = sums_in_any_order(own_terms, terms, width, stage, thread)
                with k.when(k.equal(thread, 0)):
                    self.write(n, k.dot(pixel, k.row_major(self.size)), column, sums)

    def _terms(
        self, n: Expr, group: Expr, pixel: list[Expr], column: Expr, thread: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """This thread's share of a pixel's terms, for each channel of a vector."""
        sides, stride = [2] * (len(pixel) - 1), IN_FLIGHT * THREADS
        for line in k.serial(math.prod(sides)):
            beside = itertools.zip_longest(pixel, k.unravel(line, sides), fillvalue=0)
            cell = self.sort.cell(n, group, [at + side for at, side in beside])
            first, end = k.let(self.starts[cell] + thread), k.let(self.starts[cell + 2])
            for turn in k.serial(k.let((end - first + stride - 1) // stride)):
                for record, grads, at in self.sort.batch(
                    self.scratch, self.grads, first + turn * stride, THREADS, end, self.sampling.column_step(column)
                ):
                    weight = k.let(math.prod(map(pixel_share, record.position, pixel), start=record.scale))
                    for v in k.unrolled(self.width):
                        yield v, k.let(weight * k.cast(grads[at + v], "float32"))
