"""The gradients of the offsets and the mask, from the corner sums that windows of pixels leave."""

import itertools
import math
from collections.abc import Sequence

from tvm import tirx

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.cell_sort import CellSort
from ...kernels.memory import move
from ...kernels.pixel_rows import InPlace
from ...kernels.registers import held
from ...kernels.sampling import Corner, total
from ...runtime.workload import TensorSpec
from .offsets import Offsets
from .packing import Packing
from .tap_samples import TapSample, read_sample


def write_offset_gradient(
    packing: Packing,
    sort: CellSort,
    sums: TensorSpec,
    scratch: dict[str, Array],
    image: InPlace,
    offsets: Offsets,
    outs: Sequence[Array],
) -> None:
    """A kernel with a thread for each sample. Only a sort that has columns may have overfull cells."""
    w, starts, has_columns = packing.w, scratch["starts"], "columns" in scratch
    rank, (slabs, samples, words) = len(w.size), sums.shape
    corners = [(*depth, y, x) for *depth, x, y in itertools.product(range(2), repeat=rank)]
    for sample_number in sort.each_number():
        sample = read_sample(packing, image.chunk, offsets, sample_number)
        found = sort.locate(sample_number, sample)
        _, scale, position = found.record
        near = [held(k.select(found.is_sorted, at, 0.0)) for at in position]
        first = [held(k.cast(tirx.floor(at), "int32")) for at in near]
        inside = [
            held(k.all_of(*(k.within(at + side, length) for at, side, length in zip(first, corner, w.size))))
            for corner in corners
        ]
        corner_sums, part = k.local("corner_sums", words, "float32"), k.local("part", words, "float32")
        start, nan = held(starts[found.cell]), held(total(k.select(tirx.isnan(at), at, 0.0) for at in position))
        overfull = held(starts[found.cell + 1] - start > sort.capacity) if has_columns else False
        for i in range(words):
            corner_sums[i] = nan
        with k.when(k.all_of(found.is_sorted, not has_columns or tirx.Not(overfull))):
            slot = held(start + scratch["ranks"][found.number])
            for slab in (k.unrolled if slabs <= 8 else k.serial)(slabs):
                move(part, 0, scratch["corner_sums"], (slab * samples + slot) * words, words)
                for i in range(words):
                    corner_sums[i] += k.select(inside[i], part[i], 0.0)
        if has_columns:
            with k.when(k.all_of(found.is_sorted, overfull)):
                own = [*zip(corners, inside)]
                _sum_corners_directly(packing, scratch["columns"], image, sample, first, own, corner_sums)

        shares = [(1.0 - (at - tirx.floor(at)), at - tirx.floor(at)) for at in near]
        n, number = image.chunk.first + sample.image, sample.group * w.taps + sample.tap
        for axis in range(rank):
            slope = _blend(corner_sums, corners, [*shares[:axis], (-1.0, 1.0), *shares[axis + 1 :]])
            outs[0][offsets.index(outs[0], rank, n, sample.pixel, number * rank + axis)] = slope * scale
        if w.masked:
            outs[1][offsets.index(outs[1], 1, n, sample.pixel, number)] = _blend(corner_sums, corners, shares)


def _blend(corner_sums: Array, corners: Sequence[Corner], factors: Sequence[tuple[Expr, Expr]]) -> Expr:
    return total(
        math.prod((pair[side] for pair, side in zip(factors, corner)), start=corner_sums[i])
        for i, corner in enumerate(corners)
    )


def _sum_corners_directly(
    packing: Packing,
    columns: Array,
    image: InPlace,
    sample: TapSample,
    first: Sequence[Expr],
    corners: Sequence[tuple[Corner, Expr]],
    corner_sums: Array,
) -> None:
    """The slow way, for a sample in an overfull cell."""
    width, strides = packing.vector, k.row_major(packing.w.size)
    for vector in k.serial(packing.group_width // width):
        column, grads = (
            held(sample.group * packing.group_width + vector * width),
            k.local("grads", width, columns.dtype),
        )
        move(grads, 0, columns, sample.record.row + packing.column_step(column), width)
        for i, (corner, inside) in enumerate(corners):
            with k.when(inside):
                pixel = held(k.dot([at + side for at, side in zip(first, corner)], strides))
                values = image.read(sample.image, pixel, column, width)
                for v in k.unrolled(width):
                    corner_sums[i] += k.cast(grads[v], "float32") * k.cast(values[v], "float32")
