"""What the operators that sample at given positions share: the dtypes of those, and positions to test and time on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import arguments


def position_dtype(name: str, own: str | None, features: str) -> str:
    """Positions have the dtype of the features, or are float32 beside 16-bit ones."""
    allowed = [features, *["float32"] * (features in ("float16", "bfloat16"))]
    if own is not None and str(own) not in allowed:
        raise TypeError(f"{name} must be {' or '.join(allowed)} to go with {features} features, got {own}")
    return features if own is None else str(own)


def spread_of(layer: Mapping[str, Any]) -> float | None:
    """That of a workload file's layer, in pixels."""
    if layer["spread"] is None:
        return None
    if not 0 <= (spread := arguments.real("spread", layer["spread"])) <= 2**20:
        raise ValueError(f"spread must be from 0 to 2^20 pixels, got {spread}")
    return spread


def pixel_centres(size: Sequence[int]) -> np.ndarray:
    """The (x, y, ...) of each pixel, from 0 to 1."""
    axes = np.meshgrid(*((np.arange(length, dtype=np.float32) + 0.5) / length for length in size), indexing="ij")
    return np.stack(axes[::-1], -1)


def off_whole_pixels(pixels: np.ndarray) -> np.ndarray:
    """Nearby positions that keep clear of whole and half pixels, where gradients and nearest pixels jump."""
    return np.floor(pixels * 16) / 16 + 1 / 32
