"""The nodes that become a resize."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax

from ...ops import arguments
from ...ops.resize import OPERATOR, ResizeWorkload, onnx_rules, pytorch_rules
from ...ops.resize.filters import CROP, SYMMETRIC
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, FLOAT_DTYPES, accumulator, itemsize
from .. import op
from ..layer import plain, same_length, shape_of
from ..onnx_nodes import known_values
from ..translation import Translation, direct_arguments, exported_arguments, image_layout, spatial_rank, without_axis
from ..views import View, as_dtype

_FILTER = ("method", "coordinate_transformation_mode", "rounding_method", "cubic_alpha", "cubic_exclude")


def _attributes(call: relax.Call, *names: str) -> dict[str, Any]:
    return {name: plain(getattr(call.attrs, name)) for name in (*_FILTER, "roi", "extrapolation_value", *names)}


def _stock(call: relax.Call) -> Translation:
    theirs, (data, size), keywords = call.attrs.layout, call.args, _attributes(call)
    layout = image_layout(theirs, spatial_rank(theirs))
    dtype, out_dtype = str(data.ty.dtype), str(call.ty.dtype)
    if dtype not in FLOAT_DTYPES and out_dtype in FLOAT_DTYPES:
        dtype = accumulator(out_dtype)
    keywords |= dict(layout=layout, out_dtype=out_dtype, size=shape_of("size", size.ty))
    if not all(isinstance(length, int) for length in keywords["size"]):
        raise ValueError(f"size must be static, got {list(keywords['size'])}")
    if spatial_rank(theirs) == 3:  # TVM's 3-D region lists the width first.
        keywords["roi"] = keywords["roi"][:3][::-1] + keywords["roi"][3:][::-1]
    inputs = {"data": View(data.ty, theirs, layout, dtype)}
    return Translation(op.resize, inputs, View(call.ty, theirs, layout, out_dtype), keywords)


def _stock_area(call: relax.Call) -> Translation:
    theirs, (data,), dtype = call.attrs.layout, call.args, str(call.ty.dtype)
    layout = image_layout(theirs, spatial_rank(theirs))
    output = View(call.ty, call.attrs.out_layout, layout, dtype)
    _, _, *size = arguments.channels_first(arguments.data_layout(layout, len(layout) - 2), output.our_shape("result"))
    keywords = dict(size=size, layout=layout, method="area")
    return Translation(op.resize, {"data": View(data.ty, theirs, layout, dtype)}, output, keywords)


def _lower_with_tvm(bb: relax.BlockBuilder, call: relax.Call, reason: str) -> relax.Expr | None:
    """TVM's own lowering ignores `out_dtype`, and in 3-D drops the taps of every axis by the column."""
    (data, size), name = call.args, call.op.name
    if name.endswith("3d") and call.attrs.method == "cubic" and call.attrs.cubic_exclude:
        raise ValueError(f"{name}: {reason}; and TVM's own lowering gets cubic_exclude wrong in 3-D")
    if str(call.ty.dtype) == str(data.ty.dtype):
        return None
    wide = as_dtype(bb, data, "float64" if data.ty.dtype == "float64" else "float32")
    resized = bb.emit(getattr(relax.op.image, name.rpartition(".")[2])(wide, size, **_attributes(call, "layout")))
    return as_dtype(bb, resized, str(call.ty.dtype))


def _with_symbolic_size(
    bb: relax.BlockBuilder, data: relax.Expr, size: Sequence[Any], is_plain: bool, options: dict[str, Any]
) -> relax.Expr:
    """Relax's own op, which becomes ours once the size is bound. `is_plain` says that it has all the options needed."""
    dtype, coordinates = str(data.ty.dtype), options["coordinate_transformation_mode"]
    # TVM computes in float32, and divides by zero where it aligns the corners of one pixel.
    is_exact = dtype == "float32" or itemsize(dtype) <= 2
    divides_by_zero = coordinates == "align_corners" and any(same_length(length, 1) for length in size)
    if not (is_plain and is_exact and data.ty.ndim - 2 == len(size) in (2, 3)) or divides_by_zero:
        raise ValueError(f"this resize of {dtype} needs a static shape but for its batch, got {data.ty.shape}")
    return bb.emit(getattr(relax.op.image, f"resize{len(size)}d")(data, list(size), **options))


