"""TVM's ONNX and PyTorch importers, with the operators that they lack or get wrong."""

import importlib
import threading
from typing import Any

from tvm import ir, relax

from ..ops.resize import ResizeWorkload
from . import op
from .layer import shape_of
from .views import as_dtype

_importing = threading.Lock()


def require_onnx() -> Any:
    try:
        return importlib.import_module("onnx")
    except ModuleNotFoundError:
        raise RuntimeError("reading an ONNX model needs the `onnx` extra") from None


def from_onnx(model: Any, *args: Any, **keywords: Any) -> ir.IRModule:
    """`tvm.relax.frontend.onnx.from_onnx`, with `DeformConv`, and with `RoiAlign` right at any `spatial_scale`."""
    require_onnx()
    from tvm.relax.frontend.onnx import onnx_frontend as frontend

    ours = {
        name: type(name, (frontend.OnnxOpConverter,), {key: staticmethod(convert) for key, convert in versions.items()})
        for name, versions in _ONNX.items()
    }
    with _importing:  # This importer takes no converters as an argument.
        stock = frontend._get_convert_map
        frontend._get_convert_map = lambda: stock() | ours
        try:
            return frontend.from_onnx(model, *args, **keywords)
        finally:
            frontend._get_convert_map = stock


def from_exported_program(program: Any, **keywords: Any) -> ir.IRModule:
    """TVM's `from_exported_program`, with torchvision's operators, and with PyTorch's own rules for resizing."""
    from tvm.relax.frontend import torch as frontend

    converters = _TORCH | (keywords.pop("custom_convert_map", None) or {})
    return frontend.from_exported_program(program, custom_convert_map=converters, **keywords)


def _with_bias(bb: relax.BlockBuilder, image: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    image = bb.emit(image)
    if bias is None:
        return image
    return bb.emit(relax.op.add(image, relax.op.reshape(bias, [-1, *[1] * (image.ty.ndim - 2)])))


def _onnx_deform_conv(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], _: Any) -> relax.Expr:
    data, kernel, offset = inputs[0], inputs[1], inputs[2]
    bias, mask = (inputs[at] if at < len(inputs) else None for at in (3, 4))
    if data.ty.ndim not in (4, 5):
        raise ValueError(f"DeformConv must have 2 or 3 spatial axes, got an input of {data.ty.ndim} axes")
    taps = shape_of("W", kernel.ty)[2:]
    if tuple(attrs.get("kernel_shape", taps)) != taps:
        raise ValueError(f"kernel_shape must be that of W, {taps}, got {attrs['kernel_shape']}")
    layer = [attrs.get(name, 0 if name == "pads" else 1) for name in ("strides", "pads", "dilations")]
    groups = (attrs.get("offset_group", 1), attrs.get("group", 1))
    function = op.deformable_conv2d if data.ty.ndim == 4 else op.deformable_conv3d
    return _with_bias(bb, function(data, offset, kernel, *layer, *groups, mask=mask), bias)


def _onnx_roi_align(usual_mode: bytes) -> Any:
    def convert(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], _: Any) -> relax.Expr:
        data, corners, images = inputs
        coordinates = attrs.get("coordinate_transformation_mode", usual_mode).decode()
        if coordinates not in ("half_pixel", "output_half_pixel"):
            raise ValueError(f"coordinate_transformation_mode must be half_pixel or output_half_pixel: {coordinates!r}")
        real = "float64" if str(data.ty.dtype) == "float64" else "float32"
        images = relax.op.astype(relax.op.expand_dims(images, 1), real)
        rois = relax.op.concat([images, as_dtype(bb, corners, real)], axis=1)
        size, mode = (attrs.get("output_height", 1), attrs.get("output_width", 1)), attrs.get("mode", b"avg").decode()
        scale, samples = attrs.get("spatial_scale", 1.0), attrs.get("sampling_ratio", 0)
        pooled = bb.emit(op.roi_align(data, rois, size, scale, mode, samples, coordinates == "half_pixel"))
        return bb.emit(pooled[0]) if mode == "max" else pooled

    return convert


def _torch_deform_conv(node: Any, importer: Any) -> relax.Expr:
    data, kernel, offset, mask, bias, *numbers, groups, offset_groups, masked = importer.retrieve_args(node)
    layer = (numbers[0:2], numbers[2:4], numbers[4:6], offset_groups, groups)
    convolved = op.deformable_conv2d(data, offset, kernel, *layer, mask=mask if masked else None)
    return _with_bias(importer.block_builder, convolved, bias)


def _torch_roi_align(node: Any, importer: Any) -> relax.Expr:
    data, rois, scale, height, width, samples, aligned = importer.retrieve_args(node)
    return importer.block_builder.emit(op.roi_align(data, rois, (height, width), scale, "avg", samples, aligned))


def _torch_upsample(mode: str) -> Any:
    def convert(node: Any, importer: Any) -> relax.Expr:
        data, size, *corners, factors = importer.retrieve_args(node)
        _, *shape = shape_of("input", data.ty)
        if not all(isinstance(length, int) for length in (*shape, *(size or ()))):
            return importer.create_convert_map()[node.target.__name__](node)
        w = ResizeWorkload.from_interpolate([1, *shape], size, factors, mode, *corners, dtype=str(data.ty.dtype))
        factors = [1 / step for step in w.steps] if w.steps else None
        filter_options = (w.method, w.coordinates, w.rounding, w.cubic_alpha)
        resized = op.resize(data, w.out_size, None, *filter_options, scale_factor=factors)
        return importer.block_builder.emit(resized)

    return convert


_ONNX: dict[str, dict[str, Any]] = {
    "DeformConv": {"_impl_v19": _onnx_deform_conv},
    "RoiAlign": {"_impl_v10": _onnx_roi_align(b"output_half_pixel"), "_impl_v16": _onnx_roi_align(b"half_pixel")},
}
_TORCH = {
    "deform_conv2d.default": _torch_deform_conv,
    "roi_align.default": _torch_roi_align,
    "upsample_nearest2d.vec": _torch_upsample("nearest"),
    "upsample_bilinear2d.vec": _torch_upsample("bilinear"),
    "upsample_bicubic2d.vec": _torch_upsample("bicubic"),
}
