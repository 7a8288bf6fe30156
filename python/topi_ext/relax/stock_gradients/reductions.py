"""Gradients of the ops that combine elements along axes."""

import math

from tvm import relax
from tvm.relax import op

from ...runtime.workload import accumulator
from ..gradients import Partials
from ..layer import shape_of
from ..views import as_dtype, widened
from .rules import TVMS_RULES, fitted, like, rule


def _unreduced(call: relax.Call, reduced: relax.Expr) -> relax.Expr:
    """With the axes that the call has reduced back in place, of length 1."""
    return reduced if call.attrs.keepdims or call.attrs.axis is None else op.expand_dims(reduced, call.attrs.axis)


def _per_element(bb: relax.BlockBuilder, call: relax.Call, grad: relax.Expr) -> relax.Expr:
    """In at least float32, since a number of elements overflows float16."""
    shape, axes, wide = shape_of("data", call.args[0].ty), call.attrs.axis, widened(bb, grad)
    lengths = shape if axes is None else [shape[int(axis)] for axis in axes]
    count = like(wide, math.prod(length for length in lengths if isinstance(length, int)))
    for length in (length for length in lengths if not isinstance(length, int)):
        count = count * op.sum(op.ones([length], wide.ty.dtype))
    return bb.emit(_unreduced(call, wide) / count)


@rule("mean")
def _mean(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return [op.broadcast_to(as_dtype(bb, _per_element(bb, call, grad), str(grad.ty.dtype)), call.args[0].ty.shape)]


@rule("variance")
def _variance(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    x, share = widened(bb, call.args[0]), _per_element(bb, call, grad)
    centred = x - op.mean(x, call.attrs.axis, keepdims=True)
    return [as_dtype(bb, bb.emit(centred * (share + share)), str(grad.ty.dtype))]


@rule("max", "min")
def _extreme_along(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """Ties share it, as in `torch.amax`."""
    wins, wide = bb.emit(op.equal(call.args[0], _unreduced(call, result))), accumulator(str(grad.ty.dtype))
    share = op.astype(_unreduced(call, grad), wide) / op.sum(op.astype(wins, wide), call.attrs.axis, keepdims=True)
    return [op.where(wins, op.astype(share, str(grad.ty.dtype)), like(grad, 0))]


@rule("cumsum")
def _cumsum(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """A sum from the far end. TVM's subtracts from the total, which loses small gradients, and ignores `exclusive`."""
    x, axis = call.args[0], int(call.attrs.axis or 0)
    summed = op.flip(op.cumsum(op.flip(widened(bb, grad), axis), axis, exclusive=bool(call.attrs.exclusive)), axis)
    return [op.astype(op.reshape(summed, x.ty.shape) if call.attrs.axis is None else summed, x.ty.dtype)]


@rule("matmul")
def _matmul(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's adds in 16 bits, and takes no product that is wider than its factors."""
    (left, right), dtype = call.args, str(call.args[0].ty.dtype)
    if dtype == (wide := accumulator(dtype)) or min(left.ty.ndim, right.ty.ndim) < 2 or str(right.ty.dtype) != dtype:
        return list(TVMS_RULES["matmul"](result, call, grad, bb))

    def transposed(matrix: relax.Expr) -> relax.Expr:
        *batch, rows, columns = range(matrix.ty.ndim)
        return op.permute_dims(matrix, [*batch, columns, rows])

    grad = as_dtype(bb, grad, dtype)
    products = op.matmul(grad, transposed(right), wide), op.matmul(transposed(left), grad, wide)
    return [op.astype(fitted(bb, product, factor), dtype) for product, factor in zip(products, call.args)]