def _onnx(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
    data, shape = inputs[0], shape_of("X", inputs[0].ty)
    roi, scales, sizes = (None, inputs[1], None) if opset <= 10 else (inputs[1], inputs[2], inputs[3])
    roi = known_values("roi", roi, params) if attrs.get("coordinate_transformation_mode") == CROP else []
    scales = list(attrs.get("scales") or known_values("scales", scales, params))  # An attribute in Upsample 7.
    sizes = known_values("sizes", sizes, params)
    for place, (at, length) in enumerate(zip(onnx_rules.named_axes(len(shape), attrs), sizes)):
        sizes[place] = shape[at] if same_length(shape[at], length) else length
    axes = onnx_rules.axes_of(shape, attrs, roi, scales, sizes)
    dtype = str(data.ty.dtype)
    if not any(axis.changes for axis in axes):
        return data
    if dtype in FLOAT_DTYPES or dtype == "bool" or (attrs.get("mode", "nearest") == "nearest" and not roi):
        return _onnx_on_axes(bb, data, axes, attrs, opset)
    return _onnx_on_integers(bb, data, axes, attrs, opset)


def _onnx_on_integers(bb: relax.BlockBuilder, data: relax.Expr, axes: Any, attrs: Any, opset: int) -> relax.Expr:
    """ONNX rounds a result to the nearest integer that the dtype holds."""
    dtype = str(data.ty.dtype)
    low, high = float(np.iinfo(dtype).min), math.floor(math.nextafter(np.iinfo(dtype).max + 1, 0))
    if attrs.get("mode", "nearest") == "nearest":
        fill = float(np.clip(np.rint(attrs.get("extrapolation_value", 0.0)), low, float(high)))
        return _onnx_on_axes(bb, data, axes, attrs | {"extrapolation_value": fill}, opset)
    wide = "float32" if itemsize(dtype) == 1 else "float64"
    rounded = relax.op.round(_onnx_on_axes(bb, as_dtype(bb, data, wide), axes, attrs, opset))
    clipped = relax.op.minimum(relax.op.maximum(rounded, relax.const(low, wide)), relax.const(float(high), wide))
    return relax.op.astype(clipped, dtype)


def _onnx_on_axes(
    bb: relax.BlockBuilder, data: relax.Expr, axes: list[onnx_rules.Axis], attrs: dict[str, Any], opset: int
) -> relax.Expr:
    roundings = {at: onnx_rules.rounding_of(axis, attrs, opset) for at, axis in enumerate(axes) if axis.changes}
    (rounding, *others), first = set(roundings.values()), min(roundings)
    is_image = 3 <= len(axes) <= 5 and not (others and attrs.get("mode", "nearest") == "nearest")
    if not all(axis.is_static for at, axis in enumerate(axes) if at or axis.changes):
        options = onnx_rules.filter_options(attrs, rounding, opset)
        is_usual = options["coordinate_transformation_mode"] not in (CROP, SYMMETRIC, "tf_half_pixel_for_nn")
        by_sizes = all(axis.factor in (None, axis.m / axis.n) for axis in axes if axis.is_static)
        is_plain = is_image and first >= 2 and is_usual and by_sizes and not attrs.get("antialias")
        return _with_symbolic_size(bb, data, [axis.m for axis in axes[2:]], is_plain, options)
    if is_image and first >= 2:
        return bb.emit(op.resize(data, **onnx_rules.resize_arguments(axes[2:], attrs, rounding, opset)))
    if is_image and first == 1 and not axes[-1].changes:
        options = onnx_rules.resize_arguments(axes[1:-1], attrs, rounding, opset)
        return bb.emit(op.resize(data, layout=CHANNELS_LAST, **options))
    # Any other axis is resized alone, as the height of a view. What lies between two of them is not narrowed.
    dtype, shape = str(data.ty.dtype), [axis.n for axis in axes]
    data = as_dtype(bb, data, accumulator(dtype)) if dtype in FLOAT_DTYPES and len(roundings) > 1 else data
    for at, rounding in roundings.items():
        width = math.prod(shape[at + 1 :])
        view = relax.op.reshape(data, [shape[0] if at else 1, math.prod(shape[1:at]), shape[at], width])
        options = onnx_rules.resize_arguments([axes[at], onnx_rules.Axis(width, width)], attrs, rounding, opset)
        shape[at] = axes[at].m
        data = bb.emit(relax.op.reshape(op.resize(bb.emit(view), **options), shape))
    return as_dtype(bb, data, dtype)


def _exported(operator: pytorch_rules.AtenOperator, node: Any, importer: Any) -> relax.Expr:
    given = exported_arguments(node, importer)
    factors = given.get("scale_factors") or [value for name, value in given.items() if name.startswith("scales")]
    return _interpolate(importer.block_builder, operator, given, factors, node.meta["val"])


def _direct(node: Any, importer: Any) -> relax.Expr:
    bb, given, (example,) = importer.block_builder, direct_arguments(OPERATOR, node, importer), node.meta["val"]
    given["input"] = as_dtype(bb, given["input"], given["slots"][-1][1])  # Autocast may widen it.
    size = shape_of("input", given["input"].ty)[2:]
    factors = () if given["output_size"] else arguments.repeated("scale_factor", given["scale_factor"], len(size))
    if factors and (given["recompute_scale_factor"] or given["mode"] == "area"):
        given["output_size"], factors = list(map(_scaled, size, factors)), ()
    if given["mode"] == "area":
        return _area(bb, len(size), given)
    return _interpolate(bb, pytorch_rules.AtenOperator(given["mode"], given["antialias"]), given, factors, example)


def _interpolate(
    bb: relax.BlockBuilder, operator: pytorch_rules.AtenOperator, given: dict[str, Any], factors: Any, example: Any
) -> relax.Expr:
    """`example` is like PyTorch's result, whose device and memory format decide some of the rules."""
    data, size = given["input"], plain(given["output_size"]) or None
    corners, (_, *shape) = given.get("align_corners"), shape_of("input", data.ty)
    if not all(isinstance(length, int) for length in (*shape, *(size or ()))):
        coordinates = pytorch_rules.coordinates_of(operator.mode, bool(corners))
        method = pytorch_rules.MODES[operator.mode][0].replace("nearest", "nearest_neighbor")
        options = dict(method=method, coordinate_transformation_mode=coordinates, rounding_method="floor")
        is_plain = not operator.antialias and (bool(corners) or all(factor % 1 == 0 for factor in factors if factor))
        size = size or [_scaled(length, factor) for length, factor in zip(shape[1:], factors)]
        return _with_symbolic_size(bb, data, size, is_plain, options | {"cubic_alpha": -0.75})
    size, factors = pytorch_rules.size_or_factors(shape[1:], size, factors)
    w = ResizeWorkload.from_interpolate(
        *([1, *shape], size, factors, operator.mode, corners),
        antialias=operator.antialias,
        on_gpu=not example.is_cpu,
        dtype=str(data.ty.dtype),
        layout=CHANNELS_LAST if example.stride(1) == 1 and not example.is_contiguous() else CHANNELS_FIRST,
    )
    filter_options = (w.method, w.coordinates, w.rounding, w.cubic_alpha)
    resized = op.resize(data, w.out_size, None, *filter_options, antialias=w.antialias, scale_factor=w.scale_factors)
    return bb.emit(resized)


def _scaled(length: Any, factor: float) -> Any:
    if isinstance(length, int):
        return math.floor(length * factor)
    return length * int(factor) if factor % 1 == 0 else (length.astype("float64") * factor).astype("int64")


def _exported_area(rank: int, node: Any, importer: Any) -> relax.Expr:
    return _area(importer.block_builder, rank, exported_arguments(node, importer))


def _area(bb: relax.BlockBuilder, rank: int, given: dict[str, Any]) -> relax.Expr:
    """Adaptive average pooling, which also takes an image with no batch."""
    data, size = given["input"], [plain(length) for length in given["output_size"]]
    image = data if data.ty.ndim == rank + 2 else bb.emit(relax.op.expand_dims(data, 0))
    if all(isinstance(length, int) for length in (*shape_of("input", image.ty)[1:], *size)):
        pooled = bb.emit(op.resize(image, size, method="area"))
    else:
        wide = as_dtype(bb, image, accumulator(str(data.ty.dtype)))
        if all(same_length(length, 1) for length in size):
            means = relax.op.mean(wide, list(range(2, rank + 2)), keepdims=True)
        else:
            means = getattr(relax.op.nn, f"adaptive_avg_pool{rank}d")(wide, size)
        pooled = as_dtype(bb, bb.emit(means), str(data.ty.dtype))
    return pooled if image is data else without_axis(bb, pooled, 0)


STOCK: dict[str, Any] = {"relax.image.resize2d": _stock, "relax.image.resize3d": _stock}
FALLBACK_LOWERING = dict.fromkeys(STOCK, _lower_with_tvm)
STOCK |= {f"relax.nn.adaptive_avg_pool{rank}d": _stock_area for rank in (1, 2, 3)}
ONNX = {"Resize": _onnx, "Upsample": _onnx}
EXPORTED = {
    "resize_forward.default": _direct,
    **{
        f"{name}.{overload}": functools.partial(_exported, operator)
        for name, operator in pytorch_rules.ATEN_OPERATORS.items()
        for overload in ("vec", "default")
    },
    **{
        f"{private}adaptive_avg_pool{rank}d.default": functools.partial(_exported_area, rank)
        for rank in (1, 2, 3)
        for private in ("", "_")
    },
}
