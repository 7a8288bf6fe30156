"""Forward and backward-data on tensor cores: weights are the rows of an `mma`, and cells its columns.

With a stride, backward-data multiplies no zeros: each pixel of a cell has its own taps.
"""

import math
from typing import Any

from tvm import te, tirx
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import copy_async, move, pipelined
from ...kernels.resources import launch_features, resident_blocks, set_default
from ...kernels.split import CARRY_DEPTH, Carry, corrections, needs_carry, product_dtypes
from ...kernels.tensor_core import TILE_COLUMNS, TILE_ROWS, WARP, load_matrices, multiply_add, round_to_tf32
from ...runtime.workload import itemsize
from ..outlet import Outlet
from . import compute
from .geometry import Gather, gather_of
from .staging import Bundles, Cells, Run, Stage, up_to
from .workload import ConvWorkload


class Mma(Template):
    name = "conv_mma.cuda"
    resizable = fuses = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        gather = gather_of(workload)
        bundles = Bundles(gather, target)
        row_tiles = k.ceil_div(bundles.result_width, TILE_ROWS)
        steps = k.ceil_div(bundles.source_width * itemsize(gather.dtype), 32)
        cfg.define_knob("height", gather.axes[1].tile_choices(1, 2, 4, 7))
        cfg.define_knob("width", gather.axes[2].tile_choices(2, 4, 7, 8, 14))
        cfg.define_knob("row_tiles", up_to(row_tiles, 1, 2, 4))  # Of 16 channels, in one warp.
        cfg.define_knob("row_warps", up_to(row_tiles, 1, 2, 4))
        cfg.define_knob("cell_warps", [1, 2, 4, 7, 8])
        cfg.define_knob("slab", up_to(steps, 1, 2, 4))  # Steps of 32 bytes of source channels staged at once.
        cfg.define_knob("slots", [2, 1, 3] if steps > 2 else [1])
        strided = gather.axes[1].spread > 1
        wishes = [
            {
                "height": 2 if row_tiles > 1 or strided else 4,
                "width": 2 if strided and gather.source.channels_last else 4,
                "row_tiles": 4,
                "cell_warps": 4,
                "slab": 2 if steps == 2 else 1,
            },
            {"height": 2},
            {"height": 1},
            {"row_tiles": 2, "cell_warps": 2},
            {"row_tiles": 1, "cell_warps": 1, "slab": 1, "slots": 1, "width": 1},
        ]
        set_default(self, cfg, workload, target, wishes, resident=2 if row_tiles > 1 else 3)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        pixels = math.prod(kernel.tile)
        require(kernel.threads <= 512, "has too many warps")
        results = pixels * TILE_COLUMNS * math.prod(kernel.warps) * kernel.row_tiles * TILE_ROWS * kernel.cells.use
        return {
            **launch_features(
                target, math.prod(kernel.grid), kernel.threads, k.shared_bytes(*kernel.shared), kernel.registers
            ),
            "tile_use": kernel.cells.use,
            "results": pixels * kernel.row_tiles,
            "staged_per_result": kernel.stage.size * kernel.slabs / results,
            "weights_per_result": kernel.slab_size * kernel.slabs / results,
            "load_bytes": 16 if kernel.stage.is_async else kernel.stage.run * itemsize(workload.dtype),
            "lane_bytes": kernel.stage.planes * 16,
            "row_cells": kernel.cells.counts[-1],
        }

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        return k.extern(
            workload.op, [inputs[0], kernel.fragments(inputs[1]), *inputs[2:]], workload.outputs, kernel.emit
        )


