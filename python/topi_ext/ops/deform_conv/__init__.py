"""Deformable convolution in 2-D and 3-D: forward, backward-data and backward-weight."""

from . import strategy  # noqa: F401  Registers the implementations.
from .workload import DeformWorkload

__all__ = ["DeformWorkload"]
