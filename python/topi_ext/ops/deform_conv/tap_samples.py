"""A chunk's samples, one for each tap of each output pixel and offset group, as `CellSort` takes them."""

from typing import NamedTuple

from ...kernels import builder as k
from ...kernels.builder import Expr
from ...kernels.cell_sort import CellSort, Record, Sampling
from ...kernels.pixel_rows import Chunk
from ...runtime.workload import CHANNELS_FIRST
from .offsets import Offsets
from .packing import Packing


class TapSample(NamedTuple):
    image: Expr
    pixel: Expr
    group: Expr
    tap: Expr
    record: Record


def sampling(packing: Packing, images: Expr) -> Sampling:
    w = packing.w
    return Sampling(
        w.size,
        images,
        w.offset_groups,
        packing.group_width,
        packing.vector,
        packing.pixels * w.taps,
        packing.column_step,
    )


def cell_sort(packing: Packing, images: Expr, ranked: bool = True) -> CellSort:
    return CellSort(sampling(packing, images), ranked)


def read_sample(packing: Packing, chunk: Chunk, offsets: Offsets, number: Expr) -> TapSample:
    """Samples are numbered in the order of their offsets in memory."""
    w = packing.w
    if w.layout == CHANNELS_FIRST:
        n, group, tap, flat = k.unravel(number, [chunk.count, w.offset_groups, w.taps, packing.pixels])
    else:
        n, flat, group, tap = k.unravel(number, [chunk.count, packing.pixels, w.offset_groups, w.taps])
    position, scale = offsets.read(chunk.first + n, flat, group, tap)
    return TapSample(n, flat, group, tap, Record(packing.column_row(n * packing.pixels + flat, tap), scale, position))
