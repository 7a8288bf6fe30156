"""ROIAlign and its gradient in NumPy. Sums are float64; coordinates are rounded as the operator rounds them."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..arrays import from_channels_first, to_channels_first

if TYPE_CHECKING:
    from .workload import RoiAlignWorkload

_MOST_LISTED = 1 << 16


class _Box(NamedTuple):
    number: int
    image: int
    level: int
    # The weight of each pixel in each sample, as [bin, sample, pixel].
    rows: np.ndarray
    columns: np.ndarray


def _weights(w: "RoiAlignWorkload", start: Any, bin_size: Any, axis: int, length: int) -> np.ndarray:
    count = w.samples[axis] or max(math.ceil(bin_size), 0)
    if count > _MOST_LISTED:
        raise ValueError(f"rois has a box with {count} samples along a bin, and the reference lists every one")
    bins, samples = np.arange(w.out_size[axis], dtype=w.real)[:, None], np.arange(count, dtype=w.real)
    at = (start + bins * bin_size + (samples + 0.5) * bin_size / max(count, 1)).astype(np.float64)[..., None]
    if w.border == "clamp":
        at = np.where((at >= -1) & (at <= length), at.clip(0, length - 1), np.inf)
    weights = np.maximum(1 - np.abs(at - np.arange(length)), 0)
    if w.weighted_corners:  # Each of a sample's two neighbours is then a sample of its own.
        sides = [weights * (np.arange(length) == np.floor(at) + side) for side in (0, 1)]
        return np.stack(sides, 2).reshape(len(weights), 2 * count, length)
    return weights


def _valid_boxes(w: "RoiAlignWorkload", rois: np.ndarray) -> Iterator[_Box]:
    for number, row in enumerate(rois.astype(w.real)):
        if not np.isfinite(row).all() or not 0 <= int(row[0]) < w.batch:
            continue
        low, high = row[[2, 1]], row[[4, 3]]
        level = int(np.searchsorted(w.level_areas, np.prod(high - low, dtype=np.float64), side="right"))
        start, end = (corner * w.scales[level] - w.offset for corner in (low, high))
        extent = end - start if w.least_extent is None else np.maximum(end - start, w.least_extent)
        bin_size = extent / np.array(w.out_size, w.real)
        if w.mode == "max" and w.adaptive and np.ceil(bin_size.clip(0)).prod(dtype=np.float64) >= 2**31 / w.terms**2:
            continue
        rows, columns = (_weights(w, start[axis], bin_size[axis], axis, w.sizes[level][axis]) for axis in (0, 1))
        yield _Box(number, int(row[0]), level, rows, columns)


def pool(w: "RoiAlignWorkload", inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    *maps, rois = inputs
    maps = [to_channels_first(w.layout, one) for one in maps]
    out = np.full((len(rois), w.channels, *w.out_size), np.nan)
    index = np.full(out.shape, -1)
    for number, image, level, rows, columns in _valid_boxes(w, rois):
        planes = maps[level][image]
        if not rows.size or not columns.size:
            out[number] = 0
        elif w.mode == "avg":
            out[number] = rows.mean(1) @ planes @ columns.mean(1).T
        else:
            # Without BLAS, whose order of summation varies by position and would break exact ties.
            values = np.einsum("cpiw,qjw->cpqij", np.einsum("pih,chw->cpiw", rows, planes), columns)
            values = values.reshape(*out.shape[1:], -1)
            out[number], index[number] = values.max(-1), values.argmax(-1)
    return [from_channels_first(w.layout, one) for one in ([out, index] if w.mode == "max" else [out])]


def scatter(w: "RoiAlignWorkload", inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    *pooled, rois = inputs
    grad, *index = (to_channels_first(w.layout, one) for one in pooled)
    maps = [np.zeros((w.batch, w.channels, *size)) for size in w.sizes]
    for number, image, level, rows, columns in _valid_boxes(w, rois):
        if not rows.size or not columns.size:
            continue
        if w.mode == "avg":
            maps[level][image] += rows.mean(1).T @ grad[number] @ columns.mean(1)
            continue
        winner = index[0][number].astype(np.int64)
        counts = (winner >= 0) & (winner < rows.shape[1] * columns.shape[1])
        row, column = np.divmod(winner * counts, columns.shape[1])
        p, q = np.indices(w.out_size)
        weighted = np.where(counts, grad[number], 0)[..., None] * rows[p, row]
        maps[level][image] += np.einsum("cpqh,cpqw->chw", weighted, columns[q, column], optimize=True)
    return [from_channels_first(w.layout, one) for one in maps]
