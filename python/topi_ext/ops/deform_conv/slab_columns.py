"""The columns' gradients for a slab of eight channels, from the tensor cores straight to the lanes that use them.

A warp takes a strip of 32 pixels, and a lane four neighbours among them. In each round, the weights' columns are
ordered so that a lane's sums are all the channels of one tap, and the four lanes of a row have four taps.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels import split, warp
from ...kernels.builder import Array, Expr
from ...kernels.memory import move, vector_width
from ...kernels.plane_sums import CHANNELS, HALF, upper_half_first
from ...kernels.registers import cleared, held
from ...kernels.tensor_core import WARP, multiply_add
from ...runtime.workload import CHANNELS_LAST
from .compute import weight_at
from .packing import Packing

STRIP = WARP
_QUAD = 4  # Lanes in a row of a fragment, and so pixels of a lane, taps of a round, and tiles of its weights.
_WORDS = 4  # In a vector, which is a lane's share of two steps of the product.
_MOST_CHUNKS = 4


class Round(NamedTuple):
    """A lane's samples: one tap of so many pixels, from `pixel` on."""

    pixel: Expr
    samples: int
    tap: Expr
    number: Expr


class SlabColumns:
    """A chunk is the filters that the four lanes of a row load at once. A part is the chunks that registers hold."""

    def __init__(self, packing: Packing) -> None:
        self.packing, w = packing, packing.w
        self.group_width = w.channels // w.offset_groups
        self.slabs = k.ceil_div(self.group_width, CHANNELS)  # Of an offset group.
        groups = (
            (min(first + CHANNELS, end) - 1) // w.in_channels - first // w.in_channels + 1
            for end in range(self.group_width, w.channels + 1, self.group_width)
            for first in range(end - self.group_width, end, CHANNELS)
        )
        self.filters = max(groups) * w.out_channels  # That a slab's channels feed.
        chunks = k.ceil_div(self.filters, _QUAD * packing.vector)
        self._parts = k.ceil_div(chunks, _MOST_CHUNKS)
        self._chunks = k.ceil_div(chunks, self._parts)
        self._full_rounds, self._single_taps = divmod(w.taps, _QUAD)
        self._table = [self._full_rounds + self._single_taps, self._parts * self._chunks, _QUAD, WARP]
        self._entries = self._table[0] * self._table[1] * _QUAD * WARP
        self.shared = ((1 + packing.splits) * self._entries * _WORDS, "uint32")
        self.registers = (1 + packing.splits) * self._chunks * _QUAD * _WORDS + _QUAD * CHANNELS

    def begin(self, table: Array, kernel: Array, group: Expr, slab: Expr, thread: Expr, threads: int) -> None:
        """Copies the slab's weights to `table`, as fragments. A barrier must follow."""
        packing, w = self.packing, self.packing.w
        first_channel = held(group * self.group_width + slab * CHANNELS)
        self._weights, self._lane = table, held(thread & WARP - 1)
        self._first_filter = 0 if w.groups == 1 else held(k.divide(first_channel, w.in_channels)[0] * w.out_channels)
        for entry in k.shared_out(self._entries, thread, threads, unroll=self._entries <= 4 * threads):
            number, chunk, tile, lane = map(held, k.unravel(entry, self._table))
            taker, side, share = k.unravel(lane, [_QUAD, 2, _QUAD])
            tap = held(k.select(number < self._full_rounds, number * _QUAD + taker, number + 3 * self._full_rounds))
            channel = held(2 * tile + side ^ upper_half_first(taker) * HALF)
            weight_group, member = k.divide(held(first_channel + channel), w.in_channels)
            values = k.local("values", packing.vector, w.dtype)
            for v in k.unrolled(packing.vector):
                own = held(self._filter(chunk, share) + v)
                feeds = k.all_of(
                    slab * CHANNELS + channel < self.group_width,
                    k.within(own - weight_group * w.out_channels, w.out_channels),
                )
                index = kernel.offset(weight_at(w, own, member, tap), k.row_major(w._specs()[1].shape))
                values[v] = packing.operand(held(k.select(feeds, kernel[index], tirx.const(0, w.dtype))))
            move(table, entry * _WORDS, values, 0, _WORDS)
            if packing.splits:
                move(table, (self._entries + entry) * _WORDS, split.corrections(values, is_b=True), 0, _WORDS)

    def _filter(self, chunk: Expr, share: Expr) -> Expr:
        return self._first_filter + (chunk * _QUAD + share) * self.packing.vector

    def rounds(self, grad: Array, image: Expr, strip: Expr) -> Iterator[Round]:
        """Taps that are left over get a round each, in which each lane keeps one pixel."""
        self._grad, self._image, self._pixel = grad, image, held(strip * STRIP + (self._lane & -_QUAD))
        own = held(self._lane & _QUAD - 1)
        if self._parts == 1:
            self._fragments = self._load(0)
        for number in k.serial(self._full_rounds):
            yield Round(self._pixel, _QUAD, held(number * _QUAD + own), number)
        for tap in k.serial(self._single_taps):
            yield Round(held(self._pixel + own), 1, self._full_rounds * _QUAD + tap, self._full_rounds + tap)

    def _load(self, part: Expr) -> list[Array]:
        """The output's gradient as fragments, by chunk, step and pair of pixels. Then any corrections."""
        packing, w, vector = self.packing, self.packing.w, self.packing.vector
        last, per_word = w.layout == CHANNELS_LAST, vector // _WORDS
        run = vector_width(w.dtype, w.out_channels) if last else vector_width(w.dtype, _QUAD, packing.pixels)
        strides = [w.filters * packing.pixels, *((w.filters, 1) if last else (1, packing.pixels))]
        places = (vector, 1) if last else (1, _QUAD)  # Of a pixel and a filter, as they are loaded.
        whole = w.groups == 1 and self._parts * self._chunks * _QUAD * vector == w.filters
        fragments = k.local("fragments", self._chunks * _QUAD * _WORDS, "uint32")
        for chunk in k.unrolled(self._chunks):
            first = held(self._filter(part * self._chunks + chunk, self._lane & _QUAD - 1))
            loaded = k.local("loaded", _QUAD * vector, w.dtype)
            for pixel in range(0, _QUAD, 1 if last else run):
                for v in range(0, vector, run if last else 1):
                    exists = k.all_of(self.has(self._pixel + pixel), k.any_of(whole, first + v < w.filters))
                    index = self._grad.offset([self._image, self._pixel + pixel, first + v], strides)
                    move(loaded, k.dot([pixel, v], places), self._grad, index, run, exists)
            for register in k.unrolled(_QUAD * _WORDS):
                step, pair, deeper, lower = register // 8, register // 4 % 2, register // 2 % 2, register % 2
                word = k.local("word", per_word, w.dtype)
                for i in range(per_word):
                    word[i] = loaded[k.dot([2 * pair + lower, (2 * step + deeper) * per_word + i], places)]
                move(fragments, chunk * _QUAD * _WORDS + register, word, 0, 1)
        # Unless something is done to each word, the assembler puts them in order anew for every product.
        zero = warp.ballot(self._pixel < 0)
        for register in k.unrolled(fragments.size):
            fragments[register] = fragments[register] | zero
        return [fragments, split.corrections(fragments, is_b=False)] if packing.splits else [fragments]

    def has(self, pixel: Expr) -> Expr:
        """Whether a pixel of a strip exists."""
        return k.any_of(self.packing.pixels % STRIP == 0, pixel < self.packing.pixels)

    def gradients(self, one: Round) -> list[list[Expr]]:
        """For each of the lane's samples, the channels in the order of `Box.read`."""
        sums, dtypes = cleared("sums", _QUAD * CHANNELS, "float32"), (self.packing.w.dtype, "bfloat16")
        for part in k.serial(self._parts):
            operands = self._fragments if self._parts == 1 else self._load(part)
            for chunk in k.unrolled(self._chunks):
                for tile in k.unrolled(_QUAD):
                    entry = k.dot([one.number, part * self._chunks + chunk, tile, self._lane], k.row_major(self._table))
                    for kind, (dtype, a) in enumerate(zip(dtypes, operands)):
                        b = k.local("b", _WORDS, "uint32")
                        move(b, 0, self._weights, (kind * self._entries + entry) * _WORDS, _WORDS)
                        for step, pair in ((0, 0), (0, 1), (1, 0), (1, 1)):
                            at = ((chunk * 2 + step) * 2 + pair) * 4
                            multiply_add(dtype, sums, (pair * _QUAD + tile) * 4, a, at, b, 2 * step)
        found = [
            [sums[(pixel // 2 * _QUAD + c // 2) * 4 + pixel % 2 * 2 + c % 2] for c in range(CHANNELS)]
            for pixel in range(_QUAD)
        ]
        for bit in (1, 2) if one.samples == 1 else ():
            is_later = (self._lane & bit) > 0
            found = [
                [held(tirx.Select(is_later, b, a)) for a, b in zip(earlier, later)]
                for earlier, later in zip(found[::2], found[1::2])
            ]
        return found
