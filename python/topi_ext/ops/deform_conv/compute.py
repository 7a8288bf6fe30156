"""Deformable convolution as tensor expressions, for any number of spatial axes.

Every pass goes through the columns: one sample for each [image, *output pixel, tap, offset group, channel in it].
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tvm import te

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.sampling import Corner, Sample, corner_steps, corners, total, touches_image
from ...runtime.workload import INT32_LIMIT, TensorSpec, accumulator
from .. import epilogue
from ..arguments import lay_out, take_apart
from ..scatter import in_parallel, is_for_gpu
from ..stages import stage_name, without_bfloat16
from .offsets import Offsets, origin

if TYPE_CHECKING:
    from .workload import DeformWorkload


def forward(w: "DeformWorkload", data: te.Tensor, kernel: te.Tensor, *others: te.Tensor) -> list[te.Tensor]:
    offset_and_mask, operands = others[: 1 + w.masked], others[1 + w.masked :]
    columns, weights = _columns(w, data, offset_and_mask), _weights(w, kernel)
    tap, member = te.reduce_axis((0, w.taps), "tap"), te.reduce_axis((0, w.in_channels), "member")

    def element(*index: Any) -> Any:
        *place, out_channel = index
        channel = out_channel // w.out_channels * w.in_channels + member
        return te.sum(columns(*place, tap, *_grouped(w, channel)) * weights(tap, member, out_channel), [tap, member])

    sums = te.compute((w.batch, *w.out_size, w.filters), element, stage_name(w, "sums"))
    (out,) = w.outputs

    def result(*index: Any) -> Any:
        n, channel, pixel = take_apart(w.result_layout, index)
        return epilogue.define(w.epilogue, sums(n, *pixel, channel), operands, index, w.result_layout).astype(out.dtype)

    return [te.compute(out.shape, result, out.name)]


def backward_weight(
    w: "DeformWorkload", grad: te.Tensor, data: te.Tensor, *offset_and_mask: te.Tensor
) -> list[te.Tensor]:
    columns, grads = _columns(w, data, offset_and_mask), _channels_last(w, grad, "grads")
    place = [te.reduce_axis((0, length), f"place{axis}") for axis, length in enumerate((w.batch, *w.out_size))]

    def element(tap: Any, member: Any, out_channel: Any) -> Any:
        channel = out_channel // w.out_channels * w.in_channels + member
        return te.sum(columns(*place, tap, *_grouped(w, channel)) * grads(*place, out_channel), place)

    sums = te.compute((w.taps, w.in_channels, w.filters), element, stage_name(w, "sums"))
    (out,) = w.outputs

    def gradient(*index: Any) -> Any:
        out_channel, member, taps = w.kernel_coordinates(index)
        return sums(k.dot(taps, k.row_major(w.kernel)), member, out_channel).astype(out.dtype)

    return [te.compute(out.shape, gradient, out.name)]


def backward_data(
    w: "DeformWorkload", grad: te.Tensor, data: te.Tensor, kernel: te.Tensor, *offset_and_mask: te.Tensor
) -> list[te.Tensor]:
    """The input's gradient is a scatter, which is written for the current target, or else for the CPU."""
    grads, image, rank = _channels_last(w, grad, "grads"), _channels_last(w, data, "image"), len(w.size)
    weights = te.compute(
        (w.taps, w.out_channels, w.channels),
        lambda tap, member, c: _weight(w, kernel, c // w.in_channels * w.out_channels + member, c % w.in_channels, tap),
        stage_name(w, "weights"),
    )
    member = te.reduce_axis((0, w.out_channels), "member")

    def column_grad(*index: Any) -> Any:
        *place, tap, channel = index
        out_channel = channel // w.in_channels * w.out_channels + member
        return te.sum(grads(*place, out_channel) * weights(tap, member, channel), member)

    column_grads = te.compute((w.batch, *w.out_size, w.taps, w.channels), column_grad, stage_name(w, "sums"))
    width = w.channels // w.offset_groups
    shared = te.reduce_axis((0, width), "shared")

    def corner_sum(*index: Any) -> Any:
        n, *pixel, number, corner = index
        group, tap = number // w.taps, number % w.taps
        sides = _unflattened(corner, [min(2, length) for length in w.size])
        source = [at + side for at, side in zip(_sample(w, offset_and_mask[0], n, pixel, number).first, sides)]
        channel = group * width + shared
        return te.sum(column_grads(n, *pixel, tap, channel) * image(n, *source, channel), shared)

    shape = (w.batch, *w.out_size, w.offset_groups * w.taps, len(corners(w.size)))
    corner_sums = te.compute(shape, corner_sum, stage_name(w, "corner_sums"))

    def blend(n: Any, number: Any, pixel: Sequence[Any], factor: Callable[[Sample, Corner], Any]) -> Any:
        sample = _sample(w, offset_and_mask[0], n, pixel, number)
        return total(factor(sample, c) * corner_sums(n, *pixel, number, i) for i, c in enumerate(corners(w.size)))

    def offset_grad(n: Any, channel: Any, pixel: Sequence[Any]) -> Any:
        def slope(sample: Sample, corner: Corner) -> Any:
            found = sample.slope(corner, 0)
            for axis in range(1, rank):
                found = te.if_then_else(channel % rank == axis, sample.slope(corner, axis), found)
            return found

        return _masked(w, offset_and_mask, n, pixel, channel // rank, blend(n, channel // rank, pixel, slope))

    scattered = _scatter(w, column_grads, offset_and_mask)
    elements: list[Callable[..., Any]] = [
        lambda n, channel, pixel: scattered(n, *pixel, channel),
        offset_grad,
        lambda n, channel, pixel: blend(n, channel, pixel, Sample.weight),
    ]
    return [_image(w, spec, element) for spec, element in zip(w.outputs, elements[not w.gives_data :])]


def _scatter(w: "DeformWorkload", column_grads: te.Tensor, offset_and_mask: Sequence[te.Tensor]) -> te.Tensor:
    """One thread adds up each channel of each image, so the order of the sums is fixed."""
    volume, wide, on_gpu = math.prod(w.size), accumulator(w.dtype), is_for_gpu()
    work = w.batch * math.prod(w.out_size) * w.taps * w.channels * 2 ** len(w.size)
    if (pixels := max(volume, math.prod(w.out_size))) > INT32_LIMIT:
        raise ValueError(f"input and output must have under 2^31 pixels an image for this gradient, got {pixels:,}")

    def emit(columns: Array, *arrays: Array) -> None:
        *given, out = arrays
        offsets = Offsets(w, *given)
        with in_parallel(w.batch * w.channels, work, on_gpu) as plane:
            n, channel = k.let(plane // w.channels), k.let(plane % w.channels)

            def at(pixel: Expr) -> Expr:
                return out.offset([n, pixel, channel], [volume * w.channels, w.channels, 1])

            for pixel in k.serial(volume):
                out[at(pixel)] = 0
            for flat in k.serial(math.prod(w.out_size)):
                for tap in k.serial(w.taps):
                    position, scale = offsets.read(n, flat, channel // (w.channels // w.offset_groups), tap)
                    with k.when(touches_image(w.size, position)):
                        sample = Sample(w.size, position, k.let)
                        strides = k.row_major([w.batch, math.prod(w.out_size), w.taps, w.channels])
                        value = k.let(columns[columns.offset([n, flat, tap, channel], strides)] * scale)
                        first = k.let(k.dot(sample.first, k.row_major(w.size)))
                        for corner, step in zip(corners(w.size), corner_steps(w.size)):
                            out[at(first + step)] += sample.weight(corner) * value

    spec = TensorSpec("scattered", (w.batch, *w.size, w.channels), wide)
    offset_and_mask = offset_and_mask if on_gpu else without_bfloat16(offset_and_mask)
    return k.extern(stage_name(w, "scatter"), [column_grads, *offset_and_mask], [spec], emit)[0]


def _columns(w: "DeformWorkload", data: te.Tensor, offset_and_mask: Sequence[te.Tensor]) -> te.Tensor:
    image, width = _channels_last(w, data, "image"), w.channels // w.offset_groups

    def element(*index: Any) -> Any:
        n, *pixel, tap, group, member = index
        sample = _sample(w, offset_and_mask[0], n, pixel, group * w.taps + tap)
        value = total(
            sample.weight(corner)
            * image(n, *(at + side for at, side in zip(sample.first, corner)), group * width + member)
            for corner in corners(w.size)
        )
        return _masked(w, offset_and_mask, n, pixel, group * w.taps + tap, value)

    return te.compute((w.batch, *w.out_size, w.taps, w.offset_groups, width), element, stage_name(w, "columns"))


def _sample(w: "DeformWorkload", offset: te.Tensor, n: Any, pixel: Sequence[Any], number: Any) -> Sample:
    """`number` is offset group x taps + tap."""
    wide, starts = accumulator(w.dtype), origin(w, pixel, _unflattened(number % w.taps, w.kernel))
    moves = [offset(*lay_out(w.layout, n, number * len(w.size) + axis, pixel)) for axis in range(len(w.size))]
    return Sample(w.size, [k.cast(start, wide) + move.astype(wide) for start, move in zip(starts, moves)])


def _masked(
    w: "DeformWorkload", offset_and_mask: Sequence[te.Tensor], n: Any, pixel: Sequence[Any], number: Any, value: Any
) -> Any:
    return (
        value * offset_and_mask[1](*lay_out(w.layout, n, number, pixel)).astype(accumulator(w.dtype))
        if w.masked
        else value
    )


def _grouped(w: "DeformWorkload", channel: Any) -> tuple[Any, Any]:
    width = w.channels // w.offset_groups
    return channel // width, channel % width


def _unflattened(index: Any, lengths: Sequence[int]) -> list[Any]:
    return [index // stride % length for stride, length in zip(k.row_major(lengths), lengths)]


def weight_at(w: "DeformWorkload", out_channel: Any, member: Any, tap: Any) -> tuple[Any, ...]:
    """A weight's index in the kernel's layout, from a flat tap."""
    return w.kernel_order(out_channel, member, _unflattened(tap, w.kernel))


def _weight(w: "DeformWorkload", kernel: te.Tensor, out_channel: Any, member: Any, tap: Any) -> Any:
    return kernel(*weight_at(w, out_channel, member, tap)).astype(accumulator(w.dtype))


def _weights(w: "DeformWorkload", kernel: te.Tensor) -> te.Tensor:
    shape = (w.taps, w.in_channels, w.filters)
    return te.compute(shape, lambda tap, member, o: _weight(w, kernel, o, member, tap), stage_name(w, "weights"))


def _channels_last(w: "DeformWorkload", image: te.Tensor, role: str) -> te.Tensor:
    batch, channels, size = take_apart(w.layout, TensorSpec.of(image).shape)
    return te.compute(
        (batch, *size, channels),
        lambda *i: image(*lay_out(w.layout, i[0], i[-1], i[1:-1])).astype(accumulator(w.dtype)),
        stage_name(w, role),
    )


def _image(w: "DeformWorkload", spec: TensorSpec, element: Callable[..., Any]) -> te.Tensor:
    """An output, from element(image, channel, pixel)."""
    return te.compute(spec.shape, lambda *index: element(*take_apart(w.layout, index)).astype(spec.dtype), spec.name)
