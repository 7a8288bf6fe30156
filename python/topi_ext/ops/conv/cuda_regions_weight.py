"""Backward-weight that multiplies no padding: for each tap, a matrix product over just the pixels that it joins.

A tap with many pixels is cut into parts, whose sums a second kernel adds in order.
"""

import itertools
import math

import numpy as np
from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.matmul import main_loop
from ...kernels.memory import ConstantTable
from ...kernels.resources import MULTIPROCESSORS, set_default
from ...runtime.workload import CHANNELS_LAST, INT32_ELEMENTS, TensorSpec
from . import regions
from .bias_gradient import bias_gradient
from .geometry import Gather, gather_of
from .workload import ConvWorkload

_FINISHING_THREADS = 256
_MOST_PARTS = 128
_TABLE_ROW = 12  # A part's first pixel and its end, then the starts and lengths of its tap's pixels, and their offset.


class RegionsWeight(Template):
    name = "conv_regions_weight.cuda"
    fuses = defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        gather = gather_of(workload)
        regions.define_knobs(cfg, gather, target)
        require(regions.share_left(gather) > 0, "would read only padding")
        cfg.define_knob("parts", [1, 2, 3, 4, 6, 8, 12, 16])  # Of the tap with the most pixels.
        tiles = k.ceil_div(gather.result_width, 128) * k.ceil_div(gather.source_width, 128)
        parts = 2 * MULTIPROCESSORS / (tiles * gather.taps * regions.share_left(gather))
        set_default(self, cfg, workload, target, [{"parts": parts}, {"parts": 1}, {"rows": 64}])

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        block = kernel.product.block
        covered = math.prod(kernel.grid[1:]) * block.a.length * block.b.length
        return {
            **kernel.product.features(math.prod(kernel.grid)),
            "tile_use": math.prod(kernel.partial.shape[1:]) / covered,
            "share_left": regions.share_left(kernel.gather),
            "scratch_share": kernel.partial.nbytes / workload.nbytes,
        }

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel, op = _Kernel(gather_of(workload), cfg, target), workload.op
        images = zip((kernel.gather.result, kernel.gather.source), inputs, (f"{op}_grad", f"{op}_data"))
        partial = k.extern(
            f"{op}_partial", [regions.as_rows(*image) for image in images], [kernel.partial], kernel.emit
        )
        return [*k.extern(op, partial, workload.outputs[:1], kernel.finish), *bias_gradient(workload, inputs)]


