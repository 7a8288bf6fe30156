"""Replaces each of many counts with the sum of those before it."""

from ..runtime.workload import TensorSpec
from . import builder as k
from . import warp
from .builder import Array, Expr
from .memory import move, store

_THREADS, _VECTOR, _OWN = 256, 4, 8
_STRETCH = _THREADS * _OWN  # The counts that a block takes at once.
_WARPS = _THREADS // warp.LANES


def totals_spec(count: Expr) -> TensorSpec:
    """The scratch for `count` counts."""
    return TensorSpec("totals", (k.round_up(k.ceil_div(count, _STRETCH), _VECTOR),), "int32")


def prefix_sums(counts: Array, count: Expr, totals: Array) -> None:
    """Three kernels: the total of each stretch, the sums of those totals, and the sums within each stretch.

    `counts` holds `count` int32 values, in whole vectors of four.
    """
    stretches = totals_spec(count).shape[0]
    with k.launch(stretches, _THREADS) as (block, thread):
        total = _Stretch(counts, block, thread, _stage()).total
        with k.when(k.equal(thread, 0)):
            totals[block] = total
    with k.launch(1, _THREADS) as (_, thread):
        carried, stage = k.local("carried", 1, "int32"), _stage()
        carried[0] = 0
        for turn in k.serial(k.ceil_div(stretches, _STRETCH)):
            stretch = _Stretch(totals, turn, thread, stage)
            stretch.write_sums(carried[0])
            carried[0] += stretch.total
            k.barrier()
    with k.launch(stretches, _THREADS) as (block, thread):
        _Stretch(counts, block, thread, _stage()).write_sums(totals[block])


def _stage() -> Array:
    return k.shared((_WARPS, "int32"))[0]


class _Stretch:
    """Loads one stretch of an array, and adds it up over the block."""

    def __init__(self, array: Array, number: Expr, thread: Expr, stage: Array) -> None:
        self._array, self._first = array, k.held(number * _STRETCH + thread * _OWN)
        self._own = k.local("own", _OWN, "int32")
        for at in range(0, _OWN, _VECTOR):
            move(self._own, at, array, self._first + at, _VECTOR, self._first + at < array.size)
        own_total, (own_warp, lane) = k.held(sum(self._own[i] for i in range(_OWN))), k.divide(thread, warp.LANES)
        through = warp.running_sum(own_total, lane)
        with k.when(k.equal(lane, warp.LANES - 1)):
            stage[own_warp] = through
        k.barrier()
        self.total = k.held(sum(stage[other] for other in range(_WARPS)))
        earlier = sum(stage[other] * k.cast(other < own_warp, "int32") for other in range(_WARPS))
        self._before = k.held(earlier + through - own_total)

    def write_sums(self, start: Expr) -> None:
        sums = k.local("sums", _OWN, "int32")
        sums[0] = start + self._before
        for i in range(1, _OWN):
            sums[i] = sums[i - 1] + self._own[i - 1]
        for at in range(0, _OWN, _VECTOR):
            with k.when(self._first + at < self._array.size):
                store(self._array, self._first + at, sums, at, _VECTOR)
