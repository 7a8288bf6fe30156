"""The definitions: each pooling as a reduction over its window, and the gradients as gathers."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tvm import te, tirx

from ...kernels import builder as k
from ...kernels.builder import Expr
from ...runtime.workload import TensorSpec, accumulator
from ..arguments import lay_out, take_apart
from ..stages import stage_name

if TYPE_CHECKING:
    from .workload import PoolWorkload

# Each result is one stage that finishes a reduction, and these are the reductions' roles in their names.
REDUCTIONS = ("values", "winners")


def pixel_number(w: "PoolWorkload", windows: Sequence[Expr], place: Expr, dtype: str = "int64") -> Expr:
    """PyTorch's index, from a place in a window."""
    taps = [place // step % count for step, count in zip(k.row_major(w.kernel), w.kernel)]
    pixels = [k.cast(axis.pixel(window, tap), dtype) for axis, window, tap in zip(w.axes, windows, taps)]
    return k.dot(pixels, [k.cast(step, dtype) for step in k.row_major(w.size)])


def _divisor(w: "PoolWorkload", windows: Sequence[Expr]) -> Expr:
    factors = (axis.divisor(window, w.counts_padding) for axis, window in zip(w.axes, windows))
    return k.cast(w.fixed_divisor or math.prod(factors), accumulator(w.dtype))


def _taps(w: "PoolWorkload", data: te.Tensor, index: Sequence[Expr]) -> tuple[list[Expr], Expr, Expr]:
    """The axes of a reduction over the window at `index`, whether its pixel is in the image, and that pixel's value."""
    image, channel, windows = take_apart(w.layout, index)
    taps = [te.reduce_axis((0, count), "tap") for count in w.kernel]
    pixels = [axis.pixel(window, tap.var) for axis, window, tap in zip(w.axes, windows, taps)]
    inside = k.all_of(*map(k.within, pixels, w.size))
    return taps, inside, data(*lay_out(w.layout, image, channel, pixels)).astype(accumulator(w.dtype))


def _finished(w: "PoolWorkload", spec: TensorSpec, role: str, reduce: Callable, finish: Callable) -> te.Tensor:
    """`finish` takes a reduced value and its windows' numbers."""
    reduced = te.compute(spec.shape, reduce, stage_name(w, role))

    def element(*index: Expr) -> Expr:
        return k.cast(finish(reduced(*index), take_apart(w.layout, index)[2]), spec.dtype)

    return te.compute(spec.shape, element, w.op if role == "values" else stage_name(w, spec.name))


def maximum(w: "PoolWorkload", data: te.Tensor) -> list[te.Tensor]:
    lowest, count = k.cast(-math.inf, accumulator(w.dtype)), math.prod(w.kernel)
    largest = te.comm_reducer(
        lambda a, b: tirx.Select(k.any_of(b > a, tirx.isnan(b)), b, a), lambda _: lowest, "largest"
    )

    def value(*index: Expr) -> Expr:
        taps, inside, pixel = _taps(w, data, index)
        return largest(k.select(inside, pixel, lowest), taps)

    def rank(*index: Expr) -> Expr:
        """The least is the last NaN's, or else the first maximum's. Without a sign, it is the winner's place."""
        taps, inside, pixel = _taps(w, data, index)
        place, is_largest = k.dot([tap.var for tap in taps], k.row_major(w.kernel)), pixel >= result(*index)
        ranked = k.select(tirx.isnan(pixel), -place, k.select(is_largest, place, count))
        return te.min(k.select(inside, ranked, count), taps)

    def winner(least: Expr, windows: Sequence[Expr]) -> Expr:
        first = k.dot([axis.first_tap(window) for axis, window in zip(w.axes, windows)], k.row_major(w.kernel))
        place = k.select(least < count, tirx.abs(least), first)  # Or else the window holds only padding.
        return place if w.outputs[1].dtype == "uint8" else pixel_number(w, windows, place)

    result = _finished(w, w.outputs[0], "values", value, lambda found, _: found)
    return [result, *(_finished(w, spec, "winners", rank, winner) for spec in w.outputs[1:])]


def average(w: "PoolWorkload", data: te.Tensor) -> list[te.Tensor]:
    def total(*index: Expr) -> Expr:
        taps, inside, pixel = _taps(w, data, index)
        return te.sum(k.select(inside, pixel, k.cast(0, accumulator(w.dtype))), taps)

    return [_finished(w, w.outputs[0], "values", total, lambda found, windows: found / _divisor(w, windows))]


def gradient(w: "PoolWorkload", grad: te.Tensor, winners: te.Tensor | None = None) -> list[te.Tensor]:
    """Each pixel sums over the windows that hold it: a share of each for an average, or those that it has won."""
    zero = k.cast(0, accumulator(w.dtype))

    def total(*index: Expr) -> Expr:
        image, channel, pixels = take_apart(w.layout, index)
        steps = [te.reduce_axis((0, k.ceil_div(axis.reach, axis.stride)), "step") for axis in w.axes]
        windows, taps, holds = [], [], []
        for axis, pixel, back in zip(w.axes, pixels, steps):
            offset = (pixel + axis.before) % axis.stride + back.var * axis.stride
            windows.append((pixel + axis.before) // axis.stride - back.var)
            taps.append(offset // axis.dilation)
            holds += [k.within(windows[-1], axis.windows), offset < axis.reach, k.equal(offset % axis.dilation, 0)]
        source = lay_out(w.layout, image, channel, windows)
        term = grad(*source).astype(accumulator(w.dtype))
        if winners is None:
            return te.sum(k.select(k.all_of(*holds), term / _divisor(w, windows), zero), steps)
        own, lengths = (taps, w.kernel) if winners.dtype == "uint8" else (pixels, w.size)
        number = k.dot([k.cast(at, "int64") for at in own], [k.cast(step, "int64") for step in k.row_major(lengths)])
        term = k.select(tirx.EQ(winners(*source).astype("int64"), number), term, zero)
        return te.sum(k.select(k.all_of(*holds), term, zero), steps)

    return [_finished(w, w.outputs[0], "values", total, lambda found, _: found)]
