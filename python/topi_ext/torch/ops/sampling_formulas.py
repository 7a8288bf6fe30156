"""Sampling at points by PyTorch's plainest operators. They are slow, and have derivatives of every order."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.grid_sample.geometry import BICUBIC, BILINEAR, CUBIC_ALPHA, REFLECTION, ZEROS
from ..pull_back import pull_back

Tap = tuple[Tensor, Tensor]  # A whole position along one axis, and its weight.
_FAR = 2.0**31  # Outside any image.


def gradients(function: Callable[..., Tensor], grad: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Those of the function's arguments, which it gets in at least float32."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    return pull_back(lambda *given: [function(*(one.to(wide) for one in given))], tensors, [grad.to(wide)])


def linear_taps(at: Tensor) -> list[Tap]:
    at = at.clamp(-_FAR, _FAR)
    low = at.detach().floor()
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def weighted_sum(read: Callable[[Tensor], Tensor], axes: Sequence[Sequence[Tap]], size: Sequence[Any]) -> Tensor:
    """`read` gives the channels, on a last axis, of pixels of the flat image. Outside it they are zero."""
    terms = []
    for taps in itertools.product(*axes):
        pixel: Any = 0
        inside: Any = True
        for (at, _), length in zip(taps, size):
            is_within = (at >= 0) & (at < length)
            pixel, inside = pixel * length + torch.where(is_within, at, 0).long(), inside & is_within
        weight: Any = math.prod(weight for _, weight in taps)
        terms.append(torch.where(inside[..., None], read(pixel), 0) * weight[..., None])
    return functools.reduce(torch.add, terms)


def at_grid(input: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    (batch, channels, *size), rows = input.shape, input.flatten(2).transpose(1, 2)
    coordinates = reversed(grid.flatten(1, -2).unbind(-1))
    axes = [_grid_taps(one, length, mode, padding, align_corners) for one, length in zip(coordinates, size)]
    sums = weighted_sum(lambda pixel: rows.gather(1, pixel[..., None].expand(-1, -1, channels)), axes, size)
    return sums.transpose(1, 2).reshape(batch, channels, *grid.shape[1:-1])


def _grid_taps(coordinate: Tensor, length: int, mode: str, padding: str, align_corners: bool) -> list[Tap]:
    def padded(at: Tensor) -> Tensor:
        if padding == ZEROS:
            return at
        if padding == REFLECTION:
            edge, span = (0.0, max(length - 1, 1)) if align_corners else (-0.5, length)
            at = edge + span - ((at - edge).remainder(2 * span) - span).abs()
        return torch.where((at > 0) & (at < length - 1), at, at.detach().clamp(0, length - 1))

    at = (coordinate + 1) * ((length - align_corners) / 2) - (0 if align_corners else 0.5)
    if mode == BILINEAR:
        return linear_taps(padded(at))
    if mode != BICUBIC:
        return [(padded(at).detach().round(), 1 + 0 * at.clamp(-1, 1))]
    ((low, _), (_, fraction)), a = linear_taps(at), CUBIC_ALPHA
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (fraction, 1 - fraction)]
    far = [a * (((d - 5) * d + 8) * d - 4) for d in (1 + fraction, 2 - fraction)]
    return [(padded(low + step), weight) for step, weight in enumerate((far[0], *near, far[1]), -1)]


def filtered_at_offsets(
    geometry: Sequence[Sequence[int]], input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None = None
) -> Tensor:
    """`geometry` has each axis's stride, padding at its start, and dilation."""
    (batch, channels, *size), (filters, group_channels, *window) = input.shape, weight.shape
    out_size, taps, groups = offset.shape[2:], math.prod(window), channels // group_channels
    offset_groups = offset.shape[1] // (taps * len(size))
    counts = torch.meshgrid([torch.arange(n, device=input.device) for n in (*window, *out_size)], indexing="ij")
    moves = offset.unflatten(1, (offset_groups, *window, len(size))).unbind(2 + len(size))
    axes = [
        linear_taps((move + (pixel * stride - padding + tap * dilation)).flatten(2))
        for move, tap, pixel, (stride, padding, dilation) in zip(moves, counts, counts[len(size) :], geometry)
    ]
    rows = input.flatten(2).unflatten(1, (offset_groups, -1)).transpose(2, 3)
    samples = weighted_sum(lambda pixel: rows.gather(2, pixel[..., None].expand(-1, -1, -1, rows.shape[3])), axes, size)
    if mask is not None:
        samples = samples * mask.reshape(*samples.shape[:3], 1)
    columns = samples.transpose(2, 3).reshape(batch, groups, group_channels * taps, math.prod(out_size))
    return (weight.reshape(groups, filters // groups, -1) @ columns).reshape(batch, filters, *out_size)
