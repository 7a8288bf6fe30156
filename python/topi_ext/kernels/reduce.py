"""Sums in a fixed order, so that every run gives the same bits."""

from collections.abc import Callable

from .builder import (
    Array,
    Expr,
    all_of,
    barrier,
    ceil_div,
    launch,
    let,
    local,
    select,
    serial,
    shared,
    shared_out,
    unravel,
    unrolled,
    when,
)

_LOADS_IN_FLIGHT = 8


def sum_parts(partial: Array, parts: int, out: Array, place: Callable[[Expr], Expr]) -> None:
    """A kernel that sets out[place(j)] to the sum over p of partial[p, j]."""
    length = partial.size // parts
    teams = min(32, ceil_div(parts, _LOADS_IN_FLIGHT))
    lanes = 8 if teams > 8 else 32 if teams > 1 else 128
    with launch(ceil_div(length, lanes), teams * lanes) as (block, thread):
        (sums,) = shared((teams * lanes, partial.dtype))
        total = local("total", 1, partial.dtype)
        team, lane = unravel(thread, [teams, lanes])
        column = let(block * lanes + lane)
        total[0] = 0
        for turn in serial(ceil_div(parts, teams * _LOADS_IN_FLIGHT)):
            for i in unrolled(_LOADS_IN_FLIGHT):
                part = (turn * _LOADS_IN_FLIGHT + i) * teams + team
                value = partial[partial.offset([part, column], [length, 1])]
                total[0] += select(all_of(part < parts, column < length), value, 0)
        sums[thread] = total[0]
        barrier()
        with when(all_of(thread < lanes, column < length)):
            for other in unrolled(teams - 1):
                total[0] += sums[(other + 1) * lanes + lane]
            out[place(column)] = total[0]


class ReplicaSum:
    """Adds up accumulators over the threads of a block that share a lane: thread = replica x lanes + lane.

    So that all threads help, each sum is left in `pieces` parts, for `sum_parts` to finish.
    """

    def __init__(self, values: int, lanes: int, replicas: int) -> None:
        self.values, self.lanes, self.replicas = values, lanes, replicas
        self.rounds = ceil_div(values, 32)
        self.per_round = ceil_div(values, self.rounds)
        self.pieces = max(1, min(8, replicas // self.per_round))
        self.pitch = lanes * replicas | 1  # Odd, against bank conflicts.
        self.shared_size = self.per_round * self.pitch

    def emit(
        self, accumulators: Array, staging: Array, thread: Expr, store: Callable[[Expr, Expr, Expr, Expr], None]
    ) -> None:
        """Calls store(piece, accumulator's index, lane, sum) once for each."""
        total = local("total", 1, accumulators.dtype)
        share = ceil_div(self.replicas, self.pieces)
        for first in range(0, self.values, self.per_round):
            count = min(self.per_round, self.values - first)
            if first:
                barrier()
            for i in unrolled(count):
                staging[i * self.pitch + thread] = accumulators[first + i]
            barrier()
            for item in shared_out(self.pieces * count * self.lanes, thread, self.lanes * self.replicas):
                piece, value, lane = unravel(item, [self.pieces, count, self.lanes])
                total[0] = 0
                for i in unrolled(share):
                    replica = piece * share + i
                    with when(self.replicas % self.pieces == 0 or replica < self.replicas):
                        total[0] += staging[value * self.pitch + replica * self.lanes + lane]
                store(piece, first + value, lane, total[0])
