"""Deformable convolution in NumPy and float64, one tap at a time. Arrays lie as the workload's tensors do."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..arrays import from_channels_first, to_channels_first

if TYPE_CHECKING:
    from .workload import DeformWorkload


class _Neighbour(NamedTuple):
    """One of the pixels round each sample of a tap. Arrays are [image, offset group, output pixel, 1]."""

    source: tuple[Any, ...]  # Into [image, offset group, input pixel, channel].
    inside: np.ndarray
    weight: np.ndarray
    slopes: list[np.ndarray]

    def read(self, image: np.ndarray) -> np.ndarray:
        return np.where(self.inside, image[self.source], 0)


def forward(
    w: "DeformWorkload", data: np.ndarray, kernel: np.ndarray, *offset_and_mask: np.ndarray
) -> list[np.ndarray]:
    weights = _weights(w, kernel)
    out = sum(columns @ weights[..., tap].swapaxes(1, 2) for tap, columns in _columns(w, data, offset_and_mask))
    return [_joined(w, np.asarray(out), w.out_size)]


def backward_weight(
    w: "DeformWorkload", grad: np.ndarray, data: np.ndarray, *offset_and_mask: np.ndarray
) -> list[np.ndarray]:
    grad = _split(w, grad, w.groups).swapaxes(2, 3)
    weights = np.stack([(grad @ columns).sum(0) for _, columns in _columns(w, data, offset_and_mask)], -1)
    return [weights.reshape(w.filters, w.in_channels, *w.kernel).transpose(_kernel_axes(w))]


def backward_data(
    w: "DeformWorkload", grad: np.ndarray, data: np.ndarray, kernel: np.ndarray, *offset_and_mask: np.ndarray
) -> list[np.ndarray]:
    grad, image, weights = _split(w, grad, w.groups), _split(w, data, w.offset_groups), _weights(w, kernel)
    offset, mask = _split_offset_and_mask(w, offset_and_mask)
    image_grad, offset_grad, mask_grad = map(np.zeros_like, (image, offset, mask))
    rank = len(w.size)
    for tap in range(w.taps):
        column_grads, scale = _regrouped(grad @ weights[..., tap], w.offset_groups), mask[..., tap, None]
        for neighbour in _neighbours(w, offset, tap):
            added = np.where(neighbour.inside, column_grads * scale * neighbour.weight, 0)
            np.add.at(image_grad, neighbour.source, added)
            corner_sums = (column_grads * neighbour.read(image)).sum(-1, keepdims=True)
            mask_grad[..., tap, None] += corner_sums * neighbour.weight
            offset_grad[..., tap * rank : (tap + 1) * rank] += (
                corner_sums * scale * np.concatenate(neighbour.slopes, -1)
            )
    moved = [_joined(w, array, w.out_size) for array in (offset_grad, mask_grad)]
    return [_joined(w, image_grad, w.size), *moved[: len(offset_and_mask)]]


def _columns(
    w: "DeformWorkload", data: np.ndarray, offset_and_mask: tuple[np.ndarray, ...]
) -> Iterator[tuple[int, Any]]:
    image, (offset, mask) = _split(w, data, w.offset_groups), _split_offset_and_mask(w, offset_and_mask)
    for tap in range(w.taps):
        samples = sum(neighbour.weight * neighbour.read(image) for neighbour in _neighbours(w, offset, tap))
        yield tap, _regrouped(samples * mask[..., tap, None], w.groups)


def _neighbours(w: "DeformWorkload", offset: np.ndarray, tap: int) -> Iterator[_Neighbour]:
    rank, size = len(w.size), np.array(w.size)
    pixels = np.indices(w.out_size).reshape(rank, -1).T
    shift = np.array(np.unravel_index(tap, w.kernel)) * w.dilation - np.array(w.padding)[:, 0]
    position = np.clip(pixels * w.stride + shift + offset[..., tap * rank : (tap + 1) * rank], -2, size)
    below = np.floor(position)
    images, groups = np.arange(w.batch)[:, None, None], np.arange(w.offset_groups)[:, None]
    for sides in itertools.product((0, 1), repeat=rank):
        source = below + sides
        inside = ((source >= 0) & (source < size)).all(-1, keepdims=True)
        flat = np.ravel_multi_index(tuple(np.moveaxis(np.where(inside, source, 0).astype(int), -1, 0)), w.size)
        shares = np.where(sides, position - below, 1 - (position - below))
        signs = np.where(np.isnan(position), np.nan, np.where(sides, 1, -1))
        slopes = [np.where(np.arange(rank) == axis, signs, shares).prod(-1, keepdims=True) for axis in range(rank)]
        yield _Neighbour((images, groups, flat), inside, shares.prod(-1, keepdims=True), slopes)


def _split_offset_and_mask(
    w: "DeformWorkload", offset_and_mask: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, np.ndarray]:
    offset = _split(w, offset_and_mask[0], w.offset_groups)
    return offset, _split(w, offset_and_mask[1], w.offset_groups) if w.masked else np.ones_like(offset[..., : w.taps])


def _split(w: "DeformWorkload", image: np.ndarray, groups: int) -> np.ndarray:
    """[image, group, pixel, channel in the group]."""
    first = to_channels_first(w.layout, image)
    return first.reshape(w.batch, groups, first.shape[1] // groups, np.prod(first.shape[2:])).swapaxes(2, 3)


def _joined(w: "DeformWorkload", image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return from_channels_first(w.layout, image.swapaxes(2, 3).reshape(w.batch, image.shape[1] * image.shape[3], *size))


def _regrouped(image: np.ndarray, groups: int) -> np.ndarray:
    batch, old_groups, pixels, width = image.shape
    return image.swapaxes(2, 3).reshape(batch, groups, old_groups * width // groups, pixels).swapaxes(2, 3)


def _kernel_axes(w: "DeformWorkload") -> tuple[int, ...]:
    return w.kernel_order(0, 1, range(2, 2 + len(w.size)))


def _weights(w: "DeformWorkload", kernel: np.ndarray) -> np.ndarray:
    ordered = kernel.astype(np.float64).transpose(np.argsort(_kernel_axes(w)))
    return ordered.reshape(w.groups, w.out_channels, w.in_channels, w.taps)
