"""The nodes that become a resize."""

from typing import Any

from tvm import relax

from ...ops.resize import ResizeWorkload
from ...runtime.workload import FLOAT_DTYPES, accumulator
from .. import op, stock_resize
from ..gradients import Partials
from ..layer import plain, shape_of
from ..translation import Translation, image_layout, spatial_rank
from ..views import View


def _resize(call: relax.Call) -> Translation:
    attrs, (data, size) = call.attrs, call.args
    layout = image_layout(attrs.layout, spatial_rank(attrs.layout))
    dtype, out_dtype = str(data.ty.dtype), str(call.ty.dtype)
    if dtype not in FLOAT_DTYPES and out_dtype in FLOAT_DTYPES:
        dtype = accumulator(out_dtype)
    names = ("method", "coordinate_transformation_mode", "rounding_method", "cubic_alpha")
    keywords = {name: plain(getattr(attrs, name)) for name in names}
    keywords |= dict(layout=layout, cubic_exclude=bool(attrs.cubic_exclude), out_dtype=out_dtype)
    keywords["size"] = shape_of("size", size.ty)
    if not all(isinstance(length, int) for length in keywords["size"]):
        raise ValueError(f"size must be static, got {list(keywords['size'])}")
    inputs = {"data": View(data.ty, attrs.layout, layout, dtype)}
    return Translation(op.resize, inputs, View(call.ty, attrs.layout, layout, out_dtype), keywords)


def _fallback_lowering(bb: relax.BlockBuilder, call: relax.Call, reason: str) -> relax.Expr | None:
    stock_resize.check_lowering(call, reason)
    return stock_resize.without_out_dtype(bb, call) if str(call.ty.dtype) != str(call.args[0].ty.dtype) else None


def _fallback_gradient(bb: relax.BlockBuilder, call: relax.Call, grad: relax.Expr) -> Partials | None:
    is_crop = call.attrs.coordinate_transformation_mode == stock_resize.CROP
    return [stock_resize.crop_gradient(bb, call, grad), None] if is_crop else None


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


STOCK = {"relax.image.resize2d": _resize, "relax.image.resize3d": _resize}
FALLBACK_LOWERING = dict.fromkeys(STOCK, _fallback_lowering)
FALLBACK_GRADIENT = dict.fromkeys(STOCK, _fallback_gradient)
ONNX: dict[str, Any] = {}
EXPORTED = {f"upsample_{mode}2d.vec": _torch_upsample(mode) for mode in ("nearest", "bilinear", "bicubic")}
