"""Deformable convolution and ROIAlign with the arguments of mmcv and detectron2. Results are contiguous, like theirs.

Under `enable()` these go through torchvision's operators, and so share its background builds and its report.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import deform_conv as _deform
from . import roi as _roi
from .launch import check_tensors
from .reroute.route import SERVED_DEVICES, Route

__all__ = ["deform_conv", "deform_conv2d", "modulated_deform_conv", "modulated_deform_conv2d", "roi_align"]

Ints = int | Sequence[int]


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """As in `mmcv.ops`: DCNv2, computed in the dtype of `offset`."""
    check_tensors(input=input, offset=offset, mask=mask, weight=weight, bias=bias)
    for name, tensor in (("input", input), ("offset", offset), ("weight", weight)):
        if tensor is None or tensor.ndim != 4:
            raise ValueError(f"{name} must have 4 axes, got {None if tensor is None else tuple(tensor.shape)}")
    if input.shape[1] != groups * weight.shape[1]:
        raise ValueError(
            f"input must have {groups * weight.shape[1]} channels for groups={groups}, got {input.shape[1]}"
        )
    channels = 2 * deform_groups * weight.shape[2] * weight.shape[3]
    if offset.shape[1] != channels:
        raise ValueError(
            f"offset must have {channels} channels for deform_groups={deform_groups}, got {offset.shape[1]}"
        )
    input, weight = input.type_as(offset), weight.type_as(offset)
    mask, bias = (None if one is None else one.type_as(offset) for one in (mask, bias))
    convolve = _operators(input, _deform).deform_conv2d
    return convolve(input, offset, weight, bias, stride, padding, dilation, mask).contiguous()


modulated_deform_conv = modulated_deform_conv2d  # Its name in detectron2.


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """As in `mmcv.ops`: DCNv1. `im2col_step` has no effect."""
    if bias is not False:
        raise ValueError(f"bias must be False, as in mmcv, got {bias!r}")
    return modulated_deform_conv2d(input, offset, None, weight, None, stride, padding, dilation, groups, deform_groups)


def deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 64,
) -> Tensor:
    """As in `detectron2.layers.deform_conv`: DCNv1. `im2col_step` has no effect."""
    return deform_conv2d(input, offset, weight, stride, padding, dilation, groups, deformable_groups)


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """As in `mmcv.ops`."""
    if pool_mode not in ("avg", "max"):
        raise ValueError(f"pool_mode must be 'avg' or 'max', got {pool_mode!r}")
    check_tensors(input=input, rois=rois)
    arguments = input, rois, output_size, spatial_scale, sampling_ratio, aligned
    if pool_mode == "max":  # Torchvision has none.
        return _roi.roi_align(*arguments, "max").contiguous()
    return _operators(input, _roi).roi_align(*arguments).contiguous()


def _operators(input: Tensor, ours: Any) -> Any:
    if not (Route.enabled and input.device.type in SERVED_DEVICES):
        return ours
    import torchvision

    return torchvision.ops
