"""How the tiled kernels share out a pass: each thread makes a small box of results, for a run of channels."""

import math
from collections.abc import Callable, Iterator, Sequence

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import Image, RegisterRow, three_axes
from ...kernels.warp import LANES
from ...runtime.workload import CHANNELS_FIRST
from ..operator import FORWARD
from .geometry import WindowAxis
from .workload import PoolWorkload


def three_window_axes(w: PoolWorkload) -> list[WindowAxis]:
    return [*[WindowAxis()] * (3 - len(w.size)), *w.axes]


def channels_of_a_pixel(w: PoolWorkload) -> int:
    """With channels first, each channel counts as an image."""
    return 1 if w.layout == CHANNELS_FIRST else w.channels


def sources(axis: WindowAxis, tile: int, is_forward: bool) -> list[int]:
    """The pixels that a tile of windows reads, or the windows that hold a tile of pixels, from the tile's origin."""
    if is_forward:
        return sorted({axis.pixel(window, tap) for window in range(tile) for tap in range(axis.taps)})
    offsets = (pixel - axis.pixel(0, tap) for pixel in range(tile) for tap in range(axis.taps))
    return sorted({offset // axis.stride for offset in offsets if offset % axis.stride == 0})


class Tiling:
    """A gradient's tile is a whole number of strides, so that all tiles meet their windows alike."""

    def __init__(self, w: PoolWorkload, cfg: ConfigEntity) -> None:
        self.w, self.axes, is_forward = w, three_window_axes(w), w.direction == FORWARD
        self.tile = [cfg[name].val for name in ("depth", "height", "width")]
        self.channels, self.threads = cfg["channels"].val, cfg["threads"].val
        self.skips_rows = bool(cfg["skips_rows"].val)
        all_channels = channels_of_a_pixel(w)
        sizes = (w.size, w.out_size) if is_forward else (w.out_size, w.size)
        self.source, self.result = (
            Image(w.batch * (w.channels // all_channels), all_channels, three_axes(size), w.layout, w.dtype)
            for size in sizes
        )
        strides = [axis.stride for axis in self.axes]
        require(is_forward or not any(n % step for n, step in zip(self.tile, strides)), "splits a stride")
        self.source_steps = [n * step if is_forward else n // step for n, step in zip(self.tile, strides)]
        self.sources = [sources(axis, n, is_forward) for axis, n in zip(self.axes, self.tile)]
        self.spans = [found[-1] + 1 - found[0] for found in self.sources]
        self.row_elements = self.tile[2] * self.channels
        self.counts = [k.ceil_div(length, n) for length, n in zip(self.result.size, self.tile)]
        # Adjacent threads take a slice of the channels. The rest of a block takes neighbouring tiles, whose halos
        # then come from the L1 cache.
        groups = all_channels // self.channels
        self.lanes = LANES if groups % LANES == 0 else groups
        self.slices, self.tiles = groups // self.lanes, self.result.batch * math.prod(self.counts)
        self.blocks = k.ceil_div(self.tiles * self.lanes, self.threads) * self.slices

    def each_thread(self) -> Iterator[None]:
        """Opens the kernel, and sets the thread's `image`, `channel`, `origin` and `source_origin`."""
        with k.launch(self.blocks, self.threads) as (block, thread):
            run, part = k.unravel(block, [1, self.slices])
            tile, lane = k.unravel(run * self.threads + thread, [1, self.lanes])
            with k.when(tile < self.tiles):
                self.image, *place = map(k.held, k.unravel(tile, [self.result.batch, *self.counts]))
                self.channel = k.held((part * self.lanes + lane) * self.channels)
                self.origin = [at * n for at, n in zip(place, self.tile)]
                self.source_origin = [at * n for at, n in zip(place, self.source_steps)]
                yield

    def source_row(self, dtype: str) -> RegisterRow:
        return self._row(self.source._replace(dtype=dtype), self.sources[2], self.source_steps[2])

    def result_row(self, dtype: str) -> RegisterRow:
        return self._row(self.result._replace(dtype=dtype), range(self.tile[2]), self.tile[2])

    def _row(self, image: Image, columns: Sequence[int], step: int) -> RegisterRow:
        return RegisterRow(image, columns, k.steps(self.counts[2] * step, step), self.channels, self.channels)

    def load_planes(self, arrays: Sequence[Array], depth: Expr, outside: float = 0.0) -> list[Array]:
        """For each array, the rows of one of the source's planes, as `source_row` lays them out."""
        rows = [self.source_row(array.dtype) for array in arrays]
        planes = [k.local("plane", k.round_up(self.spans[1] * row.size, 4), row.image.dtype) for row in rows]
        for height in k.unrolled(self.spans[1]):
            at = [start + found[0] + n for start, found, n in zip(self.source_origin, self.sources, (depth, height))]
            corner = [self.image, self.channel, *at, self.source_origin[2]]
            valid = k.all_of(*map(self.source_exists, (0, 1), (depth, height)))
            for array, row, plane in zip(arrays, rows, planes):  # Row by row, so that few predicates are alive.
                row.load(plane, height * row.size, array, corner, valid, outside=outside)
        return planes

    def source_exists(self, axis: int, step: Expr) -> Expr:
        """Once the loops are unrolled, no test is left for the rows that are inside for every tile."""
        length, offset = self.source.size[axis], self.sources[axis][0] + step
        at = self.source_origin[axis] + offset
        last = (self.counts[axis] - 1) * self.source_steps[axis] if isinstance(length, int) else None
        return k.all_of(
            k.any_of(offset >= 0, at >= 0), k.any_of(last is not None and last + offset < length, at < length)
        )

    def store(self, array: Array, fill: Callable[[Array, Expr, list[Expr]], None]) -> None:
        """Writes the tile. `fill` takes registers for a row, its number in the tile, and its depth and height."""
        row = self.result_row(array.dtype)
        for depth in k.unrolled(self.tile[0]):
            for height in k.unrolled(self.tile[1]):
                at, done = [self.origin[0] + depth, self.origin[1] + height], k.local("done", row.size, array.dtype)
                fill(done, depth * self.tile[1] + height, at)
                bounds = zip(at, self.result.size, self.tile)
                with k.when(k.all_of(*(k.any_of(length % n == 0, i < length) for i, length, n in bounds))):
                    row.store(array, [self.image, self.channel, *at, self.origin[2]], done)

    def shares(self, axis: int, first: Expr, count: int) -> Array:
        """For `count` windows along an axis, its factor in the reciprocal of an average's divisor."""
        found, fixed = k.local("shares", count, "float32"), self.w.fixed_divisor
        for n in k.unrolled(count):
            if fixed or self.axes[axis].taps == 1:
                found[n] = 1 / fixed if fixed and axis == 2 else 1.0
            else:
                found[n] = 1.0 / k.cast(self.axes[axis].divisor(first + n, self.w.counts_padding), "float32")
        return found
