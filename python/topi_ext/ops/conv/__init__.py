"""Convolution in 1-D to 3-D: forward, backward-data and backward-weight."""

from . import strategy  # noqa: F401  Registers the implementations.
from .workload import ConvWorkload

__all__ = ["ConvWorkload"]