class _Kernel:
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        self.gather = gather
        self.product = regions.Product(cfg, target, gather, (True, True), 2 * 64 * cfg["slots"].val)
        block = self.product.block
        self.pixels = {
            tap: [regions.readers(axis, at) for axis, at in zip(gather.axes, tap)]
            for tap in itertools.product(*(range(axis.taps) for axis in gather.axes))
        }
        counts = {tap: gather.result.batch * math.prod(map(len, axes)) for tap, axes in self.pixels.items()}
        longest, self.parts = k.ceil_div(max(counts.values()), cfg["parts"].val), []
        for tap, count in counts.items():
            length = count and k.round_up(k.ceil_div(count, k.ceil_div(count, longest)), block.a.depth)
            self.parts += [(tap, range(first, min(count, first + length))) for first in range(0, count, length or 1)]
        self.parts.sort(key=lambda part: -len(part[1]))  # The longest blocks start first.
        widths = gather.result_width, gather.source_width
        self.partial = TensorSpec("partial", (len(self.parts), *widths), "float32")
        require(len(self.parts) <= _MOST_PARTS and self.partial.size < INT32_ELEMENTS, "has too many parts")
        self.grid = [len(self.parts), k.ceil_div(widths[0], block.a.length), k.ceil_div(widths[1], block.b.length)]

    def emit(self, grad: Array, data: Array, partial: Array) -> None:
        gather, product, slots = self.gather, self.product.block, self.product.slots
        images = [image._replace(layout=CHANNELS_LAST) for image in (gather.result, gather.source)]
        tiles, depth = (product.a, product.b), product.a.depth
        described = [
            [
                *(numbers.start, numbers.stop, *(axis.start for axis in self.pixels[tap]), *map(len, self.pixels[tap])),
                *(*(axis.reads(0, at)[1] for axis, at in zip(gather.axes, tap)), 0),
            ]
            for tap, numbers in self.parts
        ]
        with k.launch(math.prod(self.grid), product.threads, self.product.resident) as (block, thread):
            *stages, table = k.shared(*self.product.shared)
            part, *owners = k.unravel(block, self.grid)
            first, end, *fields = regions.read_row(ConstantTable(np.array(described, "int32")), part, _TABLE_ROW)

            def tabulate(pixel: Expr, entry: Expr) -> None:
                """Notes where a pixel of the part lies in both images, or an aligned negative if it is past the end."""
                image, *place = regions.place_in(k.minimum(first + pixel, end - 1), fields[:3], fields[3:6])
                read = [at * axis.spread + offset for at, axis, offset in zip(place, gather.axes, fields[6:])]
                for side, (laid_out, array, at) in enumerate(zip(images, (grad, data), (place, read))):
                    index = regions.pixel_index(laid_out, array, [image, *at])
                    table[side * slots * depth + entry] = k.select(first + pixel < end, index, -product.a.vector)

            def channel_of(side: int, along: Expr) -> tuple[Expr, Expr]:
                channel, count = owners[side] * tiles[side].length + along, images[side].channels
                return k.any_of(count % tiles[side].length == 0, channel < count), channel

            def fill(turn: Expr, slot: Expr, _: Expr) -> None:
                for side, (tile, array) in enumerate(zip(tiles, (grad, data))):

                    def place(along: Expr, deep: Expr, side: int = side) -> tuple[Expr, Expr]:
                        exists, channel = channel_of(side, along)
                        start = k.held(table[(side * slots + slot) * depth + deep])
                        return k.all_of(exists, start >= 0), start + channel

                    tile.fill(stages[side], slot * tile.size, array, place, thread, product.threads)
                # The next slot's entries were last read before the barrier that began this turn.
                with k.when(k.all_of(turn >= slots - 1, thread < depth)):
                    tabulate((turn + 1) * depth + thread, k.select(slot < slots - 1, slot + 1, 0) * depth + thread)

            def result(row: Expr, column: Expr) -> tuple[Expr, Expr]:
                exists, channels = zip(channel_of(0, row), channel_of(1, column))
                return k.all_of(*exists), partial.offset([part, *channels], k.row_major(self.partial.shape))

            for pixel in k.shared_out(slots * depth, thread, product.threads):
                tabulate(pixel, pixel)
            k.barrier()
            product.begin(thread)
            main_loop(product, stages, k.held(k.divide(end - first + depth - 1, depth)[0]), slots, fill)
            product.store_directly(partial, result, transposed=False)

    def finish(self, partial: Array, result: Array) -> None:
        """A thread has all the taps of one pair of channels."""
        count, taps = math.prod(self.partial.shape[1:]), self.gather.taps
        with k.launch(k.ceil_div(count, _FINISHING_THREADS), _FINISHING_THREADS) as (block, thread):
            pair = k.let(block * _FINISHING_THREADS + thread)
            channel, source = k.unravel(pair, self.partial.shape[1:])
            # Where a pair's taps lie side by side, the block's results are one run, which shared memory puts in order.
            is_staged, first = self.gather.workload.kernel_layout == "OIK", block * _FINISHING_THREADS * taps
            (to,) = k.shared((_FINISHING_THREADS * taps, result.dtype)) if is_staged else [result]
            with k.when(pair < count):
                values = [k.held(partial[part * count + pair]) for part in range(len(self.parts))]
                for tap in self.pixels:
                    own = (value for value, part in zip(values, self.parts) if part[0] == tap)
                    index = self.gather.weight_offset(source, channel, list(tap)) - (first if is_staged else 0)
                    to[index] = sum(own, k.cast(0, "float32"))
            if is_staged:
                k.barrier()
                for item in k.shared_out(to.size, thread, _FINISHING_THREADS, unroll=True):
                    with k.when(first + item < result.size):
                        result[first + item] = to[item]
