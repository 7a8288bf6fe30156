"""The nodes that become ROIAlign."""

from typing import Any

from tvm import relax

from ...runtime.workload import accumulator
from .. import op
from ..layer import plain, shape_of
from ..translation import Translation, with_length
from ..views import View, as_dtype


def _roi_align(call: relax.Call) -> Translation:
    attrs, (data, rois) = call.attrs, call.args
    layout, dtype, boxes_dtype = str(attrs.layout), str(data.ty.dtype), str(rois.ty.dtype)
    inputs = {
        "data": View(data.ty, layout, layout, dtype),
        "rois": View(rois.ty, "NC", "NC", dtype if boxes_dtype == dtype else accumulator(dtype)),
    }
    keywords = {name: plain(getattr(attrs, name)) for name in ("spatial_scale", "mode", "aligned", "layout")}
    # Relax's `aligned` only lifts the least extent of a box.
    keywords |= dict(output_size=plain(attrs.pooled_size), sampling_ratio=attrs.sample_ratio, offset=0.0)
    return Translation(op.roi_align, inputs, View(call.ty, layout, layout, dtype), keywords)


def _onnx_roi_align(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
    data, corners, images = inputs
    coordinates = attrs.get(
        "coordinate_transformation_mode", b"half_pixel" if opset >= 16 else b"output_half_pixel"
    ).decode()
    if coordinates not in ("half_pixel", "output_half_pixel"):
        raise ValueError(f"coordinate_transformation_mode must be half_pixel or output_half_pixel: {coordinates!r}")
    real = "float64" if str(data.ty.dtype) == "float64" else "float32"
    images = relax.op.astype(relax.op.expand_dims(with_length(bb, images, shape_of("rois", corners.ty)[0]), 1), real)
    rois = relax.op.concat([images, as_dtype(bb, corners, real)], axis=1)
    size, mode = (
        (attrs.get("output_height", 1), attrs.get("output_width", 1)),
        attrs.get("mode", b"avg").decode().lower(),
    )
    layer = (size, attrs.get("spatial_scale", 1.0), mode, attrs.get("sampling_ratio", 0), coordinates == "half_pixel")
    pooled = bb.emit(op.roi_align(data, rois, *layer, weighted_corners=mode == "max"))
    return bb.emit(pooled[0]) if mode == "max" else pooled


def _torch_roi_align(node: Any, importer: Any) -> relax.Expr:
    data, rois, scale, height, width, samples, aligned = importer.retrieve_args(node)
    return importer.block_builder.emit(op.roi_align(data, rois, (height, width), scale, "avg", samples, aligned))


STOCK = {"relax.vision.roi_align": _roi_align}
ONNX = {"RoiAlign": _onnx_roi_align}
EXPORTED = {"roi_align.default": _torch_roi_align}
