"""What the CUDA templates share: a team of threads for each head of each query, with a vector of channels each.

A team goes through its points in rounds. In a round each of its first members works out one point, and tells the
others. A block takes one head of neighbouring queries, which mostly read neighbouring pixels.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.resources import REGISTER_FILE, launch_features
from ...kernels.taps import Corner, LinearTaps, choose, corner_of
from ...kernels.warp import LANES, of_member
from ...runtime.workload import INT32_ELEMENTS
from .geometry import Extent, extents_of, levels_are_valid, pick, position_of
from .workload import AttentionWorkload

CORNERS = 4


class Operands(NamedTuple):
    value: Array
    shapes: Array
    locations: Array
    weights: Array


class Place(NamedTuple):
    """A thread's work. One past the last query or channel repeats another's, so that it can take part in shuffles."""

    item: Expr  # Counts the heads of all queries.
    lane: Expr
    has_item: Expr
    has_channels: Expr
    column: Expr  # Its first channel, within the head.
    origin: Expr  # The index of that channel at the first pixel of its image.


class OwnPoint(NamedTuple):
    """The point that a thread has worked out for its team."""

    number: Expr  # Among all the weights.
    exists: Expr
    weight: Expr
    extent: Extent
    corners: list[Corner]  # The weight and the slopes of one that lies outside are zero, or NaN with the position.
    top: Expr  # Twice the pixel of the first corner, plus the step from it to the second.
    bottom: Expr  # The pixel of the third.


def read_levels(w: AttentionWorkload, shapes: Array) -> tuple[list[Extent], Expr]:
    """Their extents, and whether they are valid."""
    sides = k.local("sides", shapes.size, shapes.dtype)
    for level in range(len(w.points)):
        move(sides, 2 * level, shapes, 2 * level, 2)

    def side(level: int, axis: int) -> Expr:
        return sides[2 * level + axis]

    are_valid = levels_are_valid(w, side, k.held)
    return extents_of(w, side, are_valid, k.held), are_valid


def read_point(
    w: AttentionWorkload, operands: Operands, number: Expr, size: Sequence[Expr], are_valid: Expr
) -> tuple[list[Expr], Expr]:
    """Its position as (y, x), and its weight."""
    raw = k.local("location", 2, operands.locations.dtype)
    move(raw, 0, operands.locations, 2 * number, 2)
    weight = k.held(k.cast(operands.weights[number], "float32"))
    locations = (k.cast(raw[at], "float32") for at in (1, 0))
    return [k.held(position_of(w, one, length, are_valid)) for one, length in zip(locations, size)], weight


class Teams:
    def __init__(self, w: AttentionWorkload, cfg: ConfigEntity) -> None:
        self.w, self.vector, self.threads = w, cfg["vector"].val, cfg["threads"].val
        self.lanes, self.registers = _lanes(w, self.vector), cfg["registers"].val
        self.round = min(cfg["round"].val, self.lanes)
        self.grid = [w.batch, k.ceil_div(w.queries, self.threads // self.lanes), w.heads]

    @staticmethod
    def define_knobs(cfg: ConfigEntity, w: AttentionWorkload, widest: int) -> None:
        """`widest` is the vector that suits the template best."""
        require(not w.is_empty, "takes no empty tensor")
        require(w.dtype != "float64", "computes in float32")
        require(max(spec.size for spec in w.inputs) <= INT32_ELEMENTS, "indexes its tensors in 32 bits")
        vectors = [math.gcd(w.channels, one) for one in (widest, 4, 8)]
        vectors = [one for one in vectors if _lanes(w, one) <= LANES]
        require(bool(vectors), "has too many channels a head for a warp")
        cfg.define_knob("vector", vectors)
        cfg.define_knob("round", [one for one in (4, 2, 8) if one <= max(_lanes(w, min(vectors)), 4)])  # Its points.
        cfg.define_knob("threads", [256, 128, 512])
        cfg.define_knob("registers", [80, 64, 128])  # The most for a thread, which bounds its loads in flight.

    def features(self, target: Target) -> dict[str, float]:
        blocks = math.prod(self.grid)
        return launch_features(target, blocks, self.threads, 0, self.registers, self._resident)

    @property
    def _resident(self) -> int:
        return max(1, REGISTER_FILE // (self.threads * self.registers))

    @contextlib.contextmanager
    def launch(self) -> Iterator[Place]:
        w, teams = self.w, self.threads // self.lanes
        with k.launch(math.prod(self.grid), self.threads, self._resident) as (block, thread):
            (n, stretch, head), (team, lane) = k.unravel(block, self.grid), k.unravel(thread, [teams, self.lanes])
            query, last_column = k.held(stretch * teams + team), w.channels - self.vector
            item = k.held((n * w.queries + k.minimum(query, w.queries - 1)) * w.heads + head)
            is_whole = self.lanes * self.vector == w.channels
            column = k.held(lane * self.vector if is_whole else k.minimum(lane * self.vector, last_column))
            origin = k.held((n * w.pixels * w.heads + head) * w.channels + column)
            has_channels = k.any_of(is_whole, lane * self.vector <= last_column)
            yield Place(item, lane, query < w.queries, has_channels, column, origin)

    def rounds(self, operands: Operands, place: Place) -> Iterator[tuple[OwnPoint, int]]:
        """Yields this thread's point, and how many the round has."""
        w, (extents, are_valid) = self.w, read_levels(self.w, operands.shapes)
        whole, rest = divmod(w.all_points, self.round)
        member = k.held(place.lane & (self.round - 1))

        def own_point(first: Expr, count: int) -> tuple[OwnPoint, int]:
            point = k.held(first + (member if count == self.round else k.minimum(member, count - 1)))
            extent = Extent(*map(k.held, pick(extents, itertools.accumulate(w.points), point)))
            number = k.held(place.item * w.all_points + point)
            position, weight = read_point(w, operands, number, extent[:2], are_valid)
            corners = _corners(position, extent)
            top, bottom = (extent.first_pixel + corners[at].pixel for at in (0, 2))
            top, bottom = k.held(2 * top + corners[1].pixel - corners[0].pixel), k.held(bottom)
            exists = k.all_of(place.has_item, place.lane < count)
            return OwnPoint(number, exists, weight, extent, corners, top, bottom), count

        for turn in (k.unrolled if whole <= 4 else k.serial)(whole):
            yield own_point(turn * self.round, self.round)
        if rest:
            yield own_point(whole * self.round, rest)

    def told(self, value: Expr, member: Expr) -> Expr:
        return of_member(value, member, self.lanes)

    def indices(self, place: Place, own: OwnPoint, member: Expr) -> list[Expr]:
        """Of this thread's channels at the corners of a member's point."""
        top, bottom, stride = self.told(own.top, member), self.told(own.bottom, member), self.w.heads * self.w.channels
        step, lines = k.held((top & 1) * stride), [k.held(place.origin + one * stride) for one in (top >> 1, bottom)]
        return [line + side for line in lines for side in (0, step)]

    def load(self, value: Array, place: Place, own: OwnPoint, count: int) -> Array:
        """The corners of all of a round's points, so that their loads overlap."""
        loaded = k.local("loaded", count * CORNERS * self.vector, value.dtype)
        for member in k.unrolled(count):
            for corner, index in enumerate(self.indices(place, own, member)):
                move(loaded, (member * CORNERS + corner) * self.vector, value, index, self.vector)
        return loaded


def _lanes(w: AttentionWorkload, vector: int) -> int:
    return 1 << (w.channels // vector - 1).bit_length()


def _corners(position: list[Expr], extent: Extent) -> list[Corner]:
    axes = []
    for at, length in zip(position, extent):
        linear = LinearTaps(at, length, k.held)
        axes.append(
            [
                tap._replace(
                    weight=k.held(choose(tap.inside, tap.weight, linear.nan)),
                    slope=choose(tap.inside, tap.slope, linear.nan),
                )
                for tap in map(linear.tap, range(2))
            ]
        )
    return [corner_of(taps, extent[:2]) for taps in itertools.product(*axes)]
