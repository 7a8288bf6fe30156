"""Sampling at points by PyTorch's plainest operators. They are slow, and have derivatives of every order."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.grid_sample.geometry import BICUBIC, BILINEAR, CUBIC_ALPHA, REFLECTION, ZEROS

Tap = tuple[Tensor, Tensor]  # A whole position along one axis, and its weight.
_FAR = 2.0**31  # Outside any image.


def gradients(function: Callable[..., Tensor], grad: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Those of the function's arguments, which it gets in at least float32."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    _, pull_back, *_ = torch.func.vjp(lambda *given: function(*(one.to(wide) for one in given)), *tensors)
    return list(pull_back(grad.to(wide)))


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
