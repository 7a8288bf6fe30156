"""Long depthwise filters on tensor cores, forward and backward-data: lines are an `mma`'s rows, and the band its B.

A block has one channel of a few images. No product joins two images, so a NaN stays in its own.
"""

import math
from typing import Any

from tvm import te, tirx
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import RegisterRow
from ...kernels.memory import commit_copies, copy_async, wait_for_copies
from ...kernels.resources import launch_features, resident_blocks, set_default
from ...kernels.tensor_core import WARP, load_matrices, multiply_add
from ..outlet import Outlet
from . import compute
from .bands import STEP, Bands
from .geometry import Gather, gather_of
from .result_store import RowStore
from .workload import ConvWorkload

_RUN = 4  # Neighbouring results that a lane has of each group: two from each of its two products.


class Banded(Template):
    name = "conv_banded.cuda"
    fuses = defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        start = Bands.define_knobs(cfg, gather_of(workload), target)
        cfg.define_knob("line_tiles", [2, 1, 4])  # Of 16 lines, in one warp.
        cfg.define_knob("warps", [4, 1, 2, 7, 8])
        wishes = [{**start, "line_tiles": 2, "warps": 4}, {"images": 1}, {"line_tiles": 1}]
        set_default(self, cfg, workload, target, wishes, resident=3)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        shared, slots = k.shared_bytes(*kernel.shared), kernel.rounds * kernel.warps * kernel.line_tiles * STEP
        return {
            **launch_features(target, math.prod(kernel.grid), kernel.threads, shared, kernel.registers),
            **kernel.bands.features(),
            "tile_use": kernel.bands.lines / slots,
        }

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        return k.extern(workload.op, [inputs[0], kernel.pairs(inputs[1]), *inputs[2:]], workload.outputs, kernel.emit)


class _Kernel:
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        self.gather, self.bands = gather, (bands := Bands(gather, cfg))
        self.line_tiles, self.warps = cfg["line_tiles"].val, cfg["warps"].val
        self.threads = self.warps * WARP
        self.rounds = k.ceil_div(bands.lines, self.warps * self.line_tiles * STEP)
        self.grid = [k.ceil_div(gather.source.batch, bands.images), gather.groups]
        self.table = [bands.across.taps, (bands.steps + 1) * STEP, 2]
        self.shared = [(bands.source.size, gather.dtype), (math.prod(self.table[:2]), "uint32")]
        self.sums = [self.line_tiles, bands.groups, 2, 4]
        self.registers = math.prod(self.sums) + 4 * bands.steps + 4 * self.line_tiles + 40
        self.resident = resident_blocks(target, self.threads, k.shared_bytes(*self.shared), self.registers)

    def pairs(self, kernel: te.Tensor) -> te.Tensor:
        """For each distance from a result to a source pixel, the weights at it and at the next: one register of B."""
        w, bands, along = self.gather.workload, self.bands, self.bands.along

        def element(channel: Any, across: Any, place: Any, second: Any) -> Any:
            reach = (place + second - STEP + bands.low - along.shift) * (1 if along.gap > 0 else -1)
            tap = te.max(0, te.min(reach // abs(along.gap), along.taps - 1))
            weight = kernel(*compute.weight_index(w, 0, channel, bands.taps(across, tap)[-len(w.kernel) :]))
            return te.if_then_else(k.equal(tap * abs(along.gap), reach), weight, tirx.const(0, w.dtype))

        return te.compute((self.gather.groups, *self.table), element, f"{w.op}_pairs")

    def emit(self, source: Array, pairs: Array, *others: Array) -> None:
        bands = self.bands
        with k.launch(math.prod(self.grid), self.threads, self.resident) as (block, thread):
            pixels, table = k.shared(*self.shared)
            group, channel = k.unravel(block, self.grid)
            warp, lane = k.unravel(thread, [self.warps, WARP])
            bands.source.fill(pixels, 0, source, (group * bands.images, channel), (thread, self.threads))
            for item in k.shared_out(table.size // 4, thread, self.threads):
                copy_async(table, item * 4, pairs, pairs.offset([channel, item], [2 * table.size, 8]), 4, True)
            commit_copies()
            rows = RowStore(Outlet.of(self.gather.workload.epilogue, others), self._row(others[-1].dtype), channel)
            wait_for_copies()
            k.barrier()
            for turn in k.serial(self.rounds):
                first = k.let((turn * self.warps + warp) * self.line_tiles * STEP)
                with k.when(first < bands.lines):
                    self._store(rows, self._multiply(pixels, table, first, lane), group * bands.images, first, lane)

    def _row(self, dtype: str) -> RegisterRow:
        image, run = self.gather.result._replace(dtype=dtype), 1 if self.bands.is_tall else _RUN
        end = image.size[2] if self.bands.is_tall else self.bands.segments * self.bands.groups * STEP
        return RegisterRow(image, range(run), k.steps(end, run), 1, 1)

    def _multiply(self, pixels: Array, table: Array, first: Expr, lane: Expr) -> Array:
        bands, strides = self.bands, k.row_major(self.sums)
        sums = k.local("sums", math.prod(self.sums), "float32")
        sums.clear()
        lines = (k.minimum(first + tile * STEP + lane % STEP, bands.lines - 1) for tile in range(self.line_tiles))
        places = [k.unravel(line, bands.shape) for line in lines]
        # Column n of product `half` is result 4 (n // 2) + 2 half + n % 2, which gives a lane its run.
        own = k.let(STEP + lane % 4 * 2 - (lane // 8 * _RUN + lane // 4 % 2))
        for tap in k.serial(bands.across.taps):
            b, row = k.local("b", 4 * bands.steps, "uint32"), k.held(tap * self.table[1] + own)
            for i in k.unrolled(b.size):
                distance = i // 4 * STEP + i % 2 * 8 - i // 2 % 2 * 2
                b[i] = table[row + distance]
            for tile, place in enumerate(places):
                start = k.held(bands.source_start(place, tap) + lane // STEP * 8)
                for position, step in enumerate(bands.read):
                    a = k.local("a", 4, "uint32")
                    load_matrices(a, 0, 4, pixels.at(start + position * STEP))
                    for group, own_step in bands.users(step):
                        for half in range(2):
                            at = k.dot([tile, group, half, 0], strides)
                            multiply_add(self.gather.dtype, sums, at, a, 0, b, 4 * own_step + 2 * half)
        return sums

    def _store(self, rows: RowStore, sums: Array, first_image: Expr, first: Expr, lane: Expr) -> None:
        bands, strides = self.bands, k.row_major(self.sums)
        for eight in k.unrolled(2 * self.line_tiles):
            segment, image, line = k.unravel(first + eight * 8 + lane // 4, bands.shape)
            with k.when(k.all_of(segment < bands.segments, first_image + image < self.gather.result.batch)):
                for group in k.unrolled(bands.groups):
                    at = k.let((segment * bands.groups + group) * STEP + lane % 4 * _RUN)

                    def value(i: Expr, _: Expr = 0, eight: Expr = eight, group: Expr = group) -> Expr:
                        return sums[k.dot([eight // 2, group, i // 2, eight % 2 * 2 + i % 2], strides)]

                    if not bands.is_tall:
                        rows.write(first_image + image, [0, line, at], value)
                        continue
                    for i in k.unrolled(_RUN):
                        with k.when(at + i < bands.along.length):
                            rows.write(first_image + image, [0, at + i, line], lambda *_, i=i, value=value: value(i))
