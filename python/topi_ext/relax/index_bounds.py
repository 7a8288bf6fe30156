"""Keeps the indices of an exported program inside their tensors. TVM's kernels would read or write wherever one points.

PyTorch raises an error, which a kernel in the middle of a CUDA graph cannot. So the whole result becomes NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from ..runtime.workload import FLOAT_DTYPES
from .layer import shape_of
from .translation import dtype_of
from .views import as_dtype, length_tensor


class _Use(NamedTuple):
    index: Any  # The node of a tensor of indices.
    length: Any  # Of the axis that they are into.
    may_be_negative: bool = False


def bounded(convert: Callable[[Any], relax.Expr], node: Any, importer: Any) -> relax.Expr:
    """Calls `convert` while the node's indices are bound to ones that are in range."""
    if not (uses := _uses(node, importer)):
        return convert(node)
    bb, own, counts = importer.block_builder, {use.index: importer.env[use.index] for use in uses}, []
    for use in uses:
        index, length = bb.normalize(importer.env[use.index]), length_tensor(use.length)
        wide, zero = as_dtype(bb, index, "int64"), relax.const(0, "int64")
        lowest = op.negative(length) if use.may_be_negative else zero
        is_outside = bb.emit(op.logical_or(op.less(wide, lowest), op.greater_equal(wide, length)))
        importer.env[use.index] = bb.emit(op.where(is_outside, relax.const(0, str(index.ty.dtype)), index))
        counts.append(op.sum(op.astype(is_outside, "int32")))
    result = convert(node)
    importer.env.update(own)
    is_valid = op.equal(functools.reduce(op.add, counts), relax.const(0, "int32"))
    return bb.emit(op.where(is_valid, result, _missing(dtype_of(node))))


def _missing(dtype: str) -> relax.Expr:
    if dtype in FLOAT_DTYPES:
        return op.astype(relax.const(np.nan, "float32"), dtype)
    return relax.const(False if dtype == "bool" else np.iinfo(dtype).min, dtype)


def _uses(node: Any, importer: Any) -> list[_Use]:
    def length(axis: int) -> Any:
        return (shape_of("input", importer.block_builder.normalize(importer.env[node.args[0]]).ty) or (1,))[axis]

    match str(node.target.__name__).partition(".")[0]:
        case "gather" | "index_select" | "scatter":
            return [_Use(node.args[2], length(node.args[1]))]
        case "embedding":
            return [_Use(node.args[1], length(0))]
        case "index" | "index_put":
            given = [(axis, index) for axis, index in enumerate(node.args[1]) if index is not None]
            if not any(dtype_of(index) in ("bool", "uint8") for _, index in given):
                return [_Use(index, length(axis), may_be_negative=True) for axis, index in given]
    return []
