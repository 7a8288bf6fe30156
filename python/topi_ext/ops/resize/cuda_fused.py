"""Either direction as one gather with no atomics. Only run-time sizes take scratch, for their tables.

Tensors are seen as [plane, D, H, W, C]; with channels first, each channel is a plane and C is 1. A block sums over
depth and height into registers, parks those rows in shared memory, and then sums over width.
"""

import functools
import math
from collections.abc import Mapping

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import three_axes
from ...kernels.memory import VECTOR_BYTES, move
from ...kernels.resources import launch_features, set_default
from ...runtime.build import Program, expose_scratch
from ...runtime.lengths import Length, evaluate, expression, known_factor, typical
from ...runtime.workload import CHANNELS_FIRST, TensorSpec, itemsize
from ..operator import BACKWARD
from .bands import CompiledBands, windows
from .filters import filters
from .scratch_bands import ScratchBands
from .workload import ResizeWorkload

# Limits for run-time sizes. TVM asks for more shared memory only at a first launch, and gives no launch bound.
_PLAIN_SHARED_BYTES, _UNBOUNDED_THREADS = 48 << 10, 256


class _Geometry:
    def __init__(self, w: ResizeWorkload) -> None:
        require(w.batch != 0, "takes no empty batch")
        require(w.dtype != "float64" and not w.has_labels, "sums in float32")
        require(w.extrapolation_value == 0, "gives zeros outside the image")
        self.transposed = w.direction == BACKWARD
        self.planes, self.channels = (w.batch * w.channels, 1) if w.layout == CHANNELS_FIRST else (w.batch, w.channels)
        require(typical(self.planes) < 1 << 30, "has too many planes")
        self.source, self.result = (three_axes(size) for size in (w.size, w.out_size)[:: -1 if self.transposed else 1])
        self.axes = [*[None] * (3 - len(w.size)), *filters(w)]


