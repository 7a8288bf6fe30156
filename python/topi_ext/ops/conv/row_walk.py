"""A walk down the rows of a whole batch, as if it were one tall image, and the rings of rows that it stages.

A step stages one row of the incoming gradient, and the input rows that no earlier step has. A height tap then joins
one of those input rows to the gradient's row of this step or of an earlier one, so no row is staged twice.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...autotvm.space import require
from ...kernels import builder as k
from ...kernels import hopper
from ...kernels.builder import Array, Expr
from ...kernels.hopper import SWIZZLE_BYTES, WARPGROUP
from ...kernels.images import Image
from ...kernels.memory import VECTOR_BYTES, copy_async, move, vector_width
from ...kernels.tensor_core import load_matrices
from ...runtime.lengths import typical
from ...runtime.workload import itemsize
from .geometry import Gather

MOST_STEPS = 1 << 30
_DEPTH_BYTES = 32  # Of one `wgmma`.


class Place(NamedTuple):
    """Where a step is in the incoming gradient."""

    image: Expr
    depth: Expr
    row: Expr
    column: Expr


class Walk:
    """Strips are `images` images deep, and `spans` times the depth of a `wgmma` wide."""

    def __init__(self, gather: Gather, images: int, spans: int) -> None:
        depth, height, across = gather.axes
        self.images, self.spans, self.span = images, spans, _DEPTH_BYTES // itemsize(gather.dtype)
        self.width = spans * self.span
        # With a dilation, a strip takes every so-manieth row, which keeps the taps one step apart.
        self._skip = height.gap if height.spread == 1 else 1
        reaches = [divmod(tap * height.gap // self._skip, height.spread) for tap in range(height.taps)]
        self.phases = sorted({phase for _, phase in reaches})
        # For each height tap: how many steps ago its gradient's row came, and which of the input rows it takes.
        self.taps = [(lag, self.phases.index(phase)) for lag, phase in reaches]
        self.lag, pace = reaches[-1][0], self._skip * height.spread
        rows = k.ceil_div(height.length, self._skip)
        self._idle = max(0, k.ceil_div(-height.shift - self._skip + 1 - self.phases[-1], pace))
        with_input = k.minimum(rows + self.lag, (height.source_length - 1 - height.shift) // pace + 1)
        # Rows of zeros keep a strip's gradient from meeting the next one's input.
        length = k.maximum(k.maximum(with_input, rows + self.lag - self._idle), 1)
        self.stages_every_row = self._idle <= self.lag  # Else the last rows of the gradient may meet only padding.
        self._lengths = [k.ceil_div(gather.result.batch, images), depth.length, across.tiles(self.width)]
        self._lengths += [self._skip, length]
        self.steps = math.prod(self._lengths)
        require(typical(self.steps) < MOST_STEPS, "takes under 2^30 rows")

    def place(self, step: Expr) -> Place:
        """Step number `steps` lies past the batch's end, so it stages zeros."""
        group, depth, strip, first, position = k.unravel(step, self._lengths)
        return Place(group * self.images, depth, k.let(first + position * self._skip), strip * self.width)

    def has_input(self, step: Expr) -> Expr:
        """False where a step's input rows all lie in the padding above an image."""
        return self._idle == 0 or k.unravel(step, [1, self._lengths[-1]])[1] >= self._idle


