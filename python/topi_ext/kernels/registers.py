"""Keeps TVM from rewriting values and arrays that belong in registers."""

from .builder import Array, Expr, cast, let, local


def held(value: Expr) -> Expr:
    """A `let` that TVM cannot see through. It substitutes pure values, and nested ones then grow exponentially."""
    if isinstance(value, int | float):
        return value
    dtype = str(value.ty.dtype)
    cell = local("held", 1, "int32" if dtype == "bool" else dtype)
    cell[0] = value
    return cast(let(cell[0]), dtype)


def cleared(name: str, size: int, dtype: str) -> Array:
    """A local array of zeros."""
    array = local(name, size, dtype)
    array.clear()
    return array
