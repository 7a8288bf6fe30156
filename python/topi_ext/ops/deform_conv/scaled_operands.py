"""TF32 operands and columns in half the bytes: float16 has the same 11 bits, and powers of two restore the range.

Each pixel of the output's gradient has a power of its own, and the weights share one.
"""

import math

from tvm import tirx

from ...kernels import builder as k
from ...kernels.batched_matmul import Matrix
from ...kernels.builder import Expr
from ...kernels.butterfly import across_block, across_lanes
from ...kernels.half_range import TOP, factor_and_unit, largest_finite
from ...kernels.memory import store
from ...kernels.pixel_rows import InPlace, Rows
from ...kernels.registers import cleared, held
from ...kernels.warp import LANES
from ...runtime.workload import TensorSpec
from .column_operands import Operands
from .tap_parts import ColumnPacking

_THREADS, _MOST_BLOCKS = 256, 256
_IN_FLIGHT = 4  # Vectors that a thread holds.
MOST_FILTERS = LANES * _IN_FLIGHT * 8


class ScaledOperands(Operands):
    def __init__(self, packing: ColumnPacking, warpgroups: bool) -> None:
        super().__init__(packing, warpgroups)
        self._blocks = min(_MOST_BLOCKS, k.ceil_div(packing.layer.inputs[2].size, 8 * _THREADS))
        self._shrink = 2.0 ** -(TOP + (packing.bundle_filters - 1).bit_length())  # No sum is then over 2^15.
        self.finished = lambda value, *_: value * self._shrink
        # Each block's largest weight, and then the weights' unit.
        self.weights_scratch = [*self.weights_scratch, TensorSpec("weight_sizes", (self._blocks + 1,), "float32")]

    def scratch(self, images: Expr) -> list[TensorSpec]:
        pixels = images * self.packing.pixels
        rows = TensorSpec("grad_rows", (pixels, self.packing.filters.width), "float16")
        return [rows, TensorSpec("grad_units", (pixels,), "float32")]

    def unit(self, pixel: Expr) -> Expr:
        return self._scratch["grad_units"][pixel] * self._scratch["weight_sizes"][self._blocks]

    def grads(self) -> Matrix:
        return self.packing.grad_matrix(Rows(self._scratch["grad_rows"], 0, self.packing.filters.width), self._chunk)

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

    def _measure_weights(self) -> None:
        kernel, stride, at_once = self._kernel, self._blocks * _THREADS, 12
        with k.launch(self._blocks, _THREADS) as (block, thread):
            (stage,), largest = k.shared((_THREADS // LANES, "float32")), cleared("largest", 1, "float32")
            for turn in k.serial(k.ceil_div(kernel.size, at_once * stride)):
                places = [(turn * at_once + i) * stride + block * _THREADS + thread for i in range(at_once)]
                values = [held(kernel[tirx.min(place, kernel.size - 1)]) for place in places]
                largest[0] = largest_finite(values, largest[0])
            across_block(largest, stage, thread, _THREADS, tirx.max)
            with k.when(k.equal(thread, 0)):
                self._scratch["weight_sizes"][block] = largest[0]

    def _pack_weights(self) -> None:
        """As [filter, tap, channel of the bundle]."""
        packing, sizes, width = self.packing, self._scratch["weight_sizes"], self.packing.vector
        grid = [packing.w.filters, packing.w.taps, packing.bundle_width // width]
        with k.launch(k.ceil_div(math.prod(grid), _THREADS), _THREADS) as (block, thread):
            own = [sizes[tirx.min(at + (thread & LANES - 1), self._blocks - 1)] for at in range(0, self._blocks, LANES)]
            factor, unit = factor_and_unit(across_lanes(largest_finite(own[1:], own[0]), LANES, tirx.max))
            number = held(block * _THREADS + thread)
            member, tap, vector = k.unravel(number, grid)
            with k.when(member < grid[0]):
                values = k.local("values", width, "float16")
                for v in k.unrolled(width):
                    exists, index = packing.weight_index(self._kernel, member, tap, vector * width + v)
                    values[v] = k.select(exists, self._kernel[index] * factor, 0.0)
                store(self._scratch["weights"], number * width, values, 0, width)
            with k.when(k.equal(number, 0)):
                sizes[self._blocks] = unit / self._shrink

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