class _Kernel:
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        gather = gather.in_pieces()
        self.gather, self.bundles = gather, Bundles(gather, target)
        self.tile = [gather.axes[0].phases, cfg["height"].val, cfg["width"].val]
        self.row_tiles, self.slab = cfg["row_tiles"].val, cfg["slab"].val
        self.warps = [cfg["row_warps"].val, cfg["cell_warps"].val]
        self.threads = math.prod(self.warps) * WARP
        self.cells = Cells(gather, self.tile, TILE_COLUMNS * self.warps[1])
        self.step = 32 // itemsize(gather.dtype)  # Source channels in one `mma`.
        self.slabs = k.ceil_div(self.bundles.source_width, self.slab * self.step) * gather.pieces
        self.slots = min(cfg["slots"].val, self.slabs)
        reach, staged = self.cells.source_reach(), self.slab * self.step
        self.stage = Stage(gather.source, reach, self.bundles.source_width, staged)
        self.block_rows = self.warps[0] * self.row_tiles * TILE_ROWS
        self.owners = [self.bundles.count, k.ceil_div(self.bundles.result_width, self.block_rows)]
        self.grid = [*self.cells.blocks, *self.owners]
        self.slab_shape = [self.warps[0], self.slab, gather.taps, self.row_tiles, WARP, self.stage.chunk]
        self.slab_size = math.prod(self.slab_shape)
        self.shared = [
            (self.slots * self.stage.size, gather.dtype),
            (self.slots * self.slab_size, gather.dtype),
        ]
        across = gather.axes[2]
        held = 4 * self.row_tiles * (math.prod(self.tile) + across.taps) + 2 * len(across.offsets(self.tile[2]))
        self.carries = gather.workload.splits and needs_carry(self.slabs * staged * gather.taps)
        self.registers = max(64, held + 30 + self.carries * 2 * self.row_tiles * math.prod(self.tile))
        self.resident = resident_blocks(target, self.threads, k.shared_bytes(*self.shared), self.registers)

    def _place_of(self, slab: Expr) -> tuple[Expr, Expr]:
        """Its slab of channels, and its piece of the row of taps."""
        return (slab, 0) if self.gather.pieces == 1 else (slab // self.gather.pieces, slab % self.gather.pieces)

    def fragments(self, kernel: te.Tensor) -> te.Tensor:
        """The weights in the order in which lanes hold them. A lane's rows are neighbouring channels."""
        w, per_register = self.gather.workload, self.stage.chunk // 4
        held = (*w.kernel[:-1], self.gather.axes[2].taps)

        def element(*index: Any) -> Any:
            bundle, row_block, slab, warp, step, tap, row_tile, lane, part = index
            slab, piece = self._place_of(slab)
            register = part // per_register
            row = ((warp * 8 + lane // 4) * self.row_tiles + row_tile) * 2 + register % 2
            column = (register // 2 * 4 + lane % 4) * per_register + part % per_register
            exists, source, result = self.bundles.weight(
                bundle, (slab * self.slab + step) * self.step + column, row_block * self.block_rows + row
            )
            *leading, across = (tap // stride % count for stride, count in zip(k.row_major(held), held))
            is_tap, across = self.gather.tap_of(piece, across)
            weight, exists = (
                kernel(*compute.weight_index(w, source, result, [*leading, across])),
                k.all_of(exists, is_tap),
            )
            return te.if_then_else(exists, round_to_tf32(weight) if w.tf32 else weight, tirx.const(0, w.dtype))

        return te.compute((*self.owners, self.slabs, *self.slab_shape), element, f"{w.op}_fragments")

    def emit(self, source: Array, fragments: Array, *others: Array) -> None:
        outlet = Outlet.of(self.gather.workload.epilogue, others)
        with k.launch(math.prod(self.grid), self.threads, self.resident) as (block, thread):
            pixels, weights = k.shared(*self.shared)
            *place, bundle, row_block = k.unravel(block, self.grid)
            row_warp, cell_warp, lane = k.unravel(thread, [*self.warps, WARP])
            chunk = self.stage.chunk

            def fill(slab: Expr, slot: Expr) -> None:
                start = ((bundle * self.owners[1] + row_block) * self.slabs + slab) * self.slab_size
                for item in k.shared_out(self.slab_size // chunk, thread, self.threads, unroll=True):
                    copy_async(
                        weights, slot * self.slab_size + item * chunk, fragments, start + item * chunk, chunk, True
                    )
                channels, piece = self._place_of(slab)
                first, shift = (bundle, channels * self.slab * self.step), self.gather.shift_of(piece)
                self.stage.fill(pixels, slot * self.stage.size, source, place, first, (thread, self.threads), shift)

            # Column 2t + e is cell 4e + t, so that one store of a warp covers neighbouring cells.
            cell = cell_warp * TILE_COLUMNS + lane % 2 * 4 + lane % 8 // 2
            own_pixels = k.let(self.stage.cell(cell, lane // 8 % 2))
            strides = k.row_major(self.slab_shape)
            own_weights = k.let(row_warp * strides[0] + lane * chunk)
            sums = k.local("sums", math.prod(self.tile) * self.row_tiles * 4, "float32")
            sums.clear()
            carry = Carry(sums) if self.carries else None
            for _, slot in pipelined(self.slabs, self.slots, fill):
                for step in k.serial(self.slab):
                    first_pixel = own_pixels + slot * self.stage.size + self.stage.offset_of_planes(2 * step)
                    first_weight = own_weights + slot * self.slab_size + step * strides[1]
                    self._multiply(sums, pixels, first_pixel, weights, first_weight, carry)
            if carry:
                carry.finish()
            row = row_block * self.block_rows + (row_warp * 8 + lane // 4) * 2 * self.row_tiles
            first_cell = cell_warp * TILE_COLUMNS + lane % 4
            self._store(outlet, sums, place, first_cell, bundle, row)

    def _sums_at(self, pixel: list[Expr], row_tile: Expr) -> Expr:
        return (k.dot(pixel, k.row_major(self.tile)) * self.row_tiles + row_tile) * 4

    def _multiply(
        self, sums: Array, pixels: Array, first_pixel: Expr, weights: Array, first_weight: Expr, carry: Carry | None
    ) -> None:
        _, height, across = self.gather.axes
        held, terms = across.taps * self.row_tiles, self.step * self.gather.taps
        for kd, kh in self.gather.leading_taps():
            a = k.local("a", 4 * held, "uint32")
            for i in k.unrolled(held):
                at = ((kd * height.taps + kh) * held + i) * WARP * self.stage.chunk
                move(a, 4 * i, weights, first_weight + at, 4)
            for dtype in product_dtypes(self.gather.dtype, self.gather.workload.splits):
                a = a if dtype == self.gather.dtype else corrections(a, is_b=False)
                self._multiply_row(dtype, sums, a, pixels, first_pixel, kd, kh)
            if carry and terms > CARRY_DEPTH:
                carry.count(self.step * across.taps)
        if carry and terms <= CARRY_DEPTH:
            carry.count(terms)

    def _multiply_row(
        self, dtype: str, sums: Array, a: Array, pixels: Array, first_pixel: Expr, kd: Expr, kh: Expr
    ) -> None:
        """With one row of taps. For their corrections it loads the pixels again, which saves registers."""
        depth, height, across = self.gather.axes
        columns = across.offsets(self.tile[2])
        for jd, plane in depth.readers(self.tile[0], kd):
            for jh, line in height.readers(self.tile[1], kh):
                b = k.local("b", 2 * across.span(self.tile[2]), "uint32")
                for column in columns:
                    address = pixels.at(first_pixel + self.stage.offset([plane, line, column]))
                    load_matrices(b, 2 * (column - columns[0]), 2, address)
                b = b if dtype == self.gather.dtype else corrections(b, is_b=True)
                for kw in k.unrolled(across.taps):
                    for jw, column in across.readers(self.tile[2], kw):
                        for tile in k.unrolled(self.row_tiles):
                            at, a_at = self._sums_at([jd, jh, jw], tile), 4 * (kw * self.row_tiles + tile)
                            multiply_add(dtype, sums, at, a, a_at, b, 2 * (column - columns[0]))

    def _store(
        self, outlet: Outlet, sums: Array, place: list[Expr], first_cell: Expr, bundle: Expr, member: Expr
    ) -> None:
        width, channels = self.bundles.result_width, self.gather.result.channels
        channel = k.let(bundle * width + member)
        full = width % self.block_rows == 0 and channels % width == 0
        run = Run(channel, 2 * self.row_tiles, width, None if full else k.minimum(width - member, channels - channel))
        for half in k.unrolled(2):

            def value(jd: Expr, jh: Expr, jw: Expr, c: Expr, half: Expr = half) -> Expr:
                return sums[self._sums_at([jd, jh, jw], c // 2) + c % 2 * 2 + half]

            self.cells.store(outlet, place, first_cell + 4 * half, run, value)
