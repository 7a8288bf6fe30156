"""Eight channels of a whole 2-D image in shared memory, which a warp reads and adds to with no bank conflicts.

Each square of 2 x 2 pixels fills the 32 banks, so the four corners of any sample do too. Each lane goes through its own
sample's words in another order, and so no two lanes ever meet in a bank.
"""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from . import builder as k
from .atomics import take
from .builder import Array, Expr
from .hopper import pin
from .memory import move
from .registers import cleared, held
from .sampling import total, touches_image

CHANNELS, HALF = 8, 4
_CORNERS = 4
_ROUNDER = 1.5 * 2**23  # Added to a float32 under 2^22, it leaves the nearest integer in the low bits.
_ROUNDER_BITS = 0x4B400000


def upper_half_first(lane: Expr) -> Expr:
    """1 for a lane that holds channels 4 to 7 before channels 0 to 3, and else 0."""
    return lane >> 1 & 1


def _swapped(values: Sequence[Expr], distance: int, condition: Expr) -> list[Expr]:
    return [held(tirx.Select(condition, values[i ^ distance], values[i])) for i in range(len(values))]


def _add_word(words: Expr, byte: Expr, term: Expr) -> None:
    code = (
        "__forceinline__ __device__ void add_word(void* words, unsigned byte, unsigned term) {\n"
        "  atomicAdd((unsigned*)((char*)words + byte), term);\n}"
    )
    k.helper("add_word", code, words, byte, term)


