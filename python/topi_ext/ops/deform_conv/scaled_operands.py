"""TF32 operands and columns in half the bytes: float16 has the same 11 bits, and powers of two restore the range.

Each pixel of the output's gradient has a power of its own, and so has each input channel of the weights. Before those
are chosen, a power for each filter moves from the gradient to the weights, which then tell each channel's true size.
"""

import functools
import math
from collections.abc import Callable, Sequence

from tvm import tirx

from ...kernels import builder as k
from ...kernels.atomics import clear
from ...kernels.batched_matmul import Matrix
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_block, across_lanes
from ...kernels.channel_sizes import measure_channels
from ...kernels.half_range import TOP, factor_and_unit, largest_finite, raised_to
from ...kernels.memory import move, store
from ...kernels.pixel_rows import InPlace, Rows
from ...kernels.registers import cleared, held
from ...kernels.warp import LANES
from ...runtime.workload import CHANNELS_FIRST, TensorSpec
from .column_operands import Operands
from .tap_parts import ColumnPacking

_THREADS = 256
_MEASURING_THREADS, _MEASURED_AT_ONCE = 512, 18
_IN_FLIGHT = 4  # Vectors that a thread holds.
_FILTER_SPREAD = 2.0**12  # Fits float16 as it is. Closing it would cost range at pixels where the largest is small.
MOST_FILTERS = LANES * _IN_FLIGHT * 8


class _ScaledImage(InPlace):
    """The input or its gradient. What is read or written is multiplied by its channel's unit."""

    units: Array

    def _scaled(self, values: Sequence[Expr], column: Expr, valid: Expr = True) -> list[Expr]:
        units = k.local("units", len(values), "float32")
        move(units, 0, self.units, column, len(values), valid)
        return [value * units[v] for v, value in enumerate(values)]

    def read(self, image: Expr, pixel: Expr, column: Expr, count: int, valid: Expr = True) -> Array:
        values = super().read(image, pixel, column, count, valid)
        for v, value in enumerate(self._scaled([values[v] for v in range(count)], column, valid)):
            values[v] = value
        return values

    def write(
        self, image: Expr, pixel: Expr, column: Expr, values: Sequence[Expr], put: Callable[..., None] = move
    ) -> None:
        super().write(image, pixel, column, self._scaled(values, column), put)


