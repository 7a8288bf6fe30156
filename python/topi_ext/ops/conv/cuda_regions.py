"""Forward and backward-data that multiply no padding.

The result is cut into regions whose pixels all have the same taps inside the source. A block takes some pixels of one
region as the rows of a matrix product, and sums over that region's taps and the source's channels.
"""

import itertools
import math
from typing import Any

import numpy as np
from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.matmul import main_loop
from ...kernels.memory import ConstantTable, store, vector_width
from ...kernels.resources import MULTIPROCESSORS, set_default
from ...kernels.tensor_core import round_to_tf32
from ...runtime.workload import CHANNELS_LAST, TensorSpec
from ..operator import FORWARD
from ..outlet import Outlet
from . import regions
from .geometry import Gather, gather_of
from .workload import ConvWorkload

_PACKING_THREADS = 256
_TABLE_ROW = 16  # A region's first tile, then the starts and the lengths of its pixels and of its taps.


class Regions(Template):
    name = "conv_regions.cuda"
    fuses = defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        gather = gather_of(workload)
        regions.define_knobs(cfg, gather, target)
        tiles = gather.result.batch * math.prod(gather.result.size) * gather.result_width / 128**2
        is_large = tiles >= 4 * MULTIPROCESSORS and gather.result_width % 256 == 0
        # With few tiles, many slots keep two of the longest blocks from sharing a multiprocessor.
        slots = 4 if is_large else 6 if tiles < 1.5 * MULTIPROCESSORS else 3
        first = {"rows": 128, "columns": 256 if is_large else 128, "slots": slots}
        set_default(self, cfg, workload, target, [first, {"columns": 128, "slots": 3}, {"rows": 64}])

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        results = workload.outputs[0].size / (kernel.product.block.a.length * kernel.product.block.b.length)
        blocks = math.prod(kernel.grid)
        left = regions.share_left(kernel.gather)
        return {**kernel.product.features(blocks), "tile_use": results / blocks, "share_left": left}

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel, op = _Kernel(gather_of(workload), cfg, target), workload.op
        source, weights = regions.as_rows(kernel.gather.source, inputs[0], op), inputs[1]
        if kernel.packs:
            spec = TensorSpec(f"{op}_weights", (workload.inputs[1].size,), workload.dtype)
            (weights,) = k.extern(spec.name, [weights], [spec], kernel.pack)
        return k.extern(op, [source, weights, *inputs[2:]], workload.outputs, kernel.emit)


