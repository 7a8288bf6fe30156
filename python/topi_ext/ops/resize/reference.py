"""Resize in NumPy: float64 sums along each axis in turn, one output pixel at a time."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import from_channels_first, to_channels_first

if TYPE_CHECKING:
    from .workload import ResizeWorkload


def resize(w: "ResizeWorkload", image: np.ndarray) -> np.ndarray:
    image = to_channels_first(w.layout, image)
    for axis, (n, m) in enumerate(zip(w.size, w.out_size)):
        source = np.moveaxis(image, axis + 2, 0)
        result = np.zeros((m if w.direction == "forward" else n, *source.shape[1:]))
        for out in range(m):
            for pixel, weight in _taps(w, axis, out):
                to, read = (out, pixel) if w.direction == "forward" else (pixel, out)
                result[to] += weight * source[read]
        image = np.moveaxis(result, 0, axis + 2)
    return from_channels_first(w.layout, image)


def _taps(w: "ResizeWorkload", axis: int, out: int) -> list[tuple[int, float]]:
    n, m = w.size[axis], w.out_size[axis]
    if w.method == "area":
        pixels = range(out * n // m, -(-(out + 1) * n // m))
        return [(pixel, 1 / len(pixels)) for pixel in pixels]
    step, x = _coordinate(w, axis, out)
    if w.method == "nearest":
        return [(min(max(_nearest(w.rounding, x), 0), n - 1), 1.0)]
    stretch = max(step, 1.0) if w.antialias else 1.0
    reach = stretch * (2 if w.method == "cubic" else 1)
    around = range(math.floor(float(x) - reach), math.ceil(float(x) + reach) + 1)
    taps = [(pixel, weight) for pixel in around if (weight := _kernel(w, abs(pixel - float(x)) / stretch))]
    if not (w.antialias or w.cubic_exclude):
        return [(min(max(pixel, 0), n - 1), weight) for pixel, weight in taps]
    inside = [(pixel, weight) for pixel, weight in taps if 0 <= pixel < n]
    total = sum(weight for _, weight in inside) or 1.0
    return [(pixel, weight / total) for pixel, weight in inside]


def _coordinate(w: "ResizeWorkload", axis: int, out: int) -> tuple[float, np.floating]:
    """The step, and where the output lies in the input. Its float32 rounding is part of the operator."""
    n, m = w.size[axis], w.out_size[axis]
    real = np.float64 if w.dtype == "float64" and w.method != "nearest" else np.float32
    step = w.steps[axis] if w.steps else n / m
    if w.coordinates == "align_corners":
        step = (n - 1) / (m - 1) if m > 1 else float(n == 1)
    if w.coordinates in ("asymmetric", "align_corners") and not w.antialias:
        return step, real(out) * real(step)
    if w.coordinates == "pytorch_half_pixel" and m == 1:
        return step, real(0)
    centre = (real(out) + real(0.5)) * real(step)
    return step, centre if w.coordinates == "tf_half_pixel_for_nn" else centre - real(0.5)


def _nearest(rounding: str, x: np.floating) -> int:
    match rounding:
        case "truncate":
            return math.floor(x)
        case "floor":
            return math.floor(x + np.float32(1e-5))
        case "ceil":
            return math.ceil(x - np.float32(1e-5))
        case "round_prefer_floor":
            return math.ceil(x - np.float32(0.5))
        case "round_prefer_ceil":
            return math.floor(x + np.float32(0.5))
    return round(float(x))


def _kernel(w: "ResizeWorkload", x: float) -> float:
    if w.method == "linear":
        return max(1 - x, 0.0)
    a = w.cubic_alpha
    if x < 1:
        return (a + 2) * x**3 - (a + 3) * x**2 + 1
    return a * (x - 1) * (x - 2) ** 2 if x < 2 else 0.0
