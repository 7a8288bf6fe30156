"""The resizes that stay with TVM's own lowering, such as `tf_crop_and_resize`."""

from typing import Any

from tvm import relax

from ..ops.arguments import SPATIAL_LETTERS
from ..runtime.workload import accumulator
from .layer import plain, shape_of
from .views import View, as_dtype

CROP = "tf_crop_and_resize"
_FILTER = ("method", "coordinate_transformation_mode", "rounding_method", "cubic_alpha", "cubic_exclude")


def _keywords(call: relax.Call, *names: str) -> dict[str, Any]:
    return {name: plain(getattr(call.attrs, name)) for name in (*_FILTER, *names)}


def check_lowering(call: relax.Call, reason: str) -> None:
    """TVM's `resize3d` drops the taps of every axis by the column, so that result is wrong."""
    if call.op.name.endswith("3d") and call.attrs.method == "cubic" and call.attrs.cubic_exclude:
        raise ValueError(f"{call.op.name}: {reason}; and TVM's own lowering gets cubic_exclude wrong in 3-D")


def without_out_dtype(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's lowering ignores `out_dtype`."""
    data, size = call.args
    function = getattr(relax.op.image, call.op.name.rpartition(".")[2])
    wide = as_dtype(bb, data, "float64" if data.ty.dtype == "float64" else "float32")
    resized = bb.emit(function(wide, size, **_keywords(call, "roi", "layout", "extrapolation_value")))
    return as_dtype(bb, resized, str(call.ty.dtype))


def crop_gradient(bb: relax.BlockBuilder, call: relax.Call, grad: relax.Expr) -> relax.Expr:
    """A product with one matrix for each axis. TVM's own resize of an identity gives it, so both round alike."""
    (data, size), layout = call.args, str(call.attrs.layout)
    spatial = SPATIAL_LETTERS[size.ty.ndim]
    rank, dtype, roi = len(spatial), accumulator(str(data.ty.dtype)), plain(call.attrs.roi)
    of_data = View(data.ty, layout, f"NC{spatial}", dtype)
    sizes = list(zip(of_data.our_shape("data")[2:], shape_of("size", size.ty)))
    grad = View(call.ty, layout, f"NC{spatial}", dtype).to_ours(bb, grad)
    for axis, (n, m) in enumerate(sizes):
        at = axis if rank == 2 else rank - 1 - axis  # TVM's 3-D region lists the width first.
        identity = relax.op.reshape(relax.op.eye(n, dtype=dtype), (1, n, n, 1))
        # Two equal columns, since TVM divides by zero for an output of one.
        reads = relax.op.image.resize2d(identity, (m, 2), (roi[at], 0.0, roi[at + rank], 0.0), **_keywords(call))
        matrix = relax.op.permute_dims(relax.op.max(reads, (0, 3)))
        # Each turn moves the first spatial axis to the end.
        grad = bb.emit(relax.op.matmul(relax.op.permute_dims(grad, [0, 1, *range(3, rank + 2), 2]), matrix))
    return of_data.to_theirs(bb, grad)
