"""Convolution in NumPy and float64, one tap at a time. Arrays lie as the workload's tensors do."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import from_channels_first, to_channels_first

if TYPE_CHECKING:
    from .workload import ConvWorkload


def forward(w: "ConvWorkload", data: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    padded, weights = _padded(w, data), _weights(w, kernel)
    out = np.zeros((w.batch, w.groups, w.out_channels, *w.out_size))
    for tap, window in _windows(w):
        out += np.einsum("ngi...,goi->ngo...", padded[window], weights[tap], optimize=True)
    return _ungrouped(w, out)


def backward_data(w: "ConvWorkload", grad: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    grad, weights = _grouped(w, grad, "grad"), _weights(w, kernel)
    padded = np.zeros((w.batch, w.groups, w.in_channels, *(n + sum(pair) for n, pair in zip(w.size, _padding(w)))))
    for tap, window in _windows(w):
        padded[window] += np.einsum("ngo...,goi->ngi...", grad, weights[tap], optimize=True)
    inside: Any = (..., *(slice(before, before + n) for n, (before, _) in zip(w.size, w.padding)))
    return _ungrouped(w, padded[inside])


def backward_weight(w: "ConvWorkload", grad: np.ndarray, data: np.ndarray) -> np.ndarray:
    grad, padded, pixels = _grouped(w, grad, "grad"), _padded(w, data), "dhw"[: len(w.size)]
    weights = np.zeros((w.groups, w.out_channels, w.in_channels, *w.kernel))
    for tap, window in _windows(w):
        weights[tap] = np.einsum(f"ngo{pixels},ngi{pixels}->goi", grad, padded[window], optimize=True)
    return weights.reshape(-1, w.in_channels, *w.kernel).transpose(_kernel_axes(w))


def bias_gradient(w: "ConvWorkload", grad: np.ndarray, data: np.ndarray) -> np.ndarray:
    image = _grouped(w, grad, "grad") if w.bias_gradient == "grad" else _grouped(w, data, "data")
    return image.sum((0, *range(3, image.ndim))).ravel()


def moments(w: "ConvWorkload", out: np.ndarray) -> list[np.ndarray]:
    """Of the result as it is stored."""
    image = _grouped(w, out.astype(w.dtype), "grad")
    return [one((0, *range(3, image.ndim))).ravel() for one in (image.mean, image.var)]


def _windows(w: "ConvWorkload") -> Iterator[tuple[Any, Any]]:
    """For each tap: its index in the weights, and the pixels of the padded input that it multiplies."""
    for tap in np.ndindex(w.kernel):
        axes = zip(tap, w.dilation, w.stride, w.out_size)
        window = [slice(k * gap, k * gap + (count - 1) * step + 1, step) for k, gap, step, count in axes]
        yield (..., *(-1 - k if w.flip else k for k in tap)), (..., *window)


def _kernel_axes(w: "ConvWorkload") -> tuple[int, ...]:
    return w.kernel_order(0, 1, range(2, 2 + len(w.size)))


def _weights(w: "ConvWorkload", kernel: np.ndarray) -> np.ndarray:
    ordered = kernel.astype(np.float64).transpose(np.argsort(_kernel_axes(w)))
    return ordered.reshape(w.groups, w.out_channels, w.in_channels, *w.kernel)


def _grouped(w: "ConvWorkload", image: np.ndarray, name: str) -> np.ndarray:
    first = to_channels_first(w.layout_of(name), image)
    return first.reshape(w.batch, w.groups, first.shape[1] // w.groups, *first.shape[2:])


def _ungrouped(w: "ConvWorkload", image: np.ndarray) -> np.ndarray:
    return from_channels_first(w.result_layout, image.reshape(w.batch, w.groups * image.shape[2], *image.shape[3:]))


def _padding(w: "ConvWorkload") -> list[tuple[int, int]]:
    """A transposed convolution's may be negative at the end, which only shortens the windows."""
    return [(before, max(after, 0)) for before, after in w.padding]


def _padded(w: "ConvWorkload", data: np.ndarray) -> np.ndarray:
    return np.pad(_grouped(w, data, "data"), [(0, 0)] * 3 + _padding(w))
