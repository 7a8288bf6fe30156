"""Sums of samples' shares in a `Plane`. They are in fixed point, since shared memory has no atomic for floats."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from . import builder as k
from .atomics import raise_word, take
from .builder import Array, Expr
from .hopper import pin
from .memory import move
from .plane import CHANNELS, HALF, Box, Plane, swapped, upper_half_first
from .registers import cleared, held

_ROUNDER = 1.5 * 2**23  # Added to a float32 under 2^22, it leaves the nearest integer in the low bits.
_ROUNDER_BITS = 0x4B400000


class Term(NamedTuple):
    """`values` x `scale`, for the corners of a box to share. `values` are in the order of `Box.read`."""

    box: Box
    values: Sequence[Expr]
    scale: Expr
    counts: Expr  # If not, it adds zeros. Behind a branch, its loads would start late.


def _add_word(words: Expr, byte: Expr, term: Expr) -> None:
    code = (
        "__forceinline__ __device__ void add_word(void* words, unsigned byte, unsigned term) {\n"
        "  atomicAdd((unsigned*)((char*)words + byte), term);\n}"
    )
    k.helper("add_word", code, words, byte, term)


class PlaneSums:
    """Every order of the terms gives the same bits.

    Each pixel has its own scale, from the number of its terms and the largest. So first `announce` every term, then
    `begin`, and then `add` the same terms. Each keeps 22 bits below that largest, or if `precise` all that fit.
    An infinity, or a term that is NaN in every channel, makes the pixel NaN. A NaN in only some channels leaves the
    others right, and the caller must discard its own.
    """

    def __init__(self, plane: Plane, precise: bool) -> None:
        self.plane, self._precise = plane, precise
        self._cells = (plane.height - 1) * plane.width  # Each is named by its first corner.
        cells = (self._cells, "uint32")
        self.shared = [cells, cells, (plane.slots, "uint8")]

    def open(self, words: Array, shared: Sequence[Array], thread: Expr, threads: int) -> None:
        """`words` are not touched until `begin`. A barrier must follow."""
        self._words, (self._counts, self._largest, self._exponents) = words, shared
        self._thread, self._threads = thread, threads
        for cell in k.shared_out(self._cells, thread, threads):
            self._counts[cell] = self._largest[cell] = 0

    def announce(self, term: Term) -> None:
        box, values, scale, counts = term
        cell = held(tirx.Select(counts, box.cell, tirx.min(box.lane, self._cells - 1)))
        larger = functools.partial(tirx.call_pure_extern, "float32", "fmaxf")  # Drops a NaN, unless both are.
        bound = held(tirx.abs(functools.reduce(larger, map(tirx.abs, values)) * scale))
        take(self._counts, cell, k.cast(counts, "uint32"))
        raise_word(self._largest, cell, tirx.reinterpret("uint32", tirx.Select(counts, bound, 0.0)))

    def begin(self) -> Expr:
        """Comes between two barriers. Gives the bits of the largest term at this thread's finite pixels."""
        plane, peak = self.plane, cleared("peak", 1, "uint32")
        for pixel in k.shared_out(plane.height * plane.width, self._thread, self._threads):
            y, x = map(held, k.unravel(pixel, [plane.height, plane.width]))
            count, largest = cleared("count", 1, "uint32"), cleared("largest", 1, "uint32")
            for up, left in ((0, 0), (0, 1), (1, 0), (1, 1)):
                with k.when(k.all_of(k.within(y - up, plane.height - 1), x >= left)):
                    cell = (y - up) * plane.width + x - left
                    count[0] += self._counts[cell]
                    largest[0] = tirx.max(largest[0], self._largest[cell])
            room = tirx.call_pure_extern("int32", "__clz", count[0]) - 1
            bits, top = tirx.min(room, 30 if self._precise else 22), held(k.cast(largest[0] >> 23, "int32"))
            slot = plane.slot(y, x)
            self._exponents[slot] = k.select(top < 255, tirx.min(253 + bits - top, 253), 0)  # 0 stands for NaN.
            peak[0] = k.select(top < 255, tirx.max(peak[0], largest[0]), peak[0])
            # Each term will bring the rounder's bits along, which this start cancels.
            start = k.local("start", HALF, "uint32")
            for v in k.unrolled(HALF):
                start[v] = count[0] * tirx.const(0 if self._precise else 2**32 - _ROUNDER_BITS, "uint32")
            for half in range(2):
                move(self._words, slot * CHANNELS + half * HALF, start, 0, HALF)
        return peak[0]

    def add(self, term: Term) -> None:
        box, values, scale, counts = term
        turn, values = held(box.lane >> 3), [held(tirx.Select(counts, value * scale, 0.0)) for value in values]
        rounder = held(tirx.Select(counts, _ROUNDER, 0.0))
        values = swapped(swapped(values, 1, (turn & 1) > 0), 2, turn > 1)
        own = held(upper_half_first(box.lane) * HALF + turn)
        places = k.local("places", CHANNELS, "uint32")
        for step in range(CHANNELS):
            places[step] = 4 * own ^ 4 * step
        pin(places)  # Or the compiler takes two instructions for each address.
        factors = [
            held(weight * self._power(k.cast(self._exponents[slot], "int32")))
            for weight, slot in zip(box.weights, box.slots)
        ]
        for slot, factor in zip(box.slots, factors):
            for step, value in enumerate(values):
                if self._precise:
                    units = k.cast(tirx.call_pure_extern("int32", "__float2int_rn", factor * value), "uint32")
                else:
                    units = tirx.reinterpret("uint32", held(factor * value + rounder))
                _add_word(self._words.at(slot * CHANNELS), places[step], units)

    def read(self, slot: Expr, channel: Expr) -> list[Expr]:
        """Half of a pixel's finished sums, in float32."""
        sums, exponent = k.local("sums", HALF, "int32"), held(k.cast(self._exponents[slot], "int32"))
        move(sums, 0, self._words, slot * CHANNELS + channel, HALF)
        unit = held(k.select(exponent > 0, self._power(254 - exponent), tirx.const(float("nan"), "float32")))
        return [k.cast(sums[v], "float32") * unit for v in range(HALF)]

    @staticmethod
    def _power(biased_exponent: Expr) -> Expr:
        return tirx.reinterpret("float32", biased_exponent << 23)