class ScaledOperands(Operands):
    """For one weight group."""

    def __init__(self, packing: ColumnPacking, warpgroups: bool) -> None:
        super().__init__(packing, warpgroups)
        self._shrink = 2.0 ** -(TOP + (packing.bundle_filters - 1).bit_length())  # No sum is then over 2^15.
        self.finished = lambda value, *_: value * self._shrink
        powers = [TensorSpec(f"channel_{name}", (packing.channels.width,), "float32") for name in ("factors", "units")]
        powers += [TensorSpec(f"filter_{name}", (packing.filters.width,), "float32") for name in ("factors", "units")]
        sizes = TensorSpec("filter_sizes", (packing.filters.width,), "uint32")
        self.weights_scratch = [*self.weights_scratch, *powers, sizes]

    def scratch(self, images: Expr) -> list[TensorSpec]:
        pixels = images * self.packing.pixels
        rows = TensorSpec("grad_rows", (pixels, self.packing.filters.width), "float16")
        return [rows, TensorSpec("grad_units", (pixels,), "float32")]

    def unit(self, pixel: Expr) -> Expr:
        return self._scratch["grad_units"][pixel]

    def image(self, array: Array) -> InPlace:
        image = _ScaledImage(*super().image(array))
        image.units = self._scratch["channel_units"]
        return image

    def grads(self) -> Matrix:
        return self.packing.grad_matrix(Rows(self._scratch["grad_rows"], 0, self.packing.filters.width), self._chunk)

    def survey(self) -> None:
        """Of the whole batch, as the chunks share the weights."""
        w, pixels, sizes = self.packing.w, self.packing.pixels, self._scratch["filter_sizes"]
        run, runs = (pixels, w.batch) if w.layout == CHANNELS_FIRST else (1, w.batch * pixels)
        if (is_new := k.all_of(self._chunk.first <= 0, self.packing.taps.first <= 0)) is not False:
            with k.when(is_new):
                clear(sizes)
                measure_channels(self._grad, w.filters, run, sizes, 0, runs)
                self._balance_filters()

    def pack(self) -> None:
        if (is_new := k.all_of(self._chunk.first <= 0, self.packing.taps.first <= 0)) is not False:
            with k.when(is_new):
                self._measure_weights()
        if (is_new := self.packing.taps.first <= 0) is not False:
            with k.when(is_new):
                self._pack_grad()

    def pack_rest(self) -> None:
        if (is_new := self._chunk.first <= 0) is not False:
            with k.when(is_new):
                self._pack_weights()

    def _balance_filters(self) -> None:
        """Raises the gradients of filters that lie far below the largest. One with none loses its weights."""
        scratch, filters = self._scratch, self.packing.filters.width
        threads = k.round_up(filters, LANES)
        with k.launch(1, threads) as (_, thread):
            (stage,), top = k.shared((threads // LANES, "float32")), k.local("top", 1, "float32")
            top[0] = own = held(tirx.reinterpret("float32", scratch["filter_sizes"][tirx.min(thread, filters - 1)]))
            across_block(top, stage, thread, threads, tirx.max)
            factor, unit = raised_to(own, tirx.max(own, top[0] / _FILTER_SPREAD))
            with k.when(thread < filters):
                scratch["filter_factors"][thread] = factor
                scratch["filter_units"][thread] = k.select(own > 0, unit, 0.0)

    def _measure_weights(self) -> None:
        """A block takes a vector of channels, with all the layer's taps."""
        packing, kernel, width = self.packing, self._kernel, self.packing.vector
        grid, rows = [packing.w.filters, packing.layer.taps], _MEASURING_THREADS // width
        at_once, warps = min(_MEASURED_AT_ONCE, k.ceil_div(math.prod(grid), rows)), _MEASURING_THREADS // LANES
        with k.launch(packing.channels.width // width, _MEASURING_THREADS) as (block, thread):
            (stage,), largest = k.shared((warps * width, "float32")), cleared("largest", 1, "float32")
            row, own = map(held, k.unravel(thread, [rows, width]))
            column = held(block * width + own)
            for turn in k.serial(k.ceil_div(math.prod(grid), at_once * rows)):
                values = k.local("values", at_once, "float32")
                for i in k.unrolled(at_once):
                    member, tap = map(
                        held, k.unravel(k.minimum((turn * at_once + i) * rows + row, math.prod(grid) - 1), grid)
                    )
                    exists, index = packing.weight_index(kernel, member, tap, column)
                    values[i] = k.select(exists, kernel[index], 0.0) * self._scratch["filter_units"][member]
                largest[0] = largest_finite((values[i] for i in range(at_once)), largest[0])
            largest[0] = across_lanes(largest[0], LANES // width, tirx.max, step=width)
            with k.when((thread & LANES - 1) < width):
                stage[k.divide(thread, LANES)[0] * width + own] = largest[0]
            k.barrier()
            with k.when(thread < width):
                factor, unit = factor_and_unit(
                    held(functools.reduce(tirx.max, (stage[i * width + own] for i in range(warps))))
                )
                self._scratch["channel_factors"][column] = factor
                self._scratch["channel_units"][column] = unit / self._shrink

    def _pack_weights(self) -> None:
        """As [filter, tap, channel]."""
        packing, width = self.packing, self.packing.vector
        grid = [packing.w.filters, packing.w.taps, packing.channels.width // width]
        with k.launch(k.ceil_div(math.prod(grid), _THREADS), _THREADS) as (block, thread):
            number = held(block * _THREADS + thread)
            member, tap, vector = k.unravel(number, grid)
            with k.when(member < grid[0]):
                values, factors = k.local("values", width, "float16"), k.local("factors", width, "float32")
                move(factors, 0, self._scratch["channel_factors"], vector * width, width)
                unit = held(self._scratch["filter_units"][member])
                for v in k.unrolled(width):
                    exists, index = packing.weight_index(self._kernel, member, tap, vector * width + v)
                    values[v] = k.select(exists, self._kernel[index] * unit * factors[v], 0.0)
                store(self._scratch["weights"], number * width, values, 0, width)

    def _pack_grad(self) -> None:
        """Some lanes share a pixel, and hold all its filters."""
        packing, chunk, width = self.packing, self._chunk, self.packing.vector
        vectors = packing.filters.width // width
        lanes = max(min(4, 1 << (vectors - 1).bit_length()), 1 << (k.ceil_div(vectors, _IN_FLIGHT) - 1).bit_length())
        turns, pixels = k.ceil_div(vectors, lanes), chunk.count * packing.pixels
        grad = InPlace(self._grad, packing.w.layout, packing.pixels, packing.filters, chunk)
        with k.launch(k.ceil_div(pixels, _THREADS // lanes), _THREADS) as (block, thread):
            member, lane = k.unravel(thread, [_THREADS // lanes, lanes])
            pixel = held(block * (_THREADS // lanes) + member)
            place = [held(at) for at in k.unravel(pixel, [chunk.count, packing.pixels])]
            own = [turn * lanes + lane for turn in range(turns)]
            has = [held(k.all_of(pixel < pixels, k.any_of(vectors % lanes == 0, vector < vectors))) for vector in own]
            loaded = [grad.read(place[0], place[1], vector * width, width, exists) for vector, exists in zip(own, has)]
            for vector, exists, wide in zip(own, has, loaded):
                factors = k.local("factors", width, "float32")
                move(factors, 0, self._scratch["filter_factors"], vector * width, width, exists)
                for v in k.unrolled(width):
                    wide[v] *= factors[v]
            largest = largest_finite(one[v] for one in loaded for v in range(width))
            factor, unit = factor_and_unit(across_lanes(largest, lanes, tirx.max))
            for vector, exists, wide in zip(own, has, loaded):
                values = k.local("values", width, "float16")
                for v in k.unrolled(width):
                    values[v] = wide[v] * factor
                with k.when(exists):
                    store(self._scratch["grad_rows"], (pixel * vectors + vector) * width, values, 0, width)
            with k.when(k.all_of(has[0], k.equal(lane, 0))):
                self._scratch["grad_units"][pixel] = unit
