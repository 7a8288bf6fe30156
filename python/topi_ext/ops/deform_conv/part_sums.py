"""The input's gradient as a float32 sum over parts of the taps.

Until the last part, a 16-bit result holds the upper half of each sum's bits, and scratch the lower half.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.pixel_rows import InPlace
from ...runtime.workload import TensorSpec, itemsize
from .tap_parts import ColumnPacking

_THREADS, _EACH = 256, 4


def part_scratch(out: TensorSpec, in_place: bool) -> list[TensorSpec]:
    """Unless its kernels add `in_place`, a part leaves its share in scratch for `PartSums.add`."""
    low_halves = [out._replace(name="low_halves", dtype="uint16")] * (itemsize(out.dtype) == 2)
    return low_halves if in_place else [out._replace(name="part", dtype="float32"), *low_halves]


class PartSums(NamedTuple):
    packing: ColumnPacking
    out: Array
    low_halves: Array | None

    def read(self, index: Expr, count: int, valid: Expr) -> list[Expr]:
        """A run of the earlier parts' sums."""
        high, valid = k.local("high", count, self.out.dtype), k.all_of(valid, self.packing.taps.first > 0)
        move(high, 0, self.out, index, count, valid)
        if not self.low_halves:
            return [high[i] for i in range(count)]
        low = k.local("low", count, "uint16")
        move(low, 0, self.low_halves, index, count, valid)
        halves = (
            [k.cast(one, "uint32") for one in (tirx.reinterpret("uint16", high[i]), low[i])] for i in range(count)
        )
        return [tirx.reinterpret("float32", upper << tirx.const(16, "uint32") | lower) for upper, lower in halves]

    def write(self, index: Expr, sums: Sequence[Expr]) -> None:
        count, is_last = len(sums), self.packing.is_last
        with k.when(k.any_of(not self.low_halves, is_last)):
            done = k.local("done", count, self.out.dtype)
            for i, value in enumerate(sums):
                done[i] = value
            move(self.out, index, done, 0, count)
        if self.low_halves and is_last is not True:
            with k.when(is_last is False or tirx.Not(is_last)):
                for to, shift in ((self.out, 16), (self.low_halves, 0)):
                    halves = k.local("halves", count, "uint16")
                    for i, value in enumerate(sums):
                        halves[i] = tirx.reinterpret("uint32", value) >> tirx.const(shift, "uint32")
                    move(to, index, halves, 0, count)

    def add(self, part: Array) -> None:
        """A kernel."""
        size = self.out.size
        with k.launch(k.ceil_div(size, _THREADS * _EACH), _THREADS) as (block, thread):
            places = [k.let(part.offset([block, i, thread], [_THREADS * _EACH, _THREADS, 1])) for i in range(_EACH)]
            sums = [k.held(k.select(at < size, part[at], 0.0) + self.read(at, 1, at < size)[0]) for at in places]
            for at, value in zip(places, sums):
                with k.when(at < size):
                    self.write(at, [value])


class SummedImage(InPlace):
    """The gradient for kernels that add in place. Each pixel must be read and then written just once in a part."""

    sums: PartSums

    def read(self, image: Expr, pixel: Expr, column: Expr, count: int, valid: Expr = True) -> Array:
        values = k.local("values", count, "float32")
        for start, run, exists, index in self.runs(image, pixel, column, count):
            for i, value in enumerate(self.sums.read(index, run, k.all_of(valid, exists))):
                values[start + i] = value
        return values

    def write(
        self, image: Expr, pixel: Expr, column: Expr, values: Sequence[Expr], put: Callable[..., None] = move
    ) -> None:
        for start, run, exists, index in self.runs(image, pixel, column, len(values)):
            with k.when(exists):
                self.sums.write(index, values[start : start + run])
