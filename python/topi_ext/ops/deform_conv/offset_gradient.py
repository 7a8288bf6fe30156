"""The gradients of the offsets and the mask, from those of the columns. It can also scatter the input's."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from tvm.target import Target

from ...kernels import builder as k
from ...kernels import warp
from ...kernels.atomics import FLOATS_AT_ONCE, add_floats
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_lanes
from ...kernels.memory import move
from ...kernels.pixel_rows import Chunk, Rows
from ...kernels.registers import held
from ...kernels.sampling import Corner, Sample, corner_steps, corners, first_corner, load_corners, total, touches_image
from ...kernels.tensor_core import WARP
from ...runtime.workload import CHANNELS_FIRST
from .offsets import Offsets
from .packing import Packing, largest_divisor
from .patches import Patches

_STAGING_BYTES = 32 << 10
_TAPS_AHEAD = 2  # The columns come from device memory, whose latency one tap does not cover.


def scatters_in_pairs(packing: Packing) -> bool:
    """Atomics cost by the cache line. A narrow offset group then has a plane of its own, where neighbours share one."""
    return packing.group_width <= 16 and packing.w.size[-1] != 1


class OffsetGradient:
    """Some lanes share a pixel and an offset group, and go through its taps.

    Offsets and masks pass through shared memory, where their gradients replace them, so both move coalesced.
    """

    def __init__(self, packing: Packing, target: Target, lanes: int) -> None:
        self.packing, self.target, w, scatters = packing, target, packing.w, packing.w.gives_data
        self.width = FLOATS_AT_ONCE if scatters else packing.vector
        self.lanes = math.gcd(lanes, packing.group_width // self.width)
        self._sides = 2 if scatters and scatters_in_pairs(packing) else 1  # Lanes that share a row of corners.
        self._team, self._steps = self.lanes * self._sides, corner_steps(w.size)[:: self._sides]
        self._dtype, self._per_sample = w.offset_and_mask[0].dtype, [len(w.size), 1][: len(w.offset_and_mask)]
        for threads in (256, 128, 64, WARP):
            self.threads = threads
            self.groups = math.gcd(w.offset_groups, min(WARP, threads // 8) // self._team or 1)
            self.pixels = threads // (self.groups * self._team)
            self._pitches = [self.groups * w.taps * count | 1 for count in self._per_sample]
            self.shared = [(self.pixels * pitch, self._dtype) for pitch in self._pitches]
            if k.shared_bytes(*self.shared) <= _STAGING_BYTES:
                break

    def launch(
        self,
        chunk: Chunk,
        image: Rows | None,
        columns: Array,
        offsets: Offsets,
        outs: Sequence[Array],
        sums: Rows | None,
    ) -> None:
        """Writes `outs` if it has the `image`, and adds the input's gradient to `sums` if given."""
        packing, w = self.packing, self.packing.w
        patches = Patches(chunk.count, w.out_size, self.pixels)
        grid = [patches.count, w.offset_groups // self.groups]
        with k.launch(math.prod(grid), self.threads, min(16, 1024 // self.threads)) as (block, thread):
            stages = k.shared(*self.shared)
            patch, group_block = k.unravel(block, grid)

            def staged(arrays: Sequence[Array]) -> Iterator[tuple[Expr, Array, Expr, Array, Expr]]:
                """Whether each element's pixel exists, and its place in shared and in global memory."""
                for stage, array, count, pitch in zip(stages, arrays, self._per_sample, self._pitches):
                    channels = self.groups * w.taps * count
                    for member, channel in self._elements(channels, thread):
                        exists, pixel = patches.pixel(patch, member)
                        n, flat = k.unravel(pixel, [chunk.count, packing.pixels])
                        index = offsets.index(array, count, chunk.first + n, flat, group_block * channels + channel)
                        yield exists, stage, member * pitch + channel, array, index

            for _, stage, at, array, index in staged(offsets.arrays):
                stage[at] = array[index]
            k.barrier()
            member, own_group, side, lane = k.unravel(thread, [self.pixels, self.groups, self._sides, self.lanes])
            exists, pixel = patches.pixel(patch, member)
            n, flat = k.unravel(pixel, [chunk.count, packing.pixels])
            first_column = k.let((group_block * self.groups + own_group) * packing.group_width + lane * self.width)
            for tap in k.serial(w.taps):
                slots = [
                    (stage, k.let(member * pitch + (own_group * w.taps + tap) * count + i))
                    for stage, count, pitch in zip(stages, self._per_sample, self._pitches)
                    for i in range(count)
                ]
                position, scale = offsets.decode(offsets.origin(flat, tap), [stage[at] for stage, at in slots])
                sample = Sample(w.size, position, k.let)
                first = first_corner(n, sample) + side
                weights = self._own(side, sample.weight)
                adds = k.all_of(exists, touches_image(w.size, position))
                scatter = None if sums is None else self._scatter(sums, weights, first, scale, adds)
                corner_sums = self._corner_sums(image, columns, pixel, tap, first, first_column, scatter)
                if image is None:
                    continue
                slopes = [self._own(side, functools.partial(sample.slope, axis=axis)) for axis in range(len(w.size))]
                found = [total(slope * corner_sums[i] for i, slope in enumerate(along)) * scale for along in slopes]
                found += [total(weight * corner_sums[i] for i, weight in enumerate(weights))] * w.masked
                found = [across_lanes(value, self._team) for value in found]
                if self._team > 1:
                    warp.sync()
                with k.when(k.equal(side + lane, 0)):
                    for (stage, at), value in zip(slots, found):
                        stage[at] = value
            k.barrier()
            for exists, stage, at, array, index in staged(outs):
                with k.when(exists):
                    array[index] = stage[at]

    def _own(self, side: Expr, value: Callable[[Corner], Expr]) -> list[Expr]:
        """A value for each of this lane's corners."""
        values = [value(corner) for corner in corners(self.packing.w.size)]
        if self._sides == 2:
            values = [k.select(side > 0, right, left) for left, right in zip(values[::2], values[1::2])]
        return [k.let(one) for one in values]

    def _elements(self, channels: int, thread: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Deals out the (pixel, channel) of a patch in the order of memory."""
        loop = k.unrolled if self.pixels * channels <= 32 * self.threads else k.serial
        first = self.packing.w.layout == CHANNELS_FIRST
        across = self.pixels if first else min(WARP, self.threads // self.pixels * 4, self.threads)
        down = self.threads // across
        outer, inner = k.unravel(thread, [down, across])
        lines, length = (channels, self.pixels) if first else (self.pixels, channels)
        for turn in loop(k.ceil_div(lines, down)):
            for part in loop(k.ceil_div(length, across)):
                line, at = turn * down + outer, part * across + inner
                with k.when(
                    k.all_of(k.any_of(lines % down == 0, line < lines), k.any_of(length % across == 0, at < length))
                ):
                    yield (at, line) if first else (line, at)

    def _corner_sums(
        self,
        image: Rows | None,
        columns: Array,
        pixel: Expr,
        tap: Expr,
        first: Expr,
        first_column: Expr,
        scatter: Callable[[Expr, list[Expr]], None] | None,
    ) -> Array:
        """For each corner, this lane's share of the sum of its values times the column's gradients."""
        packing, width = self.packing, self.width
        count, turns = len(self._steps), packing.group_width // (self.lanes * width)
        corner_sums = k.local("corner_sums", count, "float32")
        corner_sums.clear()
        at_once = largest_divisor(turns, 8 // count)
        for turn in k.serial(turns // at_once):
            own = [k.let(first_column + (turn * at_once + i) * self.lanes * width) for i in range(at_once)]
            grads, values = (
                k.local("grads", at_once * width, columns.dtype),
                k.local("corners", at_once * count * width, columns.dtype),
            )
            for i, column in enumerate(own):
                index = held(packing.column_row(pixel, tap) + packing.column_step(column))
                move(grads, i * width, columns, index, width)
                later = k.minimum(_TAPS_AHEAD, packing.w.taps - 1 - tap) * packing.bundle_width
                k.ptx("prefetch.global.L2", columns.at(index + later))
                if image:
                    load_corners(values, i * count * width, image, self._steps, first, column, width)
            for i, column in enumerate(own):
                wide = [k.let(k.cast(grads[i * width + v], "float32")) for v in range(width)]
                for corner in k.unrolled(count if image else 0):
                    at = (i * count + corner) * width
                    corner_sums[corner] = total(
                        [corner_sums[corner], *(g * k.cast(values[at + v], "float32") for v, g in enumerate(wide))]
                    )
                if scatter:
                    scatter(column, wide)
        return corner_sums

    def _scatter(
        self, sums: Rows, weights: Sequence[Expr], first: Expr, scale: Expr, counted: Expr
    ) -> Callable[[Expr, list[Expr]], None]:
        counted = k.let(counted)

        def scatter(column: Expr, grads: list[Expr]) -> None:
            for weight, step in zip(weights, self._steps):
                with k.when(k.all_of(counted, weight > 0.0)):
                    factor = k.let(weight * scale)
                    add_floats(sums.array, sums.index(first + step, column), [factor * g for g in grads], self.target)

        return scatter
