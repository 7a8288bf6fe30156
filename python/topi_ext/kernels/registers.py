"""Keeps TVM from rewriting values and arrays that belong in registers."""

from .builder import Array, held, local

__all__ = ["cleared", "held"]


def cleared(name: str, size: int, dtype: str) -> Array:
    """A local array of zeros."""
    array = local(name, size, dtype)
    array.clear()
    return array
