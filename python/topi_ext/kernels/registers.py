"""Keeps TVM from rewriting values and arrays that belong in registers."""

from .builder import Array, Expr, let, local


def held(index: Expr) -> Expr:
    """An int32 that TVM cannot see into. It inlines a plain `let`, and a chain of those takes it seconds."""
    if isinstance(index, int):
        return index
    register = local("held", 1, "int32")
    register[0] = index
    return let(register[0])


def cleared(name: str, size: int, dtype: str) -> Array:
    """A local array of zeros. Without them, TVM trims the elements that are reached only through an address."""
    array = local(name, size, dtype)
    array.clear()
    return array
