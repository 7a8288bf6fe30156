"""The levels, whose sizes are known only on the device, and the pixels that a point reads in its own."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...kernels import builder as k
from ...kernels.builder import Expr
from ...kernels.taps import Bind, choose, like

if TYPE_CHECKING:
    from .workload import AttentionWorkload


class Extent(NamedTuple):
    """Where a level lies among the values."""

    height: Expr
    width: Expr
    first_pixel: Expr


Side = Callable[[int, int], Expr]  # From a level and an axis to its length in `shapes`, an int64.


def levels_are_valid(w: "AttentionWorkload", side: Side, bind: Bind) -> Expr:
    """Whether they hold just the values' pixels."""
    pixels, conditions, total = k.cast(w.pixels, "int64"), [], 0
    for level in range(len(w.points)):
        sides = [bind(side(level, axis)) for axis in range(2)]
        conditions += [k.all_of(one >= 1, one <= pixels) for one in sides]
        height, width = (bind(k.minimum(k.maximum(one, 0), pixels)) for one in sides)  # So that nothing overflows.
        total += k.minimum(height * width, pixels + 1)
    total = bind(total)
    return bind(k.all_of(*conditions, total >= pixels, total <= pixels))


def extents_of(w: "AttentionWorkload", side: Side, are_valid: Expr, bind: Bind) -> list[Extent]:
    """In place of levels that are not valid it gives some that are, so that no index leaves a tensor."""
    extents, first, last = [], k.cast(0, "int32"), len(w.points) - 1
    for level in range(last + 1):
        height, width = (
            bind(choose(are_valid, side(level, axis).astype("int32"), k.cast(instead, "int32")))
            for axis, instead in enumerate((1, w.pixels - last if level == last else 1))
        )
        extents.append(Extent(height, width, first))
        first = bind(first + height * width)
    return extents


def level_of(w: "AttentionWorkload", point: Expr) -> Expr:
    """That of one of a query's points."""
    return sum((k.cast(point >= end, "int32") for end in itertools.accumulate(w.points[:-1])), k.cast(0, "int32"))


def pick(extents: Sequence[Extent], thresholds: Iterable[int], key: Expr) -> Extent:
    """The first extent, or a later one for each of the rising thresholds that `key` reaches."""
    found = extents[0]
    for threshold, later in zip(thresholds, extents[1:]):
        found = Extent(*(choose(key >= threshold, new, old) for new, old in zip(later, found)))
    return found


def position_of(w: "AttentionWorkload", location: Expr, length: Expr, are_valid: Expr) -> Expr:
    """In pixels, along one axis. It is NaN if the levels are not valid."""
    if w.in_pixels:  # DCNv3 gives no gradient at -1, where offsets that start at zero put the taps of a border.
        at = choose(location > like(location, -1), location, location - like(location, 1))
    else:
        # It rounds as a location does on its way through a grid from -1 to 1. The points of a new model lie on whole
        # pixels, where the last bit decides from which side the gradient comes.
        half = like(location, 0.5)
        at = (location - half + half) * like(location, length) - half
    return choose(are_valid, at, like(at, float("nan")))


def pixels_per_unit(w: "AttentionWorkload", value: Expr, length: Expr) -> Expr:
    """The derivative of `position_of`, in the dtype of `value`."""
    return like(value, 1 if w.in_pixels else length)
