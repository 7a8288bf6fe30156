"""Forward averages, with a thread's next rows of the map in flight while it works on this one.

The block lists the box's samples down its height, each with the *position* of its lower row in a stream of rows. A
thread sums each row of the stream across its column, and then blends the samples that lie between the last two sums.
The stream is the map's own rows if the samples are dense, and otherwise the two rows of each sample in turn.
"""

import math
from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.target import Target
from tvm.tirx.script import builder as T

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.registers import cleared, held
from ...kernels.tensor_core import WARP
from ...runtime.workload import CHANNELS_LAST, INT32_LIMIT, itemsize
from .column_block import ColumnsKernel
from .cuda_columns import CACHED_BYTES, Columns
from .geometry import Box, Span, read_box, taps
from .workload import RoiAlignWorkload

_TAPS = 4
_ENTRY = 4  # A sample's words: its position, its bin if it is the last there or else -1, and its two weights.
_FACTS = 4  # The box's image and level, the samples of a bin or 0 if they are too many, and whether they are dense.
_SMALL_MAP = 8192  # Pixels. Boxes cover such a map many times over.
_LEAST_STEP = 2.0**-20  # Of the coordinates. Samples that are closer may be out of order once rounded.


class Streamed(Columns):
    name = "roi_align_streamed.cuda"

    def _define_method(self, cfg: ConfigEntity, w: RoiAlignWorkload, first: dict[str, int]) -> list[dict[str, int]]:
        require(w.mode == "avg", "takes only averages")
        cfg.define_knob("in_flight", [2, 1])  # Rows of the map.
        if w.layout != CHANNELS_LAST:
            pixels = sum(map(math.prod, w.sizes))
            is_cached = itemsize(w.dtype) == 2 and 2 * pixels * w.channels <= CACHED_BYTES
            is_wide = pixels <= _SMALL_MAP and w.channels >= 512
            first |= {"copied": int(pixels <= _SMALL_MAP or is_cached), "lanes": 16 if is_wide else 4}
            first |= {"parts": 1} if is_wide else {}
            first |= {} if first["copied"] else {"vector": 4}
        first |= {"in_flight": 1 if first["vector"] > 4 else 2}  # Eight channels leave no registers for more.
        return [first, {"copied": 0}, {"lanes": 1, "parts": 1}]

    def _kernel(self, cfg: ConfigEntity, w: RoiAlignWorkload, target: Target) -> ColumnsKernel:
        return _Kernel(w, cfg, target)


