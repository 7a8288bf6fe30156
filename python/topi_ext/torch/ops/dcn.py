"""DCNv3 and DCNv4, the operators of InternImage: an attention over one level, with a group of channels as a head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import arguments
from ..constants import kept_beside
from ..library import traceable
from ..tensors import constant, require_tensors
from .deformable_attention import attend


class _Axis(NamedTuple):
    taps: int
    stride: int
    pad: int
    dilation: int

    def out_length(self, length: Any) -> Any:
        return (length + 2 * self.pad - self.dilation * (self.taps - 1) - 1) // self.stride + 1


class _Layer(NamedTuple):
    axes: tuple[_Axis, ...]  # The height and then the width.
    groups: int
    group_channels: int
    scale: float
    removes_centre: bool

    @property
    def taps(self) -> int:
        return self.axes[0].taps * self.axes[1].taps - self.removes_centre

    def out_shape(self, input: Tensor) -> tuple[Any, ...]:
        """Without the channels."""
        return input.shape[0], *(axis.out_length(length) for axis, length in zip(self.axes, input.shape[1:3]))


def _layer(input: Tensor, *attributes: Any) -> _Layer:
    *window, groups, group_channels, scale, remove_center = constant(attributes)
    least = {"kernel": 1, "stride": 1, "pad": 0, "dilation": 1}
    axes = tuple(
        _Axis(*(arguments.integer(f"{name}_{end}", one, least[name]) for name, one in zip(least, window[at::2])))
        for at, end in enumerate("hw")
    )
    layer = _Layer(
        axes,
        arguments.integer("group", groups, 1),
        arguments.integer("group_channels", group_channels, 1),
        arguments.real("offset_scale", scale),
        arguments.flag("remove_center", remove_center),
    )
    if not layer.taps:
        raise ValueError("remove_center would leave a 1 x 1 kernel with no tap")
    if input.ndim != 4 or input.shape[3] != groups * group_channels:
        expected = f"(batch, height, width, {groups * group_channels})"
        raise ValueError(f"input must have shape {expected}, got {tuple(input.shape)}")
    if any(length < 1 for length in layer.out_shape(input)[1:]):
        raise ValueError(f"input must be as large as the kernel once it is padded, got shape {tuple(input.shape)}")
    return layer


def _resting(layer: _Layer, size: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The (x, y) of each tap before it is moved, as (pixel, 1, tap, 2). The taps run with x outermost."""
    lines = []
    for axis, length in zip(layer.axes, size):
        centre = axis.dilation * (axis.taps - 1) // 2
        pixels, taps = (torch.arange(count, dtype=dtype, device=device) for count in (length, axis.taps))
        lines.append(
            (pixels * axis.stride + (centre - axis.pad))[:, None] + (taps * axis.dilation - centre) * layer.scale
        )
    y, x = torch.broadcast_tensors(lines[0][:, None, None, :], lines[1][None, :, :, None])
    found = torch.stack([x, y], -1).flatten(2, 3).flatten(0, 1)[:, None]
    rows, columns = (axis.taps for axis in layer.axes)
    centre = columns // 2 * rows + rows // 2
    return torch.cat([found[:, :, :centre], found[:, :, centre + 1 :]], 2) if layer.removes_centre else found


def _sampled(layer: _Layer, input: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """The offsets and the weights have an axis for the groups, after the result's pixels."""
    size, wide = layer.out_shape(input)[1:], torch.promote_types(input.dtype, torch.float32)
    resting = kept_beside(input, _resting, layer, size, wide)
    locations = torch.add(resting, offsets.flatten(1, 2).unflatten(-1, (layer.taps, 2)), alpha=layer.scale)
    value = input.flatten(1, 2).unflatten(-1, (layer.groups, layer.group_channels))
    out = attend(value, [input.shape[1:3]], locations, weights.flatten(1, 2), [layer.taps], in_pixels=True)
    return out.unflatten(1, size)


def _require_shape(name: str, tensor: Tensor, expected: tuple[Any, ...]) -> None:
    if tensor.shape != expected:
        raise ValueError(f"{name} must have shape {expected}, got {tuple(tensor.shape)}")


@traceable
def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    im2col_step: int = 256,
    remove_center: int = 0,
) -> Tensor:
    """As InternImage's `DCNv3Function.apply`. Every tensor is (batch, height, width, channels).

    `im2col_step` has no effect.
    """
    require_tensors(input=input, offset=offset, mask=mask)
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    layer = _layer(input, *window, group, group_channels, offset_scale, remove_center)
    _require_shape("offset", offset, (*layer.out_shape(input), layer.groups * layer.taps * 2))
    _require_shape("mask", mask, (*layer.out_shape(input), layer.groups * layer.taps))
    offsets, weights = (one.unflatten(-1, (layer.groups, one.shape[-1] // layer.groups)) for one in (offset, mask))
    return _sampled(layer, input, offsets, weights)


@traceable
def dcnv4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    im2col_step: int = 256,
    remove_center: int = 0,
) -> Tensor:
    """As `DCNv4Function.apply`. `offset_mask` holds each group's offsets and then its weights, and last any padding.

    `im2col_step` has no effect.
    """
    require_tensors(input=input, offset_mask=offset_mask)
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    layer = _layer(input, *window, group, group_channels, offset_scale, remove_center)
    used = layer.groups * layer.taps * 3
    channels = max(used, offset_mask.shape[-1]) if offset_mask.ndim else used
    _require_shape("offset_mask", offset_mask, (*layer.out_shape(input), channels))
    by_group = offset_mask[..., :used].unflatten(-1, (layer.groups, layer.taps * 3))
    return _sampled(layer, input, *by_group.split([2 * layer.taps, layer.taps], -1))
