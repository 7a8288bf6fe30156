"""The nodes that become a convolution, or its transpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import relax

from ...ops import arguments
from ...ops.arguments import SPATIAL_LETTERS
from ...runtime.workload import FLOAT_DTYPES, accumulator
from .. import op
from ..layer import plain, shape_of
from ..translation import (
    Translation,
    exported_arguments,
    image_layout,
    spatial_rank,
    with_bias,
    without_axis,
)
from ..views import View, as_dtype

Pads = list[tuple[int, int]]  # Before and after, on each axis.


def _convolution(call: relax.Call) -> Translation:
    attrs, (data, kernel), is_transposed = call.attrs, call.args, call.op.name.endswith("_transpose")
    rank, kernel_layout = spatial_rank(attrs.data_layout), str(attrs.kernel_layout)
    if is_transposed:  # Its outputs are the inputs of the convolution that it transposes.
        kernel_layout = kernel_layout.translate(str.maketrans("IOio", "OIoi"))
    taps, layout = SPATIAL_LETTERS[rank], image_layout(attrs.data_layout, rank)
    order = kernel_layout if kernel_layout in (f"O{taps}I", f"{taps}IO") else f"OI{taps}"
    dtypes, out_dtype = {str(data.ty.dtype), str(kernel.ty.dtype)}, str(call.ty.dtype)
    if len(dtypes) > 1 and not dtypes <= set(FLOAT_DTYPES):
        raise TypeError(f"dtype must be the same for data and kernel, or float for both, got {sorted(dtypes)}")
    dtype = min(dtypes) if len(dtypes) == 1 else max(map(accumulator, dtypes))
    output = View(call.ty, attrs.out_layout, layout, out_dtype)
    keywords = {name: plain(getattr(attrs, name)) for name in ("strides", "padding", "dilation", "groups")}
    keywords |= dict(layout=layout, kernel_layout=order, out_dtype=out_dtype)
    if is_transposed:
        keywords["input_shape"] = output.our_shape("result")
    inputs = {
        "grad" if is_transposed else "data": View(data.ty, attrs.data_layout, layout, dtype),
        "kernel": View(kernel.ty, kernel_layout, order, dtype),
    }
    return Translation(getattr(op, f"conv{rank}d" + "_backward_data" * is_transposed), inputs, output, keywords)


class Window(NamedTuple):
    """How an imported, channels-first kernel moves over its image."""

    size: tuple[Any, ...]
    reach: tuple[int, ...]  # The pixels that it spans, with its dilation.
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def over(cls, data: relax.Expr, kernel: relax.Expr, strides: Any, dilation: Any, groups: int) -> "Window":
        size, taps = shape_of("input", data.ty)[2:], shape_of("weight", kernel.ty)[2:]
        if len(size) not in SPATIAL_LETTERS or len(taps) != len(size):
            raise ValueError(f"input and weight must both have 1, 2 or 3 spatial axes, got {len(size)} and {len(taps)}")
        arguments.float_dtype("input", str(data.ty.dtype))
        strides = arguments.per_axis("strides", strides, len(size))
        dilation = arguments.per_axis("dilations", dilation, len(size))
        return cls(size, tuple((count - 1) * gap + 1 for count, gap in zip(taps, dilation)), strides, dilation, groups)

    @classmethod
    def of_onnx(cls, data: relax.Expr, kernel: relax.Expr, attrs: dict[str, Any]) -> "Window":
        taps = shape_of("W", kernel.ty)[2:]
        if tuple(attrs.get("kernel_shape", taps)) != taps:
            raise ValueError(f"kernel_shape must be that of W, {taps}, got {attrs['kernel_shape']}")
        return cls.over(data, kernel, attrs.get("strides", 1), attrs.get("dilations", 1), attrs.get("group", 1))

    def onnx_pads(self, attrs: dict[str, Any]) -> Pads:
        rank = len(self.size)
        pads = arguments.per_axis("pads", attrs.get("pads", 0), 2 * rank, 0)
        return list(zip(pads[:rank], pads[rank:]))

    @property
    def is_static(self) -> bool:
        return all(isinstance(length, int) for length in (*self.size, *self.reach))


def _convolve(bb: relax.BlockBuilder, data: relax.Expr, kernel: relax.Expr, w: Window, pads: Pads) -> relax.Expr:
    name = f"conv{len(w.size)}d"
    if not w.is_static:
        return _with_symbolic_size(bb, name, data, kernel, w, pads)
    return bb.emit(getattr(op, name)(data, kernel, w.strides, pads, w.dilation, w.groups))


def _transpose(
    bb: relax.BlockBuilder, data: relax.Expr, kernel: relax.Expr, w: Window, pads: Pads, extra: Sequence[int]
) -> relax.Expr:
    """`pads` are cut from the whole result, and `extra` pixels are added to its end."""
    name = f"conv{len(w.size)}d"
    if not w.is_static:
        return _with_symbolic_size(bb, f"{name}_transpose", data, kernel, w, pads, output_padding=extra)
    size, cuts = [], []
    for axis, (n, step, gap, (before, after), more) in enumerate(zip(w.size, w.strides, w.dilation, pads, extra)):
        size.append((n - 1) * step + w.reach[axis] - before - after + more)
        # A convolution's input begins at its first tap, and ends within a stride of its last. Zero taps go further.
        first, last = (max(0, -(pixels // gap)) for pixels in (before, after - more + step - 1))
        kernel = _with_zeros(bb, kernel, axis + 2, first, last)
        cuts.append((before + first * gap, max(after - more + last * gap, 0)))
    if min(size) < 1:
        raise ValueError(f"pads {pads} leave no pixel of the output")
    shape = [-1, shape_of("weight", kernel.ty)[1] * w.groups, *size]
    return bb.emit(getattr(op, f"{name}_backward_data")(data, kernel, shape, w.strides, cuts, w.dilation, w.groups))


def _with_zeros(bb: relax.BlockBuilder, tensor: relax.Expr, axis: int, before: int, after: int) -> relax.Expr:
    """`pad`, which has no gradient in Relax."""
    shape = shape_of("weight", tensor.ty)
    first, last = (
        [relax.op.zeros([*shape[:axis], n, *shape[axis + 1 :]], tensor.ty.dtype)] if n else [] for n in (before, after)
    )
    return bb.emit(relax.op.concat([*first, tensor, *last], axis)) if first or last else tensor


def _with_symbolic_size(
    bb: relax.BlockBuilder, name: str, data: relax.Expr, kernel: relax.Expr, w: Window, pads: Pads, **options: Any
) -> relax.Expr:
    """Relax's own op, which becomes ours once the size is bound."""
    options |= dict(dilation=w.dilation, groups=w.groups, out_dtype=accumulator(str(data.ty.dtype)))
    padding = [pair[side] for side in (0, 1) for pair in pads]
    wide = bb.emit(getattr(relax.op.nn, name)(data, kernel, w.strides, padding, **options))
    return as_dtype(bb, wide, str(data.ty.dtype))