class _Kernel(ColumnsKernel):
    def __init__(self, w: RoiAlignWorkload, cfg: ConfigEntity, target: Target) -> None:
        self.in_flight = cfg["in_flight"].val
        super().__init__(w, cfg, target, _TAPS, w.layout != CHANNELS_LAST)

    def _tables(self) -> list[tuple[int, str]]:
        """The columns' lists and their lengths, the samples' entries and their rows, and the facts of the box."""
        height, width = self.w.out_size
        samples = height * (self.capacity - 2 if self.w.adaptive else self.w.samples[0])
        lists = [(2 * width * self.capacity, "float32"), (width, "int32")]
        return [*lists, ((samples + self.parts) * _ENTRY, "int32"), (2 * samples, "int32"), (_FACTS, "int32")]

    def _registers(self, of_a_row: int) -> int:
        others = 40 - 8 * self.in_flight + 8 * (self.w.adaptive + (len(self.w.sizes) > 1))
        return 3 * self.vector + self.in_flight * of_a_row + others

    def _study_box(self, fields: Callable[[int], Expr], thread: Expr) -> None:
        """The first warp lists the columns' pixels and the last the samples. The others never read the box."""
        self.table, self.counts, self.entries, self.sample_rows, shared_facts, *self.staging = k.shared(*self.shared)
        self._fields, facts, last_warp = fields, k.local("facts", _FACTS, "int32"), self.threads - WARP
        with k.when(k.any_of(thread < WARP, thread >= last_warp)):
            box, count = read_box(self.w, fields, held), k.local("count", 1, "int32")
            fits = self._fits_tables(box) if self.w.adaptive else True
            with k.when(k.all_of(fits, thread < WARP)):
                for column in k.shared_out(self.w.out_size[1], thread, WARP):
                    self._list_pixels(column, box.spans[1].bin(k.cast(column, "float32"), held), box.sampled, count)
            with k.when(thread >= last_warp):
                samples, is_dense = self._samples_and_density(box.spans[0])
                with k.when(fits):
                    self._list_samples(box, samples, is_dense, thread - last_warp)
                with k.when(k.equal(thread, last_warp)):
                    for i, fact in enumerate((box.image, box.level, samples * k.cast(fits, "int32"), is_dense)):
                        shared_facts[i] = fact
        k.barrier()
        move(facts, 0, shared_facts, 0, _FACTS)
        self.box = Box(True, True, facts[0], facts[1] if len(self.w.sizes) > 1 else 0, ())
        self._is_dense = facts[3] > 0
        self._samples = facts[2] if self.w.adaptive else self.w.samples[0]

    def _samples_and_density(self, span: Span) -> tuple[Expr, Expr]:
        """How many a bin has, and whether they go down the map, by steps that skip no row."""
        samples = held(k.cast(k.minimum(span.samples, float(self.capacity)), "int32"))
        reach = tirx.abs(span.start) + span.bin_size * float(self.w.out_size[0])
        is_rising = span.bin_size > tirx.abs(reach) * span.samples * _LEAST_STEP
        return samples, held(k.all_of(is_rising, span.bin_size <= span.samples * 2.0))

    def _list_samples(self, box: Box, samples: Expr, is_dense: Expr, lane: Expr) -> None:
        """An entry that no position reaches follows the samples of each part of a column."""
        span, entry = box.spans[0], k.local("entry", _ENTRY, "int32")
        samples = samples if self.w.adaptive else self.w.samples[0]
        count = held(samples * self.w.out_size[0])
        share, outside = held(1.0 / span.samples), held(k.select(box.valid, 0.0, math.nan))
        for turn in k.serial((count + WARP - 1) >> 5):
            number = held(turn * WARP + lane)
            with k.when(number < count):
                row = held(tirx.truncdiv(number, samples))
                sample = held(number - row * samples)
                found = taps(self.w, span.bin(k.cast(row, "float32"), held), k.cast(sample, "float32"), held)
                scale = held(k.select(k.all_of(found.inside, box.sampled), share, outside))
                (upper, lower), is_one_row = found.weights, k.equal(*found.pixels)
                weights = k.select(is_one_row, 0.0, upper), k.select(is_one_row, upper + lower, lower)
                entry[0] = k.select(is_dense, found.pixels[1], 2 * number + 1)
                entry[1] = k.select(sample + 1 < samples, -1, row)
                for side in range(2):
                    entry[2 + side] = tirx.reinterpret("int32", weights[side] * scale)
                    self.sample_rows[2 * number + side] = found.pixels[side]
                move(self.entries, (number + k.divide(row, self.rows)[0]) * _ENTRY, entry, 0, _ENTRY)
        with k.when(lane < self.parts):
            end = k.minimum((lane + 1) * self.rows, self.w.out_size[0]) * samples
            self.entries[(end + lane) * _ENTRY] = INT32_LIMIT

    def _methods(self) -> Iterator[Callable[[], None]]:
        if not self.w.adaptive:
            yield self._stream
            return
        with T.If(self._samples > 0):
            with T.Then():
                yield self._stream
            with T.Else():
                self.box = read_box(self.w, self._fields, held)
                yield self._sample_by_sample

    def _stream(self) -> None:
        count, at = held(self.counts[self.column]), k.local("at", 1, "int32")
        pixels = [self._listed(self.column, i, i < count) for i in range(min(self.taps, self.capacity))]
        first_sample = held(self.first_row * self._samples)
        at[0] = (first_sample + self.part) * _ENTRY
        first = held(k.select(self._is_dense, self.sample_rows[2 * first_sample], 2 * first_sample))
        last = held(self.entries[at[0] + (self.row_count * self._samples - 1) * _ENTRY])
        raws = [cleared("raw", self.taps * self.vector, self.w.dtype) for _ in range(self.in_flight)]
        sums = [cleared("sums", self.vector, "float32") for _ in range(2)]
        total, entry = cleared("total", self.vector, "float32"), k.local("entry", _ENTRY, "int32")

        def row_at(position: Expr) -> Expr:
            """Past the end the last row comes again, which costs less than a branch."""
            position = held(k.minimum(position, last))
            return held(k.select(self._is_dense, position, self.sample_rows[position]))

        def load(raw: Array, position: Expr) -> None:
            y = row_at(position)
            self._load(raw, [(y, x) for x, _ in pixels], count)

        def blend(position: Expr, upper: Array, lower: Array) -> None:
            with T.While(entry[0] <= position):
                for side, row_sums in enumerate((upper, lower)):
                    for v in k.unrolled(self.vector):
                        total[v] += tirx.reinterpret("float32", entry[2 + side]) * row_sums[v]
                with k.when(entry[1] >= 0):
                    self._store(entry[1], total)
                    total.clear()
                at[0] += _ENTRY
                move(entry, 0, self.entries, at[0], _ENTRY)

        for ahead, raw in enumerate(raws):
            load(raw, first + ahead)
        move(entry, 0, self.entries, at[0], _ENTRY)
        position = k.local("position", 1, "int32")
        position[0] = first
        with T.While(position[0] <= last):
            for parity, row_sums in enumerate(sums):
                raw = raws[parity % self.in_flight]
                self._sum_loaded(row_sums, raw, pixels, count)
                if self.capacity > self.taps:
                    with k.when(count > self.taps):
                        self._sum_further_pixels(row_sums, raw, row_at(position[0]), self.column, count)
                load(raw, position[0] + self.in_flight)
                blend(position[0], sums[1 - parity], row_sums)
                position[0] += 1

    def _sum_loaded(self, to: Array, raw: Array, pixels: list[tuple[Expr, Expr]], count: Expr) -> None:
        """What a thread never loads stays zero, so only the rarer pixels are worth a branch."""
        for i, (_, weight) in enumerate(pixels):
            with k.when(i < 2 or i < count):
                for v in k.unrolled(self.vector):
                    term = weight * k.cast(raw[i * self.vector + v], "float32")
                    to[v] = to[v] + term if i else term
