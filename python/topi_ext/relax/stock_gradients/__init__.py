"""Gradients of Relax's own ops that TVM lacks, or gives other values than PyTorch does."""

from . import elementwise, indexing, reductions  # noqa: F401  Each enters its rules.
from .rules import RULES, Rule

__all__ = ["RULES", "Rule"]