class Fused(Template):
    name = "resize_fused.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target) -> None:
        shape = _Geometry(workload)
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
        ratio, taps = shape.source[2] / width, windows(shape.axes[2], shape.transposed, 1).span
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
        kernel = _ExactKernel(workload, cfg)
        in_flight = kernel.bands.in_flight * kernel.load * (itemsize(workload.dtype) if kernel.loads_vectors else 4)
        registers = max(kernel.rows * kernel.load + in_flight // 4, kernel.rows * kernel.store) + 28
        blocks, shared = math.prod(kernel.grid), k.shared_bytes(kernel.parked)
        reads = blocks * kernel.planes * kernel.row_length * math.prod(kernel.bands.spans[:2])
        uses = [
            n * kernel.planes / k.round_up(n * kernel.planes, kernel.threads)
            for n in (kernel.load_lanes, kernel.store_groups)
        ]
        return {
            **launch_features(target, blocks, kernel.threads, shared, registers),
            "rereads": reads / workload.inputs[0].size,
            "load_bytes": itemsize(workload.dtype) * (kernel.load if kernel.loads_vectors else 1),
            "bytes_in_flight": in_flight,
            "bytes_per_block": workload.nbytes / blocks,
            "first_step_use": uses[0],
            "second_step_use": uses[1],
            "first_step_turns": kernel.load_lanes * kernel.planes / kernel.threads,
            "second_step_turns": kernel.store_groups * kernel.planes / kernel.threads,
            "ratio": workload.inputs[0].size / workload.outputs[0].size,
        }

    def resizes(self, cfg: ConfigEntity, stand_in: ResizeWorkload, exact: ResizeWorkload) -> bool:
        shared = k.shared_bytes(_resizable_kernel(stand_in, cfg).parked)
        return evaluate(shared, exact.runtime_sizes) <= _PLAIN_SHARED_BYTES

    def compute(
        self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        if workload.typical is workload:
            return k.extern(workload.op, inputs, workload.outputs, _ExactKernel(workload, cfg).emit)
        kernel = _ResizableKernel(workload, cfg)
        return k.extern(workload.op, [*inputs, kernel.bands.tabulate()], workload.outputs, kernel.emit_from)

    def program(self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target) -> Program:
        """A kernel learns a number only from a shape, so each run-time step is a length of an empty scratch."""
        steps = [step.formula for step in workload.steps or () if isinstance(step, Length)]
        # The zero comes first, or TVM would refuse the strides that PyTorch gives the tensor.
        carriers = [te.placeholder((0, expression(step, "int32")), "float32", f"{step}_carrier") for step in steps]
        inputs = workload.placeholders()
        args = [*inputs, *self.compute(cfg, workload, target, *inputs), *carriers]
        func, scratch = expose_scratch(self.create_schedule(cfg, workload, target, args).mod["main"])
        return Program(func, (*(TensorSpec(step, (0, step), "float32") for step in steps), *scratch))


class _Kernel(_Geometry):
    bands: CompiledBands | ScratchBands

    def __init__(self, w: ResizeWorkload, cfg: ConfigEntity) -> None:
        super().__init__(w)
        self.tile = [cfg[name].val for name in ("depth", "height", "width")]
        self.tile_channels, self.load, self.store = cfg["channels"].val, cfg["load"].val, cfg["store"].val
        self.rows = self.tile[0] * self.tile[1]
        self.stacked_rows = min(4, self.rows)  # Rows of an element that are parked side by side, to move in one access.
        self.has_all_channels = self.tile_channels == self.channels
        self.row_multiple = self.source[2] * self.channels if self.has_all_channels else self.tile_channels

    def _lay_out_row(self) -> None:
        # Where rows are not aligned, a thread's elements lie a whole team apart instead of in one vector.
        self.loads_vectors = self.load != 3 and self.row_multiple % self.load == 0
        self.align = self.load // math.gcd(self.load, self.tile_channels) if self.loads_vectors else 1
        self.row_length = self.bands.run(self.align) * self.tile_channels  # Of a parked row.
        self.load_lanes, self.store_groups = (
            k.ceil_div(self.row_length, self.load),
            self.tile[2] * self.tile_channels // self.store,
        )
        self.pitch = (self._skewed(self.load_lanes * self.load) + 1) * self.stacked_rows

    def _lay_out_block(self, wanted: int, most_threads: int, most_planes: Expr) -> None:
        work = k.maximum(self.load_lanes, self.store_groups)
        self.planes_total, self.planes = self.planes, k.maximum(1, k.minimum(most_planes, wanted // work))
        turns = k.ceil_div(self.planes * work, most_threads)
        self.threads = k.round_up(k.ceil_div(self.planes * work, turns), 32)
        counts = [k.ceil_div(length, n) for length, n in zip(self.result, self.tile)]
        self.grid = [k.ceil_div(self.planes_total, self.planes), *counts, self.channels // self.tile_channels]
        self.parked = (self.planes * (self.rows // self.stacked_rows) * self.pitch, "float32")

    def _skewed(self, element: Expr) -> Expr:
        """One slot in each line of banks is skipped, so that strides of 2, 4 and 8 do not conflict."""
        line = 32 // self.stacked_rows
        return element + (element // line if isinstance(element, Length) else element >> line.bit_length() - 1)

    def _slot(self, plane: Expr, first_row: Expr, skewed: Expr) -> Expr:
        return (plane * self.rows + first_row) // self.stacked_rows * self.pitch + skewed * self.stacked_rows

    def emit(self, source: Array, result: Array) -> None:
        with k.launch(math.prod(self.grid), self.threads) as (block, thread):
            (parked,) = k.shared(self.parked)
            plane_block, *place, channel_block = k.unravel(block, self.grid)
            corner, self.counts = self.bands.locate(place, self.align)
            channel = channel_block * self.tile_channels
            for item in k.shared_out(self.planes * self.load_lanes, thread, self.threads):
                block_plane, lane = k.unravel(item, [self.planes, self.load_lanes])
                with k.when(plane_block * self.planes + block_plane < self.planes_total):
                    strides = k.row_major([self.planes_total, *self.source, self.channels])
                    start = k.let(source.offset([plane_block * self.planes + block_plane, *corner, channel], strides))
                    self._park(parked, block_plane, lane, self._sum_rows(source, start, strides, place, lane))
            k.barrier()
            for item in k.shared_out(self.planes * self.store_groups, thread, self.threads):
                block_plane, group = k.unravel(item, [self.planes, self.store_groups])
                column, member = k.unravel(group * self.store, [self.tile[2], self.tile_channels])
                plane, column = plane_block * self.planes + block_plane, place[2] * self.tile[2] + column
                with k.when(k.all_of(plane < self.planes_total, column < self.result[2])):
                    sums = self._sum_columns(parked, block_plane, column, member, corner[2])
                    self._store(result, sums, plane, place, column, channel + member)

    def _element(self, lane: Expr, v: Expr) -> Expr:
        return lane * self.load + v if self.loads_vectors else lane + v * self.load_lanes

    def _sum_rows(self, source: Array, start: Expr, strides: list[Expr], place: list[Expr], lane: Expr) -> Array:
        """Sums over depth and height, as [row, element]."""
        (depth, height), lines, in_flight = self.counts, self.tile[1], self.bands.in_flight
        known = isinstance(height, int)
        count, width = (1, self.load) if self.loads_vectors else (self.load, 1)
        offsets = k.local("offsets", count, "int32")
        for v in k.unrolled(count):
            element = k.minimum(self._element(lane, v), self.row_length - width)
            offsets[v] = (
                element
                if self.has_all_channels
                else k.dot(k.unravel(element, [1, self.tile_channels]), [self.channels, 1])
            )
        sums = k.local("sums", self.rows * self.load, "float32")
        sums.clear()
        for kd in k.serial(depth):
            in_plane = sums if self.axes[0] is None else k.local("in_plane", lines * self.load, "float32")
            in_plane.clear()
            for chunk in k.serial(_groups_of(height, in_flight)):
                raw = k.local("raw", in_flight * self.load, source.dtype)
                top = k.let(start + source.offset([kd, chunk * in_flight], strides[1:3]))
                for u in k.unrolled(in_flight):  # All loads come first, so that they overlap.
                    exists = k.any_of(known and height % in_flight == 0, chunk * in_flight + u < height)
                    for v in k.unrolled(count):
                        index = top + offsets[v] + source.offset([u], strides[2:3])
                        move(raw, u * self.load + v, source, index, width, exists)
                for u in k.unrolled(in_flight):
                    weights = self.bands.row_weights(place[1], chunk, u)
                    _add_products(in_plane, weights, raw, u * self.load, self.load)
            if in_plane is not sums:
                _add_products(sums, self.bands.plane_weights(place[0], kd), in_plane, 0, in_plane.size)
        return sums

    def _park(self, parked: Array, block_plane: Expr, lane: Expr, sums: Array) -> None:
        for v in k.unrolled(self.load):
            skewed = self._skewed(lane * self.load) + v if self.loads_vectors else self._skewed(self._element(lane, v))
            for part in k.unrolled(self.rows // self.stacked_rows):
                stack = k.local("stack", self.stacked_rows, "float32")
                for i in k.unrolled(self.stacked_rows):
                    stack[i] = sums[(part * self.stacked_rows + i) * self.load + v]
                move(parked, self._slot(block_plane, part * self.stacked_rows, skewed), stack, 0, self.stacked_rows)

    def _sum_columns(self, parked: Array, block_plane: Expr, column: Expr, member: Expr, run_start: Expr) -> Array:
        """Sums over width, as [element, row]."""
        per_read = self.bands.per_read
        together = self.store if self.tile_channels % self.store == 0 else 1  # Elements that share a column.
        sums = k.local("sums", self.store * self.rows, "float32")
        sums.clear()
        for p in k.unrolled(self.store // together):
            ahead, channel = (
                (0, member) if together == self.store else k.unravel(member + p, [self.store, self.tile_channels])
            )
            first, taps = self.bands.column_window(column + ahead)
            left, reads = k.let((first - run_start) * self.tile_channels + channel), _groups_of(taps, per_read)
            for read in (k.unrolled if isinstance(reads, int) and reads <= 8 else k.serial)(reads):
                weights = self.bands.column_weights(column + ahead, read)
                for q in k.unrolled(per_read):
                    tap = read * per_read + q
                    with k.when(not isinstance(taps, int) or tap < taps):
                        values = k.local("values", together * self.rows, "float32")
                        skewed = k.let(self._skewed(left + tap * self.tile_channels))
                        for v in k.unrolled(together):
                            for part in k.unrolled(self.rows // self.stacked_rows):
                                slot = self._slot(block_plane, part * self.stacked_rows, skewed + v)
                                move(values, v * self.rows + part * self.stacked_rows, parked, slot, self.stacked_rows)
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


class _ExactKernel(_Kernel):
    bands: CompiledBands

    def __init__(self, w: ResizeWorkload, cfg: ConfigEntity) -> None:
        super().__init__(w, cfg)
        require(
            self.tile_channels % self.store == 0
            or (self.has_all_channels and self.tile[2] * self.tile_channels % self.store == 0),
            "splits a store",
        )
        self.bands = CompiledBands(self.axes, self.transposed, self.tile, cfg["rows_in_flight"].val)
        self._lay_out_row()
        self._lay_out_block(cfg["threads"].val, cfg["threads"].val * 4 // 3, self.planes)


class _ResizableKernel(_Kernel):
    """The host cuts each row into even tiles near the config's width, and sizes the blocks to match."""

    bands: ScratchBands

    def __init__(self, w: ResizeWorkload, cfg: ConfigEntity) -> None:
        super().__init__(w, cfg)
        self.store = math.gcd(self.store, known_factor(self.result[2] * self.channels))
        if self.load == 8 and self.row_multiple % 8 != 0:
            self.load = 4
        tiles = k.maximum((2 * self.result[2] + self.tile[2]) // (2 * self.tile[2]), 1)
        typical_bands = _ExactKernel(w.typical, cfg).bands
        # A column's last read of weights may reach past its window. Those are zeros, and what they meet is ignored.
        spare = (self._skewed(typical_bands.per_read * self.tile_channels) + 1) * self.stacked_rows
        room = max(1, (_PLAIN_SHARED_BYTES // 4 - spare) // (self.rows // self.stacked_rows))
        self._cut_rows(tiles, typical_bands)
        # Tiles that do not fit are cut further, with a margin since their overlap does not shrink.
        self._cut_rows(tiles * (1 + k.minimum(self.pitch // room, 1) * (3 * self.pitch // (2 * room))), typical_bands)
        fitting = room // self.pitch
        wanted, most = (min(n, _UNBOUNDED_THREADS) for n in (cfg["threads"].val, cfg["threads"].val * 4 // 3))
        self._lay_out_block(wanted, most // 32 * 32, k.minimum(self.planes, fitting))
        self.parked = (self.parked[0] + spare, "float32")

    def _cut_rows(self, tiles: Expr, typical_bands: CompiledBands) -> None:
        self.tile[2] = k.round_up(
            k.ceil_div(self.result[2], tiles), self.store // math.gcd(self.store, self.tile_channels)
        )
        self.bands = ScratchBands(self.axes, self.transposed, self.tile, typical_bands)
        self._lay_out_row()

    def emit_from(self, source: Array, table: Array, result: Array) -> None:
        self.bands.table = table
        self.emit(source, result)


_resizable_kernel = functools.lru_cache(256)(_ResizableKernel)  # Every new shape asks whether it fits.


def _groups_of(count: Expr, size: int) -> Expr:
    return k.ceil_div(count, size) if isinstance(count, int) else k.divide(count + (size - 1), size)[0]


def _add_products(sums: Array, weights: Array, values: Array, start: Expr, count: int) -> None:
    """sums[i, v] += weights[i] x values[start + v]. A zero weight adds nothing, even to an infinite value."""
    wide = k.local("wide", count, "float32")
    for v in k.unrolled(count):
        wide[v] = values[start + v]
    for i in k.unrolled(weights.size):
        with k.when(weights[i] != 0):
            for v in k.unrolled(count):
                sums[i * count + v] += weights[i] * wide[v]
