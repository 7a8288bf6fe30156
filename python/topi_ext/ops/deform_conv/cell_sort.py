"""A counting sort of a chunk's samples by the cell between pixels in which they lie."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels import warp
from ...kernels.atomics import clear, take
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.pixel_rows import Chunk
from ...kernels.registers import cleared, held
from ...runtime.lengths import typical
from ...runtime.workload import CHANNELS_FIRST, TensorSpec
from .motion import Motion
from .packing import Packing
from .sample import counts

_THREADS = 256
IN_FLIGHT = 4
# Counters at the start of `starts`.
_PLACED, CROWDED_PIXELS, _FIRST_CELL = 0, 1, 4


class Record(NamedTuple):
    """A sample, as the gather needs it."""

    row: Expr  # Where its columns start.
    scale: Expr
    position: list[Expr]


def share(position: Expr, pixel: Expr) -> Expr:
    """What a pixel beside a record's cell gets of it, along one axis."""
    return 1.0 - tirx.abs(position - k.cast(pixel, "float32"))


class Found(NamedTuple):
    """A sample of the chunk. Its cell means something only if it is among the `sorted` ones."""

    number: Expr
    image: Expr
    pixel: Expr
    group: Expr
    tap: Expr
    sorted: Expr
    cell: Expr
    record: Record


