"""The largest finite magnitude in each channel of a float32 image tensor."""

import math

from tvm import tirx

from . import builder as k
from .atomics import raise_word
from .builder import Array, Expr
from .butterfly import across_lanes
from .half_range import largest_finite
from .memory import move, vector_width
from .registers import held
from .warp import LANES

_THREADS, _IN_FLIGHT = 256, 8


def measure_channels(image: Array, channels: int, run: Expr, sizes: Array, first: int, runs: Expr = None) -> None:
    """A kernel that raises sizes[first:], which hold floats' bits.

    A channel has `runs` of `run` elements in memory. Their number is needed only with run-time lengths.
    """
    runs = image.size // (channels * run) if runs is None else runs
    if isinstance(run, int) and run == 1:
        _measure_rows(image, channels, runs, sizes, first)
    else:
        _measure_runs(image, channels, runs, run, sizes, first)


def _measure_runs(image: Array, channels: int, runs: Expr, run: Expr, sizes: Array, first: int) -> None:
    """A warp takes a stretch of one run."""
    width = vector_width(image.dtype, run)
    grid = [runs * channels, k.ceil_div(run, _IN_FLIGHT * LANES * width), LANES]
    with k.launch(k.ceil_div(math.prod(grid), _THREADS), _THREADS) as (block, thread):
        number, stretch, lane = map(held, k.unravel(block * _THREADS + thread, grid))
        values = k.local("values", _IN_FLIGHT * width, image.dtype)
        for i in range(_IN_FLIGHT):
            at = ((stretch * _IN_FLIGHT + i) * LANES + lane) * width
            move(
                values,
                i * width,
                image,
                image.offset([number, at], [run, 1]),
                width,
                k.all_of(number < grid[0], at < run),
            )
        largest = across_lanes(largest_finite(values[i] for i in range(values.size)), LANES, tirx.max)
        with k.when(k.equal(lane, 0)):
            raise_word(sizes, first + k.divide(number, channels)[1], _bits(largest))


def _measure_rows(image: Array, channels: int, pixels: Expr, sizes: Array, first: int) -> None:
    """A block takes some vectors of some pixels."""
    width = vector_width(image.dtype, channels)
    across = min(channels // width, LANES)
    down = _THREADS // across
    grid = [k.ceil_div(pixels, down * _IN_FLIGHT), k.ceil_div(channels, across * width)]
    with k.launch(math.prod(grid), down * across) as (block, thread):
        (stage,) = k.shared((down * across * width, image.dtype))
        (stretch, part), (line, vector) = k.unravel(block, grid), k.unravel(thread, [down, across])
        values, channel = k.local("values", _IN_FLIGHT * width, image.dtype), held((part * across + vector) * width)
        for i in range(_IN_FLIGHT):
            pixel = (stretch * _IN_FLIGHT + i) * down + line
            exists = k.all_of(pixel < pixels, channel < channels)
            move(values, i * width, image, image.offset([pixel, channel], [channels, 1]), width, exists)
        for v in range(width):
            stage[thread * width + v] = largest_finite(values[i * width + v] for i in range(_IN_FLIGHT))
        k.barrier()
        own, largest = held(part * across * width + thread), k.local("largest", 1, image.dtype)
        with k.when(k.all_of(thread < across * width, own < channels)):
            largest[0] = 0
            for other in k.unrolled(down):
                largest[0] = tirx.max(largest[0], stage[other * across * width + thread])
            raise_word(sizes, first + own, _bits(largest[0]))


def _bits(size: Expr) -> Expr:
    return tirx.reinterpret("uint32", size)
