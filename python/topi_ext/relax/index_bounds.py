"""Keeps an imported model's indices inside their tensors. TVM's kernels would read or write wherever one points.

PyTorch and ONNX call that an error, which a kernel in a CUDA graph cannot raise. So the whole result becomes NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import ir, relax
from tvm.relax import op

from .layer import known_lengths, shape_of
from .translation import dtype_of, operator_name
from .views import as_dtype, length_tensor

ONNX_NODES = ("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND")


class _Use(NamedTuple):
    index: Any  # The node of a tensor of indices.
    length: Any  # Of the axis that they are into.
    may_be_negative: bool = False


def bounded(convert: Callable[[Any], relax.Expr], node: Any, importer: Any) -> relax.Expr:
    """Calls `convert` while an exported node's indices are bound to ones that are in range."""
    if not (uses := _uses(node, importer)):
        return convert(node)
    bb, own, counts = importer.block_builder, {use.index: importer.env[use.index] for use in uses}, []
    for use in uses:
        index = bb.normalize(importer.env[use.index])
        importer.env[use.index], count = _checked(bb, index, length_tensor(use.length), use.may_be_negative)
        counts.append(count)
    result = bb.normalize(convert(node))
    importer.env.update(own)
    return _void_if_any(bb, counts, result)


class BoundedOnnxNode(NamedTuple):
    """Takes the place of TVM's converter class for one of `ONNX_NODES`."""

    stock: Any

    def get_converter(self, opset: int) -> Callable[..., relax.Expr]:
        return functools.partial(self._convert, self.stock.get_converter(opset))

    def _convert(self, convert: Any, bb: relax.BlockBuilder, inputs: Any, attrs: Any, params: Any) -> relax.Expr:
        data, index, name = inputs[0], inputs[1], self.stock.__name__
        if known_lengths(data) is None or known_lengths(index) is None:
            return convert(bb, inputs, attrs, params)  # Such as a length that is picked from a shape.
        shape = shape_of("data", data.ty)
        if name.endswith("ND"):  # The last axis of the indices holds coordinates.
            lengths = shape[attrs.get("batch_dims", 0) :][: shape_of("indices", index.ty)[-1]]
        else:
            lengths = (shape[attrs.get("axis", 0)],)
        if isinstance(index, ir.GenericConst) and all(isinstance(length, int) for length in lengths):
            if ((numbers := index.value.numpy()) >= lengths).any() or (numbers < np.negative(lengths)).any():
                raise ValueError(f"{name}: a constant index is out of range for data of shape {list(shape)}")
            return convert(bb, inputs, attrs, params)
        bounds = [*map(length_tensor, lengths)]
        inputs[1], count = _checked(bb, index, op.stack(bounds) if bounds[1:] else bounds[0], may_be_negative=True)
        return _void_if_any(bb, [count], bb.normalize(convert(bb, inputs, attrs, params)))


def _checked(
    bb: relax.BlockBuilder, index: relax.Expr, length: relax.Expr, may_be_negative: bool
) -> tuple[relax.Expr, relax.Expr]:
    """The indices, with 0 for each that is out of range, and the number of those."""
    wide, lowest = as_dtype(bb, index, "int64"), op.negative(length) if may_be_negative else relax.const(0, "int64")
    is_outside = bb.emit(op.logical_or(op.less(wide, lowest), op.greater_equal(wide, length)))
    inside = bb.emit(op.where(is_outside, relax.const(0, str(index.ty.dtype)), index))
    return inside, op.sum(op.astype(is_outside, "int32"))


def _void_if_any(bb: relax.BlockBuilder, counts: Sequence[relax.Expr], result: relax.Expr) -> relax.Expr:
    if "float" in (dtype := str(result.ty.dtype)):
        void = op.astype(relax.const(np.nan, "float32"), dtype)
    else:
        void = relax.const(False if dtype == "bool" else np.iinfo(dtype).min, dtype)
    return bb.emit(op.where(op.equal(functools.reduce(op.add, counts), relax.const(0, "int32")), result, void))


def _uses(node: Any, importer: Any) -> list[_Use]:
    def length(axis: int) -> Any:
        return (shape_of("input", importer.block_builder.normalize(importer.env[node.args[0]]).ty) or (1,))[axis]

    match operator_name(node):
        case "gather" | "index_select" | "scatter":
            return [_Use(node.args[2], length(node.args[1]))]
        case "embedding":
            return [_Use(node.args[1], length(0))]
        case "index" | "index_put":
            given = [(axis, index) for axis, index in enumerate(node.args[1]) if index is not None]
            if not any(dtype_of(index) in ("bool", "uint8") for _, index in given):
                return [_Use(index, length(axis), may_be_negative=True) for axis, index in given]
    return []
