"""Resize and its transpose as tensor expressions: one gather for each axis, through small tables."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from tvm import te, tirx

from ...runtime.workload import CHANNELS_FIRST, accumulator
from ..operator import FORWARD
from .filters import CROP, MOST_FLOAT32_TERMS, ON_ARRAYS, ON_EXPRESSIONS, Filter, filters

if TYPE_CHECKING:
    from .workload import ResizeWorkload

# For a result pixel and a tap: the source pixel. The weights are [result pixel, tap].
_Table = tuple[Callable[[Any, Any], Any], te.Tensor]
_OUTPUTS_AT_ONCE = 1 << 20  # Bounds the host's memory on a long axis.


def passes(w: "ResizeWorkload") -> list[tuple[int, Filter, str]]:
    """Each axis that needs weighted sums, with the name of its stage. Those that shrink the image most come first."""
    sign = 1 if w.direction == FORWARD else -1
    changed = _changed_axes(w) if w.batch and not w.has_labels else []
    changed.sort(key=lambda pair: sign * pair[1].m / pair[1].n)
    return [(at, axis, w.op if at == changed[-1][0] else f"{w.op}_axis{at}") for at, axis in changed]


def _changed_axes(w: "ResizeWorkload") -> list[tuple[int, Filter]]:
    """Each with its place in the tensor."""
    first = 2 if w.layout == CHANNELS_FIRST else 1
    return [(at, axis) for at, axis in enumerate(filters(w), first) if not axis.is_copy]


def resize(w: "ResizeWorkload", image: te.Tensor) -> te.Tensor:
    if not passes(w):
        return _pick(w, image)
    for at, axis, name in passes(w):
        table = (_forward_table if w.direction == FORWARD else _backward_table)(axis, name)
        sums = _weighted_sums(image, at, table, f"{name}_sums", accumulator(w.dtype))
        image = _result(w, sums) if name == w.op else _narrowed(sums, accumulator(w.dtype), name)
    return image


def _narrowed(sums: te.Tensor, dtype: str, name: str) -> te.Tensor:
    return te.compute(sums.shape, lambda *index: sums(*index).astype(dtype), name)


def _result(w: "ResizeWorkload", value_at: Callable[..., Any]) -> te.Tensor:
    """The last stage, which also fills the outputs of a crop that lie outside the image."""
    (out,) = w.outputs
    crops = _changed_axes(w) if w.coordinates == CROP and w.direction == FORWARD else []

    def value(*index: Any) -> Any:
        inside = [axis.is_inside(ON_EXPRESSIONS, index[at]) for at, axis in crops]
        result = value_at(*index).astype(out.dtype)
        fill = tirx.const(w.extrapolation_value, "float64" if w.dtype == "float64" or w.has_labels else "float32")
        return te.if_then_else(tirx.all(*inside), result, fill.astype(out.dtype)) if inside else result

    return te.compute(out.shape, value, w.op)


def _pick(w: "ResizeWorkload", image: te.Tensor) -> te.Tensor:
    """Each output is one input pixel. No arithmetic touches it, so any label stays exact."""
    pixels = {at: _pixel_table(axis, f"{w.op}_axis{at}") for at, axis in _changed_axes(w)}

    def picked(*index: Any) -> Any:
        value = image(*(pixels[at](i, 0) if at in pixels else i for at, i in enumerate(index)))
        return value if w.has_labels else value.astype(accumulator(w.dtype))

    return _result(w, picked)


def _weighted_sums(image: te.Tensor, at: int, table: _Table, name: str, dtype: str) -> te.Tensor:
    pixel_of, weights = table
    length, taps = (int(extent) for extent in weights.shape)
    tap, dtype = te.reduce_axis((0, taps), "tap"), "float64" if taps > MOST_FLOAT32_TERMS else dtype

    def total(*index: Any) -> Any:
        weight = weights(index[at], tap).astype(dtype)
        value = image(*index[:at], pixel_of(index[at], tap), *index[at + 1 :]).astype(accumulator(str(image.dtype)))
        return te.sum(te.if_then_else(weight != 0, weight * value.astype(dtype), tirx.const(0, dtype)), tap)

    return te.compute([length if axis == at else extent for axis, extent in enumerate(image.shape)], total, name)


def _tabulated(formula: Callable[..., Any], axis: Filter, dtype: str, name: str) -> te.Tensor:
    return te.compute(
        (axis.m, axis.taps),
        lambda out, tap: formula(ON_EXPRESSIONS, out.astype("int64"), tap.astype("int64")).astype(dtype),
        name,
    )


def _pixel_table(axis: Filter, name: str) -> te.Tensor:
    return _tabulated(axis.pixel, axis, "int32", f"{name}_pixels")


def _forward_table(axis: Filter, name: str) -> _Table:
    pixels, raw = _pixel_table(axis, name), _tabulated(axis.weight, axis, axis.dtype, f"{name}_weights")
    if not axis.normalises:
        return pixels, raw
    tap = te.reduce_axis((0, axis.taps), "tap")
    totals = te.compute((axis.m,), lambda out: te.sum(raw(out, tap), tap), f"{name}_totals")
    return pixels, te.compute(
        raw.shape,
        lambda out, tap: te.if_then_else(totals(out) != 0, raw(out, tap) / totals(out), raw(out, tap)),
        f"{name}_normalised",
    )


def _backward_table(axis: Filter, name: str) -> _Table:
    """The forward table transposed. The outputs that read a pixel lie in a window that moves in step with it."""
    pixels, weights = _forward_table(axis, name)
    outs, per_pixels = _slope(axis)
    low, high = _window(axis, outs, per_pixels)
    span, zero = min(axis.m, high - low + 1), tirx.const(0, axis.dtype)

    def out_of(pixel: Any, step: Any) -> Any:
        first = pixel.astype("int64") * outs // per_pixels + low
        return tirx.min(tirx.max(first, 0), axis.m - span).astype("int32") + step

    def of_one_tap(pixel: Any, step: Any) -> Any:
        out = out_of(pixel, step)
        own = pixel.astype("int64") - axis.first(ON_EXPRESSIONS, out.astype("int64"))
        clamped = tirx.min(tirx.max(own, 0), axis.taps - 1)
        return te.if_then_else(own == clamped, weights(out, clamped.astype("int32")), zero)

    def of_all_taps(pixel: Any, step: Any) -> Any:
        """Clamping lets several read one pixel."""
        out, tap = out_of(pixel, step), te.reduce_axis((0, axis.taps), "tap")
        return te.sum(te.if_then_else(pixels(out, tap) == pixel, weights(out, tap), zero), tap)

    return out_of, te.compute((axis.n, span), of_one_tap if axis.drops_outside else of_all_taps, f"{name}_transposed")


def _slope(axis: Filter) -> tuple[int, int]:
    """About how many outputs there are to an input pixel, as a fraction. A crop may run backwards."""
    if axis.coordinates != CROP:
        return axis.m, axis.n
    extent = round((axis.region[1] - axis.region[0]) * (axis.n - 1))
    return (axis.m - 1) * int(np.sign(extent)), max(abs(extent), 1)


def _window(axis: Filter, outs: int, per_pixels: int) -> tuple[int, int]:
    """The least and the most by which an output is ahead of the slope, at a pixel that it reads."""
    bounds = []
    for start in range(0, axis.m, _OUTPUTS_AT_ONCE):
        out = np.arange(start, min(start + _OUTPUTS_AT_ONCE, axis.m), dtype=np.int64)
        if axis.coordinates == CROP:
            out = out[axis.is_inside(ON_ARRAYS, out)]
        for tap in (0, axis.taps - 1) if out.size else ():
            ahead = out - axis.pixel(ON_ARRAYS, out, tap) * outs // per_pixels
            bounds += [int(ahead.min()), int(ahead.max())]
    return min(bounds, default=0), max(bounds, default=0)