def _dealt(lengths: Sequence[int], thread: Expr) -> Iterator[list[Expr]]:
    """Deals a box's points to a warpgroup. Threads take the last axes, so a thread's points are constants apart."""
    shares: list[int] = []
    for length in reversed(lengths):
        room = WARPGROUP // math.prod(shares)
        even = max(n for n in range(1, min(length, room) + 1) if length % n == 0)
        shares.insert(0, even if 2 * even > min(length, room) else k.ceil_div(length, k.ceil_div(length, room)))
    turns = [k.ceil_div(*pair) for pair in zip(lengths, shares)]
    beyond, *own = k.unravel(thread, [1, *shares])
    with k.when(k.any_of(math.prod(shares) == WARPGROUP, k.equal(beyond, 0))):
        for turn in k.unrolled(math.prod(turns)):
            axes = zip(own, shares, turns, k.row_major(turns))
            point = [at + turn // stride % count * share for at, share, count, stride in axes]
            with k.when(k.all_of(*(n % share == 0 or at < n for at, n, share in zip(point, lengths, shares)))):
                yield point


def _run(image: Image) -> int:
    """The elements in one copy."""
    run = vector_width(image.dtype, image.channels if image.channels_last else image.size[-1])
    require(run * itemsize(image.dtype) >= 4, "needs an even innermost length in half precision")
    return run


def _copy(tile: Array, to: Expr, array: Array, image: Image, corner: list[Expr], point: list[Expr], run: int) -> None:
    """`corner` and `point` add up to (image, channel, depth, height, width)."""
    lengths = (image.batch, image.channels, *image.size)
    inside = k.all_of(*(k.within(a + b, length) for a, b, length in zip(corner, point, lengths)))
    index = array.offset(corner, image.strides) + array.offset(point, image.strides)
    copy_async(tile, to, array, index, run, inside)


class GradientRows:
    """A slot holds one row of a strip, swizzled, as the B of a `wgmma`."""

    def __init__(self, image: Image, walk: Walk, channels: int) -> None:
        self.image, self.walk, self.channels = image, walk, channels
        self.is_transposed = image.channels_last and itemsize(image.dtype) == 2
        # TF32 operands must have their pixels innermost, so channels-last ones are copied a word at a time.
        self.run = 1 if image.channels_last and not self.is_transposed else _run(image)
        pixels, self._line = walk.images * walk.width, SWIZZLE_BYTES // itemsize(image.dtype)
        self._lines, inner = (pixels, channels) if self.is_transposed else (channels, pixels)
        self.size = self._lines * k.round_up(inner, self._line)

    def _index(self, channel: Expr, pixel: Expr, swizzled: bool = True) -> Expr:
        line, at = (pixel, channel) if self.is_transposed else (channel, pixel)
        mask = (line & 7) * (self._line // 8) if swizzled else 0
        return (at // self._line * self._lines + line) * self._line + (at % self._line ^ mask)

    def fill(self, tile: Array, slot: Expr, array: Array, place: Place, first_channel: Expr, thread: Expr) -> None:
        corner = [place.image, first_channel, place.depth, place.row, place.column]
        for image, channel, column in self._points(thread):
            to = slot * self.size + self._index(channel, image * self.walk.width + column)
            _copy(tile, to, array, self.image, corner, [image, channel, 0, 0, column], self.run)

    def _points(self, thread: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        images, width, run = self.walk.images, self.walk.width, self.run
        if self.is_transposed:
            return ((n, c * run, w) for n, w, c in _dealt([images, width, self.channels // run], thread))
        if self.image.channels_last:  # A warp reads whole sectors, and writes to all banks.
            points = _dealt([images, width // 4, self.channels // 8, 4, 8], thread)
            return ((n, eight * 8 + c, four * 4 + w) for n, four, eight, w, c in points)
        return ((n, c, w * run) for n, c, w in _dealt([images, self.channels, width // run], thread))

    def add_up(self, sums: Array, tile: Array, slot: Expr, pair: Expr, share: tuple[Expr, int]) -> None:
        """Adds some of a slot's pixels to the sums of the channels `pair_channel(pair, 0 and 1)`.

        `share` is this thread's number among those that have the pair, and how many they are.
        """
        run = 1 if self.is_transposed else vector_width(tile.dtype)
        for item in k.shared_out(self.walk.images * self.walk.width // run, *share):
            raw = k.local("raw", 2 * run, tile.dtype)
            for side in range(2 - self.is_transposed):
                start = slot * self.size + self._index(self.pair_channel(pair, side), item * run)
                move(raw, side * run, tile, start, 2 if self.is_transposed else run)
            for i in k.unrolled(2 * run):
                sums[i // run] += k.cast(raw[i], "float32")

    def pair_channel(self, pair: Expr, side: Expr) -> Expr:
        """Either way, a warp's reads fall in different banks."""
        return 2 * pair + side if self.is_transposed else pair + side * (self.channels // 2)

    def describe(self, tile: Array, slot: Expr) -> Expr:
        return k.let(hopper.describe(tile, slot * self.size, hopper.swizzled(self._lines * SWIZZLE_BYTES)))

    def moved(self, descriptor: Expr, span: int) -> Expr:
        """The descriptor of one of a slot's spans, counted through its images."""
        start = self._index(0, span * self.walk.span, swizzled=False) * itemsize(self.image.dtype)
        return descriptor + k.cast(start // VECTOR_BYTES, "uint64")


class InputRows:
    """A slot holds the rows under one of the gradient's, as they lie in the image. Warps shift them as they read."""

    def __init__(self, gather: Gather, walk: Walk, channels: int, depth_taps: int) -> None:
        self.gather, self.image, self.walk, self.channels = gather, gather.source, walk, channels
        self.run, self._chunk = _run(self.image), VECTOR_BYTES // itemsize(gather.dtype)
        across, unit = gather.axes[2], 1 if self.image.channels_last else self.run
        self._low = across.shift // unit * unit
        self._width = k.round_up(across.reads(walk.width - 1, across.taps - 1)[1] + 1 - self._low, unit)
        # Pitches put the eight rows of a fragment, or its four pixels of eight words, in different banks.
        if self.image.channels_last:
            self._pitches = [1, channels + (8 if self._chunk == 8 or across.spread % 2 else 4)]
        else:
            self._pitches = [(k.ceil_div(self._width, self._chunk) | 1) * self._chunk, 1]
        self._plane = max(channels * self._pitches[0], self._width * self._pitches[1])
        self._planes = [depth_taps, len(walk.phases), walk.images]
        self.size = math.prod(self._planes) * self._plane

    def _index(self, plane: Sequence[Expr], channel: Expr, column: Expr) -> Expr:
        return k.dot(plane, k.row_major(self._planes)) * self._plane + k.dot([channel, column], self._pitches)

    def fill(self, tile: Array, slot: Expr, array: Array, place: Place, first: tuple[Expr, Expr], thread: Expr) -> None:
        """`first` is the block's first channel and depth tap."""
        (depth, height, across), run = self.gather.axes, self.run
        corner = [place.image, first[0], depth.reads(place.depth, first[1])[1], height.reads(place.row, 0)[1]]
        corner = [*map(k.let, corner), k.let(place.column * across.spread + self._low)]
        last = self.image.channels_last
        inner = [self._width, self.channels // run] if last else [self.channels, self._width // run]
        for position, phase in enumerate(self.walk.phases):
            for kd, image, slow, fast in _dealt([self._planes[0], self.walk.images, *inner], thread):
                channel, column = (fast * run, slow) if last else (slow, fast * run)
                to = slot * self.size + self._index([kd, position, image], channel, column)
                _copy(tile, to, array, self.image, corner, [image, channel, kd * depth.gap, phase, column], run)

    def origin(self, kd: Expr, channel: Expr, kw: Expr, lane: Expr) -> Expr:
        """Where a lane's part of a fragment starts, for 16 channels from `channel` and one tap."""
        if self.image.channels_last and self._chunk == 8:
            row, pixel = lane // 8 % 2 * 8, lane // 16 * 8 + lane % 8
        else:
            row, pixel = lane // 4, lane % 4 * (self._chunk // 4)
        return self._index([kd, 0, 0], channel + row, self.gather.axes[2].reads(pixel, kw)[1] - self._low)

    def load(self, to: Array, at: int, tile: Array, slot: Expr, origin: Expr, phase: int, span: int) -> None:
        """The A of a `wgmma`, for one of a slot's spans."""
        spread, (image, position) = self.gather.axes[2].spread, divmod(span, self.walk.spans)
        start = slot * self.size + self._index([0, phase, image], 0, position * self.walk.span * spread)
        if self.image.channels_last and self._chunk == 8:
            load_matrices(to, at, 4, tile.at(origin + start), transpose=True)
            return
        for register in range(4):
            index = start + self._index([0, 0, 0], register % 2 * 8, register // 2 * self._chunk * spread)
            if self._chunk == 4:
                move(to, at + register, tile, origin + index, 1)
            else:
                to[at + register] = _pair(tile, origin, index, spread)


def _pair(tile: Array, origin: Expr, offset: Expr, gap: int) -> Expr:
    """Two halves that are `gap` apart, in one word. `offset` is even. If they share a word, it is read once."""
    words, odd = k.local("words", 2, "uint32"), origin & 1
    apart = odd + gap > 1
    move(words, 0, tile, origin - odd + offset, 1)
    move(words, 1, tile, (origin + gap & -2) + offset, 1, apart)
    second = k.select(apart, 0x5400, 0x1000) + (origin + gap & 1) * 0x2200
    code = "__forceinline__ __device__ unsigned pick(unsigned a, unsigned b, int c) { return __byte_perm(a, b, c); }"
    return k.helper("pick", code, words[0], words[1], second + 0x10 + odd * 0x22, returns="uint32")