class _Kernel:
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        self.gather, self.source, w = gather, gather.source._replace(layout=CHANNELS_LAST), gather.workload
        self.taps = [axis.taps for axis in gather.axes]
        self.source_letter = "I" if w.direction == FORWARD else "O"  # The weights' axis that is summed over.
        self.packs = w.dtype == "float32" or w.kernel_layout[-1] == "K"
        depth_first = False, not self.packs and w.kernel_layout[-1] != self.source_letter
        rows = cfg["rows"].val
        self.product = regions.Product(cfg, target, gather, depth_first, 2 * (rows + gather.taps))
        self.by_column = not gather.result.channels_last
        self.staging = self.product.block.staging(w.outputs[0].dtype, self.by_column)
        require(k.shared_bytes(self.staging) <= k.shared_bytes(*self.product.shared[:2]), "has too few slots")
        parts = [tuple(zip(*stretches)) for stretches in itertools.product(*map(regions.stretches, gather.axes))]
        # The longest blocks start first.
        self.regions = sorted(parts, key=lambda region: -math.prod(map(len, region[1])))
        tiles = (k.ceil_div(w.batch * math.prod(map(len, pixels)), rows) for pixels, _ in self.regions)
        *self.first_tiles, count = 0, *itertools.accumulate(tiles)
        self.grid = [count, k.ceil_div(gather.result_width, self.product.block.b.length)]

    def _weight_index(self, source: Expr, result: Expr, taps: list[Expr]) -> Expr:
        if not self.packs:
            return self.gather.weight_offset(source, result, taps)
        return (result * self.gather.taps + k.dot(taps, k.row_major(self.taps))) * self.gather.source_width + source

    def pack(self, kernel: Array, packed: Array) -> None:
        """A thread gathers a run of source channels. Neighbouring threads read neighbouring weights."""
        gather, w = self.gather, self.gather.workload
        run = math.gcd(gather.source_width, 2 * vector_width(gather.dtype))
        lengths = {"O": gather.result_width, "I": gather.result_width, "K": gather.taps}
        lengths[self.source_letter] = gather.source_width // run
        count = math.prod(lengths.values())
        with k.launch(k.ceil_div(count, _PACKING_THREADS), _PACKING_THREADS) as (block, thread):
            item = k.let(block * _PACKING_THREADS + thread)
            at: dict[str, Any] = dict(zip(w.kernel_layout, k.unravel(item, [*map(lengths.get, w.kernel_layout)])))
            source, taps = at.pop(self.source_letter) * run, k.unravel(at.pop("K"), self.taps)
            (result,), values = at.values(), k.local("values", run, gather.dtype)
            with k.when(item < count):
                for i in k.unrolled(run):
                    weight = kernel[gather.weight_offset(source + i, result, taps)]
                    values[i] = round_to_tf32(weight) if w.tf32 else weight
                store(packed, self._weight_index(source, result, taps), values, 0, run)

    def emit(self, source: Array, weights: Array, *others: Array) -> None:
        gather, product, outlet = self.gather, self.product.block, Outlet.of(self.gather.workload.epilogue, others)
        rows, slabs = product.a.length, k.ceil_div(gather.source_width, product.a.depth)
        with k.launch(math.prod(self.grid), product.threads, self.product.resident) as (block, thread):
            *stages, table, staging = k.shared(*self.product.shared, reused_as=self.staging)
            tile, owner = k.unravel(block, self.grid)
            turns = k.held(self._tabulate(table, source, outlet.result, tile, thread) * slabs)
            k.barrier()

            def channel_of(column: Expr) -> tuple[Expr, Expr]:
                channel = owner * product.b.length + column
                return k.any_of(gather.result_width % product.b.length == 0, channel < gather.result_width), channel

            def fill(turn: Expr, slot: Expr, wanted: Expr) -> None:
                tap, slab = k.unravel(k.held(k.select(wanted, turn, 0)), [gather.taps, slabs])
                shift, first_weight = (k.held(table[2 * (rows + tap) + side]) for side in range(2))

                def depth_of(deep: Expr) -> tuple[Expr, Expr]:
                    channel, is_whole = slab * product.a.depth + deep, gather.source_width % product.a.depth == 0
                    return k.all_of(wanted, k.any_of(is_whole, channel < gather.source_width)), channel

                def pixel(row: Expr, deep: Expr) -> tuple[Expr, Expr]:
                    exists, channel = depth_of(deep)
                    return exists, table[row] + shift + channel

                def weight(column: Expr, deep: Expr) -> tuple[Expr, Expr]:
                    (has_source, from_), (has_result, to) = depth_of(deep), channel_of(column)
                    index = self._weight_index(from_, to, [0] * 3) - self._weight_index(0, 0, [0] * 3)
                    return k.all_of(has_source, has_result), first_weight + index

                product.a.fill(stages[0], slot * product.a.size, source, pixel, thread, product.threads)
                product.b.fill(stages[1], slot * product.b.size, weights, weight, thread, product.threads)

            def result(row: Expr, column: Expr) -> tuple[Expr, Expr]:
                (exists, channel), start = channel_of(column), k.held(table[rows + row])
                return k.all_of(exists, start >= 0), start + channel * gather.result.strides[1]

            def finished(row: Expr, column: Expr, value: Expr) -> Expr:
                exists, index = result(row, column)
                return outlet.finished(value, exists, channel_of(column)[1], index)

            product.begin(thread)
            main_loop(product, stages, turns, self.product.slots, fill)
            if outlet.steps:
                product.apply(finished)
            width = 1 if self.by_column else vector_width(outlet.result.dtype, gather.result_width)
            product.store(staging, outlet.result, result, width, self.by_column)

    def _tabulate(self, table: Array, source: Array, result: Array, tile: Expr, thread: Expr) -> Expr:
        """Notes where each row lies in the source and the result, then what a tap adds in source and weights.

        Returns the number of taps. Rows past the region's end read its last pixel, and lie at -1 in the result.
        """
        gather, rows = self.gather, self.product.block.a.length
        described = [
            [first, *(axis.start for axis in (*pixels, *taps)), *map(len, (*pixels, *taps)), 0, 0, 0]
            for first, (pixels, taps) in zip(self.first_tiles, self.regions)
        ]
        region = sum(k.cast(tile >= first, "int32") for first in self.first_tiles[1:])
        first_tile, *fields = regions.read_row(ConstantTable(np.array(described, "int32")), region, _TABLE_ROW)
        starts, first_taps, lengths, taps = (fields[at : at + 3] for at in range(0, 12, 3))
        with k.when(thread < rows):
            number, count = (tile - first_tile) * rows + thread, k.held(gather.result.batch * math.prod(lengths))
            image, *pixel = regions.place_in(k.minimum(number, count - 1), starts, lengths)
            origin = [at * axis.spread for at, axis in zip(pixel, gather.axes)]
            table[thread] = regions.pixel_index(self.source, source, [image, *origin])
            table[rows + thread] = k.select(
                number < count, regions.pixel_index(gather.result, result, [image, *pixel]), -1
            )
        with k.when(thread < gather.taps):
            _, *tap = regions.place_in(thread, first_taps, [k.maximum(count, 1) for count in taps])
            offsets = [axis.reads(0, at)[1] for at, axis in zip(tap, gather.axes)]
            table[2 * (rows + thread)] = regions.pixel_index(self.source, source, [0, *offsets])
            table[2 * (rows + thread) + 1] = self._weight_index(0, 0, tap)
        return math.prod(taps)
