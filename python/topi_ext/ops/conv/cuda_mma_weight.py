"""Backward-weight on tensor cores: an `mma` sums over cells, and a warp keeps the sums of some taps."""

import math

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move, pipelined
from ...kernels.reduce import GridSum, Joined
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks, set_default
from ...kernels.split import Carry, corrections
from ...kernels.tensor_core import TILE_COLUMNS, TILE_ROWS, WARP, load_matrices, multiply_add
from ...runtime.schedule import divisors_among
from ...runtime.workload import itemsize
from .bias_gradient import bias_gradient
from .geometry import Gather, gather_of
from .staging import Bundles, Cells, Stage, up_to
from .workload import ConvWorkload

_TWO_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}


class MmaWeight(Template):
    name = "conv_mma_weight.cuda"
    resizable = fuses = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        gather = gather_of(workload).in_pieces()
        bundles = Bundles(gather, target)
        rows, columns = (k.ceil_div(width, TILE_ROWS) for width in (bundles.result_width, bundles.source_width))
        cfg.define_knob("height", gather.axes[1].tile_choices(1, 2, 4, 7))
        cfg.define_knob("width", gather.axes[2].tile_choices(2, 4, 7, 8))
        # The taps of one warp. Depth taps always have a warp each.
        cfg.define_knob("height_taps", divisors_among(gather.axes[1].taps, *range(gather.axes[1].taps, 0, -1)))
        cfg.define_knob("row_tiles", up_to(rows, 1, 2, 4))  # Of 16 output channels, in one warp.
        cfg.define_knob("row_warps", up_to(rows, 1, 2, 4))
        cfg.define_knob("column_warps", up_to(columns, 1, 2, 4))
        cfg.define_knob("cell_warps", [1, 2, 4, 8])
        cfg.define_knob("slots", [2, 1, 3] if gather.source.channels_last and rows > 1 else [1, 2])
        cfg.define_knob("register_cap", [168, 255, 128, 96])
        dense, strided = rows > 1, gather.axes[1].spread > 1
        wishes = [
            {
                "height": 1 if strided else 2,
                "width": 2 if strided and gather.source.channels_last else 4,
                "row_warps": 4,
                "column_warps": 2,
                "cell_warps": 1 if dense else 2 if gather.axes[0].taps > 1 else 4,
                "register_cap": 128,
            },
            {"height_taps": 9 // gather.axes[2].taps, "register_cap": 168},
            *[{"width": 2}] * workload.splits,
            {"height": 1},
            {"row_warps": 2, "column_warps": 1},
            {"row_warps": 1, "cell_warps": 1, "slots": 1},
            {"height_taps": 1},
            {"width": 1, "register_cap": 255},
        ]
        set_default(self, cfg, workload, target, wishes, resident=1 if dense else 2)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        total = kernel.total
        registers = math.prod(kernel.values) + 4 * (kernel.row_tiles * kernel.tile[2] + kernel.held[1]) + 36
        registers += workload.splits * (math.prod(kernel.values) // 2 + 4 * kernel.row_tiles * kernel.tile[2])
        require(registers <= cfg["register_cap"].val + 12, "would spill under its register cap")
        blocks, registers = total.splits * total.tiles, min(registers, cfg["register_cap"].val)
        return {
            **launch_features(target, blocks, kernel.threads, kernel.shared_bytes, registers, kernel.resident),
            "tile_use": kernel.cells.use,
            "staged_share": sum(stage.size for stage in kernel.stages) * kernel.items * total.tiles / workload.nbytes,
            "load_bytes": 16 if kernel.stages[1].is_async else kernel.stages[1].run * itemsize(workload.dtype),
            "lane_bytes": kernel.stages[1].planes * 16,
            "row_cells": kernel.cells.counts[-1],
            "turns": kernel.turns,
            "scratch_share": total.partial.nbytes / workload.nbytes,
        }

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        partial = k.extern(f"{workload.op}_partial", inputs, [kernel.total.partial], kernel.emit)
        outs = k.extern(workload.op, partial, workload.outputs[: 1 + kernel.sums_bias], kernel.finish)
        return outs if kernel.sums_bias else [*outs, *bias_gradient(workload, inputs)]


class _Kernel:
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        gather = gather.in_pieces()
        self.gather, self.bundles = gather, Bundles(gather, target)
        self.tile = [1, cfg["height"].val, cfg["width"].val]
        self.row_tiles, self.slots, replicas = cfg["row_tiles"].val, cfg["slots"].val, cfg["cell_warps"].val
        depth, height, across = gather.axes
        self.held = [cfg["height_taps"].val, across.taps]
        self.warps = [cfg["row_warps"].val, cfg["column_warps"].val, depth.taps, height.taps // self.held[0]]
        self.threads = replicas * math.prod(self.warps) * WARP
        self.step = 32 // itemsize(gather.dtype)  # Cells in one `mma`.
        self.cells = Cells(gather, self.tile, self.step * replicas)
        self.block_channels = [self.warps[0] * self.row_tiles * TILE_ROWS, self.warps[1] * TILE_ROWS]
        widths = [self.bundles.result_width, self.bundles.source_width]
        operands = zip((gather.result, gather.source), (self.cells.result_reach(), self.cells.source_reach()), widths)
        self.stages = [
            Stage(*operand, channels, odd_planes=gather.dtype == "float32")
            for operand, channels in zip(operands, self.block_channels)
        ]
        self.shared = [(self.slots * stage.size, gather.dtype) for stage in self.stages]
        self.owners = [self.bundles.count, *map(k.ceil_div, widths, self.block_channels), gather.pieces]
        self.items = math.prod(self.cells.blocks)
        self.halves = 1 if widths[1] <= TILE_COLUMNS else 2  # Of 16 input channels.
        self.values = [*self.held, self.row_tiles, self.halves, 4]
        lanes = self.threads // replicas
        # The bias gradient is one more product, with ones. TF32 would drop bits that stock's sum keeps.
        self.sums_bias = gather.workload.bias_gradient == "grad" and gather.dtype != "float32"
        values = math.prod(self.values) + 4 * self.row_tiles * self.sums_bias
        self.total = GridSum(math.prod(self.owners), replicas, lanes, values, "float32")
        self.shared_bytes = max(k.shared_bytes(*self.shared), k.shared_bytes(self.total.staging))
        self.resident = resident_blocks(target, self.threads, self.shared_bytes, cfg["register_cap"].val)
        self.turns = self.total.split(self.items, MULTIPROCESSORS * self.resident, gather.workload.nbytes)

    def emit(self, grad: Array, data: Array, partial: Array) -> None:
        with k.launch(self.total.splits * self.total.tiles, self.threads, self.resident) as (block, thread):
            *tiles, staging = k.shared(*self.shared, reused_as=self.total.staging)
            split, bundle, *channel_blocks, piece = k.unravel(block, [self.total.splits, *self.owners])
            replica, row_warp, column_warp, kd, tap_group, lane = k.unravel(
                thread, [self.total.replicas, *self.warps, WARP]
            )

            def fill(turn: Expr, slot: Expr) -> None:
                place = k.unravel(turn * self.total.splits + split, self.cells.blocks)
                for i, (stage, array) in enumerate(zip(self.stages, (grad, data))):
                    first, shift = (
                        (bundle, channel_blocks[i] * self.block_channels[i]),
                        i and self.gather.shift_of(piece),
                    )
                    stage.fill(tiles[i], slot * stage.size, array, place, first, (thread, self.threads), shift)

            warp_channels = [row_warp * self.row_tiles * TILE_ROWS, column_warp * TILE_ROWS]
            readers = [
                _Reader(stage, tile, channel, replica * self.step, lane, is_b=bool(i))
                for i, (stage, tile, channel) in enumerate(zip(self.stages, tiles, warp_channels))
            ]
            sums = k.local("sums", self.total.values, "float32")
            sums.clear()
            carry = Carry(sums) if self.gather.workload.splits else None
            turns = k.let(k.share_of(self.items, split, self.total.splits))
            for _, slot in pipelined(turns, self.slots, fill):
                for jh in k.serial(self.tile[1]):
                    self._multiply(sums, readers, slot, jh, kd, tap_group * self.held[0])
                    if carry:
                        carry.count(self.tile[2] * self.step)
            if carry:
                carry.finish()
            self.total.write(sums, partial, block, thread, staging)

    def _multiply(self, sums: Array, readers: list["_Reader"], slot: Expr, jh: Expr, kd: Expr, first_kh: Expr) -> None:
        depth, height, across = self.gather.axes
        width, columns = self.tile[2], across.offsets(self.tile[2])
        a = k.local("a", 4 * width * self.row_tiles, "uint32")
        for jw in k.unrolled(width):
            for tile in k.unrolled(self.row_tiles):
                readers[0].load(a, 4 * (jw * self.row_tiles + tile), slot, [0, jh, jw], tile)
        a_corrections = corrections(a, is_b=False) if self.gather.workload.splits else None
        if self.sums_bias:
            ones = k.local("ones", 2, "uint32")
            ones[0] = ones[1] = _TWO_ONES[self.gather.dtype]
            for fragment in k.unrolled(width * self.row_tiles):
                at = math.prod(self.values) + 4 * (fragment % self.row_tiles)
                multiply_add(self.gather.dtype, sums, at, a, 4 * fragment, ones, 0)
        for kh in k.unrolled(self.held[0]):
            row = [depth.reads(0, kd)[1], height.reads(jh, first_kh + kh)[1]]
            for position in k.unrolled(across.span(width)):
                b, column = k.local("b", 4, "uint32"), columns[0] + position
                if len(columns) == across.span(width):
                    readers[1].load(b, 0, slot, [*row, column], 0)
                for jw, kw in across.users(width, column):
                    if len(columns) < across.span(width):  # A dilation leaves columns that nothing reads.
                        readers[1].load(b, 0, slot, [*row, column], 0)
                    for tile in k.unrolled(self.row_tiles):
                        for half in k.unrolled(self.halves):
                            at = k.dot([kh, kw, tile, half, 0], k.row_major(self.values))
                            a_at = 4 * (jw * self.row_tiles + tile)
                            multiply_add(self.gather.dtype, sums, at, a, a_at, b, 2 * half)
                            if a_corrections:
                                multiply_add("bfloat16", sums, at, a_corrections, a_at, corrections(b, True), 2 * half)

    def finish(self, partial: Array, result: Array, bias: Array | None = None) -> None:
        def place(owner: Expr, value: Expr, thread: Expr) -> tuple[Expr, Expr]:
            bundle, row_block, column_block, piece = k.unravel(owner, self.owners)
            row_warp, column_warp, kd, tap_group, lane = k.unravel(thread, [*self.warps, WARP])
            kh, kw, tile, half, part = k.unravel(value, self.values)
            is_bias = bias is not None and value >= math.prod(self.values)
            tile = k.select(is_bias, (value - math.prod(self.values)) // 4, tile)
            row = (row_warp * self.row_tiles + tile) * TILE_ROWS + part // 2 * 8 + lane // 4
            column = column_warp * TILE_ROWS + half * 8 + lane % 4 * 2 + part % 2
            row += row_block * self.block_channels[0]
            exists, source, channel = self.bundles.weight(bundle, column_block * self.block_channels[1] + column, row)
            is_tap, kw = self.gather.tap_of(piece, kw)
            taps = [kd, tap_group * self.held[0] + kh, kw]
            # Every column of the product with ones has the same sum, in every warp and block that has its row.
            is_first = k.equal(column_block + piece + column_warp + kd + tap_group + lane % 4 + part % 2, 0)
            has_bias = k.all_of(is_first, row < self.bundles.result_width, channel < self.gather.result.channels)
            index = k.select(is_bias, result.size + channel, self.gather.weight_offset(source, channel, taps))
            return k.select(is_bias, has_bias, k.all_of(exists, is_tap)), index

        self.total.finish(partial, Joined(result, bias) if bias else result, place)


class _Reader:
    """Loads fragments of 16 channels by one step of cells. A's registers go by channels first, and B's by cells."""

    def __init__(self, stage: Stage, tile: Array, channel: Expr, cell: Expr, lane: Expr, is_b: bool) -> None:
        self.stage, self.tile, self.is_b = stage, tile, is_b
        plane = channel // stage.chunk
        if stage.chunk == 8:
            channel_half, cell_half = self._halves(lane // 8)
            self.starts = [k.let(stage.cell(cell + cell_half * 8 + lane % 8, plane + channel_half))]
        else:
            # `ldmatrix` cannot transpose words. With odd planes, every second cell is in another bank.
            self.starts = [
                k.let(stage.cell(cell + lane % 4 * 2 + i, plane + lane // 16) + lane // 4 % 4) for i in (0, 1)
            ]

    def _halves(self, register: Expr) -> tuple[Expr, Expr]:
        return (register // 2, register % 2) if self.is_b else (register % 2, register // 2)

    def load(self, to: Array, at: Expr, slot: Expr, pixel: list[Expr], tile: Expr) -> None:
        stage = self.stage
        offset = slot * stage.size + stage.offset(pixel) + stage.offset_of_planes(tile * (TILE_ROWS // stage.chunk))
        if stage.chunk == 8:
            load_matrices(to, at, 4, self.tile.at(self.starts[0] + offset), transpose=True)
            return
        for register in range(4):
            channel_half, cell_half = self._halves(register)
            move(
                to,
                at + register,
                self.tile,
                self.starts[cell_half] + offset + stage.offset_of_planes(2 * channel_half),
                1,
            )
