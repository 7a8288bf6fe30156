"""ROIAlign over one map or a feature pyramid, and its gradient."""

from . import strategy  # noqa: F401  Registers the implementations.
from .workload import RoiAlignWorkload

__all__ = ["RoiAlignWorkload"]
