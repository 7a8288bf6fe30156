"""Forward and backward-data as one gather, so that a kernel can serve both."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...autotvm.space import require
from ...kernels.builder import Expr, all_of, ceil_div, equal, row_major, serial, steps, unrolled, when, within
from ...kernels.images import Image, three_axes
from ..operator import BACKWARD_DATA
from . import compute
from .workload import ConvWorkload

_PIECE = 8  # Taps. A shift by a multiple of it keeps every vector load aligned.


class Axis(NamedTuple):
    """Result pixel j reads, through tap k, source pixel (j x `spread` + k x `gap` + `shift`) / `phases`, if whole.

    A tile of results is a multiple of `phases` long, so that all tiles read alike.
    """

    length: Expr
    source_length: Expr
    taps: int
    spread: int
    gap: int
    shift: int
    phases: int

    def reads(self, j: Expr, k: Expr) -> tuple[Expr, Expr]:
        """Whether there is such a source pixel, and its offset from the tile's origin."""
        scaled = j * self.spread + k * self.gap + self.shift
        return (True, scaled) if self.phases == 1 else (equal(scaled % self.phases, 0), scaled // self.phases)

    def offsets(self, tile: int) -> tuple[int, ...]:
        """Those that a tile reads, in order."""
        return _offsets(self, tile)

    def span(self, tile: int) -> int:
        return self.offsets(tile)[-1] + 1 - self.offsets(tile)[0]

    def step(self, tile: int) -> int:
        """From one tile's origin to the next."""
        return tile * self.spread // self.phases

    def tiles(self, tile: int) -> Expr:
        return ceil_div(self.length, tile)

    def origins(self, tile: int) -> range:
        return steps(self.tiles(tile) * self.step(tile), self.step(tile))

    def tile_choices(self, *wanted: int) -> list[int]:
        """The wanted lengths that suit this axis, and the least one."""
        fitting = [n for n in wanted if n % self.phases == 0 and n < 2 * self.length]
        return sorted({self.phases, *fitting})

    def users(self, tile: int, offset: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Unrolled: each (j, k) that reads the source pixel at `offset`."""
        for j in unrolled(tile):
            scaled = (offset * self.phases - self.shift - j * self.spread) * (1 if self.gap > 0 else -1)
            k = scaled // abs(self.gap)
            with when(all_of(equal(scaled % abs(self.gap), 0), within(k, self.taps))):
                yield j, k

    def readers(self, tile: int, k: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Unrolled: each (j, offset) that tap `k` joins."""
        for j in unrolled(tile):
            exists, offset = self.reads(j, k)
            with when(exists):
                yield j, offset


@functools.lru_cache(4096)
def _offsets(axis: Axis, tile: int) -> tuple[int, ...]:
    reads = [axis.reads(j, k) for j in range(tile) for k in range(axis.taps)]
    return tuple(sorted({offset for exists, offset in reads if exists}))


class Sweep(NamedTuple):
    """A walk over a tile's source rows along depth or height.

    Unrolled, it holds all taps and reads each row once. Rolled, it takes a tap at a time, in a real loop.
    """

    axis: Axis
    tile: int
    rolled: bool = False

    @property
    def taps_held(self) -> int:
        return 1 if self.rolled else self.axis.taps

    @property
    def rows_unrolled(self) -> int:
        return self.tile if self.rolled else self.axis.span(self.tile)

    @property
    def rows_read(self) -> int:
        return self.tile * self.axis.taps // self.axis.phases if self.rolled else len(self.axis.offsets(self.tile))

    def first_taps(self) -> Iterator[Expr]:
        return serial(self.axis.taps if self.rolled else 1)

    def rows(self, first_tap: Expr) -> Iterator[tuple[Expr, Iterator[tuple[Expr, Expr]]]]:
        """Yields a row's offset, and the (result, held tap) pairs that use it. Walk those once."""
        if self.rolled:
            for j, offset in self.axis.readers(self.tile, first_tap):
                yield offset, iter([(j, 0)])
        else:
            for row in unrolled(self.rows_unrolled):
                offset = row + self.axis.offsets(self.tile)[0]
                yield offset, self.axis.users(self.tile, offset)


class Gather:
    """For backward-weight this is the forward pass: `source` is the input, and `result` the incoming gradient."""

    def __init__(self, w: ConvWorkload) -> None:
        require(w.dtype != "int8", "has no int8 form")
        require(w.batch != 0, "takes no empty batch")
        require(max(w.kernel) <= 128 and max(w.stride) <= 16, "takes up to 128 taps an axis, and strides up to 16")
        require(
            w.groups * w.out_channels * w.in_channels * math.prod(w.kernel) < 1 << 28,
            "takes under 2^28 weights",
        )
        require(max(*w.typical.size, *w.typical.out_size, *w.dilation) < 1 << 28, "takes axes under 2^28 pixels")
        self.workload, self.groups, self.dtype = w, w.groups, w.dtype
        self.source_width, self.result_width = compute.widths(w)
        sizes = zip(three_axes(w.size), three_axes(w.out_size), three_axes(w.kernel))
        steps = zip(three_axes(w.stride), three_axes(w.dilation), three_axes([pair[0] for pair in w.padding], 0))
        self.axes = [
            Axis(n, m, taps, 1, -gap, before, stride)
            if w.direction == BACKWARD_DATA
            else Axis(m, n, taps, stride, gap, -before, 1)
            for (n, m, taps), (stride, gap, before) in zip(sizes, steps)
        ]
        self.taps, self.pieces = math.prod(w.kernel), 1
        source_size, size = (
            tuple(axis.source_length for axis in self.axes),
            tuple(axis.length for axis in self.axes),
        )
        self.source = Image(w.batch, w.groups * self.source_width, source_size, w.layout, w.dtype)
        self.result = Image(w.batch, w.groups * self.result_width, size, w.result_layout, w.dtype)

    def in_pieces(self) -> "Gather":
        """For a kernel that holds a row of taps in registers: a long row as `pieces` short ones, the last padded."""
        across = self.axes[2]
        if across.taps <= 2 * _PIECE or across.phases > 1:
            return self
        short = copy.copy(self)
        short.axes, short.pieces = [*self.axes[:2], across._replace(taps=_PIECE)], ceil_div(across.taps, _PIECE)
        short.taps = self.taps // across.taps * _PIECE
        return short

    def shift_of(self, piece: Expr) -> Expr:
        """How much further along a row of the source this piece reads than the first."""
        return piece * self.axes[2].taps * self.axes[2].gap

    def tap_of(self, piece: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """Whether a piece's tap is one of the whole row's, and which."""
        whole, taps = piece * self.axes[2].taps + tap, self.workload.kernel[-1]
        return taps % self.axes[2].taps == 0 or whole < taps, whole

    def weight_offset(self, source: Expr, result: Expr, taps: list[Expr]) -> Expr:
        """The flat index of `compute.weight_index`, given taps along all three axes."""
        w = self.workload
        shape = w.kernel_order(w.groups * w.out_channels, w.in_channels, w.kernel)
        index = compute.weight_index(w, source, result, taps[-len(w.kernel) :])
        return sum(at * stride for at, stride in zip(index, row_major(shape)))

    def leading_taps(self) -> Iterator[tuple[Expr, Expr]]:
        """Loops over depth and height taps, unrolled where that is short."""
        depth, height, _ = self.axes
        for kd in serial(depth.taps):
            for kh in (unrolled if height.taps <= 3 else serial)(height.taps):
                yield kd, kh

    def vector_choices(self) -> list[int]:
        """How many result channels a thread can take: part of a group, or whole groups of one source channel."""
        spans_groups = self.source_width == 1 and self.source.channels_last
        return [
            count
            for count in (1, 2, 4, 8)
            if self.result_width % count == 0
            or (spans_groups and count % self.result_width == 0 and self.result.channels % count == 0)
        ]


gather_of = functools.lru_cache(256)(Gather)
