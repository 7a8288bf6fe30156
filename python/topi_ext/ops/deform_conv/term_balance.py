"""A further power of two for each channel of a slab, from its actual terms, where that of its weights was not enough.

A channel may have weights only for filters with small gradients. Its sums then show it, by all being small.
"""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from ...kernels import builder as k
from ...kernels.atomics import raise_word
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_lanes
from ...kernels.magnitudes import raised_to
from ...kernels.plane import CHANNELS, HALF, upper_half_first
from ...kernels.plane_sums import Term
from ...kernels.registers import held
from ...kernels.taps import is_finite
from ...kernels.tensor_core import WARP

_IS_KEPT, _SIZES, _FACTORS, _UNITS, _PEAK = range(0, 5 * CHANNELS, CHANNELS)


class TermBalance:
    """The whole block takes each step, in this order, with a barrier after each."""

    shared = (_PEAK + 1, "uint32")

    def __init__(self, table: Array, thread: Expr, precise: bool) -> None:
        self._table, self._thread = table, thread
        self._least = 2.0 ** -(4 if precise else 6)  # Of the largest term: the bits that the sums have to spare.

    def open(self) -> None:
        with k.when(self._thread < self.shared[0]):
            self._table[self._thread] = 0

    def note_peak(self, bits: Expr) -> None:
        """Those of the largest term that a thread knows of."""
        bits = across_lanes(bits, WARP, tirx.max)
        with k.when((self._thread & WARP - 1) < 1):
            raise_word(self._table, _PEAK, bits)

    def note_sums(self, thread: Expr, largest: Sequence[Expr]) -> None:
        """A thread's, for the channels that `Plane.halves` deals it."""
        least = held(self._float(_PEAK) * self._least)
        for v, size in enumerate(largest):
            with k.when(size >= least):
                self._table[_IS_KEPT + (thread & 1) * HALF + v] = 1

    def is_needed(self, has_weights: Callable[[int], Expr]) -> Expr:
        """The same in every thread, as later steps leave what it reads alone."""
        return k.any_of(*(k.all_of(has_weights(c), self._table[_IS_KEPT + c] < 1) for c in range(CHANNELS)))

    def measure(self, term: Term) -> None:
        for channel, value in zip(self._channels(term), term.values):
            size = held(tirx.abs(value * term.scale))
            # A stale size only costs an atomic.
            with k.when(k.all_of(term.counts, is_finite(size), size > self._float(_SIZES + channel))):
                raise_word(self._table, _SIZES + channel, tirx.reinterpret("uint32", size))

    def choose(self) -> None:
        with k.when(self._thread < CHANNELS):
            top = functools.reduce(tirx.max, (self._float(_SIZES + c) for c in range(CHANNELS)))
            for start, power in zip((_FACTORS, _UNITS), raised_to(held(self._float(_SIZES + self._thread)), top)):
                self._table[start + self._thread] = tirx.reinterpret("uint32", power)

    def balanced(self, term: Term) -> Term:
        """The scale comes first, or a value that the mask hides could overflow."""
        pairs = zip(self._channels(term), term.values)
        values = [held(held(value * term.scale) * self._float(_FACTORS + channel)) for channel, value in pairs]
        return term._replace(values=values, scale=1.0)

    def unit(self, channel: Expr) -> Expr:
        """What the sums of balanced terms must be multiplied by."""
        return self._float(_UNITS + channel)

    def _channels(self, term: Term) -> list[Expr]:
        turned = held(upper_half_first(term.box.lane))
        return [(turned ^ c // HALF) * HALF + c % HALF for c in range(CHANNELS)]

    def _float(self, index: Expr) -> Expr:
        return tirx.reinterpret("float32", self._table[index])
