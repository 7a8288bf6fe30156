"""Either direction as one gather with no scratch and no atomics.

Tensors are seen as [plane, D, H, W, C]; with channels first, each channel is a plane and C is 1. A block sums over
depth and height into registers, parks those rows in shared memory, and then sums over width.
"""

import math
from collections.abc import Mapping

import numpy as np
from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import three_axes
from ...kernels.memory import VECTOR_BYTES, ConstantTable, move
from ...kernels.resources import launch_features, set_default
from ...runtime.workload import CHANNELS_FIRST, itemsize
from .bands import column_tiles, windows
from .filters import filters
from .workload import BACKWARD, ResizeWorkload


class _Shape:
    def __init__(self, w: ResizeWorkload) -> None:
        require(w.batch > 0, "takes no empty batch")
        require(w.dtype != "float64", "has float32 tables")
        self.transposed = w.direction == BACKWARD
        self.planes, self.channels = (w.batch * w.channels, 1) if w.layout == CHANNELS_FIRST else (w.batch, w.channels)
        require(self.planes < 1 << 30, "has too many planes")
        self.source, self.result = (three_axes(size) for size in (w.size, w.out_size)[:: -1 if self.transposed else 1])
        *leading, self.across = filters(w)
        self.leading = [*[None] * (2 - len(leading)), *leading]
        self.columns = windows(self.across, self.transposed, 1)


