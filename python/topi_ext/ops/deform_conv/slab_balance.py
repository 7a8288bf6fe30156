"""A power of two for each channel of a slab, which makes its largest weight as large as the other channels'.

A pixel's eight sums share one fixed-point scale, in which a channel with small weights would otherwise vanish.
"""

import functools
import math

from tvm import tirx

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_lanes
from ...kernels.magnitudes import largest_finite, raised_to
from ...kernels.memory import move
from ...kernels.plane import CHANNELS, HALF
from ...kernels.registers import cleared, held
from ...kernels.taps import is_finite
from ...kernels.tensor_core import WARP
from .slabs import Slabs

_SIZES, _FACTORS, _INPUT_UNITS, _SUM_UNITS = range(0, 4 * CHANNELS, CHANNELS)
_MOST_IN_FLIGHT = 18


class SlabBalance:
    shared = (4 * CHANNELS, "float32")

    def __init__(self, slabs: Slabs, table: Array) -> None:
        self._slabs, self._table = slabs, table

    def measure(self, kernel: Array, warp: Expr, lane: Expr) -> None:
        """The whole block takes part, and needs a warp for each channel."""
        table = self._table
        with k.when(warp < CHANNELS):
            largest, is_spoilt = (across_lanes(one, WARP, tirx.max) for one in self._survey(kernel, warp, lane))
            with k.when(k.equal(lane, 0)):
                table[_SIZES + warp], table[_SUM_UNITS + warp] = largest, k.select(is_spoilt > 0, math.nan, 1.0)
        k.barrier()
        with k.when(k.all_of(warp < 1, lane < CHANNELS)):
            own, top = held(table[_SIZES + lane]), functools.reduce(tirx.max, (table[c] for c in range(CHANNELS)))
            factor, unit = raised_to(own, top)
            table[_FACTORS + lane], table[_INPUT_UNITS + lane] = factor, unit
            table[_SUM_UNITS + lane] *= unit
        k.barrier()

    def _survey(self, kernel: Array, channel: Expr, lane: Expr) -> list[Expr]:
        """Among a lane's share of a channel's weights: the largest finite one, and 1 if any is not finite."""
        grid, found = [self._slabs.filters, self._slabs.w.taps], cleared("found", 2, "float32")
        at_once = min(_MOST_IN_FLIGHT, k.ceil_div(math.prod(grid), WARP))
        for turn in k.serial(k.ceil_div(math.prod(grid), at_once * WARP)):
            values = k.local("values", at_once, "float32")
            for i in k.unrolled(at_once):
                own_filter, tap = map(held, k.unravel((turn * at_once + i) * WARP + lane, grid))
                exists, index = self._slabs.weight(kernel, own_filter, channel, tap)
                values[i] = k.select(exists, k.cast(kernel[index], "float32"), 0.0)
            for i in k.unrolled(at_once):
                found[0], found[1] = (
                    largest_finite(values[i], found[0]),
                    k.select(is_finite(values[i]), found[1], 1.0),
                )
        return [found[0], found[1]]

    def has_weights(self, channel: Expr) -> Expr:
        return self._table[_SIZES + channel] > 0

    def weight(self, value: Expr, channel: Expr) -> Expr:
        """An infinity becomes NaN, which `PlaneSums` leaves out of the other channels' scale."""
        wide = held(k.cast(value, "float32"))
        return held(tirx.Select(is_finite(wide), wide * self._table[_FACTORS + channel], math.nan))

    def input_units(self, channel: Expr) -> Array:
        """For half a pixel. With the input times these, the offsets' gradient needs no correction."""
        return self._half(_INPUT_UNITS + channel)

    def sum_units(self, channel: Expr) -> Array:
        """The same for the input's gradient. NaN for a channel with a weight that is not finite."""
        return self._half(_SUM_UNITS + channel)

    def _half(self, start: Expr) -> Array:
        units = k.local("units", HALF, "float32")
        move(units, 0, self._table, start, HALF)
        return units
