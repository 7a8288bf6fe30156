"""Multi-scale deformable attention in NumPy, on whole arrays of points, a level and a corner at a time."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from .workload import AttentionWorkload


class _Corner(NamedTuple):
    """Arrays of (image, query, head, point), for the `points` of one level. Outside it, the tents are zero."""

    points: slice
    source: tuple[np.ndarray, ...]  # Into the value.
    tents: list[np.ndarray]  # The factors of its weight, for x and then y.
    slopes: list[np.ndarray]  # Their derivatives by the location.


def _along(w: "AttentionWorkload", location: np.ndarray, length: int, side: int) -> tuple[np.ndarray, ...]:
    at, scale = (np.where(location == -1, -2, location), 1) if w.in_pixels else (location * length - 0.5, length)
    at = np.clip(at, -3, length + 2)
    pixel = np.floor(at) + side
    is_inside = (pixel >= 0) & (pixel < length)
    tent, slope = (1 - np.abs(at - pixel)) * is_inside, (2 * side - 1) * scale * is_inside + at * 0
    return np.where(is_inside, pixel, 0).astype(np.int64), tent, slope


def _corners(w: "AttentionWorkload", shapes: np.ndarray, locations: np.ndarray) -> Iterator[_Corner]:
    locations = locations.astype(np.float64).reshape(w.batch, w.queries, w.heads, w.all_points, 2)
    images, heads = np.arange(w.batch)[:, None, None, None], np.arange(w.heads)[:, None]
    first_pixel, points = 0, slice(0, 0)
    for (height, width), count in zip(shapes.tolist(), w.points):
        points = slice(points.stop, points.stop + count)
        for sides in itertools.product((0, 1), repeat=2):
            axes = (_along(w, locations[..., points, at], (width, height)[at], sides[at]) for at in range(2))
            (x, y), tents, slopes = zip(*axes)
            yield _Corner(points, (images, first_pixel + y * width + x, heads), list(tents), list(slopes))
        first_pixel += height * width


def _by_point(w: "AttentionWorkload", weights: np.ndarray) -> np.ndarray:
    return weights.astype(np.float64).reshape(w.batch, w.queries, w.heads, w.all_points)


def forward(
    w: "AttentionWorkload", value: np.ndarray, shapes: np.ndarray, locations: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    sums, value = np.zeros((w.batch, w.queries, w.heads, w.channels)), value.astype(np.float64)
    for points, index, (x, y), _ in _corners(w, shapes, locations):
        sums += np.einsum("nqhp,nqhpc->nqhc", x * y * _by_point(w, weights)[..., points], value[index])
    return [sums.reshape(w.outputs[0].shape)]


def backward(w: "AttentionWorkload", *inputs: np.ndarray) -> list[np.ndarray]:
    grad, value, shapes, locations, weights = inputs
    grad = grad.astype(np.float64).reshape(w.batch, w.queries, w.heads, w.channels)
    value, weights = value.astype(np.float64), _by_point(w, weights)
    to_value, to_locations, to_weights = np.zeros(value.shape), np.zeros((*weights.shape, 2)), np.zeros(weights.shape)
    for points, index, (x, y), (slope_x, slope_y) in _corners(w, shapes, locations):
        own, products = weights[..., points], np.einsum("nqhc,nqhpc->nqhp", grad, value[index])
        np.add.at(to_value, index, (np.nan_to_num(x * y) * own)[..., None] * grad[:, :, :, None])
        to_locations[..., points, :] += np.stack([slope_x * y, x * slope_y], -1) * (own * products)[..., None]
        to_weights[..., points] += x * y * products
    return [one.reshape(spec.shape) for one, spec in zip((to_value, to_locations, to_weights), w.outputs)]
