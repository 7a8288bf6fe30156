"""ROIAlign on `te.Tensor`s. The leading arguments are in TOPI's order."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from .. import arguments
from ..function import Described, TensorFunction
from ..operator import BACKWARD
from .workload import RoiAlignWorkload, map_shapes


def _roi_align(
    data: te.Tensor | Sequence[te.Tensor],
    rois: te.Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float | Sequence[float] = 1.0,
    mode: str = "avg",
    sampling_ratio: int | Sequence[int] = -1,
    aligned: bool = False,
    layout: str | None = None,
    *,
    offset: float | None = None,
    least_extent: float | None = None,
    border: str = "clamp",
    weighted_corners: bool = False,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Described:
    """Each box's bins and, in max mode, the index of their winning samples.

    `data` is one map, or a pyramid with a `spatial_scale` for each level. `rois` is [boxes, 5], and its length may be
    a variable. The keywords select other libraries' rules, and a pyramid's level for each box.
    """
    maps = list(data) if isinstance(data, list | tuple) else [data]
    layout = arguments.data_layout(layout, 2)
    specs = [arguments.float_tensor("data", one, (4,)) for one in maps]
    shapes = map_shapes("data", [arguments.channels_first(layout, spec.shape) for spec in specs])
    if len({spec.dtype for spec in specs}) > 1:
        raise TypeError(f"data must have one dtype at every level, got {[spec.dtype for spec in specs]}")
    attributes = (output_size, spatial_scale, sampling_ratio, aligned, mode)
    options = _rules(offset, least_extent, border, weighted_corners, canonical_scale, canonical_level)
    workload = RoiAlignWorkload.create(
        shapes, *attributes, dtype=specs[0].dtype, boxes_dtype=_boxes_dtype(rois), layout=layout, **options
    )
    return Described(_counting(workload, rois), [*maps, rois])


def _roi_align_backward(
    grad: te.Tensor,
    rois: te.Tensor,
    input_shape: Sequence[int] | Sequence[Sequence[int]],
    spatial_scale: float | Sequence[float] = 1.0,
    mode: str = "avg",
    sampling_ratio: int | Sequence[int] = -1,
    aligned: bool = False,
    layout: str | None = None,
    *,
    index: te.Tensor | None = None,
    offset: float | None = None,
    least_extent: float | None = None,
    border: str = "clamp",
    weighted_corners: bool = False,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Described:
    """The gradient of a map of `input_shape`, or of each in a list of shapes. Max mode needs forward's `index`."""
    layout = arguments.data_layout(layout, 2)
    if not isinstance(grad, te.Tensor):
        raise TypeError(f"grad must be a te.Tensor, got {type(grad).__name__}")
    if grad.ndim != 4 or not all(isinstance(length, tirx.IntImm) for length in grad.shape[1:]):
        raise ValueError(f"grad must have 4 axes, all static but the first, got shape {grad.shape}")
    pyramid = arguments.is_sequence(input_shape) and all(map(arguments.is_sequence, input_shape))
    given = [arguments.integers("input_shape", shape, 0) for shape in (input_shape if pyramid else [input_shape])]
    shapes = [arguments.channels_first(layout, shape) if len(shape) == 4 else shape for shape in given]
    options = _rules(offset, least_extent, border, weighted_corners, canonical_scale, canonical_level)
    workload = RoiAlignWorkload.create(
        map_shapes("input_shape", shapes),
        arguments.take_apart(layout, list(grad.shape))[2],
        *(spatial_scale, sampling_ratio, aligned, mode),
        dtype=arguments.float_dtype("grad", grad.dtype),
        boxes_dtype=_boxes_dtype(rois),
        direction=BACKWARD,
        layout=layout,
        **options,
    )
    if (index is None) != (workload.mode == "avg"):
        raise ValueError("index must be given in max mode, and only then")
    pooled = [grad] if index is None else [grad, index]
    for want, got in zip(workload.pooled("grad", rois.shape[0]), pooled):
        if not isinstance(got, te.Tensor) or got.dtype != want.dtype:
            raise TypeError(f"{want.name} must be a te.Tensor of {want.dtype}, got {getattr(got, 'dtype', got)}")
        if list(map(str, got.shape)) != list(map(str, want.shape)):
            raise ValueError(
                f"{want.name} must have shape {want.shape} to go with the other arguments, got {got.shape}"
            )
    if pyramid:
        return Described(_counting(workload, rois), [*pooled, rois], list)
    return Described(_counting(workload, rois), [*pooled, rois])


def _rules(*values: Any) -> dict[str, Any]:
    names = "offset", "least_extent", "border", "weighted_corners", "canonical_scale", "canonical_level"
    return dict(zip(names, values, strict=True))


def _boxes_dtype(rois: Any) -> str:
    if not isinstance(rois, te.Tensor):
        raise TypeError(f"rois must be a te.Tensor, got {type(rois).__name__}")
    if rois.ndim != 2 or getattr(rois.shape[1], "value", None) != 5:
        raise ValueError(f"rois must have shape [boxes, 5], got {rois.shape}")
    return arguments.float_dtype("rois", rois.dtype)


def _counting(workload: RoiAlignWorkload, rois: te.Tensor) -> RoiAlignWorkload:
    """A tuner should time as many boxes as the call has, where that is known."""
    return dataclasses.replace(workload, rois=getattr(rois.shape[0], "value", 0) or workload.rois)


roi_align = TensorFunction("roi_align", _roi_align)
roi_align_backward = TensorFunction("roi_align_backward", _roi_align_backward)