class Plane:
    """The layout, which has a border of one pixel. A slot is the place of a pixel's eight words."""

    def __init__(self, size: Sequence[int]) -> None:
        self.size, (self.height, self.width) = size, (length + 2 for length in size)
        self.pitch = _CORNERS * k.ceil_div(self.width, 2)  # From two lines to the next two.
        self.slots = k.ceil_div(self.height, 2) * self.pitch

    def slot(self, y: Expr, x: Expr) -> Expr:
        return held((y >> 1) * self.pitch + (y & 1) * 2 + (x >> 1) * _CORNERS + (x & 1))

    def halves(self, thread: Expr, threads: int, border: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Deals out half pixels: whether each is in the image, its flat pixel there, its slot and its first channel."""
        lengths = [length + 2 * border for length in self.size]
        for item in k.shared_out(2 * math.prod(lengths), thread, threads, unroll=True):
            *place, half = map(held, k.unravel(item, [*lengths, 2]))
            y, x = (at - border for at in place)
            inside = k.any_of(not border, k.all_of(*map(k.within, (y, x), self.size)))
            yield inside, y * self.size[1] + x, self.slot(y + 1, x + 1), half * HALF


class Box:
    """The four pixels round a position, in the order in which a lane visits them. Only one that `is_near` has any."""

    def __init__(self, plane: Plane, position: Sequence[Expr], lane: Expr) -> None:
        self.lane, self.is_near = lane, held(touches_image(plane.size, position, with_edge=True))
        self._if_far = held(total(tirx.Select(tirx.isnan(at), at, 0.0) for at in position))
        firsts, sides, self._flips, self._shares = [], [], [], []
        for at, odd, pitch, step in zip(position, (lane >> 2 & 1, lane & 1), (plane.pitch, _CORNERS), (2, 1)):
            at, odd = held(tirx.Select(self.is_near, at, 0.0)), held(odd)
            below = held(tirx.floor(at))
            first = held(k.cast(below, "int32") + 1)
            flip = held((first ^ odd) & 1) > 0
            firsts.append(first)
            sides.append([held((first + 1 - parity >> 1) * pitch + parity * step) for parity in (odd, held(1 - odd))])
            self._flips.append(flip)
            self._shares.append(_swapped([1.0 - (at - below), at - below], 1, flip))
        self.cell = held(firsts[0] * plane.width + firsts[1])
        self.slots = [held(line + column) for line in sides[0] for column in sides[1]]

    @property
    def weights(self) -> list[Expr]:
        return [down * across for down in self._shares[0] for across in self._shares[1]]

    def read(self, words: Array) -> Iterator[Array]:
        """Each corner's channels, with their halves as `upper_half_first` says."""
        for slot in self.slots:
            values = k.local("corner", CHANNELS, "float32")
            for half in range(2):
                start = held((upper_half_first(self.lane) ^ half) * HALF)
                move(values, half * HALF, words, slot * CHANNELS + start, HALF)
            yield values

    def slopes_and_value(self, corners: Sequence[Expr]) -> list[Expr]:
        """Of the bilinear blend of a value for each corner. Far from the image they are zero, or NaN for a NaN."""
        down, across = self._shares
        lines = [held(k.dot(corners[at : at + 2], across)) for at in (0, 2)]
        steps = [lines[1] - lines[0], k.dot([corners[1] - corners[0], corners[3] - corners[2]], down)]
        slopes = [tirx.Select(flip, -step, step) for flip, step in zip(self._flips, map(held, steps))]
        return [tirx.Select(self.is_near, value, self._if_far) for value in (*slopes, k.dot(lines, down))]


class PlaneSums:
    """Sums in fixed point, since shared memory has no atomic for floats. Every order then gives the same bits.

    Each pixel has its own scale, from the number of its terms and the largest. So first `announce` every sample, then
    `begin`, and then `add` the same samples. A term keeps 22 bits below that largest, or if `precise` all that fit.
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

    def announce(self, box: Box, values: Sequence[Expr], scale: Expr, counts: Expr) -> None:
        """A sample that never `counts` adds zeros. Behind a branch, its loads would start late."""
        cell = held(tirx.Select(counts, box.cell, tirx.min(box.lane, self._cells - 1)))
        bound = held(total(map(tirx.abs, values)) * tirx.abs(scale))  # A maximum would drop a NaN.
        take(self._counts, cell, k.cast(counts, "uint32"))
        bits = tirx.reinterpret("uint32", tirx.Select(counts, bound, 0.0))
        held(tirx.call_extern("uint32", "atomicMax", self._largest.at(cell), bits))

    def begin(self) -> None:
        """Comes between two barriers."""
        plane = self.plane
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
            # Each term will bring the rounder's bits along, which this start cancels.
            start = k.local("start", HALF, "uint32")
            for v in k.unrolled(HALF):
                start[v] = count[0] * tirx.const(0 if self._precise else 2**32 - _ROUNDER_BITS, "uint32")
            for half in range(2):
                move(self._words, slot * CHANNELS + half * HALF, start, 0, HALF)

    def add(self, box: Box, values: Sequence[Expr], scale: Expr, counts: Expr) -> None:
        """Shares `values` x `scale` among the corners. `values` are ordered as `Box.read` orders channels."""
        turn, values = held(box.lane >> 3), [held(tirx.Select(counts, value * scale, 0.0)) for value in values]
        rounder = held(tirx.Select(counts, _ROUNDER, 0.0))
        values = _swapped(_swapped(values, 1, (turn & 1) > 0), 2, turn > 1)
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
                    term = k.cast(tirx.call_pure_extern("int32", "__float2int_rn", factor * value), "uint32")
                else:
                    term = tirx.reinterpret("uint32", held(factor * value + rounder))
                _add_word(self._words.at(slot * CHANNELS), places[step], term)

    def read(self, slot: Expr, channel: Expr) -> list[Expr]:
        """Half of a pixel's finished sums, in float32."""
        sums, exponent = k.local("sums", HALF, "int32"), held(k.cast(self._exponents[slot], "int32"))
        move(sums, 0, self._words, slot * CHANNELS + channel, HALF)
        unit = held(k.select(exponent > 0, self._power(254 - exponent), tirx.const(float("nan"), "float32")))
        return [k.cast(sums[v], "float32") * unit for v in range(HALF)]

    @staticmethod
    def _power(biased_exponent: Expr) -> Expr:
        return tirx.reinterpret("float32", biased_exponent << 23)
