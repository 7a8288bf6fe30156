"""Convolution as tensor expressions.

Each pass is a `sums` stage between copies that put the channels last and widen the dtype. A CPU schedule keeps
the copies, so that it can vectorise over channels; a GPU schedule inlines them.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tvm import te, tirx

from ...runtime.workload import accumulator
from .. import epilogue
from ..arguments import lay_out, take_apart
from ..operator import BACKWARD_DATA
from ..stages import converted, stage_name

if TYPE_CHECKING:
    from .workload import ConvWorkload


class _Read(NamedTuple):
    """Along one axis: the tap and the source pixel of one term, and the conditions under which it counts."""

    tap: Any
    pixel: Any
    conditions: list[Any]


def forward(w: "ConvWorkload", data: te.Tensor, kernel: te.Tensor, *operands: te.Tensor) -> te.Tensor:
    taps = [te.reduce_axis((0, count), f"tap{axis}") for axis, count in enumerate(w.kernel)]
    return _gather(w, data, kernel, operands, taps, lambda pixel: _forward_reads(w, pixel, taps))


def backward_data(w: "ConvWorkload", grad: te.Tensor, kernel: te.Tensor, *operands: te.Tensor) -> te.Tensor:
    # With a stride, only every `period`th tap reaches a given pixel.
    periods = [step // math.gcd(step, gap) for step, gap in zip(w.stride, w.dilation)]
    turns = [te.reduce_axis((0, -(-count // n)), f"turn{i}") for i, (count, n) in enumerate(zip(w.kernel, periods))]

    def read(axis: int, pixel: Any) -> _Read:
        step, gap, period = w.stride[axis], w.dilation[axis], periods[axis]
        common, padded = step // period, pixel + w.padding[axis][0]
        tap = padded // common % period * pow(gap // common, -1, period) % period + turns[axis] * period
        source = (padded - tap * gap) // step
        return _Read(tap, source, [padded % common == 0, tap < w.kernel[axis], source >= 0, source < w.out_size[axis]])

    return _gather(w, grad, kernel, operands, turns, lambda pixel: [read(*item) for item in enumerate(pixel)])


def backward_weight(w: "ConvWorkload", grad: te.Tensor, data: te.Tensor) -> te.Tensor:
    grad, data = _channels_last(w, grad, w.result_layout, "first"), _channels_last(w, data, w.layout, "second")
    image = te.reduce_axis((0, w.batch), "image")
    pixel = [te.reduce_axis((0, length), f"pixel{axis}") for axis, length in enumerate(w.out_size)]

    def total(*index: Any) -> Any:
        *taps, in_channel, out_channel = index
        reads = _within_bounds(w, _forward_reads(w, pixel, taps))
        channel = out_channel // w.out_channels * w.in_channels + in_channel
        term = grad(image, *pixel, out_channel) * data(image, *(read.pixel for read in reads), channel)
        return te.sum(_where(reads, term), [image, *pixel])

    sums = te.compute((*w.kernel, w.in_channels, w.groups * w.out_channels), total, stage_name(w, "sums"))

    def gradient(*index: Any) -> Any:
        out_channel, in_channel, taps = w.kernel_coordinates(index)
        return sums(*taps, in_channel, out_channel)

    return _result(w, gradient)


def bias_gradient(w: "ConvWorkload", grad: te.Tensor, data: te.Tensor) -> te.Tensor:
    image, layout = (grad, w.result_layout) if w.bias_gradient == "grad" else (data, w.layout)
    sums = _channel_sums(image, layout, lambda value, _: value, accumulator(w.dtype), stage_name(w, "channel_sums"))
    return converted(sums, w.outputs[1].dtype, w.outputs[1].name)


def moments(w: "ConvWorkload", out: te.Tensor) -> list[te.Tensor]:
    pixels = tirx.const(w.batch * math.prod(w.out_size), "float64")

    def average(term: Callable[[Any, Any], Any], role: str) -> te.Tensor:
        return _channel_sums(out, w.result_layout, lambda *at: term(*at) / pixels, "float64", stage_name(w, role))

    mean = average(lambda value, _: value, "wide_mean")
    variance = average(lambda value, channel: (value - mean[channel]) * (value - mean[channel]), "wide_variance")
    return [converted(one, spec.dtype, spec.name) for one, spec in zip((mean, variance), w.outputs[1:])]


def _channel_sums(image: te.Tensor, layout: str, term: Callable[[Any, Any], Any], dtype: str, name: str) -> te.Tensor:
    """Of `term(value, channel)`."""
    batch, channels, size = take_apart(layout, tuple(image.shape))
    n, *pixel = summed = [te.reduce_axis((0, length), f"summed{axis}") for axis, length in enumerate((batch, *size))]

    def total(channel: Any) -> Any:
        return te.sum(term(image(*lay_out(layout, n, channel, pixel)).astype(dtype), channel), summed)

    return te.compute((channels,), total, name)


def widths(w: "ConvWorkload") -> tuple[int, int]:
    """A group's channels in the image that the pass gathers from, and in the one that it gathers for."""
    return (w.out_channels, w.in_channels) if w.direction == BACKWARD_DATA else (w.in_channels, w.out_channels)


