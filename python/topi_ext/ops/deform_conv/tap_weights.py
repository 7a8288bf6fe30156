"""The weights of one tap as `wgmma` reads them in the fused backward-data, and its two products with a window.

A *stage* has a tile of [filter, channel]. 16-bit products read it along either axis, and float32 ones need a second
tile, its transpose. Channels are in an order that gives each lane whole vectors of its pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels import hopper, warp
from ...kernels.builder import Array, Expr
from ...kernels.hopper import Barriers
from ...kernels.memory import move
from ...kernels.registers import held
from ...kernels.tensor_core import TILE_ROWS
from .packing import LINE_VECTORS, Packing
from .weights import Weights

SLOTS = 3  # A stage serves from before its turn's gather until after it, so two would leave no time to refill one.
_GROUP_ROWS = 64  # Of one `wgmma`.
# Tensor cores drop the bits below TF32's. This factor makes up for their mean, in one instruction that keeps a NaN.
_BEFORE_TRUNCATION = 1 + 0.7 * 2.0**-11


class TapWeights:
    def __init__(self, packing: Packing, channels: int, filters: int) -> None:
        """A stage has a slab of so many `channels`, within one bundle and offset group, and one of `filters`."""
        self.packing, self.channels, self.filters = packing, channels, filters
        self._is_wide, self._line = packing.w.dtype == "float32", LINE_VECTORS * packing.vector
        self.run = packing.shared_width
        self.slabs = [packing.channels.width // self.run, k.ceil_div(self.run, channels)]
        self.stage_size = channels * filters * (1 + self._is_wide)
        turns = k.ceil_div(packing.filters.padded_run, filters), packing.w.taps
        self.copy = Weights(packing, (*self.slabs, *turns, self.stage_size // self._line, self._line), self._source)

    def _source(self, run: Expr, slab: Expr, part: Expr, tap: Expr, row: Expr, place: Expr) -> Sequence[Expr]:
        """A tile is blocks of 128-byte lines, whose vectors are swizzled."""
        packing, line = self.packing, self._line
        within = held(place ^ (row & 7) * packing.vector)
        block, member = k.unravel(row, [1, self.filters])
        channel = self._channel(block * line + within, packing.vector // 4)
        if self._is_wide:  # A lane has two neighbours among the sums, which are four apart as an operand.
            tile, pair, side = k.unravel(member, [1, 4, 2])
            is_first = row < self.channels * self.filters // line
            block, column = k.unravel(row, [2, self.filters // line, self.channels])[1:]
            step, half, own = k.unravel(block * line + within, [1, 2, 4])
            member = k.select(is_first, 8 * tile + 4 * side + pair, 8 * step + 2 * own + half)
            channel = k.select(is_first, channel, self._channel(column, 2))
        bundle, first = k.unravel(run * self.run, [packing.bundles, packing.bundle_width])
        member, channel = held(part * self.filters + member), held(slab * self.channels + channel)
        exists = k.all_of(member < packing.bundle_filters, channel < self.run)
        return exists, bundle * packing.bundle_filters + member, tap, first + channel

    def _channel(self, position: Expr, neighbours: int) -> Expr:
        """At a position of a fragment in which each lane of a quad has so many `neighbours`."""
        vector = self.packing.vector
        quad, word, lane, within = k.unravel(position, [1, vector // neighbours, 4, neighbours])
        return (quad * 4 + lane) * vector + word * neighbours + within

    def value_index(self, own_warp: Expr, row: Expr, vector: int, member: Expr) -> Expr:
        """Where a word of a warp's window lies in the block's tile of values."""
        group, own = k.unravel(own_warp, [1, _GROUP_ROWS // TILE_ROWS])
        block, stored = divmod(vector, LINE_VECTORS)
        start = (group * self.channels + block * self._line) * _GROUP_ROWS + (own * TILE_ROWS + row) * self._line
        return start + (stored ^ row & 7) * self.packing.vector + member * (self.packing.vector // 4)

    def start_forward(self, sums: Array, values: Array, own_warp: Expr, stages: Array, at: Expr) -> None:
        """Starts to add the window's values times the weights: a sum for each pixel and filter.

        The values stay in shared memory. In registers that a loop never changes, ptxas may overwrite them.
        """
        own = k.divide(own_warp, _GROUP_ROWS // TILE_ROWS)[0] * (_GROUP_ROWS * self.channels)
        steps = self.channels // (2 * self.packing.vector)
        self._start(
            sums, [[one] for one in _steps(values, own, _GROUP_ROWS, steps)], _steps(stages, at, self.filters, steps)
        )

    def start_backward(self, sums: Array, grads: Array, stages: Array, at: Expr) -> None:
        """Starts to add the gathered gradients times the weights: a sum for each pixel and channel."""
        a = [[grads[first + i] for i in range(4)] for first in range(0, grads.size, 4)]
        hopper.pin(grads)
        if self._is_wide:
            self._start(sums, a, _steps(stages, at + self.stage_size // 2, self.channels, len(a)))
        else:  # A step is 16 lines on.
            start = held(hopper.describe(stages, at, hopper.swizzled(self.filters * hopper.SWIZZLE_BYTES)))
            self._start(
                sums, a, [start + tirx.const(step * hopper.SWIZZLE_BYTES, "uint64") for step in range(len(a))], True
            )

    def _start(self, sums: Array, a: Sequence[Sequence[Expr]], b: Sequence[Expr], transposed: bool = False) -> None:
        hopper.pin(sums)
        hopper.begin_products()
        for left, right in zip(a, b, strict=True):
            hopper.multiply_add_async(self.packing.w.dtype, 2 * sums.size, sums, 0, left, right, transposed)
        hopper.commit_products()

    def round_to_operand(self, to: Array, sums: Array) -> None:
        """From the sums of one product to the first operand of the next."""
        for word in k.unrolled(to.size):
            if self._is_wide:
                value = sums[word // 4 * 4 + word % 2 * 2 + word // 2 % 2] * _BEFORE_TRUNCATION
                to[word] = tirx.reinterpret("uint32", value)
            else:
                pair = k.local("pair", 2, self.packing.w.dtype)
                for side in range(2):
                    pair[side] = sums[2 * word + side]
                move(to, word, pair, 0, 1)


def _steps(tile: Array, at: Expr, rows: int, count: int) -> list[Expr]:
    """The descriptor of each 32 bytes of depth."""
    start = held(hopper.describe(tile, at, hopper.swizzled()))
    ahead = (step // 4 * rows * hopper.SWIZZLE_BYTES + step % 4 * 32 for step in range(count))
    return [start + tirx.const(size >> 4, "uint64") for size in ahead]


class StageRing(NamedTuple):
    """The TMA brings each turn's stage into one of the `SLOTS` of shared memory."""

    stages: Array
    barriers: Barriers  # For each slot one that says it is full, then for each one that it is free.
    source: Array
    first_stage: Expr  # This block's, in the source.
    turns: int
    thread: Expr

    def begin(self, warps: int) -> None:
        """A barrier of the whole block must follow."""
        with k.when(k.equal(self.thread, 0)):
            self.barriers.start([1] * SLOTS + [warps] * SLOTS)
            for turn in range(min(SLOTS - 1, self.turns)):
                self._fill(turn, turn)

    def _fill(self, turn: Expr, slot: Expr) -> None:
        size = self.stages.size // SLOTS
        self.barriers.copy(slot, self.stages, slot * size, self.source, (self.first_stage + turn) * size, size)

    def arrived(self, turn: Expr) -> Expr:
        """Waits for a turn's stage, and says where it lies."""
        lap, slot = k.unravel(turn, [1, SLOTS])
        self.barriers.wait(slot, lap)
        warp.sync()
        return slot * (self.stages.size // SLOTS)

    def release_last(self, turn: Expr) -> None:
        """This warp is done with the stage of the turn before."""
        warp.sync()
        with k.when(k.all_of(turn > 0, k.equal(self.thread & warp.LANES - 1, 0))):
            self.barriers.arrive(SLOTS + k.divide(turn + SLOTS - 1, SLOTS)[1])

    def refill_last(self, turn: Expr) -> None:
        """Once all warps are, its slot gets a later stage."""
        later = turn + SLOTS - 1
        with k.when(k.all_of(k.equal(self.thread, 0), later < self.turns)):
            lap, slot = k.divide(later, SLOTS)
            self.barriers.wait(SLOTS + slot, lap - 1)
            self._fill(later, slot)
        warp.sync()
