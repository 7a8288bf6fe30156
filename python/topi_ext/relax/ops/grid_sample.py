"""The nodes that become a grid sampling."""

from typing import Any

from tvm import relax

from ...ops.grid_sample import OPERATOR
from ...ops.grid_sample.geometry import BICUBIC, BILINEAR, MODES, PADDINGS
from ...runtime.workload import FLOAT_DTYPES, accumulator
from .. import op
from ..layer import plain, shape_of
from ..onnx_nodes import by_tvm
from ..translation import Translation, direct_arguments, dtype_of, image_layout, spatial_rank, with_length
from ..views import View, as_dtype

_ONNX_MODES = {"linear": BILINEAR, "cubic": BICUBIC}  # Before opset 20 they had PyTorch's names.


def _grid_dtype(data: relax.Expr, grid: relax.Expr) -> str:
    dtype = str(data.ty.dtype)
    return dtype if str(grid.ty.dtype) == dtype else accumulator(dtype)


def _grid_sample(call: relax.Call) -> Translation:
    """Relax's grid has its coordinates on the second axis."""
    (data, grid), theirs = call.args, str(call.attrs.layout)
    rank, dtype = spatial_rank(theirs), str(data.ty.dtype)
    layout = image_layout(theirs, rank)
    inputs = {
        "data": View(data.ty, theirs, layout, dtype),
        "grid": View(grid.ty, image_layout("", rank), image_layout("C", rank), _grid_dtype(data, grid)),
    }
    keywords = {name: plain(getattr(call.attrs, name)) for name in ("padding_mode", "align_corners")}
    keywords |= dict(mode=plain(call.attrs.method), layout=layout)
    return Translation(op.grid_sample, inputs, View(call.ty, theirs, layout, dtype), keywords)


def _sampled(bb: relax.BlockBuilder, data: relax.Expr, grid: relax.Expr, *options: Any) -> relax.Expr:
    grid = with_length(bb, as_dtype(bb, grid, _grid_dtype(data, grid)), shape_of("input", data.ty)[0])
    return bb.emit(op.grid_sample(data, grid, *options))


def _onnx_grid_sample(
    bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int
) -> relax.Expr:
    (data, grid), mode = inputs, attrs.get("mode", BILINEAR)
    if str(data.ty.dtype) not in FLOAT_DTYPES or not _is_static(data, grid):
        return by_tvm("GridSample", bb, inputs, attrs, params, opset)
    options = _ONNX_MODES.get(mode, mode), attrs.get("padding_mode", "zeros"), bool(attrs.get("align_corners", 0))
    return _sampled(bb, data, grid, *options)


def _is_static(*tensors: relax.Expr) -> bool:
    """But for the batch."""
    shapes = (getattr(one.ty.shape, "values", None) and shape_of("input", one.ty) for one in tensors)
    return all(shape and all(isinstance(length, int) for length in shape[1:]) for shape in shapes)


def _torch_grid_sample(node: Any, importer: Any) -> relax.Expr:
    """cuDNN's form has no options."""
    data, grid, *given = importer.retrieve_args(node)
    (mode, padding, align_corners), bb = given or (0, 0, True), importer.block_builder
    return _sampled(bb, as_dtype(bb, data, dtype_of(node)), grid, MODES[mode], PADDINGS[padding], align_corners)


def _direct(node: Any, importer: Any) -> relax.Expr:
    given = direct_arguments(OPERATOR, node, importer)
    names = "input", "grid", "mode", "padding_mode", "align_corners"
    return _sampled(importer.block_builder, *(given[name] for name in names))


STOCK = {"relax.image.grid_sample": _grid_sample}
ONNX = {"GridSample": _onnx_grid_sample}
EXPORTED = {
    **{f"{name}.default": _torch_grid_sample for name in ("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler")},
    "grid_sample_forward.default": _direct,
}
