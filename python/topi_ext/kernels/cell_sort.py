"""A counting sort of samples by the cell between pixels in which they lie.

With it each pixel can gather its gradient in a fixed order, where a scatter would need atomics.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tvm import tirx

from ..runtime.lengths import typical
from ..runtime.workload import TensorSpec
from . import builder as k
from . import warp
from .atomics import clear, take
from .builder import Array, Expr
from .memory import move
from .registers import cleared, held
from .sampling import touches_image

_THREADS = 256
IN_FLIGHT = 4
# Counters at the start of `starts`.
_PLACED, DEFERRED_PIXELS, FIRST_CELL = 0, 1, 4


class Sampling(NamedTuple):
    """Samples of 2-D or 3-D images. The channels of a group are sampled together, at the same positions."""

    size: tuple[Expr, ...]
    images: Expr
    groups: int
    group_width: int  # Its channels, in whole vectors.
    vector: int  # Channels that are loaded at once.
    samples_per_group: Expr  # In one image.
    column_step: Callable[[Expr], Expr]  # From a channel: how far its gradient lies from the `row` of a `Record`.

    @property
    def volume(self) -> Expr:
        return math.prod(self.size)


class Record(NamedTuple):
    """A sample, as the gather needs it."""

    row: Expr  # Where its channels' gradients start, in the array of all samples' gradients.
    scale: Expr  # A factor of its value, such as a mask.
    position: list[Expr]


def pixel_share(position: Expr, pixel: Expr) -> Expr:
    """What a pixel beside a record's cell gets of it, along one axis."""
    return 1.0 - tirx.abs(position - k.cast(pixel, "float32"))


class Source(Protocol):
    """What an operator says of one of its samples."""

    @property
    def image(self) -> Expr: ...
    @property
    def group(self) -> Expr: ...
    @property
    def record(self) -> Record: ...


class Located(NamedTuple):
    """A sample's cell, which means something only if the sample `is_sorted`: if it touches the image."""

    number: Expr
    is_sorted: Expr
    cell: Expr
    record: Record
    is_overfull: Callable[[Array, Expr], Expr]  # From `starts`, and the number of records that share its counter.


Read = Callable[[Expr], Any]  # From a sample's number, in any order that suits the operator, to what `locate` takes.


