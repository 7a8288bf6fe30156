"""Padding in NumPy: `np.pad` numbers the source of each position, and the gradient scatters to those."""

from typing import TYPE_CHECKING

import numpy as np

from ..arrays import from_channels_first, to_channels_first

if TYPE_CHECKING:
    from .workload import PadWorkload

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _sources(mode: str, length: int, sides: tuple[int, int]) -> np.ndarray:
    def crop(numbers: np.ndarray) -> np.ndarray:
        return numbers[max(-sides[0], 0) : len(numbers) - max(-sides[1], 0)]

    def extend(numbers: np.ndarray) -> np.ndarray:
        return np.pad(numbers, np.maximum(sides, 0), _NUMPY_MODES[mode])  # type: ignore[call-overload]

    return extend(crop(np.arange(length))) if mode == "circular" else crop(extend(np.arange(length)))


def forward(w: "PadWorkload", data: np.ndarray) -> np.ndarray:
    image = to_channels_first(w.layout, data)
    for axis, (length, sides) in enumerate(zip(w.size, w.padding), 2):
        image = image.take(_sources(w.mode, length, sides), axis)
    return from_channels_first(w.layout, image)


def backward(w: "PadWorkload", grad: np.ndarray) -> np.ndarray:
    image = to_channels_first(w.layout, grad)
    for axis, (length, sides) in enumerate(zip(w.size, w.padding), 2):
        slices = np.moveaxis(image, axis, 0)
        sums = np.zeros((length, *slices.shape[1:]))
        for source, values in zip(_sources(w.mode, length, sides), slices):
            sums[source] += values
        image = np.moveaxis(sums, 0, axis)
    return from_channels_first(w.layout, image)
