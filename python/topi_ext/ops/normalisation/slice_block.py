"""What one block does for batch, instance or group norm: it walks a tile of channels, summing and then applying.

Forward sums each value's distance from a centre near the mean, and its square. Backward sums the gradient, and its
product with the distance from the mean. So both passes add two plain sums for each channel, in a fixed order.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_lanes
from ...kernels.column_sums import column_sums
from ...kernels.warp import LANES
from ..operator import FORWARD, RESULT
from .channel_results import ChannelResults
from .patches import Corner, Images, Patch, Team, batch_corner, reciprocal_root
from .workload import NormWorkload


class Plan(NamedTuple):
    """Blocks are (image, split, tile). If a slice spans the batch, the batch counts as one image."""

    w: NormWorkload
    patch: Patch
    team: Team
    loads: int  # The patches that a thread has in flight.
    splits: Expr  # The blocks that share a tile's pixels.
    streams: int  # From 1 on, the caches give up what was read for the last time. From 2 on, what was written.

    @property
    def tile(self) -> int:
        return self.team.lanes * self.patch.channels

    @property
    def span(self) -> int:
        """The channels of all slices that a tile touches."""
        return max(self.tile, self.w.slice_channels)

    @property
    def grid(self) -> list[Expr]:
        return [1 if self.w.spans_batch else self.w.batch, self.splits, k.ceil_div(self.w.channels, self.tile)]

    @property
    def blocks(self) -> Expr:
        images, splits, tiles = self.grid
        return images * splits * tiles

    @property
    def positions(self) -> Expr:
        return self.patch.positions(self.w)

    @property
    def turns(self) -> Expr:
        return k.ceil_div(self.positions, self.splits * (self.team.replicas * self.loads))

    @property
    def shuffled(self) -> int:
        """The replicas that are neighbours in a warp, and so add up their sums without shared memory."""
        return 1 if self.team.lanes_first else min(LANES, self.team.replicas)

    @property
    def shared(self) -> dict[str, int]:
        """The length of each array in shared memory."""
        lengths = dict.fromkeys(("centre", "rstd", "weight", "bias", "slope", "level"), self.span)
        lengths |= {"sums": 2 * self.span, "slice_sums": 2 * self.span // self.w.slice_channels}
        return lengths | {"stage": self.team.threads, "replicas": self.team.replicas // self.shuffled * 2 * self.tile}


class Block:
    def __init__(self, plan: Plan, arrays: Mapping[str, Array], block: Expr, thread: Expr, spans: bool) -> None:
        """It keeps the constants of its tile's channels or, if it `spans`, of all that share a slice with them."""
        w = self.w = plan.w
        self.plan, self.arrays, self.thread, self.is_forward = plan, arrays, thread, w.direction == FORWARD
        self.image, self.split, tile = k.unravel(block, plan.grid)
        self.lane, self.replica = plan.team.place(thread)
        self.width = plan.span if spans else plan.tile
        self.first_of_tile = k.held(tile * plan.tile)
        self.offset = k.divide(self.first_of_tile, self.width)[1] if self.width > plan.tile else 0
        self.first = self.first_of_tile - self.offset
        self.channel = k.held(self.first_of_tile + self.lane * plan.patch.channels)
        lengths = plan.shared
        self.table = dict(zip(lengths, k.shared(*((length, w.wide) for length in lengths.values()))))
        self.images = Images(w, plan.patch, arrays, plan.loads)

    def has_channel(self, channel: Expr) -> Expr:
        return k.any_of(self.w.channels % self.plan.tile == 0, channel < self.w.channels)

    def corner(self, turn: Expr, slot: Expr) -> Corner:
        """Splits take turns, so that all blocks move through memory together."""
        plan = self.plan
        position = k.held(((turn * plan.loads + slot) * plan.splits + self.split) * plan.team.replicas + self.replica)
        is_even = plan.positions % (plan.splits * plan.team.replicas * plan.loads) == 0
        exists = k.held(k.all_of(k.any_of(is_even, position < plan.positions), self.has_channel(self.channel)))
        if self.w.spans_batch:
            return batch_corner(self.w, plan.patch, position, self.channel, exists)
        return Corner(self.image, self.channel, position * plan.patch.pixels, exists)

    def load(self, turn: Expr, is_last_use: bool = False) -> None:
        for slot in k.unrolled(self.plan.loads):
            self.images.load(slot, self.corner(turn, slot), is_last_use and self.plan.streams > 0)

    def walk(self, backwards: bool = False, is_last_use: bool = False) -> Iterator[tuple[Expr, Corner]]:
        """Yields each patch's slot and corner. Those of the first turn are loaded already, and the last's stay."""
        turns = self.plan.turns
        for count in k.serial(turns):
            turn = turns - 1 - count if backwards else count
            for slot in k.unrolled(self.plan.loads):
                yield slot, self.corner(turn, slot)
            if turns != 1:
                with k.when(count + 1 < turns):
                    self.load(turn - 1 if backwards else turn + 1, is_last_use)

    def _number(self, value: Expr) -> Expr:
        return k.cast(value, self.w.wide)

    def _slice_of(self, channel: Expr) -> Expr:
        size = self.w.slice_channels
        return self.image * (self.w.channels // size) + k.divide(channel, size)[0]

    def _centre(self, channel: Expr) -> Expr:
        """The median of three of the slice's values, which one outlier cannot draw far from the mean."""
        w = self.w
        first, images = k.divide(channel, w.slice_channels)[0] * w.slice_channels, w.batch if w.spans_batch else 1
        samples = []
        for sevenths in (1, 3, 6):
            image, member, pixel = (length * sevenths // 7 for length in (images, w.slice_channels, w.pixels))
            index = self.images.index("data", self.image + image, first + member, pixel)
            samples.append(k.held(self._number(self.arrays["data"][index])))
        a, b, c = samples
        return k.maximum(k.minimum(a, b), k.minimum(k.maximum(a, b), c))

    def stage_constants(self) -> None:
        """Puts each channel's in shared memory. A barrier must follow."""
        w, arrays = self.w, self.arrays
        for at in k.shared_out(self.width, self.thread, self.plan.team.threads):
            channel = k.held(k.minimum(self.first + at, w.channels - 1))
            found = {
                name: k.held(self._number(arrays[name][channel] if name in arrays else missing))
                for name, missing in (("weight", 1), ("bias", 0))
            }
            if not self.is_forward:
                found["centre"], found["rstd"] = (arrays[name][self._slice_of(channel)] for name in ("mean", "rstd"))
            elif w.training:
                found["centre"] = self._centre(channel)
            else:
                found["centre"] = k.held(self._number(arrays["running_mean"][channel]))
                found["rstd"] = reciprocal_root(self._number(arrays["running_var"][channel]) + self._number(w.eps))
                with k.when(k.all_of(k.equal(self.split, 0), self.has_channel(self.first + at))):
                    arrays["mean"][channel], arrays["rstd"][channel] = found["centre"], found["rstd"]
            for name, value in found.items():
                self.table[name][at] = value

    def _own(self, name: str, factor: str | None = None) -> Callable[[Expr], Expr]:
        """A constant of this thread's channels, in registers. Channels of one slice share those of the slice."""
        count = self.plan.patch.channels
        is_shared = name in ("centre", "slope", "level") and self.w.slice_channels % count == 0
        own = k.local(name, 1 if is_shared else count, self.w.wide)
        for i in k.unrolled(own.size):
            at = self.offset + self.lane * count + i
            own[i] = self.table[name][at] * self.table[factor][at] if factor else self.table[name][at]
        return lambda channel: own[0 if is_shared else channel]

    def new_sums(self) -> Array:
        sums = k.local("sums", 2 * self.plan.patch.channels, self.w.wide)
        sums.clear()
        return sums

    def _add(self, sums: Array, channel: Expr, value: Expr, factor: Expr) -> None:
        sums[2 * channel] += value
        sums[2 * channel + 1] += value * factor

    def accumulate(self) -> Array:
        """The first walk of training. It gives this thread's sums."""
        images, sums, centre = self.images, self.new_sums(), self._own("centre")
        finds_slope = self.w.activation and not self.is_forward
        scale, bias = (self._own("rstd", "weight"), self._own("bias")) if finds_slope else (lambda _: 0.0,) * 2
        for slot, corner in self.walk():
            with k.when(corner.exists):
                for channel, pixel in images.elements():
                    centred = value = k.held(images.value("data", slot, channel, pixel) - centre(channel))
                    if not self.is_forward:
                        value = images.gradient(centred * scale(channel) + bias(channel), slot, channel, pixel)
                    self._add(sums, channel, value, centred)
        return sums

    def add_up(self, sums: Array) -> None:
        """From each thread's sums to the tile's, in the shared array "sums"."""
        plan, staged, columns = self.plan, self.table["replicas"], 2 * self.plan.tile
        row, within = k.unravel(self.replica, [0, plan.shuffled])
        for i in k.unrolled(sums.size):
            sums[i] = across_lanes(sums[i], plan.shuffled)
        with k.when(k.equal(within, 0)):
            for i in k.unrolled(sums.size):
                staged[row * columns + self.lane * sums.size + i] = sums[i]
        k.barrier()
        self._sum_columns(lambda row, column: staged[row * columns + column], staged.size // columns, columns, "sums")

    def _sum_columns(self, read: Callable[[Expr, Expr], Expr], rows: Expr, columns: int, name: str) -> None:
        column_sums(read, rows, columns, self.table[name], self.table["stage"], self.thread)

    def write_partial(self, partial: Array, scales: bool = False) -> None:
        """To this block's row of [image, split, channel, 2]. If it `scales`, they are the parameters' gradients."""
        for at in k.shared_out(2 * self.plan.tile, self.thread, self.plan.team.threads):
            place, which = k.unravel(at, [0, 2])
            factor = k.select(which > 0, self.table["rstd"][place], self._number(1)) if scales else self._number(1)
            with k.when(self.has_channel(self.first + place)):
                partial[self._in_partial(partial, self.split, at)] = self.table["sums"][at] * factor

    def _in_partial(self, partial: Array, split: Expr, column: Expr) -> Expr:
        return partial.offset(
            [self.image * self.plan.splits + split, 2 * self.first + column], [2 * self.w.channels, 1]
        )

    def read_partial(self, partial: Array) -> None:
        """From every split's sums to the span's."""
        last = k.held(2 * (self.w.channels - self.first) - 1)

        def read(split: Expr, column: Expr) -> Expr:
            return partial[self._in_partial(partial, split, k.minimum(column, last))]

        self._sum_columns(read, self.plan.splits, 2 * self.width, "sums")

    def _weighted_sum(self, at: Expr, which: Expr) -> Expr:
        total = self.table["sums"][2 * at + which]
        return total if self.is_forward else total * self.table["weight"][at]

    def finish_sums(self) -> None:
        """From the span's sums to the constants of the second walk. The first split also stores what they give."""
        w, table, size = self.w, self.table, self.w.slice_channels
        if size > 1:

            def read(member: Expr, column: Expr) -> Expr:
                group, which = k.unravel(column, [0, 2])
                return self._weighted_sum(group * size + member, which)

            self._sum_columns(read, size, table["slice_sums"].size, "slice_sums")
        results, length = ChannelResults(w, self.arrays), self._number(w.slice_length)
        for place in k.shared_out(self.plan.tile, self.thread, self.plan.team.threads):
            at, channel = k.held(self.offset + place), k.held(self.first_of_tile + place)
            group, member = k.divide(at, size)
            first, second = (
                k.held((table["slice_sums"][2 * group + i] if size > 1 else self._weighted_sum(at, i)) / length)
                for i in range(2)
            )
            stores = k.all_of(k.equal(self.split, 0), self.has_channel(channel))
            if self.is_forward:
                mean, variance = k.held(table["centre"][at] + first), k.held(second - first * first)
                variance = k.held(k.select(variance < self._number(0), self._number(0), variance))  # NaN stays.
                table["centre"][at], table["rstd"][at] = mean, reciprocal_root(variance + self._number(w.eps))
                with k.when(k.all_of(stores, k.equal(member, 0))):
                    self.arrays["mean"][self._slice_of(channel)] = mean
                    self.arrays["rstd"][self._slice_of(channel)] = table["rstd"][at]
                    results.give(self.image, channel, mean, variance)
            else:
                rstd = k.held(table["rstd"][at])
                table["level"][at], table["slope"][at] = first * rstd, second * rstd * rstd * rstd
                with k.when(stores):
                    results.give(self.image, channel, table["sums"][2 * at], table["sums"][2 * at + 1] * rstd)
        k.barrier()

    def apply(self, sums: Array | None = None) -> None:
        """The last walk. In training it goes backwards, to meet what the caches still hold.

        In evaluation it is the only one, so it adds to any `sums` as well.
        """
        w, images = self.w, self.images
        centre, scale, bias = self._own("centre"), self._own("rstd", "weight"), self._own("bias")
        corrects = w.training and not self.is_forward
        slope, level = (self._own("slope"), self._own("level")) if corrects else (lambda _: 0.0,) * 2
        for slot, corner in self.walk(backwards=w.training, is_last_use=True):
            with k.when(corner.exists):
                for channel, pixel, out in images.results(corner._replace(exists=True), self.plan.streams > 1):
                    centred = k.held(images.value("data", slot, channel, pixel) - centre(channel))
                    normalised = centred * scale(channel) + bias(channel)
                    if self.is_forward:
                        out[RESULT] = images.result(normalised, slot, channel, pixel)
                        continue
                    grad = out["residual_grad"] = images.gradient(normalised, slot, channel, pixel)
                    out["data_grad"] = grad * scale(channel)
                    if corrects:
                        out["data_grad"] -= centred * slope(channel) + level(channel)
                    if sums:
                        self._add(sums, channel, grad, centred)
