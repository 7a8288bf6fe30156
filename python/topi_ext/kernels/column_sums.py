"""Sums down the columns of a table, by the threads of one block and in a fixed order."""

from collections.abc import Callable

from ..runtime.lengths import typical
from . import builder as k
from .builder import Array, Expr

_LOADS_IN_FLIGHT = 8
_MOST_TEAMS = 32


def column_sums(
    read: Callable[[Expr, Expr], Expr], rows: Expr, columns: int, out: Array, stage: Array, thread: Expr
) -> None:
    """out[column] becomes the sum of `read(row, column)`, and a barrier follows.

    `out` and `stage` are shared memory. The block has a thread for each element of `stage`.
    """
    threads = stage.size
    teams = max(1, min(_MOST_TEAMS, threads // columns, k.ceil_div(typical(rows), _LOADS_IN_FLIGHT)))
    in_flight = min(2 * _LOADS_IN_FLIGHT, k.ceil_div(typical(rows), teams))
    total, loaded = k.local("total", 1, out.dtype), k.local("loaded", in_flight, out.dtype)
    for item in k.shared_out(teams * columns, thread, threads):
        team, column = k.unravel(item, [teams, columns])
        total[0] = 0
        for turn in k.serial(k.ceil_div(rows, teams * in_flight)):
            for i in k.unrolled(in_flight):
                row = k.held((turn * in_flight + i) * teams + team)
                loaded[i] = 0
                with k.when(k.any_of(rows % (teams * in_flight) == 0, row < rows)):
                    loaded[i] = read(row, column)
            for i in k.unrolled(in_flight):
                total[0] += loaded[i]
        (stage if teams > 1 else out)[item] = total[0]
    k.barrier()
    if teams > 1:
        with k.when(thread < columns):
            for other in k.unrolled(teams - 1):
                total[0] += stage[(other + 1) * columns + thread]
            out[thread] = total[0]
        k.barrier()
