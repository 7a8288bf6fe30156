"""Exported operators that pick or sort elements by size, where TVM's lose a NaN or give an index of -1."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from tvm import relax
from tvm.relax import op

from ...runtime.workload import FLOAT_DTYPES
from ..layer import shape_of
from ..translation import exported_arguments
from ..views import as_dtype, is_nan

# From the builder, a tensor and one of its axes, to int64 indices that keep that axis.
Finder = Callable[[relax.BlockBuilder, relax.Expr, int], relax.Expr]
_NO_INDEX = 2**63 - 1


def _is_float(tensor: relax.Expr) -> bool:
    return str(tensor.ty.dtype) in FLOAT_DTYPES


def _first_extreme(reduce: Callable[..., relax.Expr], bb: relax.BlockBuilder, x: relax.Expr, axis: int) -> relax.Expr:
    """A NaN wins, whether the largest or the smallest is wanted."""
    x = as_dtype(bb, x, "int32") if str(x.ty.dtype) == "bool" else x
    wins = op.equal(x, reduce(x, axis, keepdims=True))
    wins = op.logical_or(wins, is_nan(bb, x)) if _is_float(x) else wins
    places = op.arange(0, shape_of("input", x.ty)[axis], 1, "int64")
    places = op.expand_dims(places, [other for other in range(x.ty.ndim) if other != axis])
    return bb.emit(op.min(op.where(wins, places, relax.const(_NO_INDEX, "int64")), axis, keepdims=True))


def _sort_key(bb: relax.BlockBuilder, x: relax.Expr) -> relax.Expr:
    """Numbers in the same order, but with NaN after infinity."""
    if not _is_float(x):
        return x
    wide, largest = as_dtype(bb, x, "float64"), relax.const(sys.float_info.max, "float64")
    return bb.emit(op.where(op.isnan(wide), relax.const(math.inf, "float64"), op.minimum(wide, largest)))


def _median_place(bb: relax.BlockBuilder, x: relax.Expr, axis: int) -> relax.Expr:
    """That of the lower middle element, or of a NaN."""
    if not isinstance(length := shape_of("input", x.ty)[axis], int):
        raise ValueError("a median must be along an axis of a static length")
    order = bb.emit(op.argsort(_sort_key(bb, x), axis, dtype="int64"))
    middle = op.take(order, relax.const([(length - 1) // 2], "int64"), axis, "clip")
    if not _is_float(x):
        return bb.emit(middle)
    has_nan = is_nan(bb, bb.emit(op.max(x, axis, keepdims=True)))
    return bb.emit(op.where(has_nan, _first_extreme(op.max, bb, x, axis), middle))


def _picked(find: Finder, node: Any, importer: Any) -> list[relax.Expr]:
    """The values and the indices. Gathering the values gives them a gradient."""
    bb, given = importer.block_builder, exported_arguments(node, importer)
    x, axis = given["input"], given.get("dim")
    along = bb.emit(op.flatten(x)) if axis is None or not x.ty.ndim else x
    index = find(bb, along, place := (axis or 0) % along.ty.ndim)
    both = [op.gather_elements(along, index, place), index]
    if not given.get("keepdim"):
        return [op.squeeze(one, place) for one in both]
    return both if along is x else [op.reshape(one, [1] * x.ty.ndim) for one in both]


def _pick(find: Finder, part: int | None) -> Callable[[Any, Any], relax.Expr]:
    def convert(node: Any, importer: Any) -> relax.Expr:
        both = _picked(find, node, importer)
        emit = importer.block_builder.emit
        return relax.Tuple([*map(emit, both)]) if part is None else emit(both[part])

    return convert


def _sorted(node: Any, importer: Any) -> relax.Expr:
    """`sort` and `topk`."""
    bb, given = importer.block_builder, exported_arguments(node, importer)
    x, axis = given["input"], given["dim"]
    if "k" in given:
        index = op.topk(_sort_key(bb, x), given["k"], axis, "indices", given["largest"], "int64")
    else:
        index = op.argsort(_sort_key(bb, x), axis, given["descending"], "int64")
    index = bb.emit(index)
    return relax.Tuple([bb.emit(op.gather_elements(x, index, axis)), index])


_VALUES, _INDICES, _BOTH = 0, 1, None
_LARGEST, _SMALLEST = (functools.partial(_first_extreme, reduce) for reduce in (op.max, op.min))
EXPORTED = {
    "argmax.default": _pick(_LARGEST, _INDICES),
    "argmin.default": _pick(_SMALLEST, _INDICES),
    "max.dim": _pick(_LARGEST, _BOTH),
    "min.dim": _pick(_SMALLEST, _BOTH),
    "median.default": _pick(_median_place, _VALUES),
    "median.dim": _pick(_median_place, _BOTH),
    **dict.fromkeys(("sort.default", "topk.default"), _sorted),
}
