"""Reductions of floats whose result every thread gets, in a fixed order."""

import functools
import operator
from collections.abc import Callable

from tvm import tirx

from .builder import Array, Expr, barrier, let, unrolled, when
from .warp import LANES

Combine = Callable[[Expr, Expr], Expr]


def across_lanes(value: Expr, lanes: int, combine: Combine = operator.add, step: int = 1) -> Expr:
    """Within each aligned run of `lanes` that lie `step` apart, both powers of two. The whole warp must take part."""
    value = let(value)
    for bit in range(lanes.bit_length() - 1):
        other = let(
            tirx.call_extern(str(value.ty), "__shfl_xor_sync", tirx.const(2**LANES - 1, "uint32"), value, step << bit)
        )
        value = let(combine(value, other))
    return value


def across_block(values: Array, stage: Array, thread: Expr, threads: int, combine: Combine = operator.add) -> None:
    """Reduces each of `values` in place. `stage` is shared memory with room for every warp's."""
    warps = threads // LANES
    for i in unrolled(values.size):
        reduced = across_lanes(values[i], LANES, combine)
        with when(thread % LANES < 1):
            stage[i * warps + thread // LANES] = reduced
    barrier()
    for i in unrolled(values.size):
        values[i] = functools.reduce(combine, (stage[i * warps + other] for other in range(warps)))
    barrier()
