"""What the kernels share whose block takes a slab of one image: eight channels of an offset group, in a `Plane`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...autotvm.space import require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move, vector_width
from ...kernels.pixel_rows import Channels, Chunk, InPlace
from ...kernels.plane import CHANNELS, HALF, Plane
from ...kernels.registers import held
from ...kernels.tensor_core import WARP
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST
from .compute import weight_at
from .offsets import Offsets
from .packing import Packing

STRIP = WARP  # Output pixels that a warp takes at once.
MANY_PLANES = 96  # Each gets a block, and fewer leave much of the GPU idle.
FEW_PIXELS = 1024  # A block is soon done with so many, whatever the others do.


class Samples(NamedTuple):
    """A lane's: one tap of `length` pixels, from a multiple of that on."""

    pixel: Expr
    length: int
    tap: Expr


class Slabs:
    def __init__(self, packing: Packing) -> None:
        self.packing, self.w, w = packing, packing.w, packing.w
        require(len(w.size) == 2, "needs 2-D images")
        self.plane, self._group_width = Plane(w.size), w.channels // w.offset_groups
        self.per_group, self.strips = k.ceil_div(self._group_width, CHANNELS), k.ceil_div(packing.pixels, STRIP)
        self.grid = [w.batch, w.offset_groups, self.per_group]
        weight_groups = (
            (min(first + CHANNELS, end) - 1) // w.in_channels - first // w.in_channels + 1
            for end in range(self._group_width, w.channels + 1, self._group_width)
            for first in range(end - self._group_width, end, CHANNELS)
        )
        self.filters = max(weight_groups) * w.out_channels  # That a slab's channels feed.

    def require_blocks(self, fewest: int) -> None:
        """A smaller batch takes no less time, so a larger one's record must not carry over."""
        is_worthwhile = math.prod(self.grid) >= fewest or self.packing.pixels <= FEW_PIXELS
        require(is_worthwhile, "has too few planes to fill the GPU")

    def begin(self, block: Expr) -> None:
        self.image, self._group, self.slab = map(held, k.unravel(block, self.grid))
        self.column = held((self._group * self.per_group + self.slab) * CHANNELS)  # As `in_place` counts them.
        self._first_channel, w = held(self._group * self._group_width + self.slab * CHANNELS), self.w
        self._first_filter = (
            0 if w.groups == 1 else held(k.divide(self._first_channel, w.in_channels)[0] * w.out_channels)
        )

    def has(self, pixel: Expr) -> Expr:
        """Whether a pixel of a strip exists."""
        return k.any_of(self.packing.pixels % STRIP == 0, pixel < self.packing.pixels)

    def in_place(self, array: Array) -> InPlace:
        """The input or its gradient."""
        channels = Channels(self.w.channels, self._group_width, self.per_group * CHANNELS)
        return InPlace(array, self.w.layout, self.packing.volume, channels, Chunk(0, self.w.batch))

    def fill(
        self, words: Array, data: Array, thread: Expr, threads: int, units: Callable[[Expr], Array] | None = None
    ) -> None:
        """Copies the slab of the input to the plane, times any `units` of the half pixel at a channel."""
        for inside, pixel, slot, channel in self.plane.halves(thread, threads, border=1):
            values = self.in_place(data).read(self.image, pixel, self.column + channel, HALF, inside)
            wide, factors = k.local("wide", HALF, "float32"), units(channel) if units else None
            for v in k.unrolled(HALF):
                wide[v] = k.cast(values[v], "float32") * factors[v] if factors else values[v]
            move(words, slot * CHANNELS + channel, wide, 0, HALF)

    def weight(self, kernel: Array, own_filter: Expr, channel: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """Whether one of the slab's filters has a weight for one of its channels, and its index."""
        w, number = self.w, held(self._first_filter + own_filter)
        weight_group, member = k.divide(held(self._first_channel + channel), w.in_channels)
        feeds = k.within(number - weight_group * w.out_channels, w.out_channels)
        index = kernel.offset(weight_at(w, number, member, tap), k.row_major(w._specs()[1].shape))
        return k.all_of(self.slab * CHANNELS + channel < self._group_width, feeds), index

    def grads(self, grad: Array, pixel: Expr, own_filter: Expr, shape: Sequence[int], reach: int) -> list[list[Expr]]:
        """The output's gradient for a `shape` of pixels and the slab's filters, each from a multiple of its length.

        Other lanes' filters `reach` so far. Those that do not exist give zeros.
        """
        w, pixels, last = self.w, self.packing.pixels, self.w.layout == CHANNELS_LAST
        run = vector_width(w.dtype, shape[1], w.out_channels) if last else vector_width(w.dtype, shape[0], pixels)
        strides = [w.filters * pixels, *((w.filters, 1) if last else (1, pixels))]
        places, first = (shape[1], 1) if last else (1, shape[0]), held(self._first_filter + own_filter)
        loaded, whole = k.local("loaded", shape[0] * shape[1], w.dtype), w.groups == 1 and reach == w.filters
        for i in range(0, shape[0], 1 if last else run):
            for j in range(0, shape[1], run if last else 1):
                exists = k.all_of(self.has(pixel + i), k.any_of(whole, first + j < w.filters))
                index = grad.offset([self.image, pixel + i, first + j], strides)
                move(loaded, k.dot([i, j], places), grad, index, run, exists)
        return [[loaded[k.dot([i, j], places)] for j in range(shape[1])] for i in range(shape[0])]

    def stored(self, offsets: Offsets, samples: Samples) -> list[Array]:
        """Starts to load the samples' offsets, and any masks."""
        found = []
        for array, count in zip(offsets.arrays, (2, 1)):
            found.append(k.local("stored", count * samples.length, array.dtype))
            for at, run, exists, index in self.runs(offsets, samples, array, count):
                move(found[-1], at, array, index, run, exists)
        return found

    def decode(self, offsets: Offsets, samples: Samples, stored: Sequence[Array], i: int) -> tuple[list[Expr], Expr]:
        """One sample's position and scale."""
        own = [stored[0][self.place(samples, 2, i, axis)] for axis in range(2)] + [mask[i] for mask in stored[1:]]
        position, scale = offsets.decode([held(at) for at in offsets.origin(held(samples.pixel + i), samples.tap)], own)
        return [held(at) for at in position], held(scale)

    def place(self, samples: Samples, per_sample: int, i: int, component: int) -> int:
        """Where offsets, masks or their gradients lie in registers, which is in the order of memory."""
        return component * samples.length + i if self.w.layout == CHANNELS_FIRST else i * per_sample + component

    def runs(
        self, offsets: Offsets, samples: Samples, array: Array, per_sample: int
    ) -> Iterator[tuple[int, int, Expr, Expr]]:
        """Those values as aligned vectors: the place in registers, the length, whether it exists, and the index."""
        first = self.w.layout == CHANNELS_FIRST
        run = vector_width(array.dtype, samples.length, self.packing.pixels) if first else per_sample
        channel = held((self._group * self.w.taps + samples.tap) * per_sample)
        for i in range(0, samples.length, run if first else 1):
            for component in range(per_sample if first else 1):
                index = offsets.index(array, per_sample, self.image, samples.pixel + i, channel + component)
                yield self.place(samples, per_sample, i, component), run, self.has(samples.pixel + i), index
