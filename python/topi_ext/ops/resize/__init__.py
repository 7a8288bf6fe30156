"""Resize in 1-D to 3-D, and its exact transpose."""

from . import strategy  # noqa: F401  Registers the implementations.
from .workload import ResizeWorkload

__all__ = ["ResizeWorkload"]
