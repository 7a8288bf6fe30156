"""Grid sampling on `te.Tensor`s."""

from collections.abc import Sequence
from typing import Any

from tvm import te

from .. import arguments
from ..function import Described, TensorFunction
from ..operator import BACKWARD
from .workload import BACKWARD_GRID, GridSampleWorkload


def _forward(
    data: te.Tensor,
    grid: te.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    layout: str | None = None,
    out_layout: str | None = None,
) -> Described:
    """`data` at the positions in `grid`, whose last axis is (x, y) or (x, y, z), from -1 to 1.

    `out_layout` is that of the result, if it differs from the input's.
    """
    _, shape, dtype = arguments.float_tensor("data", data, (4, 5))
    return Described(
        _layer("data", shape, dtype, grid, (layout, out_layout), mode, padding_mode, align_corners), [data, grid]
    )


def _backward(
    grad: te.Tensor,
    grid: te.Tensor,
    input_shape: Sequence[int],
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    layout: str | None = None,
    out_layout: str | None = None,
    deterministic: bool = False,
) -> Described:
    """The gradient of a grid sampling's input. `input_shape` is in the order of `layout`."""
    dtype, shape = arguments.float_tensor("grad", grad, (4, 5)).dtype, arguments.integers("input_shape", input_shape, 0)
    if len(shape) != grad.ndim:
        raise ValueError(f"input_shape must have {grad.ndim} axes, as grad has, got {shape}")
    layer = _layer("input_shape", shape, dtype, grid, (layout, out_layout), mode, padding_mode, align_corners)
    return _matched(layer.for_pass(BACKWARD, deterministic), grad, grid)


def _backward_grid(
    grad: te.Tensor,
    data: te.Tensor,
    grid: te.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    layout: str | None = None,
    out_layout: str | None = None,
) -> Described:
    """The gradient of a grid sampling's grid."""
    arguments.float_tensor("grad", grad, (4, 5))
    _, shape, dtype = arguments.float_tensor("data", data, (4, 5))
    layer = _layer("data", shape, dtype, grid, (layout, out_layout), mode, padding_mode, align_corners)
    return _matched(layer.for_pass(BACKWARD_GRID), grad, data, grid)


def _layer(
    name: str, shape: Sequence[int], dtype: str, grid: te.Tensor, layouts: Sequence[str | None], *options: Any
) -> GridSampleWorkload:
    """`layouts` are the input's and the result's."""
    rank, spec = len(shape) - 2, arguments.float_tensor("grid", grid, (len(shape),))
    layout = arguments.data_layout(layouts[0], rank)
    with arguments.renamed(input=name, layout="out_layout"):
        return GridSampleWorkload.create(
            *(arguments.channels_first(layout, shape), spec.shape, *options),
            dtype=dtype,
            grid_dtype=spec.dtype,
            layout=layout,
            result_layout=arguments.data_layout(layouts[1] or layout, rank),
        )


def _matched(workload: GridSampleWorkload, *tensors: te.Tensor) -> Described:
    arguments.match_inputs(workload, tensors)
    return Described(workload, tensors)


forward = TensorFunction("grid_sample", _forward)
backward = TensorFunction("grid_sample_backward", _backward)
backward_grid = TensorFunction("grid_sample_backward_grid", _backward_grid)
