"""The nodes that become ROIAlign."""

from typing import Any

from tvm import relax

from ...ops.roi_align import OPERATOR, onnx_rules
from ...runtime.workload import accumulator
from .. import op
from ..layer import plain, shape_of
from ..translation import Translation, direct_arguments, with_length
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
    real = "float64" if str(data.ty.dtype) == "float64" else "float32"
    images = relax.op.astype(relax.op.expand_dims(with_length(bb, images, shape_of("rois", corners.ty)[0]), 1), real)
    rois = relax.op.concat([images, as_dtype(bb, corners, real)], axis=1)
    pooled = bb.emit(op.roi_align(data, rois, **onnx_rules.roi_align_arguments(attrs, opset)))
    return bb.emit(pooled[0]) if isinstance(pooled.ty, relax.TupleType) else pooled


def _torch_roi_align(node: Any, importer: Any) -> relax.Expr:
    data, rois, scale, height, width, samples, aligned = importer.retrieve_args(node)
    return importer.block_builder.emit(op.roi_align(data, rois, (height, width), scale, "avg", samples, aligned))


def _direct(node: Any, importer: Any) -> relax.Expr:
    given = direct_arguments(OPERATOR, node, importer)
    names = "output_size", "spatial_scale", "mode", "sampling_ratio", "aligned", "canonical_scale", "canonical_level"
    pooled = op.roi_align(given["input"], given["boxes"], **{name: given[name] for name in names})
    return importer.block_builder.emit(pooled)


STOCK = {"relax.vision.roi_align": _roi_align}
ONNX = {"RoiAlign": _onnx_roi_align}
EXPORTED = {"roi_align.default": _torch_roi_align, "roi_align_forward.default": _direct}
