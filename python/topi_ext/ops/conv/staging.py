"""What the tensor-core templates share: bundles of groups, cells of pixels, and their tiles in shared memory.

A cell is a small tile of result pixels. The columns of one `mma` are the same pixel of eight cells, so a tap is
only an offset in shared memory, and a fragment serves every tap that reads it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm.target import Target

from ...autotvm.space import InstantiationError, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import Image, RegisterRow
from ...kernels.memory import VECTOR_BYTES, copy_async, move, vector_width
from ...kernels.tensor_core import TILE_ROWS, why_not_tensor_cores
from ...runtime.lengths import typical
from ...runtime.workload import itemsize
from ..outlet import Outlet
from .geometry import Axis, Gather
from .result_store import RowStore

_BANK_GROUPS = 8  # Of 16 bytes each.


def up_to(most: int, *choices: int) -> list[int]:
    """The choices that are less than twice too large."""
    return [choice for choice in choices if choice < 2 * most]


class Bundles:
    """Narrow groups side by side, as one block-diagonal product that fills a tensor core's tile."""

    def __init__(self, gather: Gather, target: Target) -> None:
        if reason := why_not_tensor_cores(gather.dtype, True, target):
            raise InstantiationError(reason)
        require(gather.source_width * gather.result_width >= 4, "would multiply mostly zeros in such narrow groups")
        self.merged = max(1, min(gather.groups, TILE_ROWS // max(gather.source_width, gather.result_width)))
        self.count = k.ceil_div(gather.groups, self.merged)
        self.source_width, self.result_width = (
            self.merged * gather.source_width,
            self.merged * gather.result_width,
        )
        self._gather = gather

    def weight(self, bundle: Expr, source: Expr, result: Expr) -> tuple[Expr, Expr, Expr]:
        """For two channels of a bundle: whether a weight joins them, and the arguments of `weight_index`."""
        gather = self._gather
        channel = bundle * self.result_width + result
        same_group = k.equal(source // gather.source_width, result // gather.result_width)
        exists = k.all_of(same_group, result < self.result_width, channel < gather.result.channels)
        return exists, source % gather.source_width, channel


class Reach(NamedTuple):
    """Along one axis, what a block's cells read: each starts `step` after the last, and reads `span` from `low`."""

    cells: int
    step: int
    low: int
    span: int

    @property
    def length(self) -> int:
        return (self.cells - 1) * self.step + self.span


class Run(NamedTuple):
    """A lane's neighbouring channels. They start at multiples of `length` and `step`; `left` may cut them short."""

    first: Expr
    length: int
    step: int
    left: Expr | None


class Cells:
    """A block's cells along the batch and the three spatial axes."""

    def __init__(self, gather: Gather, tile: Sequence[int], count: int) -> None:
        self._result, batch = gather.result, gather.result.batch
        self.axes, self.tile = (Axis(batch, batch, 1, 1, 1, 0, 1), *gather.axes), (1, *tile)
        self.counts = _arrange(typical(self.axes), self.tile, count, gather.source.channels_last)
        self.blocks = [k.ceil_div(axis.tiles(n), cells) for axis, n, cells in zip(self.axes, self.tile, self.counts)]
        covered = math.prod(self.blocks) * count * math.prod(tile)
        self.use = typical(batch * math.prod(gather.result.size)) / typical(covered)

    def source_reach(self) -> list[Reach]:
        return _reach(self.axes, self.tile, self.counts)

    def result_reach(self) -> list[Reach]:
        return [Reach(cells, n, 0, n) for cells, n in zip(self.counts, self.tile)]

    def _origin(self, place: Sequence[Expr], cell: Expr) -> list[Expr]:
        axes = zip(place, self.counts, k.unravel(cell, self.counts), self.tile)
        return [self._result.let((block * count + at) * tile) for block, count, at, tile in axes]

    def existing(self, place: Sequence[Expr], cell: Expr) -> list[Expr]:
        """Whether each pixel of a cell exists, in row-major order."""
        lengths = self._result.batch, *self._result.size
        axes = zip(self._origin(place, cell), lengths, self.counts, self.tile)
        inside = [[k.any_of(n % (cells * tile) == 0, at + j < n) for j in range(tile)] for at, n, cells, tile in axes]
        return list(itertools.starmap(k.all_of, itertools.product(*inside)))

    def store(self, outlet: Outlet, place: Sequence[Expr], cell: Expr, run: Run, value: Callable[..., Expr]) -> None:
        """Writes `value(*pixel, channel in the run)` for what exists of one cell of the block at `place`."""
        image, (_, depth, height, width) = self._result._replace(dtype=outlet.result.dtype), self.tile
        row = RegisterRow(
            image, range(width), k.steps(self.blocks[3] * self.counts[3] * width, width), run.length, run.step
        )
        n, d, h, origin = self._origin(place, cell)
        rows = RowStore(outlet, row, run.first, run.left)
        for jd in k.unrolled(depth):
            for jh in k.unrolled(height):
                with k.when(k.all_of(n < image.batch, d + jd < image.size[0], h + jh < image.size[1])):
                    rows.write(n, [d + jd, h + jh, origin], functools.partial(value, jd, jh))


def _reach(axes: Sequence[Axis], tile: Sequence[int], counts: Sequence[int]) -> list[Reach]:
    return [Reach(cells, axis.step(n), axis.offsets(n)[0], axis.span(n)) for axis, n, cells in zip(axes, tile, counts)]


@functools.lru_cache(16384)
def _arrange(axes: tuple[Axis, ...], tile: tuple[int, ...], count: int, channels_last: bool) -> tuple[int, ...]:
    """The split of `count` cells among the axes that stages and computes the least in all."""
    row_overhead = 1 if channels_last else 24  # Short rows waste sectors where pixels lie side by side.

    def cost(counts: tuple[int, ...]) -> float:
        *leading, across = (reach.length for reach in _reach(axes, tile, counts))
        blocks = math.prod(k.ceil_div(axis.tiles(n), cells) for axis, n, cells in zip(axes, tile, counts))
        return blocks * (math.prod(leading) * (across + row_overhead) + count * math.prod(tile))

    return min(_factorings(count, len(axes)), key=cost)


def _factorings(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (count,)
        return
    for factor in range(1, count + 1):
        if count % factor == 0:
            yield from ((factor, *rest) for rest in _factorings(count // factor, parts - 1))


class Stage:
    """A block's part of an image in shared memory, as planes of 16-byte chunks: one chunk of channels a pixel.

    Within a row, the same pixel of neighbouring cells lies side by side. Rows are skewed so that any eight cells
    in a run fall in different banks.
    """

    bytes_in_flight = 128  # What a thread loads before it starts to transpose.

    def __init__(
        self, image: Image, reach: Sequence[Reach], width: int, channels: int, odd_planes: bool = False
    ) -> None:
        """Holds `channels` channels of a bundle, which is `width` channels wide."""
        self.image, self.width = image, width
        self.chunk = VECTOR_BYTES // itemsize(image.dtype)
        self.planes = channels // self.chunk
        self._whole_chunks = width % self.chunk == 0 and image.channels % self.chunk == 0
        self.is_async = image.channels_last and self._whole_chunks
        across = reach[-1]
        self.run = 1 if image.channels_last else vector_width(image.dtype, across.step, image.size[-1])
        low = across.low // self.run * self.run
        across = across._replace(low=low, span=k.round_up(across.low + across.span, self.run) - low)
        self.reach = [*reach[:-1], across]
        self._columns = across.cells + (across.span - 1) // across.step
        self._row = min(across.step, across.span) * self._columns
        self._pitches: list[tuple[int, int]] = []  # For each leading axis: a row's pitch, and a cell's skew.
        pitch, inner_cells = self._row, across.cells
        for axis in reversed(reach[:-1]):
            skew = (inner_cells - axis.step * pitch) % _BANK_GROUPS if axis.cells > 1 else 0
            self._pitches.insert(0, (pitch, skew))
            pitch, inner_cells = (
                axis.length * pitch + (axis.length - 1) // axis.step * skew,
                inner_cells * axis.cells,
            )
        wanted = 1 if odd_planes else max(1, _BANK_GROUPS // self.planes)
        self.plane_pitch = pitch + (wanted - pitch) % _BANK_GROUPS
        self.size = self.planes * self.plane_pitch * self.chunk
        self._rows = [axis.length for axis in reach[:-1]]

    def cell(self, cell: Expr, plane: Expr) -> Expr:
        """The element index of a cell's origin."""
        *leading, across = k.unravel(cell, [axis.cells for axis in self.reach])
        pitches = [axis.step * pitch + skew for axis, (pitch, skew) in zip(self.reach, self._pitches)]
        return (plane * self.plane_pitch + k.dot(leading, pitches) + across) * self.chunk

    def offset_of_planes(self, planes: Expr) -> Expr:
        return planes * self.plane_pitch * self.chunk

    def offset(self, offsets: Sequence[Expr]) -> Expr:
        """What a pixel's offset along the three spatial axes adds to a cell's index."""
        *rows, column = (at - axis.low for at, axis in zip([0, *offsets], self.reach))
        step = self.reach[-1].step
        return (self._row_start(rows) + column % step * self._columns + column // step) * self.chunk

    def _row_start(self, rows: Sequence[Expr]) -> Expr:
        axes = zip(rows, self.reach, self._pitches)
        return sum(row * pitch + (row // axis.step * skew if skew else 0) for row, axis, (pitch, skew) in axes)

    def fill(
        self,
        tile: Array,
        start: Expr,
        array: Array,
        place: Sequence[Expr],
        first: tuple[Expr, Expr],
        team: tuple[Expr, int],
        shift: Expr = 0,
    ) -> None:
        """Stages the block at `place`, moved along its rows by `shift`, from `first` (bundle, channel in it).

        `team` is (thread, threads).
        """
        *leading, across = (at * axis.cells * axis.step + axis.low for at, axis in zip(place, self.reach))
        corner = [self.image.let(at) for at in (*leading, across + shift)]
        (self._copy if self.is_async else self._transpose)(tile, start, array, corner, first, *team)

    def _locate(
        self, array: Array, corner: Sequence[Expr], first: tuple[Expr, Expr], plane: Expr, pixel: Sequence[Expr]
    ) -> tuple[Expr, list[Expr], Expr]:
        """A chunk's index in the image, whether it is inside along each axis, and the channels left from it."""
        member = first[1] + plane * self.chunk
        channel = first[0] * self.width + member
        image, *at = (base + offset for base, offset in zip(corner, pixel))
        inside = [image < self.image.batch, *(k.within(*pair) for pair in zip(at, self.image.size))]
        left = k.minimum(self.width - member, self.image.channels - channel)
        return array.offset([image, channel, *at], self.image.strides), inside, left

    def _copy(
        self,
        tile: Array,
        start: Expr,
        array: Array,
        corner: list[Expr],
        first: tuple[Expr, Expr],
        thread: Expr,
        threads: int,
    ) -> None:
        """A thread copies the same chunk of every row, so that it works out few addresses."""
        across, (*outer, lines) = self.reach[-1], self._rows
        lengths = [*outer, self._row // self._columns, self._columns, self.planes]
        for item in k.shared_out(math.prod(lengths), thread, threads):
            *rows, phase, cell, plane = k.unravel(item, lengths)
            column = cell * across.step + phase
            index, (image, depth, _, width), left = self._locate(array, corner, first, plane, [*rows, 0, column])
            index, valid = map(self.image.let, (index, k.all_of(image, depth, width, left > 0, column < across.length)))
            chunk = k.let(plane * self.plane_pitch + self._row_start([*rows, 0]) + phase * self._columns + cell)
            for line in (k.unrolled if lines <= 20 else k.serial)(lines):
                to = start + (chunk + self._row_start([0, 0, line])) * self.chunk
                inside = k.all_of(valid, k.within(corner[2] + line, self.image.size[1]))
                copy_async(tile, to, array, index + array.offset([line], [self.image.strides[3]]), self.chunk, inside)

    def _transpose(
        self,
        tile: Array,
        start: Expr,
        array: Array,
        corner: list[Expr],
        first: tuple[Expr, Expr],
        thread: Expr,
        threads: int,
    ) -> None:
        """A thread reads a run of pixels from each channel of a chunk, and writes a chunk for each pixel."""
        across, per_item = self.reach[-1], self.chunk * self.run
        runs = self._row // self._columns // self.run  # In one cell's step.
        lengths = [self.planes, *self._rows, self._columns, runs]
        turns = k.ceil_div(math.prod(lengths), threads)
        batch = k.ceil_div(turns, k.ceil_div(turns, min(4, self.bytes_in_flight // (self.run * VECTOR_BYTES))))
        for turn in k.serial(k.ceil_div(turns, batch)):
            raw, targets = k.local("raw", batch * per_item, tile.dtype), k.local("targets", batch, "int32")
            for i in k.unrolled(batch):
                plane, *rows, cell, run = k.unravel((turn * batch + i) * threads + thread, lengths)
                column = cell * across.step + run * self.run
                index, inside, left = self._locate(array, corner, first, plane, [*rows, column])
                wanted = self.image.let(k.all_of(plane < self.planes, *inside, left > 0, column < across.length))
                targets[i] = plane * self.plane_pitch + self._row_start(rows) + run * self.run * self._columns + cell
                for c in k.unrolled(self.chunk):
                    valid = k.all_of(wanted, k.any_of(self._whole_chunks, c < left))
                    at = index + array.offset([c], [self.image.strides[1]])
                    move(raw, i * per_item + c * self.run, array, at, self.run, valid)
            for i in k.unrolled(batch):
                with k.when(targets[i] < self.planes * self.plane_pitch):
                    for pixel in k.unrolled(self.run):
                        chunk = k.local("chunk", self.chunk, tile.dtype)
                        for c in k.unrolled(self.chunk):
                            chunk[c] = raw[i * per_item + c * self.run + pixel]
                        move(
                            tile,
                            start + (targets[i] + pixel * self._columns) * self.chunk,
                            chunk,
                            0,
                            self.chunk,
                        )
