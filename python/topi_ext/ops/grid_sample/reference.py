"""Grid sampling in NumPy, on whole arrays of samples, a corner at a time."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..arrays import from_channels_first, to_channels_first

if TYPE_CHECKING:
    from .workload import GridSampleWorkload

_FAR = 1e15  # Stands for an infinite position.
# Keys' cubic kernel with alpha -0.75: each tap's weight as a polynomial in the position's fraction.
_CUBIC = [
    np.polynomial.Polynomial(coefficients)
    for coefficients in ((0, -0.75, 1.5, -0.75), (1, 0, -2.25, 1.25), (0, 0.75, 1.5, -1.25), (0, 0, -0.75, 0.75))
]


class _Corner(NamedTuple):
    """Arrays of (image, sample)."""

    pixel: np.ndarray
    inside: np.ndarray
    weight: np.ndarray
    slopes: list[np.ndarray]  # By each of the grid's coordinates.


def _padded(w: "GridSampleWorkload", at: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The position within the image, and its derivative."""
    sign = np.ones_like(at)
    if w.padding_mode == "zeros":
        return at, sign
    if w.padding_mode == "reflection":
        low, high = (0, max(length - 1, 1)) if w.align_corners else (-0.5, length - 0.5)
        flips, rest = np.divmod(np.abs(at - low), high - low)
        sign, at = np.where(at < low, -1, 1) * (1 - flips % 2 * 2), np.where(flips % 2, high - rest, low + rest)
    return np.clip(at, 0, length - 1), np.where((at > 0) & (at < length - 1), sign, 0)


def _taps(w: "GridSampleWorkload", coordinate: np.ndarray, length: int) -> list[tuple[np.ndarray, ...]]:
    """Each tap's pixel, its weight, and the weight's derivative by the coordinate."""
    scale = (length - w.align_corners) / 2
    at = coordinate * scale + (length - 1) / 2
    at = at if w.padding_mode == "reflection" else np.clip(at, -_FAR, _FAR)
    if w.mode == "bicubic":
        low, fraction = np.divmod(at, 1)
        pixels = (_padded(w, low + step, length)[0] for step in range(-1, 3))
        return [(pixel, one(fraction), one.deriv()(fraction) * scale) for pixel, one in zip(pixels, _CUBIC)]
    at, sign = _padded(w, at, length)
    if w.drops_nan:
        at = np.where(np.isnan(at), -_FAR if w.padding_mode == "zeros" else 0, at)
    if w.mode == "nearest":
        return [(np.rint(at), at * 0 + 1, np.zeros_like(at))]
    (low, fraction), slope = np.divmod(at, 1), sign * scale + at * 0
    return [(low, 1 - fraction, -slope), (low + 1, fraction, slope)]


def _corners(w: "GridSampleWorkload", grid: np.ndarray) -> Iterator[_Corner]:
    coordinates = np.moveaxis(grid.astype(np.float64).reshape(w.batch, w.samples, len(w.size)), -1, 0)
    with np.errstate(invalid="ignore"):
        axes = [_taps(w, one, length) for one, length in zip(coordinates, w.size[::-1])]
    for taps in itertools.product(*axes):
        pixels, weights, slopes = zip(*taps)
        inside = np.all([(one >= 0) & (one < length) for one, length in zip(pixels, w.size[::-1])], 0)
        flat = np.ravel_multi_index([np.where(inside, one, 0).astype(np.int64) for one in pixels[::-1]], w.size)
        others = (np.prod([*weights[:axis], *weights[axis + 1 :]], 0) for axis in range(len(taps)))
        yield _Corner(flat, inside, np.prod(weights, 0), [slope * rest for slope, rest in zip(slopes, others)])


def _rows(layout: str, image: np.ndarray, pixels: int) -> np.ndarray:
    planes = to_channels_first(layout, image)
    return planes.reshape(*planes.shape[:2], pixels).swapaxes(1, 2)


def _image(layout: str, rows: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return from_channels_first(layout, rows.swapaxes(1, 2).reshape(len(rows), rows.shape[2], *size))


def _read(rows: np.ndarray, corner: _Corner) -> np.ndarray:
    return np.where(corner.inside[..., None], np.take_along_axis(rows, corner.pixel[..., None], 1), 0)


def forward(w: "GridSampleWorkload", data: np.ndarray, grid: np.ndarray) -> np.ndarray:
    rows, sums = _rows(w.layout, data, w.volume), np.zeros((w.batch, w.samples, w.channels))
    for corner in _corners(w, grid):
        sums += corner.weight[..., None] * _read(rows, corner)
    return _image(w.result_layout, sums, w.out_size)


def backward(w: "GridSampleWorkload", grad: np.ndarray, grid: np.ndarray) -> np.ndarray:
    grads, sums = _rows(w.result_layout, grad, w.samples), np.zeros((w.batch, w.volume, w.channels))
    is_finite = np.isfinite(grid.astype(np.float64)).all(-1).reshape(w.batch, w.samples)
    for corner in _corners(w, grid):
        kept = np.nonzero(corner.inside & is_finite)
        np.add.at(sums, (kept[0], corner.pixel[kept]), corner.weight[kept][:, None] * grads[kept])
    return _image(w.layout, sums, w.size)


def backward_grid(w: "GridSampleWorkload", grad: np.ndarray, data: np.ndarray, grid: np.ndarray) -> np.ndarray:
    grads, rows = _rows(w.result_layout, grad, w.samples), _rows(w.layout, data, w.volume)
    sums = np.zeros((w.batch, w.samples, len(w.size)))
    for corner in _corners(w, grid):
        sums += np.stack(corner.slopes, -1) * (grads * _read(rows, corner)).sum(-1, keepdims=True)
    return sums.reshape(grid.shape)
