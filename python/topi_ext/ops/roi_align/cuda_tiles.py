"""Backward as a gather, with no atomics: a warp keeps a small tile of the map in registers, with lanes over channels.

It finds its boxes in bit masks, and numbers all their bins that touch the tile. Its lanes then look up 32 of those bins
at a time, and the warp streams their gradients in that order. Loads thus never wait at the end of a row or a box, and
several warps can share a crowded tile evenly.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import te, tirx
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels import warp
from ...kernels.builder import Array, Expr
from ...kernels.memory import move, store, vector_width
from ...kernels.registers import cleared, held
from ...kernels.resources import launch_features, resident_blocks, set_default
from ...kernels.warp import LANES
from ...runtime.lengths import known_factor
from ...runtime.workload import CHANNELS_LAST, INT32_LIMIT, itemsize
from .compute import box_fields, strides
from .geometry import Span, indexed_sample, pick, read_box, taps
from .scheduled import RoiTemplate
from .strips import CHUNK, IMAGE_SLOTS, Strips, Tables
from .transpose import to_channels_last
from .workload import RoiAlignWorkload


class Tiles(RoiTemplate):
    name = "roi_align_backward_tiles.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target) -> None:
        require(workload.dtype != "float64", "has float32 tables")
        require(workload.batch > 0, "takes no empty batch")
        require(not workload.weighted_corners, "takes the maximum of whole samples only")
        require(max(workload.out_size) <= 4096, "numbers bins in 32 bits")
        first_layout, full = workload.layout != CHANNELS_LAST, vector_width(workload.dtype, workload.channels)
        needed = 1 << (k.ceil_div(workload.channels, LANES) - 1).bit_length()
        widest = min(full, needed, 4 if workload.mode == "max" else 8)
        cfg.define_knob("vector", [widest, *[4] * (widest == 8)])  # Channels of a lane.
        cfg.define_knob("height", [2, 4])
        cfg.define_knob("width", [4, 2])
        cfg.define_knob("splits", [1, 2, 4])  # Warps that share a tile's bins.
        cfg.define_knob("tiles", [4, 2, 8] if first_layout else [2, 1, 4])  # Side by side in a block.
        cfg.define_knob("in_flight", [8, 4, 16] if workload.mode == "avg" else [2])
        # Many bins a box make long lists, most of all where boxes crowd. Short lists want more warps, not more loads.
        long_lists = math.prod(workload.out_size) > 64
        first = {"splits": 2, "tiles": 2} if long_lists else {"in_flight": 4 if widest == 8 else 8}
        set_default(self, cfg, workload, target, [first, {"splits": 1, "tiles": 1}])

    def features(self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(workload, cfg, target)
        require(kernel.pixels * kernel.vector <= 64, "has too many sums for the registers")
        require(kernel.loaded_bytes <= 128, "has too many loads for the registers")
        require(kernel.threads <= 256, "has too many warps that wait for the slowest")
        require(kernel.strips.specs(1)[-1].size <= INT32_LIMIT // 2, "has too long a table for each box")
        rereads = math.prod(1 + 1.3 / side for side in kernel.tile)  # A bin is seldom much over two pixels wide.
        return {
            **launch_features(target, kernel.blocks, kernel.threads, kernel.shared_bytes, kernel.registers),
            "rereads": rereads,
            "instructions": rereads * (kernel.pixels + 1 + (3 + kernel.pixels / 4) / kernel.vector),
            "bytes_in_flight": kernel.resident * kernel.threads * kernel.loaded_bytes,
            "store_run": kernel.tile[1] * kernel.tiles * itemsize(workload.dtype),
        }

    def compute(
        self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        *pooled, rois = inputs
        kernel, boxes = _Kernel(workload, cfg, target), k.cast(rois.shape[0], "int32")
        with k.side_by_side():
            tables = kernel.strips.tabulate(rois)
            copies = [to_channels_last(tensor) for tensor in pooled if workload.layout != CHANNELS_LAST]
        # Stages are launched in this order, so that none which makes an input comes between those of the group.
        needed = [*inputs, *tables, *copies]
        return k.extern(workload.op, needed, workload.outputs, lambda *arrays: kernel.emit(boxes, arrays))


class _Kernel:
    def __init__(self, w: RoiAlignWorkload, cfg: ConfigEntity, target: Target) -> None:
        self.w, self.last, self.tile = w, w.layout == CHANNELS_LAST, (cfg["height"].val, cfg["width"].val)
        self.vector, self.splits, self.tiles, self.in_flight = (
            cfg[name].val for name in ("vector", "splits", "tiles", "in_flight")
        )
        self.strips, self.pixels, self.warps = Strips(w, self.tile), math.prod(self.tile), self.splits * self.tiles
        self.threads, self.slices = self.warps * LANES, k.ceil_div(w.channels, LANES * self.vector)
        self.grids = [(rows, k.ceil_div(columns, self.tiles)) for rows, columns in self.strips.grids]
        self.blocks = self.slices * w.batch * sum(map(math.prod, self.grids))
        # A queued bin: its weights on the tile or, in max mode, where its samples lie.
        self.entry = self.pixels if w.mode == "avg" else 8
        self.shared = [
            (self.threads * self.entry, "float32"),
            (self.threads, "int64"),
            (self.warps * CHUNK, "uint16"),
        ]
        # A row of every warp's sums, as [channel of a lane, warp, lane, column], padded against bank conflicts.
        self.pitch = LANES * self.tile[1] + max(self.tile[1], LANES // self.tiles) * (not self.last)
        self.exchanges = self.splits > 1 or not self.last
        self.exchange = (self.vector * self.warps * self.pitch if self.exchanges else 1, "float32")
        self.shared_bytes = max(k.shared_bytes(*self.shared), k.shared_bytes(self.exchange))
        self.loaded_bytes = self.in_flight * self.vector * (itemsize(w.dtype) + 4 * (w.mode == "max"))
        self.registers = self.pixels * self.vector + self.loaded_bytes // 4 + (40 if w.mode == "avg" else 72)
        self.resident = resident_blocks(target, self.threads, self.shared_bytes, self.registers)

    def emit(self, boxes: Expr, arrays: Sequence[Array]) -> None:
        count, levels = len(self.w.inputs), len(self.w.outputs)
        *pooled, self.rois = arrays[:count]
        self.tables, self.outputs = Tables(*arrays[count : count + 3]), arrays[-levels:]
        self.pooled = arrays[count + 3 : -levels] or pooled
        with k.launch(self.blocks, self.threads, self.resident) as (block, thread):
            self.entries, self.addresses, self.hits, self.exchanged = k.shared(*self.shared, reused_as=self.exchange)
            self._locate(block, thread)
            self.sums = k.local("sums", self.pixels * self.vector, "float32")
            self.sums.clear()
            with k.when(self.strip[1] < pick(self.level, [columns for _, columns in self.strips.grids])):
                for box in self._boxes(boxes):
                    for queued in self._queue_bins(box):
                        self._add_bins(queued)
            for row in range(self.tile[0]):
                self._write_row(row, thread)

    def _locate(self, block: Expr, thread: Expr) -> None:
        """Coarse levels come first: their tiles have the most boxes."""
        sizes = [self.slices * self.w.batch * math.prod(grid) for grid in self.grids]
        starts = [sum(sizes[level + 1 :]) for level in range(len(sizes))]
        self.level = held(sum(k.cast(block < start, "int32") for start in starts[:-1]))
        own = held(block - pick(self.level, starts))
        places = [k.unravel(own, [self.slices, self.w.batch, *grid]) for grid in self.grids]
        channel_slice, self.image, row, across = (held(pick(self.level, options)) for options in zip(*places))
        self.warp, self.lane = k.unravel(thread, [self.warps, LANES])
        self.split, own_tile = k.unravel(self.warp, [self.splits, self.tiles])
        self.first_channel, self.first_tile = held(channel_slice * LANES * self.vector), held(across * self.tiles)
        self.strip = (row, held(self.first_tile + own_tile))
        self.channel = held(self.first_channel + self.lane * self.vector)

    def _boxes(self, boxes: Expr) -> Iterator[Expr]:
        """Deals the boxes near this tile to the lanes, in order. A lane with none gets -1."""
        masks, own = self.tables.masks, held(self.warp * CHUNK)
        bits, row_mask = k.local("bits", 1, "uint32"), held(self.strips.row_mask(self.level, self.image, self.strip[0]))
        for chunk in k.serial(tirx.truncdiv(boxes + (CHUNK - 1), CHUNK)):
            in_row, in_column = (
                masks[self.strips.mask(self.tables, chunk, which, self.lane)] for which in (row_mask, self.strip[1])
            )
            bits[0] = k.select(chunk * CHUNK + self.lane * LANES < boxes, in_row & in_column, k.cast(0, "uint32"))
            count = held(warp.count_bits(bits[0]))
            end = warp.running_sum(count, self.lane)
            total = warp.shuffle(end, LANES - 1)
            warp.sync()
            for i in k.serial(count):
                self.hits[own + end - count + i] = self.lane * LANES + warp.lowest_bit(bits[0])
                bits[0] &= bits[0] - k.cast(1, "uint32")
            warp.sync()
            for turn in k.serial(tirx.truncdiv(total + (LANES - 1), LANES)):
                hit = turn * LANES + self.lane
                box = held(k.select(hit < total, chunk * CHUNK + k.cast(self.hits[own + hit], "int32"), -1))
                if (mixed := self.w.batch > IMAGE_SLOTS) is not False:
                    image = k.select(k.all_of(mixed, box >= 0), k.cast(box_fields(self.rois, box)(0), "float32"), -1.0)
                    ours = k.any_of(self.w.batch <= IMAGE_SLOTS, k.equal(k.cast(image, "int32"), self.image))
                    box = held(k.select(ours, box, -1))
                yield box

    def _queue_bins(self, box: Expr) -> Iterator[Expr]:
        """Fills the warp's queue with its share of these boxes' bins, again and again. Yields how many it holds."""
        ranges = [
            held(k.select(box >= 0, self.tables.ranges[self.strips.range(self.tables, box, axis, strip)], 0))
            for axis, strip in enumerate(self.strip)
        ]
        count = held((ranges[0] >> 16) * (ranges[1] >> 16))
        end = warp.running_sum(count, self.lane)
        first, length = 0, warp.shuffle(end, LANES - 1)
        if self.splits > 1:
            whole = self.splits * self.in_flight
            share = held(tirx.truncdiv(length + (whole - 1), whole) * self.in_flight)
            first = held(self.split * share)
            length = held(k.minimum(share, length - first))
        for turn in k.serial(tirx.truncdiv(length + (LANES - 1), LANES)):
            queued = held(k.minimum(length - turn * LANES, LANES))
            # Spare lanes repeat the last bin with no weight, so that a batch of loads needs no tests.
            item = held(first + turn * LANES + k.minimum(self.lane, queued - 1))
            owner = warp.first_above(end, item)
            number, before, rows, columns = (warp.shuffle(value, owner) for value in (box, end - count, *ranges))
            down = held(tirx.truncdiv(item - before, columns >> 16))
            across = item - before - down * (columns >> 16)
            places = [held((rows & 0xFFFF) + down), held((columns & 0xFFFF) + across)]
            entry = (self._weights if self.w.mode == "avg" else self._spans)(number, places, self.lane < queued)
            steps = k.row_major([1, *self.w.out_size, self.w.channels])[:3]
            warp.sync()
            self.addresses[self.warp * LANES + self.lane] = self.pooled[0].offset([number, *places], steps)
            for part in range(0, self.entry, 4):
                move(self.entries, self._entry_at(self.lane, part), entry, part, 4)
            warp.sync()
            yield queued

    def _entry_at(self, slot: Expr, part: int) -> Expr:
        return (self.warp * self.entry + part) * LANES + slot * 4

    def _weights(self, number: Expr, places: Sequence[Expr], live: Expr) -> Array:
        rows, columns = (k.local("weights", side, "float32") for side in self.tile)
        for axis, to in enumerate((rows, columns)):
            at = self.strips.weight(self.tables, number, axis, self.strip[axis], places[axis])
            move(to, 0, self.tables.weights, at, to.size, live)
        entry = k.local("entry", self.entry, "float32")
        for i, (y, x) in enumerate(itertools.product(*map(range, self.tile))):
            entry[i] = rows[y] * columns[x]
        return entry

    def _spans(self, number: Expr, places: Sequence[Expr], live: Expr) -> Array:
        entry, box = k.local("entry", self.entry, "float32"), read_box(self.w, box_fields(self.rois, number), held)
        for axis, (span, place) in enumerate(zip(box.spans, places)):
            for i, value in enumerate((*span.bin(k.cast(place, "float32"), held)[:3], k.cast(live, "float32"))):
                entry[4 * axis + i] = value
        return entry

    def _add_bins(self, queued: Expr) -> None:
        """In two batches, each of which loads while the other is summed."""
        batch = self.in_flight // 2
        even, odd = ([k.local("loaded", batch * self.vector, one.dtype) for one in self.pooled] for _ in range(2))
        self._load(even, 0)
        for turn in k.serial(tirx.truncdiv(queued + (self.in_flight - 1), self.in_flight)):
            first = held(turn * self.in_flight)
            self._load(odd, first + batch)  # Under a test, it would be moved below the sums.
            self._add(even, first)
            with k.when(first + 2 * batch < queued):
                self._load(even, first + 2 * batch)
            with k.when(first + batch < queued):
                self._add(odd, first + batch)

    def _load(self, loaded: Sequence[Array], first: Expr) -> None:
        addresses = k.local("addresses", self.in_flight // 2, "int64")
        channel = k.minimum(self.channel, self.w.channels - self.vector)  # Lanes past the end store nothing.
        move(addresses, 0, self.addresses, self.warp * LANES + first, addresses.size)
        for i in k.unrolled(addresses.size):
            for to, array in zip(loaded, self.pooled):
                move(to, i * self.vector, array, addresses[i] + channel, self.vector)

    def _add(self, loaded: Sequence[Array], first: Expr) -> None:
        entry = cleared("entry", self.entry, "float32")
        for i in k.unrolled(self.in_flight // 2):
            for part in range(0, self.entry, 4):
                move(entry, part, self.entries, self._entry_at(first + i, part), 4)
            for v in k.unrolled(self.vector):
                value, *index = (one[i * self.vector + v] for one in loaded)
                value = held(k.cast(value, "float32"))
                weights = self._winner_weights(entry, index[0]) if index else entry
                for pixel in range(self.pixels):
                    self.sums[pixel * self.vector + v] += weights[pixel] * value

    def _winner_weights(self, entry: Array, index: Expr) -> Any:
        w, spans = self.w, []
        for axis in (0, 1):
            samples = entry[4 * axis + 2] if w.adaptive else k.cast(w.samples[axis], "float32")
            length = pick(self.level, [size[axis] for size in w.sizes])
            spans.append(Span(entry[4 * axis], entry[4 * axis + 1], samples, length))
        samples = [held(sample) for sample in indexed_sample(w, spans[1], index)]
        live = held(k.select(k.all_of(index >= 0, samples[0] < spans[0].samples), entry[3], 0.0))
        per_axis = []
        for span, sample, strip, side in zip(spans, samples, self.strip, self.tile):
            near = taps(w, span, sample, held)
            live = held(k.select(near.inside, live, 0.0))
            pairs = [(held(pixel - strip * side), weight) for pixel, weight in zip(near.pixels, near.weights)]
            per_axis.append([held(sum(k.select(k.equal(at, i), one, 0.0) for at, one in pairs)) for i in range(side)])
        return [live * row * column for row, column in itertools.product(*per_axis)]

    def _write_row(self, row: int, thread: Expr) -> None:
        width, vector = self.tile[1], self.vector
        run, y = k.local("run", width, "float32"), held(self.strip[0] * self.tile[0] + row)
        if self.exchanges:
            k.barrier()
            with k.when(not self.last or self.split > 0):
                for v in k.unrolled(vector):
                    for x in k.unrolled(width):
                        run[x] = self.sums[(row * width + x) * vector + v]
                    move(self.exchanged, self._exchanged_at(v, self.warp, self.lane), run, 0, width)
            k.barrier()
        if self.last:
            with k.when(k.equal(self.split, 0)):
                for v in k.unrolled(vector):
                    for split in range(1, self.splits):
                        move(
                            run,
                            0,
                            self.exchanged,
                            self._exchanged_at(v, split * self.tiles + self.warp, self.lane),
                            width,
                        )
                        for x in k.unrolled(width):
                            self.sums[(row * width + x) * vector + v] += run[x]
                for x in range(width):
                    self._store(
                        self.sums, (row * width + x) * vector, vector, self.channel, y, self.strip[1] * width + x
                    )
            return
        # Neighbouring threads take neighbouring tiles, so that a store covers a run of the row.
        split, lane, tile = k.unravel(thread, [self.splits, LANES, self.tiles])
        total = k.local("total", width, "float32")
        for turn in k.unrolled(k.ceil_div(vector, self.splits)):
            v = held(turn * self.splits + split)
            with k.when(vector % self.splits == 0 or v < vector):
                move(total, 0, self.exchanged, self._exchanged_at(v, tile, lane), width)
                for other in range(1, self.splits):
                    move(run, 0, self.exchanged, self._exchanged_at(v, other * self.tiles + tile, lane), width)
                    for x in k.unrolled(width):
                        total[x] += run[x]
                self._store(
                    total, 0, width, self.first_channel + lane * vector + v, y, (self.first_tile + tile) * width
                )

    def _exchanged_at(self, v: Expr, which_warp: Expr, lane: Expr) -> Expr:
        return (v * self.warps + which_warp) * self.pitch + lane * self.tile[1]

    def _store(self, sums: Array, first: int, count: int, channel: Expr, y: Expr, x: Expr) -> None:
        """Writes `count` values that are neighbours in memory, as far as they lie in the map."""
        narrow = k.local("narrow", count, self.w.dtype)
        for i in k.unrolled(count):
            narrow[i] = sums[first + i]
        known = k.any_of(self.w.channels % (LANES * self.vector) == 0, channel < self.w.channels)
        for level, (out, spec, size) in enumerate(zip(self.outputs, self.w.outputs, self.w.sizes)):
            piece = count if self.last else math.gcd(count, known_factor(size[1]))
            for i in range(0, count, piece):
                with k.when(k.all_of(k.equal(self.level, level), known, y < size[0], x + i < size[1])):
                    at = out.offset([self.image, channel, y, x + i], strides(self.w.layout, spec.shape))
                    store(out, at, narrow, i, piece)
