"""The forward kernel: a block takes a box, and a thread walks down one column of its bins with a few channels.

The block first merges each bin's samples into one weight for each pixel along either axis. A thread then sums a row of
the map across its column once, and keeps the last two such sums, which the next bin shares.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx
from tvm.target import Target

from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move, store, vector_width
from ...kernels.pixel_rows import Channels, Chunk, Repacker
from ...kernels.registers import cleared, held
from ...kernels.resources import resident_blocks
from ...runtime.workload import CHANNELS_LAST, itemsize
from .compute import box_fields, strides
from .geometry import Box, Span, beats, blend, read_box, sample_index, taps, window
from .workload import RoiAlignWorkload


class ColumnsKernel:
    def __init__(self, w: RoiAlignWorkload, cfg: ConfigEntity, target: Target, taps: int, staged: int) -> None:
        channels = Channels(w.channels, w.channels, w.channels)
        self.copies = [
            Repacker(f"rows{level}", w.layout, math.prod(size), channels, w.dtype)
            for level, size in enumerate(w.sizes if cfg["copied"].val else ())
        ]
        self.w, self.read = w, dataclasses.replace(w, layout=CHANNELS_LAST) if self.copies else w
        self.last = self.read.layout == CHANNELS_LAST
        self.taps, self.staged = taps, staged
        self.vector, self.lanes, self.parts, self.slice_major = (
            cfg[name].val for name in ("vector", "lanes", "parts", "order")
        )
        height, width = w.out_size
        self.slice, self.rows = self.lanes * self.vector, k.ceil_div(height, self.parts)
        self.groups = k.ceil_div(w.channels, self.slice)
        self.team = k.round_up(self.lanes * width, 32)  # Whole warps, so that each follows one list of rows.
        self.threads = self.team * self.parts
        # Room for the pixels of a bin, of a box up to half as large again as the map. Larger ones go sample by sample.
        longest = max(k.ceil_div(3 * n, 2 * bins) for size in w.typical.sizes for n, bins in zip(size, w.out_size))
        self.capacity = min(longest, 62) + 2 if w.adaptive else 2 * max(w.samples)
        self.shared = self._tables()
        # A lane's part of the result. With lanes side by side, it is an odd number of stores long, against conflicts.
        self.run = self.vector * height * width
        self.store_width = vector_width(
            w.dtype, self.run if self.copies else self.lanes * self.run, w.channels * height * width
        )
        self.pitch = (self.run // self.store_width | 1) * self.store_width if self.copies else self.run
        self.shared += [(self.lanes * self.pitch, w.dtype)] * self.staged
        self.shared_bytes = k.shared_bytes(*self.shared)
        self.registers = self._registers(self.taps * self.vector * (itemsize(w.dtype) if self.last else 4) // 4)
        self.resident = resident_blocks(target, self.threads, self.shared_bytes, self.registers)

    def _tables(self) -> list[tuple[int, str]]:
        lists = sum(self.w.out_size)
        return [(2 * lists * self.capacity, "float32"), (lists, "int32")] if self.w.mode == "avg" else []

    def _registers(self, of_a_row: int) -> int:
        is_branchy = self.w.mode == "max" or len(self.w.sizes) > 1
        return 3 * self.vector + of_a_row + (40 if self.last else 32) + 8 * is_branchy

    def emit(self, boxes: Expr, arrays: Sequence[Array]) -> None:
        w, levels = self.w, len(self.w.sizes)
        self.maps, rois = list(arrays[:levels]), arrays[levels]
        self.outputs, scratch = arrays[levels + 1 :][: len(w.outputs)], arrays[levels + 1 + len(w.outputs) :]
        with k.side_by_side():
            for level, (copy, rows) in enumerate(zip(self.copies, scratch)):
                self.maps[level] = copy.pack(self.maps[level], {copy.name: rows}, Chunk(0, w.batch)).array
        with (
            k.launch(boxes * self.groups, self.threads, self.resident) as (block, thread),
            k.when(boxes > 0),
        ):
            if self.slice_major:
                group, number = held(tirx.truncdiv(block, boxes)), held(tirx.truncmod(block, boxes))
            else:
                number, group = k.unravel(block, [1, self.groups])
            self.number = number
            self._study_box(box_fields(rois, number), thread)
            self.part, member = k.unravel(thread, [self.parts, self.team])
            if self.last:
                self.column, self.lane = k.unravel(member, [w.out_size[1], self.lanes])
            else:
                self.lane, self.column = k.unravel(member, [self.lanes, w.out_size[1]])
            self.first_row = held(self.part * self.rows)
            self.row_count = held(k.minimum(self.rows, w.out_size[0] - self.first_row))
            for pool_column in self._methods():
                first_channel = held(group * self.slice)
                self.channel = held(first_channel + self.lane * self.vector)
                with k.when(k.all_of(member < self.lanes * w.out_size[1], self.channel < w.channels)):
                    pool_column()
                if self.staged:
                    k.barrier()
                    self._write_staged(first_channel, thread)

    def _study_box(self, fields: Callable[[int], Expr], thread: Expr) -> None:
        """Fills `table` with pairs of a pixel and its weight: a list for each row of bins, then for each column."""
        self.box, (height, width) = read_box(self.w, fields, held), self.w.out_size
        if self.w.mode == "avg":
            self.table, self.counts, *self.staging = k.shared(*self.shared)
            count = k.local("count", 1, "int32")
            for item in k.shared_out(height + width, thread, self.threads):
                axis = held(k.cast(item >= height, "int32"))
                span = self.box.along(axis, held).bin(k.cast(item - axis * height, "float32"), held)
                self._list_pixels(item, span, self.box.sampled, count)
            k.barrier()

    def _fits_tables(self, box: Box) -> Expr:
        return held(k.maximum(*(span.samples for span in box.spans)) <= float(self.capacity - 2))

    def _methods(self) -> Iterator[Callable[[], None]]:
        """Each way to pool a column, under the condition on the box that chooses it."""
        if self.w.mode == "max":
            yield self._sample_by_sample
        elif not self.w.adaptive:
            yield self._walk
        else:
            listed = self._fits_tables(self.box)
            with k.when(listed):
                yield self._walk
            with k.when(tirx.Not(listed)):
                yield self._sample_by_sample

    def _list_pixels(self, item: Expr, span: Span, sampled: Expr, count: Array) -> None:
        samples = held(k.cast(k.minimum(span.samples, float(self.capacity)), "int32"))
        share = held(1.0 / span.samples)
        count[0] = 0
        for visit in k.serial(k.select(sampled, samples, 0)):
            # In rising order, so that a pixel which is listed already is one of the last two.
            sample = k.select(span.bin_size < 0.0, samples - 1 - visit, visit)
            found = taps(self.w, span, k.cast(sample, "float32"), held)
            for pixel, weight in zip(found.pixels, found.weights):
                with k.when(k.all_of(found.inside, weight > 0.0)):
                    self._add_pixel(item * self.capacity, count, pixel, weight * share)
        self.counts[item] = count[0]

    def _add_pixel(self, start: Expr, count: Array, pixel: Expr, weight: Expr) -> None:
        slot = count[0]
        for back in (1, 2):
            listed = k.select(count[0] >= back, _as("int32", self.table[2 * (start + count[0] - back)]), -1)
            slot = k.select(k.equal(listed, pixel), count[0] - back, slot)
        slot = held(slot)
        with k.when(slot < self.capacity):
            at = held(2 * (start + slot))
            self.table[at + 1] = k.select(slot < count[0], self.table[at + 1], 0.0) + weight
            self.table[at] = _as("float32", pixel)
            count[0] = k.maximum(count[0], slot + 1)

    def _listed(self, item: Expr, position: Expr, valid: Expr = True) -> tuple[Expr, Expr]:
        pair = k.local("pair", 2, "float32")
        move(pair, 0, self.table, 2 * (item * self.capacity + position), 2, valid)
        return held(_as("int32", pair[0])), held(pair[1])

    def _walk(self) -> None:
        own, total = self.w.out_size[0] + self.column, k.local("total", self.vector, "float32")
        # The last even and the last odd row of the map, and their sums across the column.
        kept, sums = k.local("kept", 2, "int32"), [cleared("sums", self.vector, "float32") for _ in range(2)]
        kept[0] = kept[1] = -1
        raw, count = cleared("raw", self.taps * self.vector, self.w.dtype), held(self.counts[own])
        first_pixels = [self._listed(own, i, i < count) for i in range(min(self.taps, self.capacity))]

        def sum_row(to: Array, y: Expr) -> None:
            to.clear()
            self._sum_pixels(to, raw, y, first_pixels, count)
            self._sum_further_pixels(to, raw, y, own, count)

        for step in k.serial(self.row_count):
            row = held(self.first_row + step)
            self._start(total)
            for position in k.serial(held(self.counts[row])):
                y, weight = self._listed(row, position)
                for parity, row_sums in enumerate(sums):
                    with k.when(k.equal(y & 1, parity)):
                        with k.when(y != kept[parity]):
                            kept[parity] = y
                            sum_row(row_sums, y)
                        for v in k.unrolled(self.vector):
                            total[v] += weight * row_sums[v]
            self._store(row, total)

    def _start(self, total: Array) -> None:
        for v in k.unrolled(self.vector):
            total[v] = k.select(self.box.valid, 0.0, math.nan)

    def _sum_pixels(self, total: Array, raw: Array, y: Expr, pixels: Sequence[tuple[Expr, Expr]], count: Expr) -> None:
        """Adds the first `count` of these weighted pixels of row y."""
        self._load(raw, [(y, x) for x, _ in pixels], count)
        for i, (_, weight) in enumerate(pixels):
            with k.when(i < count):
                for v in k.unrolled(self.vector):
                    total[v] += weight * k.cast(raw[i * self.vector + v], "float32")

    def _sum_further_pixels(self, total: Array, raw: Array, y: Expr, item: Expr, count: Expr) -> None:
        """Those of a list that come after the first `taps`."""
        if self.capacity > self.taps:
            for pair in k.serial(tirx.truncdiv(count + 1 - self.taps, 2)):
                done = held(self.taps + 2 * pair)
                more = [self._listed(item, done + i, done + i < count) for i in range(2)]
                self._sum_pixels(total, raw, y, more, count - done)

    def _load(self, raw: Array, pixels: Sequence[tuple[Expr, Expr]], count: Expr) -> None:
        """This thread's channels of the first `count` pixels, all in flight at once."""
        for level, (array, spec) in enumerate(zip(self.maps, self.read.maps("data"))):
            steps = strides(self.read.layout, spec.shape)
            with k.when(k.equal(self.box.level, level)):
                for i, pixel in enumerate(pixels):
                    at = held(array.offset([self.box.image, self.channel, *pixel], steps))
                    with k.when(i < count):
                        if self.last:
                            move(raw, i * self.vector, array, at, self.vector)
                        else:
                            _gather(raw, i * self.vector, array, at, self.vector, steps[1])

    def _sample_by_sample(self) -> None:
        w, box = self.w, self.box
        total, winner = k.local("total", self.vector, "float32"), k.local("winner", self.vector, "int32")
        across: Span = box.spans[1].bin(k.cast(self.column, "float32"), held)
        columns = window(w, across, box.sampled, held)
        for step in k.serial(self.row_count):
            row = held(self.first_row + step)
            down = box.spans[0].bin(k.cast(row, "float32"), held)
            rows, share = window(w, down, box.sampled, held), held(1.0 / down.samples / across.samples)
            self._start(total)
            for v in k.unrolled(self.vector):
                winner[v] = -1
            for i in k.serial(rows.visits):
                row_sample = held(rows.sample(i, "float32"))
                y = taps(w, down, row_sample, held)
                for j in k.serial(columns.visits):
                    samples = [row_sample, held(columns.sample(j, "float32"))]
                    x = taps(w, across, samples[1], held)
                    raw = cleared("raw", 4 * self.vector, w.dtype)
                    self._load(raw, [(a, b) for a in y.pixels for b in x.pixels], 4)
                    for v in k.unrolled(self.vector):
                        corners = [k.cast(raw[n * self.vector + v], "float32") for n in range(4)]
                        value = held(blend(y, x, corners, "float32"))
                        if w.mode == "avg":
                            total[v] += share * value
                            continue
                        with k.when(k.any_of(winner[v] < 0, beats(value, total[v]))):
                            total[v] = value
                            winner[v] = sample_index((down, across), samples)
            self._store(row, total, winner)

    def _store(self, row: Expr, *results: Array) -> None:
        steps = strides(self.w.layout, self.w.outputs[0].shape)
        for out, result in zip(self.outputs, results):
            if self.staged:
                out, at = self.staging[0], k.dot([self.lane, row, self.column], [self.pitch, *steps[2:]])
            else:
                at = held(out.offset([self.number, self.channel, row, self.column], steps))
            narrow = k.local("narrow", self.vector, out.dtype)
            for v in k.unrolled(self.vector):
                narrow[v] = result[v]
            if self.w.layout == CHANNELS_LAST:
                store(out, at, narrow, 0, self.vector)
            else:
                for v in k.unrolled(self.vector):
                    out[at + v * steps[1]] = narrow[v]

    def _write_staged(self, first_channel: Expr, thread: Expr) -> None:
        """With channels first, a slice of a box's output is one run of memory."""
        (out,), bins, channels = self.outputs, math.prod(self.w.out_size), self.w.channels
        width, padding = self.store_width, self.pitch - self.run
        start = held(out.offset([self.number, first_channel], [channels * bins, bins]))
        whole = channels % self.slice == 0
        turns = self.slice * bins // width
        for item in k.shared_out(turns, thread, self.threads, unroll=turns <= 8 * self.threads):
            with k.when(k.any_of(whole, item * width < k.minimum(channels - first_channel, self.slice) * bins)):
                skipped = k.unravel(item, [self.lanes, self.run // width])[0] * padding if padding else 0
                move(out, start + item * width, self.staging[0], item * width + skipped, width)


def _gather(to: Array, to_index: int, source: Array, index: Expr, count: int, stride: Expr) -> None:
    for v in range(count):
        to[to_index + v] = source[index + v * stride]


def _as(dtype: str, value: Expr) -> Expr:
    return tirx.reinterpret(dtype, value)
