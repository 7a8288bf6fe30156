"""The gradients of Relax's pooling, as gathers. TVM's are for 2-D only, wrong with `ceil_mode`, and fail on CUDA."""

import functools
from collections.abc import Sequence

import numpy as np
from tvm import relax
from tvm.relax import op

from ..runtime.workload import FLOAT_DTYPES, accumulator
from .gradients import Partials
from .layer import plain, shape_of
from .views import as_dtype, is_nan

Tables = Sequence[np.ndarray]  # For each spatial axis, a row of indices for each place on it. -1 fills the gaps.


class Windows:
    """Which pixels each window reads, and which windows read each pixel."""

    def __init__(self, bb: relax.BlockBuilder, call: relax.Call) -> None:
        self.bb, self.rank, attrs = bb, call.ty.ndim, call.attrs
        self.axes = [axis for axis, letter in enumerate(attrs.layout) if letter in "DHW"]
        self.size, counts = ([shape_of("data", ty)[axis] for axis in self.axes] for ty in (call.args[0].ty, call.ty))
        if attrs.layout != attrs.out_layout or not attrs.layout.isalpha() or {*map(type, self.size)} != {int}:
            raise ValueError(f"{call.op.name} has a gradient or indices only with a static size and one unsplit layout")
        self.steps = np.cumprod([1, *self.size[:0:-1]])[::-1]
        self.gathered_axes = [axis + place + 1 for place, axis in enumerate(self.axes)]
        *geometry, pads = map(plain, (attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding))
        self.pixels, self.readers, self.padded_taps = [], [], []
        for length, count, taps, stride, dilation, before, after in zip(
            self.size, counts, *geometry, pads, pads[len(counts) :]
        ):
            read = np.arange(count)[:, None] * stride + np.arange(taps) * dilation - before
            self.padded_taps.append((read < length + after).sum(1))
            self.pixels.append(np.where((read >= 0) & (read < length), read, -1))
            lists = [np.flatnonzero((read == pixel).any(1)) for pixel in range(length)]
            most = max(1, *map(len, lists))
            self.readers.append(np.array([np.pad(one, (0, most - len(one)), constant_values=-1) for one in lists]))

    def gather(self, tensor: relax.Expr, tables: Tables) -> relax.Expr:
        for axis, table in reversed(list(zip(self.axes, tables))):
            tensor = op.take(tensor, relax.const(table, "int32"), axis, mode="clip")
        return self.bb.emit(tensor)

    def add(self, tables: Tables) -> relax.Expr:
        """The sum of the axes' tables, in the shape of a gathered tensor."""
        last = self.rank + len(self.axes) - 1
        shaped = (table.reshape(*table.shape, *[1] * (last - axis)) for axis, table in zip(self.gathered_axes, tables))
        return self.bb.emit(functools.reduce(op.add, (relax.const(table, "int32") for table in shaped)))

    def is_no_gap(self, tables: Tables) -> relax.Expr:
        return op.equal(self.add([table < 0 for table in tables]), relax.const(0, "int32"))

    def sum_over_readers(self, grad: relax.Expr, counts: relax.Expr) -> relax.Expr:
        """For each pixel, the sum of the gradients of the windows for which `counts` holds."""
        terms = op.where(counts, self.gather(grad, self.readers), relax.const(0, str(grad.ty.dtype)))
        return self.bb.emit(op.sum(terms, self.gathered_axes))

    def first_largest(self, image: relax.Expr, maxima: relax.Expr) -> relax.Expr:
        """For each window, the number of the pixel that has won it, counted along the rows."""
        values = self.gather(image, self.pixels)
        is_largest = op.equal(values, op.expand_dims(maxima, self.gathered_axes))
        if str(values.ty.dtype) in FLOAT_DTYPES:
            is_largest = op.logical_or(is_largest, is_nan(self.bb, values))
        numbers = self.add([table * step for table, step in zip(self.pixels, self.steps)])
        may_win, never = op.logical_and(is_largest, self.is_no_gap(self.pixels)), relax.const(2**31 - 1, "int32")
        return op.min(op.where(may_win, numbers, never), self.gathered_axes)


def of_maximum(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """Each pixel sums the windows that it has won."""
    w, dtype = Windows(bb, call), str(grad.ty.dtype)
    winners = w.first_largest(call.args[0], result)
    own_numbers = w.add([np.arange(length)[:, None] * step for length, step in zip(w.size, w.steps)])
    has_won = op.logical_and(op.equal(w.gather(winners, w.readers), own_numbers), w.is_no_gap(w.readers))
    return [as_dtype(bb, w.sum_over_readers(as_dtype(bb, grad, accumulator(dtype)), has_won), dtype)]


def of_average(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    w, dtype = Windows(bb, call), str(grad.ty.dtype)
    share = as_dtype(bb, grad, wide := accumulator(dtype))
    for axis, pixels, padded in zip(w.axes, w.pixels, w.padded_taps):
        taps = padded if call.attrs.count_include_pad else (pixels >= 0).sum(1)
        share = bb.emit(share / relax.const(taps.clip(1).reshape(-1, *[1] * (w.rank - 1 - axis)), wide))
    return [as_dtype(bb, w.sum_over_readers(share, w.is_no_gap(w.readers)), dtype)]
