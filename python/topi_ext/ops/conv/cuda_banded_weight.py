"""The weight gradient of long depthwise filters on tensor cores.

An `mma` sums over lines, for every pair of a gradient's pixel and a source pixel near it. All groups add to the same
sums, and a tap's gradient is one diagonal of them.
"""

import math

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import pipelined
from ...kernels.reduce import sum_parts
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks, set_default
from ...kernels.tensor_core import WARP, load_matrices, multiply_add
from ...runtime.workload import TensorSpec
from .bands import STEP, Bands, Planes
from .bias_gradient import bias_gradient
from .geometry import Gather, gather_of
from .workload import ConvWorkload


class BandedWeight(Template):
    name = "conv_banded_weight.cuda"
    fuses = defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        gather = gather_of(workload)
        start = Bands.define_knobs(cfg, gather, target)
        cfg.define_knob("held_taps", [1, 2, 3, 4, 5, 7])  # Of those across the lines, in one warp.
        cfg.define_knob("line_warps", [1, 2, 4, 7, 8])
        cfg.define_knob("slots", [2, 1])
        cfg.define_knob("waves", [1, 2, 4])
        across, along = (axis.taps for axis in (gather.axes[:0:-1] if start["tall"] else gather.axes[1:]))
        most = 7 if along <= 17 else 4 if along <= 33 else 2
        tap_warps = k.ceil_div(across, most)
        held = {"held_taps": k.ceil_div(across, tap_warps), "line_warps": max(1, 4 // tap_warps)}
        wishes = [{**start, **held}, {"images": start["images"] // 2}, {"images": 1}, {"slots": 1}]
        set_default(self, cfg, workload, target, wishes, resident=2)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        bands, blocks = kernel.bands, math.prod(kernel.grid)
        return {
            **launch_features(target, blocks, kernel.threads, kernel.shared_bytes, kernel.registers),
            **bands.features(),
            "tap_use": bands.across.taps / (kernel.warps[1] * kernel.held),
            "tile_use": bands.lines / k.round_up(bands.lines, kernel.warps[0] * STEP),
            "turns": kernel.items / kernel.grid[0],
        }

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        partial = k.extern(f"{workload.op}_partial", inputs, [kernel.partial], kernel.emit)
        return [*k.extern(workload.op, partial, workload.outputs[:1], kernel.finish), *bias_gradient(workload, inputs)]


class _Kernel:
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        self.gather, self.bands = gather, (bands := Bands(gather, cfg))
        self.held, self.slots = cfg["held_taps"].val, cfg["slots"].val
        require(self.held <= bands.across.taps, "holds more taps than there are")
        self.warps = [cfg["line_warps"].val, k.ceil_div(bands.across.taps, self.held)]
        self.threads = math.prod(self.warps) * WARP
        self.planes = [Planes(gather.result, bands, 0, bands.segments * bands.groups * STEP), bands.source]
        self.shared = [(self.slots * planes.size, gather.dtype) for planes in self.planes]
        self.products = [math.prod(self.warps), STEP, bands.steps * STEP + 1]  # Of one tap a warp, in shared memory.
        self.overlay = (math.prod(self.products), "float32")
        self.shared_bytes = max(k.shared_bytes(*self.shared), k.shared_bytes(self.overlay))
        self.sums = [self.held, bands.steps, 2, 4]
        self.registers = math.prod(self.sums) + 4 * bands.groups + 48
        self.resident = resident_blocks(target, self.threads, self.shared_bytes, self.registers)
        self.items = k.ceil_div(gather.source.batch, bands.images)
        splits = max(1, MULTIPROCESSORS * self.resident * cfg["waves"].val // gather.groups)
        self.grid = [k.ceil_div(self.items, k.ceil_div(self.items, splits)), gather.groups]
        self.partial = TensorSpec("partial", (*self.grid, bands.across.taps, bands.along.taps), "float32")

    def emit(self, grad: Array, data: Array, partial: Array) -> None:
        with k.launch(math.prod(self.grid), self.threads, self.resident) as (block, thread):
            *tiles, products = k.shared(*self.shared, reused_as=self.overlay)
            split, channel = k.unravel(block, self.grid)
            line_warp, tap_warp, lane = k.unravel(thread, [*self.warps, WARP])

            def fill(turn: Expr, slot: Expr) -> None:
                corner = (turn * self.grid[0] + split) * self.bands.images, channel
                for planes, tile, array in zip(self.planes, tiles, (grad, data)):
                    planes.fill(tile, slot * planes.size, array, corner, (thread, self.threads))

            sums = k.local("sums", math.prod(self.sums), "float32")
            sums.clear()
            for _, slot in pipelined(k.let(k.share_of(self.items, split, self.grid[0])), self.slots, fill):
                for turn in k.serial(k.share_of(k.ceil_div(self.bands.lines, STEP), line_warp, self.warps[0])):
                    first = (turn * self.warps[0] + line_warp) * STEP
                    self._multiply(sums, tiles, slot, first, tap_warp * self.held, lane)
            for held in range(self.held):
                self._add_diagonals(sums, held, products, partial, block, thread)

    def _multiply(self, sums: Array, tiles: list[Array], slot: Expr, first: Expr, first_tap: Expr, lane: Expr) -> None:
        """Both operands are transposed as they load. A's registers go by pixels first, and B's by lines."""
        bands, strides = self.bands, k.row_major(self.sums)
        segment, image, line = k.unravel(first + lane // STEP * 8 + lane % 8, bands.shape)
        start = self.planes[0].start(segment, image, line, segment < bands.segments) + lane // 8 % 2 * 8
        start, a = k.held(slot * self.planes[0].size + start), k.local("a", 4 * bands.groups, "uint32")
        for group in k.unrolled(bands.groups):
            load_matrices(a, 4 * group, 4, tiles[0].at(start + group * STEP), transpose=True)
        place = k.unravel(first + lane % STEP, bands.shape)
        for held in k.unrolled(self.held):
            with k.when(k.any_of(bands.across.taps % self.held == 0, first_tap + held < bands.across.taps)):
                start = bands.source_start(place, first_tap + held, place[0] < bands.segments) + lane // STEP * 8
                start = k.held(slot * bands.source.size + start)
                for position, step in enumerate(bands.read):
                    b = k.local("b", 4, "uint32")
                    load_matrices(b, 0, 4, tiles[1].at(start + position * STEP), transpose=True)
                    for group, own_step in bands.users(step):
                        for half in range(2):
                            at = k.dot([held, own_step, half, 0], strides)
                            multiply_add(self.gather.dtype, sums, at, a, 4 * group, b, 2 * half)

    def _add_diagonals(
        self, sums: Array, held: int, products: Array, partial: Array, block: Expr, thread: Expr
    ) -> None:
        bands, strides, count = self.bands, k.row_major(self.products), math.prod(self.sums[1:])
        warp, row, pair = k.unravel(thread, [self.products[0], 8, 4])
        k.barrier()
        for i in k.unrolled(count):
            products[k.dot([warp, i // 2 % 2 * 8 + row, i // 4 * 8 + pair * 2 + i % 2], strides)] = sums[
                held * count + i
            ]
        k.barrier()
        for item in k.shared_out(self.warps[1] * bands.along.taps, thread, self.threads):
            tap_warp, along = k.unravel(item, [self.warps[1], bands.along.taps])
            across, total = tap_warp * self.held + held, k.local("total", 1, "float32")
            total[0] = 0
            for line_warp in k.serial(self.warps[0]):
                for pixel in k.unrolled(STEP):
                    source = bands.along.reads(pixel, along)[1] - bands.low
                    total[0] += products[k.dot([line_warp * self.warps[1] + tap_warp, pixel, source], strides)]
            with k.when(across < bands.across.taps):
                partial[partial.offset([block, across, along], k.row_major(self.partial.shape)[1:])] = total[0]

    def finish(self, partial: Array, result: Array) -> None:
        def place(column: Expr) -> tuple[Expr, Expr]:
            channel, across, along = k.unravel(column, self.partial.shape[1:])
            return True, self.gather.weight_offset(0, channel, self.bands.taps(across, along))

        sum_parts(partial, self.grid[0], result, place)
