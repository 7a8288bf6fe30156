"""Exchanges between the lanes of a warp. All 32 must take part."""

from tvm import tirx
from tvm.tirx.script import builder as T

from .builder import Array, Expr, cast
from .registers import held

LANES = 32
_EVERY_LANE = tirx.const(0xFFFFFFFF, "uint32")


def sync() -> None:
    """Orders the warp's accesses to shared memory."""
    T.evaluate(tirx.call_extern("void", "__syncwarp"))


def ballot(condition: Expr) -> Expr:
    """A bit for each lane."""
    return held(tirx.call_extern("uint32", "__ballot_sync", _EVERY_LANE, cast(condition, "int32")))


def shuffle(value: Expr, lane: Expr) -> Expr:
    """That lane's `value`, of 32 bits."""
    return held(tirx.call_extern(str(value.ty), "__shfl_sync", _EVERY_LANE, value, lane))


def shared_address(array: Array, index: Expr, lane: Expr) -> Expr:
    """An element's, hidden from ptxas. Given a part that all lanes share, it miscompiles a copy with a cache hint."""
    return shuffle(held(cast(T.cuda.cvta_generic_to_shared(array.at(index)), "uint32")), lane)


def of_member(value: Expr, member: Expr, lanes: int) -> Expr:
    """The `value` of one member of this lane's team, an aligned run of `lanes`."""
    if lanes == 1:
        return value
    return held(tirx.call_extern(str(value.ty.dtype), "__shfl_sync", _EVERY_LANE, value, member, lanes))


def running_sum(value: Expr, lane: Expr) -> Expr:
    """The sum of an int32 over this lane and those before it."""
    for distance in (1, 2, 4, 8, 16):
        before = held(tirx.call_extern("int32", "__shfl_up_sync", _EVERY_LANE, value, distance))
        value = held(value + before * cast(lane >= distance, "int32"))
    return value


def first_above(rising: Expr, bound: Expr) -> Expr:
    """The first lane whose `rising` exceeds this lane's `bound`, or else the last lane."""
    found: Expr = 0
    for step in (16, 8, 4, 2, 1):
        found = held(found + step * cast(shuffle(rising, found + (step - 1)) <= bound, "int32"))
    return found


def count_bits(word: Expr) -> Expr:
    return tirx.call_pure_extern("int32", "__popc", word)


def lowest_bit(word: Expr) -> Expr:
    return tirx.call_pure_extern("int32", "__ffs", word) - 1
