"""The columns' gradients for a slab of eight channels, from the tensor cores straight to the lanes that use them.

A warp takes a strip of pixels, and a lane four neighbours among them. In each round, the weights' columns are ordered
so that a lane's sums are all the channels of one tap, and the four lanes of a row have four taps.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from tvm import tirx

from ...kernels import builder as k
from ...kernels import split, warp
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.plane import CHANNELS, HALF, upper_half_first
from ...kernels.registers import cleared, held
from ...kernels.tensor_core import WARP, multiply_add
from .slabs import STRIP, Samples, Slabs

_QUAD = 4  # Lanes in a row of a fragment, and so pixels of a lane, taps of a round, and tiles of its weights.
_WORDS = 4  # In a vector, which is a lane's share of two steps of the product.
_MOST_CHUNKS = 4


class SlabColumns:
    """A chunk is the filters that the four lanes of a row load at once. A part is the chunks that registers hold."""

    def __init__(self, slabs: Slabs) -> None:
        self.slabs, self.packing, packing = slabs, slabs.packing, slabs.packing
        chunks = k.ceil_div(slabs.filters, _QUAD * packing.vector)
        self._parts = k.ceil_div(chunks, _MOST_CHUNKS)
        self._chunks = k.ceil_div(chunks, self._parts)
        self._full_rounds, self._single_taps = divmod(packing.w.taps, _QUAD)
        self._table = [self._full_rounds + self._single_taps, self._parts * self._chunks, _QUAD, WARP]
        self._entries = math.prod(self._table)
        self.shared = ((1 + packing.splits) * self._entries * _WORDS, "uint32")
        self.registers = (1 + packing.splits) * self._chunks * _QUAD * _WORDS + _QUAD * CHANNELS

    def begin(
        self, table: Array, grad: Array, kernel: Array, thread: Expr, threads: int, scaled: Callable[[Expr, Expr], Expr]
    ) -> None:
        """Copies the slab's weights to `table` as fragments, each `scaled(weight, channel)`. A barrier must follow."""
        packing, dtype = self.packing, self.packing.w.dtype
        self._weights, self._grad, self._lane = table, grad, held(thread & WARP - 1)
        for entry in k.shared_out(self._entries, thread, threads, unroll=self._entries <= 4 * threads):
            number, chunk, tile, lane = map(held, k.unravel(entry, self._table))
            taker, side, share = k.unravel(lane, [_QUAD, 2, _QUAD])
            is_full = number < self._full_rounds
            tap = held(k.select(is_full, number * _QUAD + taker, number + (_QUAD - 1) * self._full_rounds))
            channel = held(2 * tile + side ^ upper_half_first(taker) * HALF)
            values = k.local("values", packing.vector, dtype)
            for v in k.unrolled(packing.vector):
                exists, index = self.slabs.weight(kernel, self._filter(chunk, share) + v, channel, tap)
                values[v] = packing.operand(
                    scaled(held(k.select(exists, kernel[index], tirx.const(0, dtype))), channel)
                )
            move(table, entry * _WORDS, values, 0, _WORDS)
            if packing.splits:
                move(table, (self._entries + entry) * _WORDS, split.corrections(values, is_b=True), 0, _WORDS)

    def _filter(self, chunk: Expr, share: Expr) -> Expr:
        return (chunk * _QUAD + share) * self.packing.vector

    def rounds(self, strip: Expr) -> Iterator[tuple[Expr, Samples]]:
        """Each with its number. Taps that are left over get a round each, in which each lane keeps one pixel."""
        self._pixel, own = held(strip * STRIP + (self._lane & -_QUAD)), held(self._lane & _QUAD - 1)
        if self._parts == 1:
            self._fragments = self._load(0)
        for number in k.serial(self._full_rounds):
            yield number, Samples(self._pixel, _QUAD, held(number * _QUAD + own))
        for tap in k.serial(self._single_taps):
            yield self._full_rounds + tap, Samples(held(self._pixel + own), 1, self._full_rounds * _QUAD + tap)

    def _load(self, part: Expr) -> list[Array]:
        """The output's gradient as fragments, by chunk, step and pair of pixels. Then any corrections."""
        vector, per_word = self.packing.vector, self.packing.vector // _WORDS
        fragments = k.local("fragments", self._chunks * _QUAD * _WORDS, "uint32")
        for chunk in k.unrolled(self._chunks):
            first = self._filter(part * self._chunks + chunk, self._lane & _QUAD - 1)
            grads = self.slabs.grads(self._grad, self._pixel, first, (_QUAD, vector), self._filter(self._table[1], 0))
            for register, (step, pair, deeper, lower) in enumerate(itertools.product(range(2), repeat=4)):
                word = k.local("word", per_word, self.packing.w.dtype)
                for i in range(per_word):
                    word[i] = grads[2 * pair + lower][(2 * step + deeper) * per_word + i]
                move(fragments, chunk * _QUAD * _WORDS + register, word, 0, 1)
        # Unless something is done to each word, the assembler puts them in order anew for every product.
        zero = warp.ballot(self._pixel < 0)
        for at in k.unrolled(fragments.size):
            fragments[at] = fragments[at] | zero
        return [fragments, split.corrections(fragments, is_b=False)] if self.packing.splits else [fragments]

    def gradients(self, number: Expr, samples: Samples) -> list[list[Expr]]:
        """For each of the lane's samples in a round, the channels in the order of `Box.read`."""
        sums, dtypes = cleared("sums", _QUAD * CHANNELS, "float32"), (self.packing.w.dtype, "bfloat16")
        for part in k.serial(self._parts):
            operands = self._fragments if self._parts == 1 else self._load(part)
            for chunk in k.unrolled(self._chunks):
                for tile in k.unrolled(_QUAD):
                    entry = k.dot([number, part * self._chunks + chunk, tile, self._lane], k.row_major(self._table))
                    for kind, (dtype, a) in enumerate(zip(dtypes, operands)):
                        b = k.local("b", _WORDS, "uint32")
                        move(b, 0, self._weights, (kind * self._entries + entry) * _WORDS, _WORDS)
                        for step, pair in itertools.product(range(2), repeat=2):
                            at = ((chunk * 2 + step) * 2 + pair) * 4
                            multiply_add(dtype, sums, (pair * _QUAD + tile) * 4, a, at, b, 2 * step)
        found = [
            [sums[(pixel // 2 * _QUAD + c // 2) * 4 + pixel % 2 * 2 + c % 2] for c in range(CHANNELS)]
            for pixel in range(_QUAD)
        ]
        for bit in (1, 2) if samples.length == 1 else ():
            is_later = (self._lane & bit) > 0
            found = [
                [held(tirx.Select(is_later, b, a)) for a, b in zip(earlier, later)]
                for earlier, later in zip(found[::2], found[1::2])
            ]
        return found