class CellSort:
    """Cell c along an axis holds the positions from c - 1 up to c, so pixel p is touched by cells p and p + 1.

    A line of cells is contiguous among the records, and ends with an empty cell. Lines come in any order.
    If `ranked`, the records of a cell are in a fixed order, unless it holds more than `crowd`.
    """

    def __init__(self, packing: Packing, images: Expr, ranked: bool = True) -> None:
        self.packing, self.images, self.ranked, w = packing, images, ranked, packing.w
        self.cells = [images, w.offset_groups, *(length + 1 for length in w.size[:-1]), w.size[-1] + 2]
        self.samples = images * w.offset_groups * packing.pixels * w.taps
        self.words = k.round_up(2 + len(w.size), 4)
        self.crowd = max(256, 8 * typical(k.ceil_div(packing.pixels * w.taps, packing.volume)))

    @property
    def scratch(self) -> list[TensorSpec]:
        cells = math.prod(self.cells)
        return [
            TensorSpec("starts", (k.round_up(_FIRST_CELL + cells, 4),), "int32"),
            TensorSpec("ranks", (self.samples,), "int32"),  # Each sample's place among its cell's records.
            TensorSpec("members", (k.maximum(self.samples * int(self.ranked), cells),), "int32"),  # Later, of pixels.
            TensorSpec("records", (self.samples, self.words), "float32"),
        ]

    def cell(self, image: Expr, group: Expr, coordinates: list[Expr]) -> Expr:
        """Its index in `starts`."""
        return k.let(_FIRST_CELL + k.dot([image, group, *coordinates], k.row_major(self.cells)))

    def batch(
        self, scratch: dict[str, Array], first: Expr, step: int, end: Expr, column: Expr
    ) -> Iterator[tuple[Record, Array, int]]:
        """Loads `IN_FLIGHT` records, and a vector of their columns' gradients, which are zero past `end`."""
        indices, columns, width = [first + i * step for i in range(IN_FLIGHT)], scratch["columns"], self.packing.vector
        found = [self._read(scratch["records"], k.minimum(index, end - 1)) for index in indices]
        grads = k.local("grads", IN_FLIGHT * width, columns.dtype)
        for i, (index, record) in enumerate(zip(indices, found)):
            move(grads, i * width, columns, record.row + column, width, index < end)
        return ((record, grads, i * width) for i, record in enumerate(found))

    def _read(self, records: Array, index: Expr) -> Record:
        words = cleared("record", self.words, "float32")
        move(words, 0, records, index * self.words, self.words)
        return self.record(words)

    def record(self, words: Array) -> Record:
        position = [words[2 + axis] for axis in range(len(self.packing.w.size))]
        return Record(tirx.reinterpret("int32", words[0]), words[1], position)

    def run(
        self,
        chunk: Chunk,
        motion: Motion,
        scratch: dict[str, Array],
        first: Callable[[], object],
        last: Callable[[], object],
    ) -> None:
        """`first` and `last` launch other work, to run beside the first and the last of the sort's kernels."""
        starts, ranks, members, records = (scratch[spec.name] for spec in self.scratch)
        with k.side_by_side():
            clear(starts)
            first()
        for found in self._each_sorted(chunk, motion):
            ranks[found.number] = take(starts, found.cell)
        self._counts_to_starts(starts)
        if self.ranked:
            for found in self._each_sorted(chunk, motion):
                members[starts[found.cell] + ranks[found.number]] = found.number
        with k.side_by_side():
            self._place(chunk, motion, starts, ranks, members, records)
            last()

    def _place(self, chunk: Chunk, motion: Motion, starts: Array, ranks: Array, members: Array, records: Array) -> None:
        for found in self._each_sorted(chunk, motion):
            first, rank = k.let(starts[found.cell]), k.let(ranks[found.number])
            if self.ranked:
                rank = ranks[found.number] = self._rank(found, members, first, starts[found.cell + 1], rank)
            words, (row, scale, position) = k.local("record", self.words, "float32"), found.record
            for i, word in enumerate([tirx.reinterpret("float32", row), scale, *position, 0, 0, 0][: self.words]):
                words[i] = word
            move(records, (first + rank) * self.words, words, 0, self.words)

    def _rank(self, found: Found, members: Array, first: Expr, end: Expr, arrival: Expr) -> Expr:
        count, rank = k.let(end - first), k.local("rank", 1, "int32")
        rank[0] = k.select(count > self.crowd, arrival, 0)
        for turn in k.serial(k.let(k.select(count > self.crowd, 0, (count + 3) // 4))):
            for i in k.unrolled(4):
                other = k.select(turn * 4 + i < count, members[first + turn * 4 + i], found.number)
                rank[0] += k.cast(other < found.number, "int32")
        return rank[0]

    def each_sample(self, chunk: Chunk, motion: Motion) -> Iterator[Found]:
        """A kernel with a thread for each sample, in the order of the offsets in memory."""
        packing, w = self.packing, self.packing.w
        with k.launch(k.ceil_div(self.samples, _THREADS), _THREADS) as (block, thread):
            number = k.let(block * _THREADS + thread)
            with k.when(number < self.samples):
                if w.layout == CHANNELS_FIRST:
                    n, group, tap, flat = k.unravel(number, [chunk.count, w.offset_groups, w.taps, packing.pixels])
                else:
                    n, flat, group, tap = k.unravel(number, [chunk.count, packing.pixels, w.offset_groups, w.taps])
                position, scale = motion.read(chunk.first + n, flat, group, tap)
                near = held(counts(w.size, position, with_edge=True))
                cell = [k.cast(tirx.floor(k.select(near, at, 0.0)), "int32") + 1 for at in position]
                record = Record(packing.column_row(n * packing.pixels + flat, tap), scale, position)
                yield Found(number, n, flat, group, tap, near, self.cell(n, group, cell), record)

    def _each_sorted(self, chunk: Chunk, motion: Motion) -> Iterator[Found]:
        for found in self.each_sample(chunk, motion):
            with k.when(found.sorted):
                yield found

    def _counts_to_starts(self, starts: Array) -> None:
        """A warp takes a line of cells, and claims room for its records."""
        lines, length = math.prod(self.cells[:-1]), self.cells[-1]
        own, warps = k.ceil_div(length, warp.LANES), _THREADS // warp.LANES
        loop = k.unrolled if isinstance(own, int) and own <= 16 else k.serial
        with k.launch(k.ceil_div(lines, warps), _THREADS) as (block, thread):
            line, lane = k.unravel(block * _THREADS + thread, [lines, warp.LANES])
            first, running = k.let(_FIRST_CELL + line * length + lane * own), k.local("running", 2, "int32")
            with k.when(line < lines):
                running.clear()
                for i in loop(own):
                    running[0] += k.select(lane * own + i < length, starts[first + i], 0)
                through = warp.running_sum(k.let(running[0]), lane)
                with k.when(k.equal(lane, warp.LANES - 1)):
                    running[1] = take(starts, _PLACED, through)
                running[0] = warp.shuffle(running[1], warp.LANES - 1) + through - running[0]
                for i in loop(own):
                    with k.when(lane * own + i < length):
                        running[1] = starts[first + i]
                        starts[first + i] = running[0]
                        running[0] += running[1]
