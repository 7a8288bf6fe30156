"""Reductions of floats whose result every thread gets, in a fixed order."""

import functools
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from .builder import Array, Expr, barrier, held, let, unrolled, when
from .warp import LANES

Combine = Callable[[Expr, Expr], Expr]


def across_lanes(value: Expr, lanes: int, combine: Combine = operator.add, step: int = 1) -> Expr:
    """Within each aligned run of `lanes` that lie `step` apart, both powers of two. The whole warp must take part."""
    value = let(value)
    for bit in range(lanes.bit_length() - 1):
        value = let(combine(value, _of_partner(value, step << bit)))
    return value


def _of_partner(value: Expr, distance: int) -> Expr:
    return let(tirx.call_extern(str(value.ty), "__shfl_xor_sync", tirx.const(2**LANES - 1, "uint32"), value, distance))


def dealt_sums(values: Sequence[Expr], place: Expr, lanes: int, step: int = 1) -> list[Expr]:
    """Sums each value over lanes as `across_lanes` does, but the lane at `place` gets only that share of the sums.

    Each exchange halves what a lane holds, so there are fewer shuffles than values.
    """
    sums = list(values)
    while (lanes := lanes // 2) > 0:
        is_upper, half = held(place & lanes) > 0, len(sums) // 2
        pairs = [(tirx.Select(is_upper, b, a), tirx.Select(is_upper, a, b)) for a, b in zip(sums[:half], sums[half:])]
        sums = [held(kept + _of_partner(given, lanes * step)) for kept, given in pairs]
    return sums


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
