"""The nodes that become a convolution, or its transpose."""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import relax

from ...ops import arguments
from ...ops.arguments import SPATIAL_LETTERS
from ...ops.conv import OPERATOR, onnx_rules
from ...ops.operator import BACKWARD_DATA, FORWARD
from ...ops.window import Pads, Window
from ...runtime.workload import FLOAT_DTYPES, accumulator
from .. import op
from ..layer import plain, shape_of
from ..translation import (
    Translation,
    direct_arguments,
    exported_arguments,
    image_layout,
    size_and_taps,
    spatial_rank,
    with_bias,
    without_axis,
)
from ..views import View, as_dtype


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
    size, cuts, zero_taps = zip(*onnx_rules.transposed_axes(w, pads, extra))
    for axis, (before, after) in enumerate(zero_taps, 2):
        kernel = _with_zeros(bb, kernel, axis, before, after)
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


def _onnx_conv(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
    data, kernel, bias = inputs[:3]
    w = Window.of_onnx(*size_and_taps(data, kernel), attrs)
    return with_bias(bb, _convolve(bb, data, kernel, w, w.onnx_padding(attrs)), bias)


def _onnx_transpose(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
    data, kernel, bias = inputs[:3]
    w = Window.of_onnx(*size_and_taps(data, kernel), attrs)
    return with_bias(bb, _transpose(bb, data, kernel, w, *onnx_rules.transposed_padding(w, attrs)), bias)


def _exported(node: Any, importer: Any) -> relax.Expr:
    return _from_pytorch(importer.block_builder, exported_arguments(node, importer))


def _direct(pass_name: str, node: Any, importer: Any) -> relax.Expr:
    given = direct_arguments(OPERATOR, node, importer, pass_name)
    if given["output_size"]:
        raise ValueError("this is a gradient that PyTorch made: export the forward pass, for Relax to differentiate")
    return _from_pytorch(importer.block_builder, given | {"transposed": pass_name != FORWARD})


def _from_pytorch(bb: relax.BlockBuilder, given: dict[str, Any]) -> relax.Expr:
    data, kernel, is_unbatched = given["input"], given["weight"], given["input"].ty.ndim < given["weight"].ty.ndim
    if is_unbatched:
        data = bb.emit(relax.op.expand_dims(data, 0))
    w = Window.over(*size_and_taps(data, kernel), given["stride"], given["dilation"], given["groups"])
    pads = arguments.padding_pairs(given["padding"], w.reach)
    if given.get("transposed", "output_padding" in given):
        extra = arguments.per_axis("output_padding", given["output_padding"], len(pads), 0)
        result = _transpose(bb, data, kernel, w, pads, extra)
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
) | {f"conv_{name}.default": functools.partial(_direct, name) for name in (FORWARD, BACKWARD_DATA)}