class CountingSort:
    """Puts a record of each sample into the run that belongs to its counter. A subclass says which counter that is.

    If `ranked`, the records of a run are in a fixed order, unless it is overfull.
    """

    def __init__(self, samples: Expr, counters: Expr, rank: int, ranked: bool) -> None:
        self.samples, self.counters, self.rank, self.ranked = samples, counters, rank, ranked
        self.words = k.round_up(2 + rank, 4)

    def locate(self, number: Expr, source: Any) -> Located:
        raise NotImplementedError

    def _counts_to_starts(self, scratch: dict[str, Array]) -> None:
        raise NotImplementedError

    @property
    def scratch(self) -> list[TensorSpec]:
        members = k.maximum(self.samples * int(self.ranked), self.counters)  # Later, it lists deferred pixels.
        return [
            TensorSpec("starts", (k.round_up(FIRST_CELL + self.counters, 4),), "int32"),
            TensorSpec("ranks", (self.samples,), "int32"),  # Each sample's place among its cell's records.
            TensorSpec("members", (members,), "int32"),
            TensorSpec("records", (self.samples, self.words), "float32"),
        ]

    def record(self, words: Array) -> Record:
        position = [words[2 + axis] for axis in range(self.rank)]
        return Record(tirx.reinterpret("int32", words[0]), words[1], position)

    def run(
        self,
        read: Read,
        scratch: dict[str, Array],
        first: Callable[[], object] = lambda: None,
        last: Callable[[], object] = lambda: None,
    ) -> None:
        """`first` and `last` launch other work, to run beside the first and the last of the sort's kernels."""
        starts, ranks, members, records = (scratch[name] for name in ("starts", "ranks", "members", "records"))
        with k.side_by_side():
            clear(starts)
            first()
        for found in self._each_sorted(read):
            ranks[found.number] = take(starts, found.cell)
        self._counts_to_starts(scratch)
        if self.ranked:
            for found in self._each_sorted(read):
                members[starts[found.cell] + ranks[found.number]] = found.number
        with k.side_by_side():
            self._place(read, starts, ranks, members, records)
            last()

    def _place(self, read: Read, starts: Array, ranks: Array, members: Array, records: Array) -> None:
        for found in self._each_sorted(read):
            first, rank = k.let(starts[found.cell]), k.let(ranks[found.number])
            if self.ranked:
                rank = ranks[found.number] = self._rank(found, members, starts, first, rank)
            words, (row, scale, position) = k.local("record", self.words, "float32"), found.record
            for i, word in enumerate([tirx.reinterpret("float32", row), scale, *position, 0, 0, 0][: self.words]):
                words[i] = word
            move(records, (first + rank) * self.words, words, 0, self.words)

    def _rank(self, found: Located, members: Array, starts: Array, first: Expr, arrival: Expr) -> Expr:
        count, rank = k.let(starts[found.cell + 1] - first), k.local("rank", 1, "int32")
        is_overfull = found.is_overfull(starts, count)
        rank[0] = k.select(is_overfull, arrival, 0)
        for turn in k.serial(k.let(k.select(is_overfull, 0, (count + 3) // 4))):
            for i in k.unrolled(4):
                other = k.select(turn * 4 + i < count, members[first + turn * 4 + i], found.number)
                rank[0] += k.cast(other < found.number, "int32")
        return rank[0]

    def each_number(self) -> Iterator[Expr]:
        """A kernel with a thread for each sample."""
        with k.launch(k.ceil_div(self.samples, _THREADS), _THREADS) as (block, thread):
            number = k.let(block * _THREADS + thread)
            with k.when(number < self.samples):
                yield number

    def _each_sorted(self, read: Read) -> Iterator[Located]:
        for number in self.each_number():
            found = self.locate(number, read(number))
            with k.when(found.is_sorted):
                yield found


class CellSort(CountingSort):
    """Cell c along an axis holds the positions from c - 1 up to c, so pixel p is touched by cells p and p + 1.

    A line of cells is contiguous among the records, and ends with an empty cell. Lines come in any order.
    A cell is overfull if it holds more than `capacity`.
    """

    def __init__(self, sampling: Sampling, ranked: bool = True) -> None:
        self.sampling, size = sampling, sampling.size
        self.cells = [sampling.images, sampling.groups, *(length + 1 for length in size[:-1]), size[-1] + 2]
        samples = sampling.images * sampling.groups * sampling.samples_per_group
        super().__init__(samples, math.prod(self.cells), len(size), ranked)
        self.capacity = max(256, 8 * typical(k.ceil_div(sampling.samples_per_group, sampling.volume)))

    def cell(self, image: Expr, group: Expr, coordinates: list[Expr]) -> Expr:
        """Its index in `starts`."""
        return k.let(FIRST_CELL + k.dot([image, group, *coordinates], k.row_major(self.cells)))

    def batch(
        self, scratch: dict[str, Array], all_grads: Array, first: Expr, step: int, end: Expr, column: Expr
    ) -> Iterator[tuple[Record, Array, int]]:
        """Loads `IN_FLIGHT` records, and a vector of their gradients, which are zero past `end`."""
        indices, width = [first + i * step for i in range(IN_FLIGHT)], self.sampling.vector
        found = [self._read(scratch["records"], k.minimum(index, end - 1)) for index in indices]
        grads = k.local("grads", IN_FLIGHT * width, all_grads.dtype)
        for i, (index, record) in enumerate(zip(indices, found)):
            move(grads, i * width, all_grads, record.row + column, width, index < end)
        return ((record, grads, i * width) for i, record in enumerate(found))

    def _read(self, records: Array, index: Expr) -> Record:
        words = cleared("record", self.words, "float32")
        move(words, 0, records, index * self.words, self.words)
        return self.record(words)

    def locate(self, number: Expr, source: Source) -> Located:
        position = source.record.position
        near = held(touches_image(self.sampling.size, position, with_edge=True))
        cell = [k.cast(tirx.floor(k.select(near, at, 0.0)), "int32") + 1 for at in position]
        counter = self.cell(source.image, source.group, cell)
        return Located(number, near, counter, source.record, lambda _, count: count > self.capacity)

    def _claim(self, starts: Array, line: Expr, count: Expr) -> Expr:
        """Where the records of a line of cells start."""
        return take(starts, _PLACED, count)

    def _counts_to_starts(self, scratch: dict[str, Array]) -> None:
        """A warp takes a line of cells, and claims room for its records."""
        starts, lines, length = scratch["starts"], math.prod(self.cells[:-1]), self.cells[-1]
        turns, warps = k.ceil_div(length, warp.LANES), _THREADS // warp.LANES
        loop = k.unrolled if isinstance(turns, int) and turns <= 16 else k.serial
        with k.launch(k.ceil_div(lines, warps), _THREADS) as (block, thread):
            line, lane = k.unravel(block * _THREADS + thread, [lines, warp.LANES])
            first, running = k.let(FIRST_CELL + line * length + lane), cleared("running", 2, "int32")

            def count(turn: Expr) -> Expr:
                return held(k.select(turn * warp.LANES + lane < length, starts[first + turn * warp.LANES], 0))

            with k.when(line < lines):
                for turn in loop(turns):
                    running[0] += count(turn)
                total = warp.running_sum(k.let(running[0]), lane)
                with k.when(k.equal(lane, warp.LANES - 1)):
                    running[1] = self._claim(starts, line, total)
                running[0] = warp.shuffle(running[1], warp.LANES - 1)
                for turn in loop(turns):
                    own = count(turn)
                    through = held(running[0] + warp.running_sum(own, lane))
                    with k.when(turn * warp.LANES + lane < length):
                        starts[first + turn * warp.LANES] = through - own
                    running[0] = warp.shuffle(through, warp.LANES - 1)
