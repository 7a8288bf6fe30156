"""Resize on `te.Tensor`s, with the option names of TOPI and Relax."""

from collections.abc import Sequence
from typing import Any

from tvm import te

from .. import arguments
from ..function import Described, TensorFunction
from ..operator import BACKWARD, FORWARD
from .workload import LABEL_DTYPES, METHODS, ResizeWorkload


def _resize(
    data: te.Tensor,
    size: int | Sequence[int],
    layout: str | None = None,
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "",
    cubic_alpha: float | None = None,
    cubic_exclude: bool = False,
    out_dtype: str | None = None,
    *,
    antialias: bool = False,
    scale_factor: float | Sequence[float] | None = None,
    roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0,
    onnx_rules: bool = False,
) -> Described:
    """`data` resized to `size`. A `scale_factor` replaces the ratio of the sizes in the coordinates."""
    layout, shape, out_size = _shapes("data", data, "size", size, layout)
    filter_options = (method, coordinate_transformation_mode, rounding_method, cubic_alpha, cubic_exclude)
    options = dict(antialias=antialias, roi=roi, extrapolation_value=extrapolation_value, onnx_rules=onnx_rules)
    return _describe(FORWARD, data, layout, shape, out_size, *filter_options, out_dtype, scale_factor, options)


def _resize_backward(
    grad: te.Tensor,
    input_size: int | Sequence[int],
    layout: str | None = None,
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "",
    cubic_alpha: float | None = None,
    cubic_exclude: bool = False,
    out_dtype: str | None = None,
    *,
    antialias: bool = False,
    scale_factor: float | Sequence[float] | None = None,
    roi: Sequence[float] | None = None,
    onnx_rules: bool = False,
) -> Described:
    """The gradient of a resize's input, whose spatial size is `input_size`."""
    layout, shape, known_size = _shapes("grad", grad, "input_size", input_size, layout)
    input_shape, size = (*shape[:2], *known_size), shape[2:]
    filter_options = (method, coordinate_transformation_mode, rounding_method, cubic_alpha, cubic_exclude)
    options = dict(antialias=antialias, roi=roi, onnx_rules=onnx_rules)
    return _describe(BACKWARD, grad, layout, input_shape, size, *filter_options, out_dtype, scale_factor, options)


def _shapes(name: str, tensor: te.Tensor, size_name: str, size: Any, layout: str | None) -> tuple[str, Any, Any]:
    dtype = str(getattr(tensor, "dtype", ""))
    shape = arguments.float_tensor(name, tensor, (3, 4, 5), also=dtype if dtype in LABEL_DTYPES else "").shape
    layout = arguments.data_layout(layout, len(shape) - 2)
    shape = arguments.image_shape(name, arguments.channels_first(layout, shape))
    return layout, shape, arguments.per_axis(size_name, size, len(shape) - 2)


def _describe(
    direction: str,
    tensor: te.Tensor,
    layout: str,
    input_shape: Sequence[int],
    size: Sequence[int],
    method: str,
    coordinates: str,
    rounding: str,
    cubic_alpha: float | None,
    cubic_exclude: bool,
    out_dtype: str | None,
    scale_factor: Any,
    options: dict[str, Any],
) -> Described:
    method = arguments.one_of("method", method, (*METHODS, "nearest_neighbor")).removesuffix("_neighbor")
    if (method, direction) != ("nearest", FORWARD):
        arguments.float_dtype("data" if direction == FORWARD else "grad", tensor.dtype)
    steps = None
    if scale_factor is not None:
        factors = [
            arguments.real("scale_factor", f) for f in arguments.repeated("scale_factor", scale_factor, len(size))
        ]
        if any(factor <= 0 or abs(n * factor - m) >= 1 for n, factor, m in zip(input_shape[2:], factors, size)):
            raise ValueError(f"scale_factor {scale_factor} does not take size {input_shape[2:]} to {size}")
        steps = [1 / factor for factor in factors]
    workload = ResizeWorkload.create(
        input_shape,
        size,
        method,
        dtype=str(tensor.dtype),
        direction=direction,
        layout=layout,
        coordinates=coordinates,
        rounding=rounding or ("round" if str(coordinates).lower() == "align_corners" else "floor"),
        steps=steps,
        cubic_alpha=cubic_alpha,
        cubic_exclude=cubic_exclude,
        out_dtype=out_dtype,
        **options,
    )
    return Described(workload, [tensor])


def _adaptive_avg_pool(data: te.Tensor, output_size: int | Sequence[int], layout: str | None = None) -> Described:
    """The means of `output_size` even windows: a resize by area."""
    with arguments.renamed(size="output_size"):
        return _resize(data, output_size, layout, "area")


def _adaptive_avg_pool_backward(
    grad: te.Tensor, input_size: int | Sequence[int], layout: str | None = None
) -> Described:
    """The gradient of an adaptive average pooling's input, whose spatial size is `input_size`."""
    return _resize_backward(grad, input_size, layout, "area")


ADAPTIVE_POOLS = [
    TensorFunction("adaptive_avg_pool", _adaptive_avg_pool, "resize"),
    TensorFunction("adaptive_avg_pool_backward", _adaptive_avg_pool_backward, "resize_backward"),
]
resize = TensorFunction("resize", _resize)
resize_backward = TensorFunction("resize_backward", _resize_backward)
