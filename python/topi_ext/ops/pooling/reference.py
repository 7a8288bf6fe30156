"""Pooling in NumPy, one place of the window at a time. The gradient is a scatter."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import from_channels_first, to_channels_first

if TYPE_CHECKING:
    from .workload import PoolWorkload


def _places(w: "PoolWorkload") -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """For each place, and every window: its pixel's number, and whether that lies in the image, short of the
    padding's end, and past the leading padding."""
    windows = np.indices(w.out_size).reshape(len(w.size), -1).T
    (before, after), size = np.array(w.padding).T, np.array(w.size)
    steps = np.cumprod([1, *size[:0:-1]])[::-1]
    for taps in np.ndindex(*w.kernel):
        pixels = windows * w.stride + np.multiply(taps, w.dilation) - before
        has_begun = ((pixels >= 0) | (np.add(taps, 1) == w.kernel)).all(1)
        yield pixels @ steps, ((pixels >= 0) & (pixels < size)).all(1), (pixels < size + after).all(1), has_begun


def _divisors(w: "PoolWorkload") -> np.ndarray | int:
    counted = (padded if w.counts_padding else inside for _, inside, padded, _ in _places(w))
    return w.divisor or np.maximum(sum(counted), 1)


def _planes(w: "PoolWorkload", image: np.ndarray) -> np.ndarray:
    planes = to_channels_first(w.layout, image)
    return planes.reshape(w.batch * w.channels, math.prod(planes.shape[2:]))


def _image(w: "PoolWorkload", planes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return from_channels_first(w.layout, planes.reshape(w.batch, w.channels, *size))


def pool(w: "PoolWorkload", data: np.ndarray) -> list[np.ndarray]:
    planes = _planes(w, data)
    if w.mode == "avg":
        terms = (np.where(inside, planes.take(number, 1, mode="clip"), 0) for number, inside, *_ in _places(w))
        return [_image(w, np.divide(sum(terms), _divisors(w)), w.out_size)]
    best = np.full((len(planes), math.prod(w.out_size)), -np.inf)
    index, is_named = np.zeros_like(best), np.zeros(best.shape[1], bool)
    for place, (number, inside, _, has_begun) in enumerate(_places(w)):
        values = planes.take(number, 1, mode="clip")
        wins = inside & ((values > best) | np.isnan(values))
        best = np.where(wins, values, best)
        index = np.where(wins | (has_begun & ~is_named), place if w.index == "place" else number, index)
        is_named |= has_begun
    return [_image(w, planes, w.out_size) for planes in (best, index)[: len(w.outputs)]]


def scatter(w: "PoolWorkload", grad: np.ndarray, index: np.ndarray | None = None) -> list[np.ndarray]:
    shares, sums = _planes(w, grad), np.zeros((w.batch * w.channels, math.prod(w.size)))
    shares, winners = (shares / _divisors(w), None) if index is None else (shares, _planes(w, index))
    for place, (number, inside, *_) in enumerate(_places(w)):
        terms = shares if winners is None else np.where(winners == (place if w.index == "place" else number), shares, 0)
        sums[:, number[inside]] += terms[:, inside]
    return [_image(w, sums, w.size)]
