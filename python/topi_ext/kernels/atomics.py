"""Atomic additions to global memory."""

from tvm.target import Target
from tvm.tirx.script import builder as T

from ..runtime.target import capability
from .builder import Array, Expr, ceil_div, launch, let, local, ptx, when
from .memory import move, vector_width

FLOATS_AT_ONCE = 4


def add_floats(to: Array, index: Expr, values: list[Expr], target: Target) -> None:
    """Adds `FLOATS_AT_ONCE` float32 values at an aligned index: in one instruction, from Hopper on."""
    if capability(target) >= 90:
        ptx(f"red.global.add.v{FLOATS_AT_ONCE}.f32", to.at(index), *values)
    else:
        for position, value in enumerate(values):
            ptx("red.global.add.f32", to.at(index + position), value)


def take(counter: Array, index: Expr, count: Expr = 1) -> Expr:
    """Adds to an integer, and gives its value before."""
    return let(T.cuda.atomic_add(counter.at(index), count))


def clear(sums: Array) -> None:
    """A kernel that zeroes an array of whole 16-byte vectors."""
    width = vector_width(sums.dtype, 0)
    with launch(ceil_div(sums.size // width, 256), 256) as (block, thread):
        zeros = local("zeros", width, sums.dtype)
        zeros.clear()
        with when(block * 256 + thread < sums.size // width):
            move(sums, (block * 256 + thread) * width, zeros, 0, width)