def _halves(totals: Sequence[Any], odd_pixel_last: bool) -> Pads:
    if not all(isinstance(total, int) for total in totals):
        raise ValueError("this auto_pad or output_shape needs a static image size: give one in shape_dict")
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if odd_pixel_last else [(more, less) for less, more in halves]


def _auto_pad(attrs: dict[str, Any]) -> str:
    given = attrs.get("auto_pad", b"").decode() or "NOTSET"
    if given not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, got {given!r}")
    if given != "NOTSET" and any(attrs.get("pads", ())):
        raise ValueError(f"pads cannot be given with auto_pad {given}")
    return given


def _onnx_conv(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
    data, kernel, bias = inputs[:3]
    w, auto_pad = Window.of_onnx(data, kernel, attrs), _auto_pad(attrs)
    pads = w.onnx_pads(attrs)
    if auto_pad.startswith("SAME"):  # The output has ceil(size / stride) pixels.
        totals = [span - 1 - ((n - 1) % step if step > 1 else 0) for n, step, span in zip(w.size, w.strides, w.reach)]
        pads = [(max(before, 0), max(after, 0)) for before, after in _halves(totals, auto_pad == "SAME_UPPER")]
    return with_bias(bb, _convolve(bb, data, kernel, w, pads), bias)


def _onnx_transpose(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
    data, kernel, bias = inputs[:3]
    w, auto_pad = Window.of_onnx(data, kernel, attrs), _auto_pad(attrs)
    pads, rank = w.onnx_pads(attrs), len(w.size)
    extra = arguments.per_axis("output_padding", attrs.get("output_padding", 0), rank, 0)
    totals = [span + more - step for span, more, step in zip(w.reach, extra, w.strides)]  # For size x stride pixels.
    if wanted := attrs.get("output_shape"):
        wanted = arguments.per_axis("output_shape", wanted[2:] if len(wanted) == rank + 2 else wanted, rank)
        totals = [total + n * step - m for total, n, step, m in zip(totals, w.size, w.strides, wanted)]
    if auto_pad.startswith("SAME"):
        pads = _halves(totals, auto_pad == "SAME_UPPER")
    elif wanted:  # An output that is larger than the whole result grows at its end.
        pads = [pair if sum(pair) > 0 else (0, sum(pair)) for pair in _halves(totals, False)]
    return with_bias(bb, _transpose(bb, data, kernel, w, pads, extra), bias)


def _exported(node: Any, importer: Any) -> relax.Expr:
    bb, given = importer.block_builder, exported_arguments(node, importer)
    data, kernel, is_unbatched = given["input"], given["weight"], given["input"].ty.ndim < given["weight"].ty.ndim
    if is_unbatched:
        data = bb.emit(relax.op.expand_dims(data, 0))

    def per_axis(name: str) -> Any:
        return given[name] * (kernel.ty.ndim - 2 if len(given[name]) == 1 else 1)

    w = Window.over(data, kernel, per_axis("stride"), per_axis("dilation"), given["groups"])
    if isinstance(given["padding"], str):
        pads = _halves([span - 1 if given["padding"] == "same" else 0 for span in w.reach], True)
    else:
        pads = [(pad, pad) for pad in per_axis("padding")]
    if given.get("transposed", "output_padding" in given):
        result = _transpose(bb, data, kernel, w, pads, per_axis("output_padding"))
    else:
        result = _convolve(bb, data, kernel, w, pads)
    result = with_bias(bb, result, given["bias"])
    return without_axis(bb, result, 0) if is_unbatched else result


STOCK = {f"relax.nn.conv{rank}d{suffix}": _convolution for rank in (1, 2, 3) for suffix in ("", "_transpose")}
ONNX = {"Conv": _onnx_conv, "ConvTranspose": _onnx_transpose}
EXPORTED = dict.fromkeys(
    [
        *(f"conv{rank}d.{overload}" for rank in (1, 2, 3) for overload in ("default", "padding")),
        *("conv_transpose1d.default", "conv_transpose2d.input", "conv_transpose3d.input"),
        *("convolution.default", "_convolution.default"),
    ],
    _exported,
)
