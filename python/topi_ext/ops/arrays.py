"""Layout changes for the NumPy references."""

import numpy as np

from ..runtime.workload import CHANNELS_FIRST


def to_channels_first(layout: str, image: np.ndarray) -> np.ndarray:
    """Also widens to float64."""
    return (image if layout == CHANNELS_FIRST else np.moveaxis(image, -1, 1)).astype(np.float64)


def from_channels_first(layout: str, image: np.ndarray) -> np.ndarray:
    return image if layout == CHANNELS_FIRST else np.moveaxis(image, 1, -1)
