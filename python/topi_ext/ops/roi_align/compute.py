"""The definitions: ROIAlign as a tensor expression, and its gradient as a scatter with no atomics."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tvm_ffi
from tvm import te, tirx

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.registers import held
from ...runtime.workload import TensorSpec
from ..arguments import channels_first, lay_out, take_apart
from ..stages import converted, without_bfloat16
from .geometry import (
    Box,
    Span,
    Taps,
    Window,
    beats,
    blend,
    corner_index,
    indexed_corner,
    indexed_sample,
    one_neighbour,
    pick,
    read_box,
    sample_index,
    taps,
    window,
)

if TYPE_CHECKING:
    from .workload import RoiAlignWorkload

# Opens the loop or launch over some number of independent planes, and yields one's number.
Spread = Callable[[int], Iterator[Expr]]
# A sample's number along each axis, and the side of its one neighbour that counts. None means both.
_Sample = tuple[list[Expr], Sequence[Expr | None]]
_BOTH_SIDES = (None, None)


def strides(layout: str, shape: Sequence[Any]) -> tuple[Any, ...]:
    """Of the image or box, the channel, height and width."""
    return channels_first(layout, k.row_major([1, *shape[1:]]))


class _Boxes:
    """`read_box` with a small stage for each value that it names: TVM is slow to lower it as one expression."""

    def __init__(self, w: "RoiAlignWorkload", rois: te.Tensor) -> None:
        self._count, self._stages = rois.shape[0], itertools.count()
        self._number = te.var("number", str(self._count.ty.dtype))
        self._box = read_box(w, lambda field: rois[self._number, field], self._stage)

    def _of(self, value: Expr, number: Expr) -> Expr:
        return tvm_ffi.structural_map(value, (tirx.Var, lambda var: number if var.same_as(self._number) else var))

    def _stage(self, value: Expr) -> Expr:
        if isinstance(value, int | tirx.FloatImm):
            return value
        dtype = str(value.ty.dtype)
        stored = k.cast(value, "int32" if dtype == "bool" else dtype)
        table = te.compute((self._count,), lambda number: self._of(stored, number), f"roi_box{next(self._stages)}")
        return table[self._number] > 0 if dtype == "bool" else table(self._number)

    def __getitem__(self, number: Expr) -> Box:
        *scalars, spans = self._box
        own = tuple(Span(*(self._of(value, number) for value in span)) for span in spans)
        return Box._make([*(self._of(value, number) for value in scalars), own])


def pool(w: "RoiAlignWorkload", inputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    *maps, rois = without_bfloat16(inputs) if w.mode == "max" else inputs
    boxes, specs = _Boxes(w, rois), w.pooled(w.op, rois.shape[0])

    def bins_along(axis: int) -> Callable[[Expr, Expr], tuple[Span, Window]]:
        def table(name: str, formula: Callable[[Span], Expr]) -> te.Tensor:
            return te.compute(
                (rois.shape[0], w.out_size[axis]),
                lambda number, place: formula(boxes[number].spans[axis].bin(k.cast(place, w.real))),
                f"roi_{name}{axis}",
            )

        starts = table("starts", lambda span: span.start)
        first = table("first", lambda span: k.cast(window(w, span, True).first, w.real))
        visits = table("visits", lambda span: window(w, span, True).visits)
        return lambda number, place: (
            boxes[number].spans[axis]._replace(start=starts[number, place]),
            Window(first[number, place], visits[number, place]) if w.adaptive else Window(0, w.samples[axis]),
        )

    finders = [bins_along(0), bins_along(1)]

    def reduced(*index: Expr) -> Any:
        number, channel, places = take_apart(w.layout, index)
        box = boxes[number]
        bins, windows = zip(*(find(number, place) for find, place in zip(finders, places)))
        visits = [te.reduce_axis((0, one.visits), name) for one, name in zip(windows, ("row", "column"))]
        samples = [one.sample(visit.var, w.real) for one, visit in zip(windows, visits)]
        rows, columns = (taps(w, one, sample) for one, sample in zip(bins, samples))

        def read(y: Expr, x: Expr) -> Expr:
            pixel = lay_out(w.layout, box.image, channel, (y, x))
            return pick(box.level, [k.cast(one(*pixel), w.real) for one in maps])

        if w.weighted_corners:
            sides = [te.reduce_axis((0, 2), name) for name in ("row_side", "column_side")]
            (y, row_weight), (x, weight) = (one_neighbour(one, side.var) for one, side in zip((rows, columns), sides))
            counts = k.all_of(box.sampled, rows.inside, columns.inside)
            term = k.select(counts, row_weight * weight * read(y, x), k.cast(0, w.real))
            number = corner_index(bins, samples, [side.var for side in sides])
            return _first_maximum((term, number), [visits[0], sides[0], visits[1], sides[1]])
        corners = [read(y, x) for y in rows.pixels for x in columns.pixels]
        value = k.select(box.sampled, blend(rows, columns, corners, w.real), k.cast(0, w.real))
        if w.mode == "avg":
            return te.sum(value, visits)
        return _first_maximum((value, sample_index(bins, samples)), visits)

    totals = te.compute(specs[0].shape, reduced, "roi_samples")

    def value(*index: Expr) -> Expr:
        box = boxes[index[0]]
        total = totals(*index) / box.spans[0].samples / box.spans[1].samples if w.mode == "avg" else totals[0](*index)
        return k.cast(k.select(box.valid, total, k.cast(math.nan, w.real)), w.dtype)

    def winner(*index: Expr) -> Expr:
        return k.select(boxes[index[0]].sampled, totals[1](*index), -1)

    return [te.compute(spec.shape, formula, spec.name) for spec, formula in zip(specs, (value, winner))]


# Samples must come in order, from number 0, for the first to win a tie.
_first_maximum = te.comm_reducer(
    lambda best, new: tuple(tirx.Select(beats(new[0], best[0]), *pair) for pair in zip(new, best)),
    lambda real, integer: (k.cast(-math.inf, str(real)), k.cast(0, str(integer))),
    "first_maximum",
)


def scatter(w: "RoiAlignWorkload", inputs: Sequence[te.Tensor], spread: Spread = k.serial) -> list[te.Tensor]:
    """Each plane of each map has one owner, which takes the boxes in order."""
    inputs, results = without_bfloat16(inputs), []
    for level, spec in enumerate(w.outputs):
        wide = spec if w.dtype == w.real else TensorSpec(f"{spec.name}_sums", spec.shape, w.real)
        body = functools.partial(_scatter_level, w, level, inputs[-1].shape[0], spread)
        (sums,) = k.extern(wide.name, inputs, [wide], body)
        results.append(sums if wide is spec else converted(sums, spec.dtype, spec.name))
    return results


def _scatter_level(w: "RoiAlignWorkload", level: int, boxes: Expr, spread: Spread, *arrays: Array) -> None:
    grad, *index, rois, sums = arrays
    map_strides, pooled_strides = strides(w.layout, w.outputs[level].shape), strides(w.layout, w.inputs[0].shape)
    for plane in spread(w.batch * w.channels):
        image, channel = held(k.cast(plane // w.channels, "int32")), held(k.cast(plane % w.channels, "int32"))
        for y in k.serial(w.sizes[level][0]):
            for x in k.serial(w.sizes[level][1]):
                sums[sums.offset([image, channel, y, x], map_strides)] = 0
        for number in k.serial(boxes):
            box = read_box(w, box_fields(rois, number), held)
            with k.when(k.all_of(box.sampled, k.equal(box.image, image), k.equal(box.level, level))):
                for flat in k.serial(math.prod(w.out_size)):
                    places = k.unravel(flat, w.out_size)
                    at = held(grad.offset([number, channel, *places], pooled_strides))
                    bins = [span.bin(k.cast(place, w.real), held) for span, place in zip(box.spans, places)]
                    value = k.cast(grad[at], w.real)
                    share = held(value if index else value / bins[0].samples / bins[1].samples)
                    for samples, sides in _winner(w, bins, index[0][at]) if index else _every_sample(w, bins):
                        rows, columns = (taps(w, one, sample, held) for one, sample in zip(bins, samples))
                        with k.when(k.all_of(rows.inside, columns.inside)):
                            for y, row_weight in _neighbours(rows, sides[0]):
                                for x, weight in _neighbours(columns, sides[1]):
                                    to = held(sums.offset([image, channel, y, x], map_strides))
                                    sums[to] += share * row_weight * weight


def box_fields(rois: Array, number: Expr) -> Callable[[int], Expr]:
    return lambda field: rois[rois.offset([number, field], [5, 1])]


def _every_sample(w: "RoiAlignWorkload", bins: Sequence[Span]) -> Iterator[_Sample]:
    rows, columns = (window(w, one, True, held) for one in bins)
    for row in k.serial(rows.visits):
        for column in k.serial(columns.visits):
            yield [rows.sample(row, w.real), columns.sample(column, w.real)], _BOTH_SIDES


def _winner(w: "RoiAlignWorkload", bins: Sequence[Span], index: Expr) -> Iterator[_Sample]:
    if w.weighted_corners:
        samples, sides = indexed_corner(w, bins[1], held(index))
    else:
        samples = indexed_sample(w, bins[1], held(index))
    with k.when(k.all_of(index >= 0, samples[0] < bins[0].samples)):
        yield samples, sides if w.weighted_corners else _BOTH_SIDES


def _neighbours(both: Taps, side: Expr | None) -> list[tuple[Expr, Expr]]:
    return list(zip(both.pixels, both.weights)) if side is None else [one_neighbour(both, side)]
