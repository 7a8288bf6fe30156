"""Resize and its transpose as tensor expressions: one gather for each axis, through small tables."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from tvm import te, tirx

from ...runtime.workload import CHANNELS_FIRST, accumulator
from .filters import ON_EXPRESSIONS, Filter, filters

if TYPE_CHECKING:
    from .workload import ResizeWorkload

# For a result pixel and a tap: the source pixel. The weights are [result pixel, tap].
_Table = tuple[Callable[[Any, Any], Any], te.Tensor]


def passes(w: "ResizeWorkload") -> list[tuple[int, Filter, str]]:
    """Each axis that changes, with the name of its stage. Those that shrink the image most come first."""
    sign = 1 if w.direction == "forward" else -1
    changed = [(axis, found) for axis, found in enumerate(filters(w)) if w.batch and not found.is_copy]
    changed.sort(key=lambda pair: sign * pair[1].m / pair[1].n)
    return [(axis, found, w.op if axis == changed[-1][0] else f"{w.op}_axis{axis}") for axis, found in changed]


def resize(w: "ResizeWorkload", image: te.Tensor) -> te.Tensor:
    (out,), wide = w.outputs, accumulator(w.dtype)
    if not passes(w):
        return te.compute(out.shape, lambda *index: image(*index).astype(wide).astype(out.dtype), w.op)
    for axis, found, name in passes(w):
        table = (_forward_table if w.direction == "forward" else _backward_table)(found, name)
        position = axis + (2 if w.layout == CHANNELS_FIRST else 1)
        image = _gather(image, position, table, name, wide, out.dtype if name == w.op else wide)
    return image


def _gather(image: te.Tensor, position: int, table: _Table, name: str, wide: str, dtype: str) -> te.Tensor:
    pixel_of, weights = table
    length, taps = (int(extent) for extent in weights.shape)
    tap = te.reduce_axis((0, taps), "tap")

    def total(*index: Any) -> Any:
        weight = weights(index[position], tap).astype(wide)
        value = image(*index[:position], pixel_of(index[position], tap), *index[position + 1 :]).astype(wide)
        return te.sum(te.if_then_else(weight != 0, weight * value, tirx.const(0, wide)), tap)

    shape = [length if axis == position else extent for axis, extent in enumerate(image.shape)]
    sums = te.compute(shape, total, f"{name}_sums")
    return te.compute(shape, lambda *index: sums(*index).astype(dtype), name)


def _forward_table(found: Filter, name: str) -> _Table:
    shape = (found.m, found.taps)

    def table(formula: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        return lambda out, tap: formula(ON_EXPRESSIONS, out.astype("int64"), tap.astype("int64"))

    pixels = te.compute(shape, lambda out, tap: table(found.pixel)(out, tap).astype("int32"), f"{name}_pixels")
    raw = te.compute(shape, table(found.weight), f"{name}_weights")
    if not found.drops_outside:
        return pixels, raw
    tap = te.reduce_axis((0, found.taps), "tap")
    totals = te.compute((found.m,), lambda out: te.sum(raw(out, tap), tap), f"{name}_totals")
    return pixels, te.compute(
        shape,
        lambda out, tap: te.if_then_else(totals(out) != 0, raw(out, tap) / totals(out), raw(out, tap)),
        f"{name}_normalised",
    )


def _backward_table(found: Filter, name: str) -> _Table:
    """The forward table transposed. The outputs that read pixel i lie in a window around i x m / n."""
    pixels, weights = _forward_table(found, name)
    lags = np.arange(found.m)[:, None] - found.on_host()[0] * found.m // found.n
    low, span = int(lags.min()), min(found.m, int(np.ptp(lags)) + 1)

    def out_of(pixel: Any, step: Any) -> Any:
        first = (pixel.astype("int64") * found.m // found.n + low).astype("int32")
        return tirx.min(tirx.max(first, 0), found.m - span) + step

    tap = te.reduce_axis((0, found.taps), "tap")

    def transposed(pixel: Any, step: Any) -> Any:
        out = out_of(pixel, step)
        return te.sum(te.if_then_else(pixels(out, tap) == pixel, weights(out, tap), tirx.const(0, found.real)), tap)

    return out_of, te.compute((found.n, span), transposed, f"{name}_transposed")
