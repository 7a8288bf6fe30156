"""Resize in NumPy: float64 sums along each axis in turn, one output pixel at a time."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ...runtime.workload import CHANNELS_FIRST
from ..operator import FORWARD

if TYPE_CHECKING:
    from .workload import ResizeWorkload


def resize(w: "ResizeWorkload", image: np.ndarray) -> np.ndarray:
    """Labels keep their dtype, since float64 cannot hold them all."""
    image, first_axis = image if w.has_labels else image.astype(np.float64), 2 if w.layout == CHANNELS_FIRST else 1
    for axis, (n, m) in enumerate(zip(w.size, w.out_size)):
        source = np.moveaxis(image, first_axis + axis, 0)
        result = np.zeros((m if w.direction == FORWARD else n, *source.shape[1:]), image.dtype)
        for out in range(m):
            taps = _taps(w, axis, out)
            for pixel, weight in taps:
                to, read = (out, pixel) if w.direction == FORWARD else (pixel, out)
                result[to] += source[read] if w.has_labels else weight * source[read]
            if not taps and w.direction == FORWARD:
                result[out] = w.extrapolation_value
        image = np.moveaxis(result, 0, first_axis + axis)
    return image


def _taps(w: "ResizeWorkload", axis: int, out: int) -> list[tuple[int, float]]:
    n, m = w.size[axis], w.out_size[axis]
    if w.method == "area":
        pixels = range(out * n // m, -(-(out + 1) * n // m))
        return [(pixel, 1 / len(pixels)) for pixel in pixels]
    by_division = w.onnx_rules or w.coordinates in ("half_pixel_symmetric", "tf_crop_and_resize")
    step, x = (_onnx_coordinate if by_division else _coordinate)(w, axis, out)
    if w.roi and not -1e-12 * n <= x <= n - 1 + 1e-12 * n:
        return []
    if w.method == "nearest":
        return [(min(max(_nearest(w.rounding, x, 0 if w.onnx_rules else 1e-5), 0), n - 1), 1.0)]
    stretch = max(step, 1.0) if w.antialias else 1.0
    reach = stretch * {"linear": 1, "cubic": 2, "lanczos": 3}[w.method]
    around = range(math.floor(float(x) - reach), math.ceil(float(x) + reach) + 1)
    taps = [(pixel, weight) for pixel in around if (weight := _kernel(w, abs(pixel - float(x)) / stretch))]
    if w.cubic_exclude or (w.antialias and not w.onnx_rules):
        taps = [(pixel, weight) for pixel, weight in taps if 0 <= pixel < n]
    total = sum(weight for _, weight in taps) or 1.0
    return [(min(max(pixel, 0), n - 1), weight / total) for pixel, weight in taps]


def _coordinate(w: "ResizeWorkload", axis: int, out: int) -> tuple[float, np.floating]:
    """The step, and where the output lies in the input. For nearest or a short axis, float32 rounds it."""
    n, m = w.size[axis], w.out_size[axis]
    real = np.float64 if (w.dtype == "float64" or max(n, m) > 1024) and w.method != "nearest" else np.float32
    step = w.steps[axis] if w.steps else n / m
    if w.coordinates == "align_corners":
        step = (n - 1) / (m - 1) if m > 1 else float(n == 1)
    if w.coordinates in ("asymmetric", "align_corners") and not w.antialias:
        return step, real(out) * real(step)
    if w.coordinates == "pytorch_half_pixel" and m == 1:
        return step, real(0)
    centre = (real(out) + real(0.5)) * real(step)
    return step, centre if w.coordinates == "tf_half_pixel_for_nn" else centre - real(0.5)


def _onnx_coordinate(w: "ResizeWorkload", axis: int, out: int) -> tuple[float, np.floating]:
    n, m = w.size[axis], w.out_size[axis]
    factor = 1 / w.steps[axis] if w.steps and abs(w.steps[axis] * m / n - 1) > 1e-15 else m / n
    start, end = w.roi[axis :: len(w.size)] if w.roi else (0, 1)
    across = (end * (n - 1) - start * (n - 1)) * out / max(m - 1, 1)
    x = {
        "half_pixel": (out + 0.5) / factor - 0.5,
        "half_pixel_symmetric": (out + 0.5) / factor + (n - m / factor) / 2 - 0.5,
        "pytorch_half_pixel": (out + 0.5) / factor - 0.5 if m > 1 else 0,
        "tf_half_pixel_for_nn": (out + 0.5) / factor if factor != 1 else out,
        "asymmetric": out / factor,
        "align_corners": across,
        "tf_crop_and_resize": start * (n - 1) + across if m > 1 else (start + end) * (n - 1) / 2,
    }[w.coordinates]
    return 1 / factor, np.float64(x)


def _nearest(rounding: str, x: np.floating, nudge: float) -> int:
    match rounding:
        case "truncate":
            return math.floor(x)
        case "floor":
            return math.floor(x + np.float32(nudge))
        case "ceil":
            return math.ceil(x - np.float32(nudge))
        case "round_prefer_floor":
            return math.ceil(x - np.float32(0.5))
        case "round_prefer_ceil":
            return math.floor(x + np.float32(0.5))
    return round(float(x))


def _kernel(w: "ResizeWorkload", x: float) -> float:
    if w.method == "linear":
        return max(1 - x, 0.0)
    if w.method == "lanczos":
        return float(np.sinc(x) * np.sinc(x / 3)) if x < 3 and x % 1 else float(x == 0)
    a = w.cubic_alpha
    if x < 1:
        return (a + 2) * x**3 - (a + 3) * x**2 + 1
    return a * (x - 1) * (x - 2) ** 2 if x < 2 else 0.0
