"""Deformable convolution and ROIAlign with the arguments of mmcv and detectron2. Results are contiguous, like theirs.

Under `enable()` these go through torchvision's operators, and so share its background builds and its report.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..ops import arguments
from . import private
from .library import traceable
from .ops import deform_conv as _deform
from .ops import roi_align as _roi
from .routes import SERVED_DEVICES, Route
from .tensors import Ints, check_tensors, is_capturing

__all__ = ["deform_conv", "deform_conv2d", "modulated_deform_conv", "modulated_deform_conv2d", "roi_align"]

# The module that defines each library's function of that name. Detectron2's ROIAlign is torchvision's.
ORIGINALS = (
    ("mmcv.ops.deform_conv", "deform_conv2d"),
    ("mmcv.ops.modulated_deform_conv", "modulated_deform_conv2d"),
    ("mmcv.ops.roi_align", "roi_align"),
    ("detectron2.layers.deform_conv", "deform_conv"),
    ("detectron2.layers.deform_conv", "modulated_deform_conv"),
)


@traceable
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
    """As in `mmcv.ops`: DCNv2, computed in the dtype of `offset`. At position -1 an offset gets no gradient."""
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
    steps, gaps = (arguments.per_axis(name, value, 2) for name, value in (("stride", stride), ("dilation", dilation)))
    axes = list(zip(weight.shape[2:], steps, arguments.per_axis("padding", padding, 2, 0), gaps))
    size = [
        (n + 2 * pad - (taps - 1) * gap - 1) // step + 1 for n, (taps, step, pad, gap) in zip(input.shape[2:], axes)
    ]
    offset, mask = _leading(offset, size), None if mask is None else _leading(mask, size)
    if offset.requires_grad and torch.is_grad_enabled():
        is_kept = private.is_plain([offset]) and not is_capturing(offset)
        resting = (_kept_resting if is_kept else _resting)(offset.shape[1:], tuple(axes), offset.device)
        offset = torch.where(offset.detach() + resting == -1, offset.detach(), offset)
    convolve = _operators(input, _deform).deform_conv2d
    return convolve(input, offset, weight, bias, stride, padding, dilation, mask).contiguous()


def _leading(tensor: Tensor, size: list[int]) -> Tensor:
    """These libraries read a larger map as if each image's first values were of the right size. DyHead counts on it."""
    batch, channels, *own = tensor.shape
    if own == size or len(own) != 2 or own[0] * own[1] < size[0] * size[1]:
        return tensor
    return tensor.flatten(1)[:, : channels * size[0] * size[1]].view(batch, channels, *size)


def _resting(shape: Any, axes: Any, device: torch.device) -> Tensor:
    """Where each sample lies before it is moved, in the shape of one image's offsets."""
    lines = []
    for length, (taps, step, pad, gap) in zip(shape[1:], axes):
        pixels, tap = (torch.arange(n, dtype=torch.float32, device=device) for n in (length, taps))
        lines.append(tap[:, None] * gap + pixels * step - pad)
    y, x = torch.broadcast_tensors(lines[0][:, None, :, None], lines[1][None, :, None, :])
    group = torch.stack([y, x], 2).flatten(0, 2)
    return group.repeat(shape[0] // len(group), 1, 1)


_kept_resting = functools.lru_cache(16)(_resting)


def modulated_deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    deformable_groups: int = 1,
) -> Tensor:
    """As in `detectron2.layers.deform_conv`: DCNv2."""
    geometry = stride, padding, dilation, groups, deformable_groups
    return modulated_deform_conv2d(input, offset, mask, weight, bias, *geometry)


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


@traceable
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
    given = input, rois, output_size, spatial_scale, sampling_ratio, aligned
    if pool_mode == "max":  # Torchvision has none.
        return _roi.roi_align(*given, "max").contiguous()
    return _operators(input, _roi).roi_align(*given).contiguous()


def _operators(input: Tensor, ours: Any) -> Any:
    if not (Route.enabled and input.device.type in SERVED_DEVICES):
        return ours
    import torchvision

    return torchvision.ops
