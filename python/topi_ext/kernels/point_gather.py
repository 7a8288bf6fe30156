"""The gradient of images from a `PointSort`: each pixel adds up the records of the cells round it, with no atomics."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from ..runtime.lengths import Length
from . import builder as k
from .atomics import take
from .builder import Array, Expr
from .butterfly import across_lanes
from .cell_sort import DEFERRED_PIXELS, pixel_share
from .deferred_pixels import THREADS as DEFERRED_THREADS
from .deferred_pixels import sums_in_any_order
from .memory import move
from .point_sort import Level, PointSort
from .registers import cleared
from .resources import MULTIPROCESSORS
from .taps import choose
from .warp import LANES

THREADS = 128
POINTS_PER_SPLIT = 8  # On average, a pixel that several teams share has at least so many points a cell for each.


class Slots(NamedTuple):
    """A level's part of the work on a slab. A slot is one team's, and each level's begin with a new warp."""

    level: Level
    split_bits: Expr  # 2 to this power of teams share a pixel. They fit in a warp.
    first: Expr = 0


class Teams(NamedTuple):
    """A team is `lanes` threads, each with a `vector` of one pixel's channels."""

    channels: int  # Of a slab, in whole vectors.
    vector: int
    lanes: int
    in_flight: int  # Records that a thread loads at once.

    @property
    def per_warp(self) -> int:
        return LANES // self.lanes

    @property
    def parts(self) -> int:
        """How many teams it takes to cover the channels."""
        return k.ceil_div(self.channels, self.vector * self.lanes)

    @property
    def registers(self) -> int:
        return 28 + self.vector + self.in_flight * (5 + self.vector // 2)


class _Pixel(NamedTuple):
    number: Expr  # Within its level.
    coordinates: list[Expr]
    runs: list[tuple[Expr, Expr]]  # The first and the count of the records in each line of cells that touch it.


class PointGather(NamedTuple):
    sort: PointSort
    teams: Teams
    slots_per_slab: Expr  # No fewer than its levels have.
    slots_at: Callable[[Expr], Slots]  # Those of the level that has a slot, or else of the level before.
    scratch: dict[str, Array]
    grads: Array
    write: Callable[[Expr, Expr, Expr, list[Expr]], None]  # Given a slab, its pixel, a first channel and the sums.

    def launch(self) -> None:
        self._gather()
        self._finish_deferred()

    def _pixel(self, slab: Expr, level: Level, number: Expr) -> _Pixel:
        coordinates: list[Expr] = []
        starts, rest, runs = self.scratch["starts"], number, []
        for length in reversed(level.size[1:]):
            rest, within = _divide(rest, length)
            coordinates.insert(0, within)
        *outer, x = coordinates = [rest, *coordinates]
        for back in itertools.product((1, 0), repeat=len(outer)):
            exists, line = k.all_of(*(at > 0 for at, step in zip(outer, back) if step)), 0
            for at, step, length in zip(outer, back, level.size[1:]):
                line = (line + (k.maximum(at - 1, 0) if step else at)) * length
            first = k.held(starts[self.sort.first_counter(slab, level, line + k.maximum(x - 1, 0))])
            end = k.held(starts[self.sort.first_counter(slab, level, line + x + 1)])
            runs.append((first, k.held(choose(exists, end - first, 0))))
        return _Pixel(number, coordinates, runs)

    def _terms(
        self, pixel: _Pixel, count: Expr, taker: Expr, takers: Expr, turns: Expr, column: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """One taker's share of a pixel's first `count` records, as a term for each channel of a vector."""
        sort, width, in_flight = self.sort, self.teams.vector, self.teams.in_flight
        ends = list(map(k.held, itertools.accumulate(count for _, count in pixel.runs)))
        shifts = [k.held(first + count - end) for (first, count), end in zip(pixel.runs, ends)]
        for turn in k.serial(k.held(turns)):
            grads, records = k.local("grads", in_flight * width, self.grads.dtype), []
            places = [k.held((turn * in_flight + i) * takers + taker) for i in range(in_flight)]
            for place in places:
                shift, words = shifts[-1], k.local("record", sort.words, "float32")
                for earlier, end in reversed(list(zip(shifts[:-1], ends))):
                    shift = choose(place < end, earlier, shift)
                index = k.held(choose(place < count, place + shift, 0)) * sort.words
                move(words, 0, self.scratch["records"], index, sort.words, place < count)
                records.append(sort.record(words))
            for i, (place, record) in enumerate(zip(places, records)):
                move(grads, i * width, self.grads, record.row + column, width, place < count)
            for i, record in enumerate(records):
                weight = record.scale
                for at, own in zip(record.position, pixel.coordinates):
                    weight = weight * tirx.max(pixel_share(at, own), 0.0)
                weight = k.held(weight)
                for v in k.unrolled(width):
                    yield v, weight * k.cast(grads[i * width + v], "float32")

    def _gather(self) -> None:
        """It defers the pixels beside crowded cells, whose records would take a team too long or have no order."""
        teams = self.teams
        grid = [self.sort.slabs, k.ceil_div(self.slots_per_slab, teams.per_warp), teams.parts]
        resident = min(16, 65536 // THREADS // k.round_up(teams.registers, 8))
        with k.launch(k.ceil_div(grid[0] * grid[1] * grid[2], THREADS // LANES), THREADS, resident) as (block, thread):
            own_warp, team, lane = k.unravel(thread, [THREADS // LANES, teams.per_warp, teams.lanes])
            slab, stretch, part = map(k.held, k.unravel(block * (THREADS // LANES) + own_warp, grid))
            level, split_bits, first = self.slots_at(stretch * teams.per_warp)
            warp_slot, splits = k.held(stretch * teams.per_warp - first), k.held(1 << split_bits)
            with k.when(k.all_of(slab < grid[0], (warp_slot >> split_bits) < level.volume)):
                number, split = k.held((warp_slot + team) >> split_bits), k.held(team & (splits - 1))
                column = k.held((part * teams.lanes + lane) * teams.vector)
                exists = k.held(k.all_of(number < level.volume, column < teams.channels))
                pixel = self._pixel(slab, level, k.held(k.minimum(number, level.volume - 1)))
                is_crowded = k.held(k.any_of(*(count > level.capacity for _, count in pixel.runs)))
                count = k.held(choose(k.all_of(exists, tirx.Not(is_crowded)), sum(one for _, one in pixel.runs), 0))
                turns = k.divide(
                    k.held((count + (splits - 1) - split) >> split_bits) + (teams.in_flight - 1), teams.in_flight
                )[0]
                sums = cleared("sums", teams.vector, "float32")
                for v, term in self._terms(pixel, count, split, splits, turns, column):
                    sums[v] += term
                for bit in range(teams.per_warp.bit_length() - 1):
                    with k.when(bit < split_bits):
                        for v in k.unrolled(teams.vector):
                            sums[v] = across_lanes(sums[v], 2, step=teams.lanes << bit)
                with k.when(k.all_of(exists, k.equal(split, 0))):
                    self.write(slab, level.first_pixel + number, column, [sums[v] for v in range(teams.vector)])
                    with k.when(k.all_of(is_crowded, k.equal(column, 0))):
                        listed = (slab * grid[1] + stretch) * teams.per_warp + team
                        self.scratch["members"][take(self.scratch["starts"], DEFERRED_PIXELS)] = listed

    def _finish_deferred(self) -> None:
        """A block takes a vector of a listed pixel."""
        teams, blocks, threads = self.teams, 2 * MULTIPROCESSORS, DEFERRED_THREADS
        vectors = teams.channels // teams.vector
        with k.launch(blocks, threads, 2) as (block, thread):
            (stage,) = k.shared((teams.vector * threads // LANES, "float64"))
            items = k.held(self.scratch["starts"][DEFERRED_PIXELS] * vectors)
            for turn in k.serial(k.held(k.divide(items + (blocks - 1) - block, blocks)[0])):
                entry, vector = map(k.held, k.divide(turn * blocks + block, vectors))
                listed = k.held(self.scratch["members"][entry])
                slab, slot = map(k.held, k.divide(listed, k.round_up(self.slots_per_slab, teams.per_warp)))
                level, split_bits, first = self.slots_at(slot)
                pixel, column = self._pixel(slab, level, k.held((slot - first) >> split_bits)), vector * teams.vector
                count, step = k.held(sum(one for _, one in pixel.runs)), threads * teams.in_flight
                turns = k.divide(count + (step - 1), step)[0]
                terms = functools.partial(self._terms, pixel, count, thread, threads, turns, column)
                sums = sums_in_any_order(terms, count, teams.vector, stage, thread)
                with k.when(k.equal(thread, 0)):
                    self.write(slab, level.first_pixel + pixel.number, column, [sums[v] for v in range(teams.vector)])


def _divide(index: Expr, length: Expr) -> list[Expr]:
    """As `k.divide`, but the length may also be a value on the device."""
    if isinstance(length, int | Length):
        return list(map(k.held, k.divide(index, length)))
    quotient = k.held(tirx.truncdiv(k.cast(index, "uint32"), k.cast(length, "uint32")).astype("int32"))
    return [quotient, k.held(index - quotient * length)]
