"""Relax's own convolutions, resizes and ROIAlign as calls of topi_ext's ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import relax

from ..ops.arguments import SPATIAL_LETTERS
from ..runtime.workload import FLOAT_DTYPES, accumulator
from . import gradients, op
from .layer import RelaxOp, plain, resolve, same_length, shape_of
from .views import View, letters


class Unsupported(ValueError):
    """A call of a stock op that is no workload of ours."""


class Translation(NamedTuple):
    """`function` over views of the stock call's leading arguments gives a view of its result."""

    function: RelaxOp
    inputs: dict[str, View]
    output: View
    keywords: dict[str, Any]

    def stand_in(self) -> relax.Call:
        """Our call, on free variables."""
        return self.function(**{name: view.stand_in(name) for name, view in self.inputs.items()}, **self.keywords)

    def _call(self, bb: relax.BlockBuilder, stock: relax.Call) -> relax.Call:
        viewed = {name: view.to_ours(bb, arg) for (name, view), arg in zip(self.inputs.items(), stock.args)}
        return self.function(**viewed, **self.keywords)

    def emit(self, bb: relax.BlockBuilder, stock: relax.Call) -> relax.Expr:
        result = bb.emit(self._call(bb, stock))
        has_index = isinstance(result.ty, relax.TupleType)
        return self.output.to_theirs(bb, relax.TupleGetItem(result, 0) if has_index else result)

    def partials(self, bb: relax.BlockBuilder, stock: relax.Call, grad: relax.Expr) -> gradients.Partials:
        found = gradients.partials(bb, self._call(bb, stock), None, self.output.to_ours(bb, grad))
        viewed = [None if one is None else view.to_theirs(bb, one) for view, one in zip(self.inputs.values(), found)]
        return [*viewed, *[None] * (len(stock.args) - len(viewed))]


def translate(call: relax.Call) -> Translation:
    """Raises `Unsupported`, naming the argument or attribute."""
    try:
        translation = TRANSLATORS[call.op.name](call)
        got = shape_of("result", resolve(translation.stand_in()).output_types[0])
        if not all(map(same_length, got, translation.output.our_shape("result"))):
            raise ValueError(f"out_layout {translation.output.theirs} must divide the result's shape {list(got)}")
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from None
    return translation


def _image_layout(theirs: str, rank: int) -> str:
    spatial = SPATIAL_LETTERS[rank]
    return f"N{spatial}C" if theirs.endswith("C") else f"NC{spatial}"


def _rank(layout: str) -> int:
    return sum(map(str.isupper, letters(layout))) - 2


def _convolution(call: relax.Call) -> Translation:
    attrs, (data, kernel), is_transposed = call.attrs, call.args, call.op.name.endswith("_transpose")
    rank, kernel_layout = _rank(attrs.data_layout), str(attrs.kernel_layout)
    if is_transposed:  # Its outputs are the inputs of the convolution that it transposes.
        kernel_layout = kernel_layout.translate(str.maketrans("IOio", "OIoi"))
    taps, layout = SPATIAL_LETTERS[rank], _image_layout(attrs.data_layout, rank)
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


def _resize(call: relax.Call) -> Translation:
    attrs, (data, size) = call.attrs, call.args
    layout = _image_layout(attrs.layout, _rank(attrs.layout))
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


TRANSLATORS: dict[str, Callable[[relax.Call], Translation]] = {
    **{f"relax.nn.conv{rank}d{suffix}": _convolution for rank in (1, 2, 3) for suffix in ("", "_transpose")},
    "relax.image.resize2d": _resize,
    "relax.image.resize3d": _resize,
    "relax.vision.roi_align": _roi_align,
}
