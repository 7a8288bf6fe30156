"""Gradients of the ops that move or select elements."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from ...runtime.workload import accumulator
from ..gradients import Partials
from ..layer import plain, same_length, shape_of
from ..stock import translated_partials
from ..views import as_dtype, widened
from .rules import TVMS_RULES, along_axis, like, rule


@rule("squeeze", "flatten")
def _reshaped(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return [op.reshape(grad, call.args[0].ty.shape)]


@rule("flip")
def _flip(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return [op.flip(grad, call.attrs.axis)]


@rule("concat")
def _concat(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's fails on a single tensor, which a DenseNet starts each block with."""
    if len(call.args[0].ty.fields) == 1:
        return [relax.Tuple([grad])]
    return list(TVMS_RULES["concat"](result, call, grad, bb))


@rule("stack")
def _stack(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    axis, count = int(call.attrs.axis or 0), len(call.args[0].ty.fields)
    return [relax.Tuple([op.take(grad, relax.const(place, "int64"), axis, "clip") for place in range(count)])]


def _static(call: relax.Call, axis: int) -> int:
    if not isinstance(length := shape_of("data", call.args[0].ty)[axis], int):
        raise ValueError(f"{call.op.name} has no gradient along axis {axis}, whose length is symbolic")
    return length


@rule("tile")
def _tile(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    x, rank = call.args[0], grad.ty.ndim
    lengths, repeats = ((1,) * (rank - len(one)) + one for one in (shape_of("data", x.ty), plain(call.attrs.repeats)))
    apart = op.reshape(op.astype(grad, accumulator(str(x.ty.dtype))), [n for two in zip(repeats, lengths) for n in two])
    return [op.astype(op.reshape(op.sum(apart, list(range(0, 2 * rank, 2))), x.ty.shape), str(x.ty.dtype))]


@rule("strided_slice")
def _strided_slice(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    x, *bounds = call.args
    axes, *bounds = ([plain(getattr(field, "value", field)) for field in one.fields] for one in bounds)
    if not all(isinstance(bound, int) for one in bounds for bound in one):
        raise ValueError(f"{call.op.name} has no gradient with symbolic bounds")
    for axis, *ends in zip(axes, *bounds):
        source = np.full(_static(call, axis), -1)  # For each element, the place in the slice that it went to.
        kept = source[slice(*ends)]
        if not kept.size:
            return []
        kept[:] = range(kept.size)
        is_kept = relax.const((source >= 0).reshape(along_axis(axis, x)))
        grad = bb.emit(op.where(is_kept, op.take(grad, relax.const(source, "int64"), axis, "clip"), like(grad, 0)))
    return [grad]


@rule("nn.pad")
def _pad(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    if call.attrs.pad_mode != "constant":
        return translated_partials(bb, call, grad)
    widths = plain(call.attrs.pad_width)
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        if max(before, after) > 0:
            end = _static(call, axis) + before + min(after, 0)
            grad = op.strided_slice(grad, [axis], [max(before, 0)], [end])
    return [op.nn.pad(grad, [max(-width, 0) for width in widths]) if min(widths) < 0 else grad]


def _is_chosen(call: relax.Call, indices: relax.Expr, axis: int, among: relax.Expr) -> Any:
    """For each place along an axis of `among`, whether the index names it. A negative one counts from the end."""
    length = _static(call, call.attrs.axis)
    places = relax.const(np.arange(length).reshape(along_axis(axis, among)), str(indices.ty.dtype))
    return op.equal(op.floor_mod(indices, like(indices, length)), places)


@rule("gather_elements")
def _gather(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """Each element looks through the indices, and so adds in a fixed order. A loss has just one for each pixel."""
    x, axis = call.args[0], int(call.attrs.axis) % grad.ty.ndim
    indices, spread = (bb.emit(op.expand_dims(one, axis)) for one in (call.args[1], widened(bb, grad)))
    terms = op.where(_is_chosen(call, indices, axis, spread), spread, like(spread, 0))
    summed = as_dtype(bb, bb.emit(op.sum(terms, axis + 1)), str(grad.ty.dtype))
    pairs = zip(shape_of("data", x.ty), shape_of("indices", summed.ty))
    unread = [0 if same_length(whole, read) else whole - read for whole, read in pairs]
    return [op.nn.pad(summed, [side for width in unread for side in (0, width)]) if any(unread) else summed]


@rule("take")
def _take(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's takes only a vector of indices and an axis from 0, and writes outside for an index that the mode wraps."""
    (x, index), axis, mode = call.args, call.attrs.axis, call.attrs.mode
    if axis is not None and mode in ("wrap", "clip"):
        length = _static(call, axis)
        index = bb.emit(op.floor_mod(index, like(index, length)) if mode == "wrap" else op.clip(index, 0, length - 1))
    axis = None if axis is None else int(axis) % x.ty.ndim
    if axis is not None and index.ty.ndim > 1:
        shape, index = shape_of("data", x.ty), bb.emit(op.flatten(index))
        grad = op.reshape(grad, [*shape[:axis], *shape_of("indices", index.ty), *shape[axis + 1 :]])
    if axis is None or index.ty.ndim > 0:
        return [op.grad.take_backward(grad, x, index, axis)]
    spread = bb.emit(op.expand_dims(grad, axis))
    return [op.where(_is_chosen(call, index, axis, spread), spread, like(grad, 0))]
