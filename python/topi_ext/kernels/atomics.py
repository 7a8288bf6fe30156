"""Atomic additions to global memory."""

from tvm import tirx
from tvm.target import Target
from tvm.tirx.script import builder as T

from ..runtime.target import capability
from .builder import Array, Expr, ceil_div, held, helper, launch, let, local, ptx, when
from .memory import move, store, vector_width

FLOATS_AT_ONCE = 4


def add_floats(to: Array, index: Expr, values: list[Expr], target: Target) -> None:
    """Adds 1, 2 or `FLOATS_AT_ONCE` float32 values at an aligned index: in one instruction, from Hopper on."""
    if capability(target) >= 90 and len(values) > 1:
        ptx(f"red.global.add.v{len(values)}.f32", to.at(index), *values)
    else:
        for position, value in enumerate(values):
            ptx("red.global.add.f32", to.at(index + position), value)


def take(counter: Array, index: Expr, count: Expr = 1) -> Expr:
    """Adds to a number, and gives its value before."""
    return let(T.cuda.atomic_add(counter.at(index), count))


def raise_to(largest: Array, index: Expr, value: Expr) -> None:
    """Makes an int64 at least `value`."""
    code = "__forceinline__ __device__ void raise_to(void* to, long long value) { atomicMax((long long*)to, value); }"
    helper("raise_to", code, largest.at(index), value)


def raise_word(largest: Array, index: Expr, value: Expr) -> None:
    """The same for a uint32, in global or shared memory."""
    held(tirx.call_extern("uint32", "atomicMax", largest.at(index), value))


def clear(sums: Array) -> None:
    """A kernel that zeroes an array of whole 16-byte vectors."""
    width = vector_width(sums.dtype, 0)
    with launch(ceil_div(sums.size // width, 256), 256) as (block, thread):
        zeros = local("zeros", width, sums.dtype)
        zeros.clear()
        with when(block * 256 + thread < sums.size // width):
            move(sums, (block * 256 + thread) * width, zeros, 0, width)


def clear_elements(sums: Array, rows: Expr, width: int) -> None:
    """As `clear`, for an array of any number of rows of `width` elements."""
    vector = vector_width(sums.dtype, 0)
    with launch(ceil_div(rows * width, 256 * vector), 256) as (block, thread):
        zeros, first = local("zeros", vector, sums.dtype), held(sums.offset([block, thread], [256 * vector, vector]))
        zeros.clear()
        with when(first + vector <= sums.size):
            store(sums, first, zeros, 0, vector)
        with when(first + vector > sums.size):
            for i in range(vector - 1):
                with when(first + i < sums.size):
                    sums[first + i] = 0