def weight_index(w: "ConvWorkload", source: Any, result: Any, taps: Sequence[Any]) -> tuple[Any, ...]:
    """The weight between channel `result` of the gathered image and channel `source` of its group."""
    if w.direction == BACKWARD_DATA:
        return w.kernel_index(result // w.in_channels * w.out_channels + source, result % w.in_channels, taps)
    return w.kernel_index(result, source, taps)


def wide_taps(w: "ConvWorkload", kernel: te.Tensor) -> te.Tensor:
    """The weights as [*taps, source channel in the group, result channel], in the dtype of the sums."""
    source_width, result_width = widths(w)
    return te.compute(
        (*w.kernel, source_width, w.groups * result_width),
        lambda *i: kernel(*weight_index(w, i[-2], i[-1], i[:-2])).astype(accumulator(w.dtype)),
        stage_name(w, "second"),
    )


def _gather(
    w: "ConvWorkload",
    image: te.Tensor,
    kernel: te.Tensor,
    operands: Sequence[te.Tensor],
    steps: list[Any],
    reads_of: Callable[[Any], list[_Read]],
) -> te.Tensor:
    source, weights = _channels_last(w, image, w.layout, "first"), wide_taps(w, kernel)
    source_width, result_width = widths(w)
    member = te.reduce_axis((0, source_width), "member")
    batch, channels, size = take_apart(w.result_layout, w.outputs[0].shape)

    def total(*index: Any) -> Any:
        n, *pixel, channel = index
        reads = _within_bounds(w, reads_of(pixel))
        value = source(n, *(read.pixel for read in reads), channel // result_width * source_width + member)
        return te.sum(_where(reads, value * weights(*(read.tap for read in reads), member, channel)), [*steps, member])

    sums = te.compute((batch, *size, channels), total, stage_name(w, "sums"))

    def element(*index: Any) -> Any:
        n, channel, pixel = take_apart(w.result_layout, index)
        return epilogue.define(w.epilogue, sums(n, *pixel, channel), operands, index, w.result_layout)

    return _result(w, element)


def _forward_reads(w: "ConvWorkload", pixel: Sequence[Any], taps: Sequence[Any]) -> list[_Read]:
    reads = []
    for at, tap, step, gap, (before, _), length in zip(pixel, taps, w.stride, w.dilation, w.padding, w.size):
        source = at * step + tap * gap - before
        reads.append(_Read(tap, source, [source >= 0, source < length]))
    return reads


def _within_bounds(w: "ConvWorkload", reads: Sequence[_Read]) -> list[_Read]:
    """TVM will not schedule a read that is always out of bounds, even though its conditions never hold."""
    return [read._replace(tap=0, pixel=0) if _misses_image(w, axis) else read for axis, read in enumerate(reads)]


def _misses_image(w: "ConvWorkload", axis: int) -> bool:
    """Whether every tap of every output pixel falls in the padding."""
    length, step = w.size[axis], w.stride[axis]
    if not isinstance(length, int):
        return False
    starts = (tap * w.dilation[axis] - w.padding[axis][0] for tap in range(w.kernel[axis]))
    firsts = ((start, max(0, -(start // step))) for start in starts)  # The first output past the leading padding.
    return not any(first < w.out_size[axis] and start + first * step < length for start, first in firsts)


def _where(reads: Sequence[_Read], term: Any) -> Any:
    counts = te.all(*(condition for read in reads for condition in read.conditions))
    return te.if_then_else(counts, term, tirx.const(0, str(term.ty)))


def _channels_last(w: "ConvWorkload", image: te.Tensor, layout: str, role: str) -> te.Tensor:
    batch, channels, size = take_apart(layout, tuple(image.shape))
    return te.compute(
        (batch, *size, channels),
        lambda *i: image(*lay_out(layout, i[0], i[-1], i[1:-1])).astype(accumulator(w.dtype)),
        stage_name(w, role),
    )


def _result(w: "ConvWorkload", element: Callable[..., Any]) -> te.Tensor:
    out = w.outputs[0]
    return te.compute(out.shape, lambda *index: element(*index).astype(out.dtype), out.name)
