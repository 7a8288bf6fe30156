"""Sums over a whole grid in a fixed order, so that every run gives the same bits."""

import math
from collections.abc import Callable
from typing import Protocol

from ..runtime.lengths import typical
from ..runtime.workload import TensorSpec
from .builder import (
    Array,
    Expr,
    all_of,
    any_of,
    barrier,
    ceil_div,
    held,
    launch,
    let,
    local,
    maximum,
    minimum,
    select,
    serial,
    shared,
    unravel,
    unrolled,
    when,
)

_LOADS_IN_FLIGHT = 8


class Stores(Protocol):
    """An array, or anything else that takes a value for an index."""

    def __setitem__(self, index: Expr, value: Expr) -> None: ...


class Joined:
    """Two arrays, to store into as if the second followed the first."""

    def __init__(self, first: Array, second: Array) -> None:
        self._first, self._second = first, second

    def __setitem__(self, index: Expr, value: Expr) -> None:
        index = held(index)
        with when(index < self._first.size):
            self._first[index] = value
        with when(index >= self._first.size):
            self._second[index - self._first.size] = value


def sum_parts(
    partial: Array, parts: Expr, out: Stores, place: Callable[[Expr], tuple[Expr, Expr]], length: Expr = None
) -> None:
    """A kernel that sums partial[p, j] over p. `place(j)` says whether the sum is wanted, and where in `out`.

    Give the `length` of a part if `parts` is a run-time value.
    """
    length = partial.size // parts if length is None else length
    teams = min(32, ceil_div(typical(parts), _LOADS_IN_FLIGHT))
    lanes = 8 if teams > 8 else 32 if teams > 1 else 128
    with launch(ceil_div(length, lanes), teams * lanes) as (block, thread):
        (sums,) = shared((teams * lanes, partial.dtype))
        total = local("total", 1, partial.dtype)
        team, lane = unravel(thread, [teams, lanes])
        column = let(block * lanes + lane)
        wanted, index = place(column)
        wanted = let(all_of(column < length, wanted))
        total[0] = 0
        for turn in serial(ceil_div(parts, teams * _LOADS_IN_FLIGHT)):
            for i in unrolled(_LOADS_IN_FLIGHT):
                part = (turn * _LOADS_IN_FLIGHT + i) * teams + team
                value = partial[partial.offset([part, column], [length, 1])]
                total[0] += select(all_of(part < parts, wanted), value, 0)
        sums[thread] = total[0]
        barrier()
        with when(all_of(thread < lanes, wanted)):
            for other in unrolled(teams - 1):
                total[0] += sums[(other + 1) * lanes + lane]
            out[index] = total[0]


class GridSum:
    """Adds up threads' accumulators, first within a block and then, in a second kernel, across blocks.

    A block is split x tiles + tile, and a thread is replica x lanes + lane. Splits and replicas are summed over.
    """

    def __init__(self, tiles: int, replicas: int, lanes: int, values: int, dtype: str) -> None:
        self.tiles, self.replicas, self.lanes, self.values, self.dtype = tiles, replicas, lanes, values, dtype
        self._per_round = ceil_div(values, ceil_div(values, 32))
        # With many replicas, each sum is left in several pieces, so that all threads help.
        self._pieces = max(1, min(8, replicas // self._per_round))
        self._pitch = lanes * replicas | 1  # Odd, against bank conflicts.
        self.staging = (self._per_round * self._pitch if replicas > 1 else 1, dtype)
        self.splits: Expr = 1

    @property
    def partial(self) -> TensorSpec:
        return TensorSpec("partial", (self.splits * self._pieces, self.tiles, self.values, self.lanes), self.dtype)

    def split(self, rounds: Expr, blocks: int, scratch_bytes: Expr) -> Expr:
        """Shares `rounds` of work among up to `blocks` blocks and that much scratch. Returns the rounds of each."""
        affordable = scratch_bytes * self.splits // self.partial.nbytes
        turns = ceil_div(rounds, maximum(1, minimum(blocks // self.tiles, affordable)))
        self.splits = ceil_div(rounds, turns)
        return turns

    def write(
        self, accumulators: Array, partial: Array, block: Expr, thread: Expr, staging: Array | None = None
    ) -> None:
        """Ends the first kernel. If that has shared memory of its own, it gives `staging` as an overlay on it."""
        split, tile = unravel(block, [self.splits, self.tiles])
        replica, lane = unravel(thread, [self.replicas, self.lanes])

        def store(piece: Expr, value: Expr, total: Expr) -> None:
            row = (split * self._pieces + piece) * self.tiles + tile
            partial[partial.offset([row, value, lane], [self.values * self.lanes, self.lanes, 1])] = total

        if self.replicas == 1:
            for value in unrolled(self.values):
                store(0, value, accumulators[value])
            return
        staging = staging or shared(self.staging)[0]
        total = local("total", 1, accumulators.dtype)
        share = ceil_div(self.replicas, self._pieces)
        for first in range(0, self.values, self._per_round):
            count = min(self._per_round, self.values - first)
            barrier()
            for i in unrolled(count):
                staging[i * self._pitch + thread] = accumulators[first + i]
            barrier()
            for turn in serial(ceil_div(self._pieces * count, self.replicas)):
                piece, value = unravel(turn * self.replicas + replica, [self._pieces, count])
                with when(piece < self._pieces):
                    total[0] = 0
                    for i in unrolled(share):
                        other = piece * share + i
                        with when(any_of(self.replicas % self._pieces == 0, other < self.replicas)):
                            total[0] += staging[value * self._pitch + other * self.lanes + lane]
                    store(piece, first + value, total[0])

    def finish(self, partial: Array, out: Stores, place: Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]) -> None:
        """The second kernel. `place(tile, value, lane)` says whether a sum is wanted, and where in `out`."""
        parts, *lengths = self.partial.shape
        sum_parts(partial, parts, out, lambda column: place(*unravel(column, lengths)), math.prod(lengths))