class Fused(Template):
    name = "resize_fused.cuda"

    def define_knobs(self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target) -> None:
        shape = _Shape(workload)
        (depth, height, width), channels = shape.result, shape.channels
        full = VECTOR_BYTES // itemsize(workload.dtype)
        slices = [n for n in (32, 64, 16, 128, 8) if channels % n == 0]
        cfg.define_knob("depth", [n for n in (1, 2) if n <= depth])
        cfg.define_knob("height", [n for n in (2, 1, 4, 8) if n < 2 * height])
        parts = [k.round_up(k.ceil_div(width, n), 8) for n in (2, 3, 4)]
        cfg.define_knob("width", [width, *(n for n in (*parts, 1024, 256, 64, 32, 16, 8, 4, 2, 1) if n < width)])
        cfg.define_knob("channels", slices + [channels] * (channels <= 128 or not slices))
        # Elements that a thread sums in the first step, and in the second.
        aligned = shape.source[2] * channels % 4 == 0
        cfg.define_knob("load", [n for n in (4, 8, 2, 1) if n <= full] if aligned else [3, 1, 2, 4])
        cfg.define_knob("store", [n for n in (1, 2, 4, 8) if n <= full and width * channels % n == 0])
        cfg.define_knob("rows_in_flight", [8, 4, 12, 20])
        cfg.define_knob("threads", [192, 64, 128, 256, 384])
        ratio, taps = shape.source[2] / width, shape.columns.span
        if channels % 8 == 0:
            first = {"load": full, "store": full, "height": 2, "width": max(4 * full, 3 * taps) / ratio}
        else:
            first = {
                "load": 4 if aligned else 3,
                "store": 1 if ratio > 2 else 2 if ratio > 0.3 else 4,
                "height": 1 if ratio > 1 and not aligned else 4 if taps > 3 * ratio or ratio < 1 else 2,
                "width": min(width, 1024 / channels / max(ratio, 1)),
                "rows_in_flight": 12,
            }
        wishes: list[Mapping[str, float]] = [
            first,
            {"store": 1, "height": 1},
            {"width": 8},
            {"width": 1, "load": 1, "channels": 1},
        ]
        set_default(self, cfg, workload, target, wishes)

    def features(self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(workload, cfg)
        in_flight = kernel.in_flight * kernel.load * (itemsize(workload.dtype) if kernel.packed else 4)
        registers = max(kernel.rows * kernel.load + in_flight // 4, kernel.rows * kernel.store) + 28
        blocks, shared = math.prod(kernel.grid), k.shared_bytes(kernel.parked)
        reads = blocks * kernel.planes * kernel.length * math.prod(one.span for one in kernel.windows)
        uses = [
            n * kernel.planes / k.round_up(n * kernel.planes, kernel.threads) for n in (kernel.lanes, kernel.groups)
        ]
        return {
            **launch_features(target, blocks, kernel.threads, shared, registers),
            "rereads": reads / workload.inputs[0].size,
            "load_bytes": itemsize(workload.dtype) * (kernel.load if kernel.packed else 1),
            "bytes_in_flight": in_flight,
            "bytes_per_block": workload.nbytes / blocks,
            "first_step_use": uses[0],
            "second_step_use": uses[1],
            "first_step_turns": kernel.lanes * kernel.planes / kernel.threads,
            "second_step_turns": kernel.groups * kernel.planes / kernel.threads,
            "ratio": workload.inputs[0].size / workload.outputs[0].size,
        }

    def compute(
        self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        return k.extern(workload.op, inputs, workload.outputs, _Kernel(workload, cfg).emit)


class _Kernel(_Shape):
    def __init__(self, w: ResizeWorkload, cfg: ConfigEntity) -> None:
        super().__init__(w)
        self.tile = [cfg[name].val for name in ("depth", "height", "width")]
        self.slice, self.load, self.store = cfg["channels"].val, cfg["load"].val, cfg["store"].val
        self.rows = self.tile[0] * self.tile[1]
        whole = self.slice == self.channels
        row_multiple = self.source[2] * self.channels if whole else self.slice
        # Where rows are not aligned, a thread's elements lie a whole team apart instead of in one vector.
        self.packed = self.load != 3 and row_multiple % self.load == 0
        require(
            self.slice % self.store == 0 or (whole and self.tile[2] * self.slice % self.store == 0),
            "splits a store",
        )
        self.windows = [windows(found, self.transposed, n) for found, n in zip(self.leading, self.tile)]
        align = self.load // math.gcd(self.load, self.slice) if self.packed else 1
        self.run_starts, run = column_tiles(self.across, self.transposed, self.tile[2], align)
        self.length = run * self.slice  # Of a parked row.
        self.lanes, self.groups = k.ceil_div(self.length, self.load), self.tile[2] * self.slice // self.store
        work = max(self.lanes, self.groups)
        self.planes_total, self.planes = self.planes, max(1, min(self.planes, cfg["threads"].val // work))
        turns = k.ceil_div(self.planes * work, cfg["threads"].val * 4 // 3)
        self.threads = k.round_up(k.ceil_div(self.planes * work, turns), 32)
        self.chunks = k.ceil_div(self.windows[1].span, cfg["rows_in_flight"].val)
        self.in_flight = k.ceil_div(self.windows[1].span, self.chunks)
        counts = [k.ceil_div(length, n) for length, n in zip(self.result, self.tile)]
        self.grid = [k.ceil_div(self.planes_total, self.planes), *counts, self.channels // self.slice]
        # Up to four rows of an element are parked side by side, so that one access moves them all.
        self.stack = min(4, self.rows)
        self.pitch = (self._skewed(self.lanes * self.load) + 1) * self.stack
        self.parked = (self.planes * self.rows // self.stack * self.pitch, "float32")

    def _skewed(self, element: Expr) -> Expr:
        """One slot in each line of banks is skipped, so that strides of 2, 4 and 8 do not conflict."""
        return element + (element >> (32 // self.stack).bit_length() - 1)

    def _slot(self, plane: Expr, first_row: Expr, skewed: Expr) -> Expr:
        return (plane * self.rows + first_row) // self.stack * self.pitch + skewed * self.stack

    def emit(self, source: Array, result: Array) -> None:
        with k.launch(math.prod(self.grid), self.threads) as (block, thread):
            (parked,) = k.shared(self.parked)
            plane_block, *place, channel_block = k.unravel(block, self.grid)
            firsts = [one.first for one in self.windows] + [self.run_starts]
            corner = [_look_up(first, at) for first, at in zip(firsts, place)]
            channel = channel_block * self.slice
            for item in k.shared_out(self.planes * self.lanes, thread, self.threads):
                own, lane = k.unravel(item, [self.planes, self.lanes])
                with k.when(plane_block * self.planes + own < self.planes_total):
                    strides = k.row_major([self.planes_total, *self.source, self.channels])
                    start = k.let(source.offset([plane_block * self.planes + own, *corner, channel], strides))
                    self._park(parked, own, lane, self._sum_rows(source, start, strides, place, lane))
            k.barrier()
            for item in k.shared_out(self.planes * self.groups, thread, self.threads):
                own, group = k.unravel(item, [self.planes, self.groups])
                column, member = k.unravel(group * self.store, [self.tile[2], self.slice])
                plane, column = plane_block * self.planes + own, place[2] * self.tile[2] + column
                with k.when(k.all_of(plane < self.planes_total, column < self.result[2])):
                    sums = self._sum_columns(parked, own, column, member, corner[2])
                    self._store(result, sums, plane, place, column, channel + member)

    def _element(self, lane: Expr, v: Expr) -> Expr:
        return lane * self.load + v if self.packed else lane + v * self.lanes

    def _sum_rows(self, source: Array, start: Expr, strides: list[int], place: list[Expr], lane: Expr) -> Array:
        """Sums over depth and height, as [row, element]."""
        (depth, height), (planes, lines) = self.windows, self.tile[:2]
        padded = np.pad(height.weights, ((0, 0), (0, self.chunks * self.in_flight - height.span), (0, 0)))
        count, width = (1, self.load) if self.packed else (self.load, 1)
        offsets = k.local("offsets", count, "int32")
        for v in k.unrolled(count):
            element = k.minimum(self._element(lane, v), self.length - width)
            whole = self.slice == self.channels
            offsets[v] = element if whole else k.dot(k.unravel(element, [self.length, self.slice]), [self.channels, 1])
        sums = k.local("sums", self.rows * self.load, "float32")
        sums.clear()
        for kd in k.serial(depth.span):
            in_plane = sums if self.leading[0] is None else k.local("in_plane", lines * self.load, "float32")
            in_plane.clear()
            for chunk in k.serial(self.chunks):
                raw = k.local("raw", self.in_flight * self.load, source.dtype)
                top = k.let(start + source.offset([kd, chunk * self.in_flight], strides[1:3]))
                for u in k.unrolled(self.in_flight):  # All loads come first, so that they overlap.
                    exists = k.any_of(height.span % self.in_flight == 0, chunk * self.in_flight + u < height.span)
                    for v in k.unrolled(count):
                        index = top + offsets[v] + source.offset([u], strides[2:3])
                        move(raw, u * self.load + v, source, index, width, exists)
                for u in k.unrolled(self.in_flight):
                    weights = _read(padded, (place[1] * self.chunks + chunk) * self.in_flight + u, lines)
                    _add_products(in_plane, weights, raw, u * self.load, self.load)
            if in_plane is not sums:
                _add_products(
                    sums, _read(depth.weights, place[0] * depth.span + kd, planes), in_plane, 0, in_plane.size
                )
        return sums

    def _park(self, parked: Array, own: Expr, lane: Expr, sums: Array) -> None:
        for v in k.unrolled(self.load):
            skewed = self._skewed(lane * self.load) + v if self.packed else self._skewed(self._element(lane, v))
            for part in k.unrolled(self.rows // self.stack):
                stack = k.local("stack", self.stack, "float32")
                for i in k.unrolled(self.stack):
                    stack[i] = sums[(part * self.stack + i) * self.load + v]
                move(parked, self._slot(own, part * self.stack, skewed), stack, 0, self.stack)

    def _sum_columns(self, parked: Array, own: Expr, column: Expr, member: Expr, run_start: Expr) -> Array:
        """Sums over width, as [element, row]."""
        taps = self.columns.span
        together = self.store if self.slice % self.store == 0 else 1  # Elements that share a column.
        per_read = min(4, 1 << (taps - 1).bit_length())
        reads = k.ceil_div(taps, per_read)
        padded = np.pad(self.columns.weights[:, :, 0], ((0, 0), (0, reads * per_read - taps)))
        table = padded.reshape(-1, reads, per_read).swapaxes(0, 1)
        sums = k.local("sums", self.store * self.rows, "float32")
        sums.clear()
        for p in k.unrolled(self.store // together):
            ahead, channel = (0, member) if together == self.store else k.unravel(member + p, [self.store, self.slice])
            left = k.let((_look_up(self.columns.first, column + ahead) - run_start) * self.slice + channel)
            for read in (k.unrolled if reads <= 8 else k.serial)(reads):
                weights = _read(table, read * self.result[2] + column + ahead, per_read)
                for q in k.unrolled(per_read):
                    tap = read * per_read + q
                    with k.when(tap < taps):
                        values = k.local("values", together * self.rows, "float32")
                        skewed = k.let(self._skewed(left + tap * self.slice))
                        for v in k.unrolled(together):
                            for part in k.unrolled(self.rows // self.stack):
                                slot = self._slot(own, part * self.stack, skewed + v)
                                move(values, v * self.rows + part * self.stack, parked, slot, self.stack)
                        with k.when(weights[q] != 0):
                            for i in k.unrolled(values.size):
                                sums[p * self.rows + i] += weights[q] * values[i]
        return sums

    def _store(self, result: Array, sums: Array, plane: Expr, place: list[Expr], column: Expr, channel: Expr) -> None:
        strides = k.row_major([self.planes_total, *self.result, self.channels])
        d, h = (at * n for at, n in zip(place, self.tile[:2]))
        start = k.let(result.offset([plane, d, h, column, channel], strides))
        for jd in k.unrolled(self.tile[0]):
            for jh in k.unrolled(self.tile[1]):
                with k.when(k.all_of(d + jd < self.result[0], h + jh < self.result[1])):
                    done = k.local("done", self.store, result.dtype)
                    for v in k.unrolled(self.store):
                        done[v] = sums[v * self.rows + jd * self.tile[1] + jh]
                    move(result, start + result.offset([jd, jh], strides[1:3]), done, 0, self.store)


def _read(table: np.ndarray, entry: Expr, count: int) -> Array:
    """An entry of `count` values."""
    values = k.local("entry", count, str(table.dtype))
    ConstantTable(table).read(values, 0, entry * count, count)
    return values


def _look_up(table: np.ndarray, entry: Expr) -> Expr:
    """An integer, with no load where the table is a straight line between its clamped ends."""
    low, high = int(table[0]), int(table[-1])
    middle = len(table) // 2
    step = int(table[middle] - table[middle - 1])
    origin = int(table[middle]) - middle * step
    if np.array_equal(table, np.clip(origin + step * np.arange(len(table)), low, high)):
        return k.let(k.minimum(k.maximum(entry * step + origin, low), high))
    return k.let(_read(table, entry, 1)[0])


def _add_products(sums: Array, weights: Array, values: Array, start: Expr, count: int) -> None:
    """sums[i, v] += weights[i] x values[start + v]. A zero weight adds nothing, even to an infinite value."""
    wide = k.local("wide", count, "float32")
    for v in k.unrolled(count):
        wide[v] = values[start + v]
    for i in k.unrolled(weights.size):
        with k.when(weights[i] != 0):
            for v in k.unrolled(count):
                sums[i * count + v] += weights[i] * wide[v]
