"""The nodes that become a convolution, or its transpose."""

from typing import Any

from tvm import relax

from ...ops.arguments import SPATIAL_LETTERS
from ...runtime.workload import FLOAT_DTYPES, accumulator
from .. import op
from ..layer import plain
from ..translation import Translation, image_layout, spatial_rank
from ..views import View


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


STOCK = {f"relax.nn.conv{rank}d{suffix}": _convolution for rank in (1, 2, 3) for suffix in ("", "_transpose")}
ONNX: dict[str, Any] = {}
EXPORTED: dict[str, Any] = {}
