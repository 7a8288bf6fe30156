"""Gradients of Relax's own ops that TVM lacks, or gives other values than PyTorch does."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, relax
from tvm.relax import op

from ..runtime.workload import accumulator
from .gradients import Partials
from .layer import plain, same_length, shape_of
from .stock import translated_partials
from .views import as_dtype

# From the builder, the call, its result and that one's gradient. Arguments after the last partial get none.
Rule: TypeAlias = Callable[[relax.BlockBuilder, relax.Call, relax.Expr, relax.Expr], Partials]
RULES: dict[str, Rule] = {}
_TVMS_RULES = {name: ir.Op.get(f"relax.{name}").get_attr("FPrimalGradient") for name in ("concat", "matmul")}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys((f"relax.{name}" for name in names), rule))
        return rule

    return enter


def _elementwise(name: str, partial: Callable[..., relax.Expr]) -> None:
    """`partial(attrs, x, grad)` gets tensors of at least float32."""

    @_rule(name)
    def rule(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
        wide = partial(call.attrs, _widened(bb, call.args[0]), _widened(bb, grad))
        return [as_dtype(bb, bb.emit(wide), str(grad.ty.dtype))]


def _widened(bb: relax.BlockBuilder, tensor: relax.Expr) -> relax.Expr:
    return as_dtype(bb, tensor, accumulator(str(tensor.ty.dtype)))


def _like(tensor: relax.Expr, value: float) -> relax.Expr:
    return relax.const(value, str(tensor.ty.dtype))


def _gelu(_: Any, x: relax.Expr, grad: relax.Expr) -> relax.Expr:
    half = _like(x, 0.5)
    density = op.exp(-half * x * x) * _like(x, 1 / math.sqrt(2 * math.pi))
    return grad * (half + half * op.erf(x * _like(x, math.sqrt(0.5))) + x * density)


def _gelu_tanh(_: Any, x: relax.Expr, grad: relax.Expr) -> relax.Expr:
    one, scale, cubic = _like(x, 1), _like(x, math.sqrt(2 / math.pi)), _like(x, 0.044715) * x * x
    tanh = op.tanh(scale * x * (one + cubic))
    return grad * _like(x, 0.5) * (one + tanh + x * (one - tanh * tanh) * scale * (one + _like(x, 3) * cubic))


def _softplus(attrs: Any, x: relax.Expr, grad: relax.Expr) -> relax.Expr:
    scaled = x * _like(x, attrs.beta)
    return op.where(op.greater(scaled, _like(x, attrs.threshold)), grad, grad * op.sigmoid(scaled))


def _leaky_relu(attrs: Any, x: relax.Expr, grad: relax.Expr) -> relax.Expr:
    return op.where(op.greater(x, _like(x, 0)), grad, grad * _like(x, attrs.alpha))


_elementwise("erf", lambda _, x, grad: grad * op.exp(-x * x) * _like(x, 2 / math.sqrt(math.pi)))
_elementwise("rsqrt", lambda _, x, grad: grad * _like(x, -0.5) * op.rsqrt(x) / x)
_elementwise("square", lambda _, x, grad: grad * (x + x))
_elementwise("nn.gelu", _gelu)
_elementwise("nn.gelu_tanh", _gelu_tanh)
_elementwise("nn.softplus", _softplus)
_elementwise("nn.leakyrelu", _leaky_relu)


def _fitted(bb: relax.BlockBuilder, grad: relax.Expr, operand: relax.Expr) -> relax.Expr:
    """Summed over the axes along which `operand` was broadcast."""
    grad = bb.emit(grad)
    ours, theirs = shape_of("gradient", grad.ty), shape_of("operand", operand.ty)
    if len(ours) == len(theirs) and all(map(same_length, ours, theirs)):
        return grad
    return as_dtype(bb, bb.emit(op.collapse_sum_to(_widened(bb, grad), operand.ty.shape)), str(grad.ty.dtype))


@_rule("floor", "ceil", "round", "trunc", "sign", "grad.no_grad")
def _flat(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return []


@_rule("nn.relu")
def _relu(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's passes the gradient at 0, where a channel that starts at zero lies. It also keeps the input alive."""
    return [op.where(op.less_equal(result, _like(grad, 0)), _like(grad, 0), grad)]


@_rule("abs")
def _abs(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return [grad * op.sign(call.args[0])]


@_rule("clip")
def _clip(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """None on a bound, as for ReLU6."""
    x, *bounds = call.args
    for is_beyond, bound in zip((op.less_equal, op.greater_equal), bounds):
        if math.isfinite(number := plain(getattr(bound, "value", bound))):
            grad = bb.emit(op.where(is_beyond(x, _like(grad, number)), _like(grad, 0), grad))
    return [grad]


@_rule("maximum", "minimum")
def _extreme(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    share = bb.emit(op.where(op.equal(*call.args), grad * _like(grad, 0.5), grad))
    return [_fitted(bb, op.where(op.equal(one, result), share, _like(grad, 0)), one) for one in call.args]


@_rule("power")
def _power(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's is NaN at a base of 0, where the power is flat."""
    (base, exponent), zero = call.args, _like(grad, 0)
    if isinstance(exponent, ir.GenericConst) and exponent.ty.ndim == 0:  # Its lower power is then a known one too.
        number = float(exponent.value.numpy())
        return [grad * exponent * op.power(base, _like(grad, number - 1))] if number else []
    by_base = op.where(op.equal(exponent, zero), zero, grad * exponent * op.power(base, exponent - _like(grad, 1)))
    is_flat = op.logical_and(op.equal(base, zero), op.greater_equal(exponent, zero))
    return [_fitted(bb, by_base, base), _fitted(bb, op.where(is_flat, zero, grad * result * op.log(base)), exponent)]


@_rule("where")
def _where(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's forgets that an operand may have been broadcast."""
    condition, first, second = call.args
    chosen = op.where(condition, grad, _like(grad, 0)), op.where(condition, _like(grad, 0), grad)
    return [None, _fitted(bb, chosen[0], first), _fitted(bb, chosen[1], second)]


@_rule("nn.prelu")
def _prelu(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    x, slopes = call.args
    along = bb.emit(op.reshape(slopes, _along(call.attrs.axis, x)))
    is_positive = bb.emit(op.greater(x, _like(x, 0)))
    summed = _fitted(bb, op.where(is_positive, _like(x, 0), grad * x), along)
    return [op.where(is_positive, grad, grad * along), op.reshape(summed, slopes.ty.shape)]


@_rule("nn.dropout")
def _dropout(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM runs it as in evaluation, with a mask of ones."""
    return [relax.TupleGetItem(grad, 0)]


def _unreduced(call: relax.Call, reduced: relax.Expr) -> relax.Expr:
    """With the axes that the call has reduced back in place, of length 1."""
    return reduced if call.attrs.keepdims or call.attrs.axis is None else op.expand_dims(reduced, call.attrs.axis)


def _per_element(bb: relax.BlockBuilder, call: relax.Call, grad: relax.Expr) -> relax.Expr:
    """In at least float32, since a number of elements overflows float16."""
    shape, axes, wide = shape_of("data", call.args[0].ty), call.attrs.axis, _widened(bb, grad)
    lengths = shape if axes is None else [shape[int(axis)] for axis in axes]
    count = _like(wide, math.prod(length for length in lengths if isinstance(length, int)))
    for length in (length for length in lengths if not isinstance(length, int)):
        count = count * op.sum(op.ones([length], wide.ty.dtype))
    return bb.emit(_unreduced(call, wide) / count)


@_rule("mean")
def _mean(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return [op.broadcast_to(as_dtype(bb, _per_element(bb, call, grad), str(grad.ty.dtype)), call.args[0].ty.shape)]


@_rule("variance")
def _variance(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    x, share = _widened(bb, call.args[0]), _per_element(bb, call, grad)
    centred = x - op.mean(x, call.attrs.axis, keepdims=True)
    return [as_dtype(bb, bb.emit(centred * (share + share)), str(grad.ty.dtype))]


@_rule("max", "min")
def _extreme_along(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """Ties share it, as in `torch.amax`."""
    wins, wide = bb.emit(op.equal(call.args[0], _unreduced(call, result))), accumulator(str(grad.ty.dtype))
    share = op.astype(_unreduced(call, grad), wide) / op.sum(op.astype(wins, wide), call.attrs.axis, keepdims=True)
    return [op.where(wins, op.astype(share, str(grad.ty.dtype)), _like(grad, 0))]


@_rule("squeeze", "flatten")
def _reshaped(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return [op.reshape(grad, call.args[0].ty.shape)]


@_rule("flip")
def _flip(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return [op.flip(grad, call.attrs.axis)]


@_rule("concat")
def _concat(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's fails on a single tensor, which a DenseNet starts each block with."""
    if len(call.args[0].ty.fields) == 1:
        return [relax.Tuple([grad])]
    return list(_TVMS_RULES["concat"](result, call, grad, bb))


@_rule("stack")
def _stack(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    axis, count = int(call.attrs.axis or 0), len(call.args[0].ty.fields)
    return [relax.Tuple([op.take(grad, relax.const(place, "int64"), axis, "clip") for place in range(count)])]


def _along(axis: int, tensor: relax.Expr) -> list[int]:
    """The shape in which a vector broadcasts along this axis."""
    return [-1, *[1] * (tensor.ty.ndim - 1 - axis % tensor.ty.ndim)]


def _static(call: relax.Call, axis: int) -> int:
    if not isinstance(length := shape_of("data", call.args[0].ty)[axis], int):
        raise ValueError(f"{call.op.name} has no gradient along axis {axis}, whose length is symbolic")
    return length


@_rule("tile")
def _tile(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    x, rank = call.args[0], grad.ty.ndim
    lengths, repeats = ((1,) * (rank - len(one)) + one for one in (shape_of("data", x.ty), plain(call.attrs.repeats)))
    apart = op.reshape(op.astype(grad, accumulator(str(x.ty.dtype))), [n for two in zip(repeats, lengths) for n in two])
    return [op.astype(op.reshape(op.sum(apart, list(range(0, 2 * rank, 2))), x.ty.shape), str(x.ty.dtype))]


@_rule("strided_slice")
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
        is_kept = relax.const((source >= 0).reshape(_along(axis, x)))
        grad = bb.emit(op.where(is_kept, op.take(grad, relax.const(source, "int64"), axis, "clip"), _like(grad, 0)))
    return [grad]


@_rule("nn.pad")
def _pad(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    if call.attrs.pad_mode != "constant":
        return translated_partials(bb, call, grad)
    widths = plain(call.attrs.pad_width)
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        if max(before, after) > 0:
            end = _static(call, axis) + before + min(after, 0)
            grad = op.strided_slice(grad, [axis], [max(before, 0)], [end])
    return [op.nn.pad(grad, [max(-width, 0) for width in widths]) if min(widths) < 0 else grad]


def _is_chosen(call: relax.Call, indices: relax.Expr, axis: int, like: relax.Expr) -> Any:
    """For each place along an axis of `like`, whether the index names it. A negative one counts from the end."""
    length = _static(call, call.attrs.axis)
    places = relax.const(np.arange(length).reshape(_along(axis, like)), str(indices.ty.dtype))
    return op.equal(op.floor_mod(indices, _like(indices, length)), places)


@_rule("gather_elements")
def _gather(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """Each element looks through the indices, and so adds in a fixed order. A loss has just one for each pixel."""
    x, axis = call.args[0], int(call.attrs.axis) % grad.ty.ndim
    indices, spread = (bb.emit(op.expand_dims(one, axis)) for one in (call.args[1], _widened(bb, grad)))
    terms = op.where(_is_chosen(call, indices, axis, spread), spread, _like(spread, 0))
    summed = as_dtype(bb, bb.emit(op.sum(terms, axis + 1)), str(grad.ty.dtype))
    pairs = zip(shape_of("data", x.ty), shape_of("indices", summed.ty))
    unread = [0 if same_length(whole, read) else whole - read for whole, read in pairs]
    return [op.nn.pad(summed, [side for width in unread for side in (0, width)]) if any(unread) else summed]


@_rule("matmul")
def _matmul(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's adds in 16 bits, and takes no product that is wider than its factors."""
    (left, right), dtype = call.args, str(call.args[0].ty.dtype)
    if dtype == (wide := accumulator(dtype)) or min(left.ty.ndim, right.ty.ndim) < 2 or str(right.ty.dtype) != dtype:
        return list(_TVMS_RULES["matmul"](result, call, grad, bb))

    def transposed(matrix: relax.Expr) -> relax.Expr:
        *batch, rows, columns = range(matrix.ty.ndim)
        return op.permute_dims(matrix, [*batch, columns, rows])

    grad = as_dtype(bb, grad, dtype)
    products = op.matmul(grad, transposed(right), wide), op.matmul(transposed(left), grad, wide)
    return [op.astype(_fitted(bb, product, factor), dtype) for product, factor in zip(products, call.args)]


@_rule("take")
def _take(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's takes only a vector of indices and an axis from 0, and writes outside for an index that the mode wraps."""
    (x, index), axis, mode = call.args, call.attrs.axis, call.attrs.mode
    if axis is not None and mode in ("wrap", "clip"):
        length = _static(call, axis)
        index = bb.emit(op.floor_mod(index, _like(index, length)) if mode == "wrap" else op.clip(index, 0, length - 1))
    axis = None if axis is None else int(axis) % x.ty.ndim
    if axis is not None and index.ty.ndim > 1:
        shape, index = shape_of("data", x.ty), bb.emit(op.flatten(index))
        grad = op.reshape(grad, [*shape[:axis], *shape_of("indices", index.ty), *shape[axis + 1 :]])
    if axis is None or index.ty.ndim > 0:
        return [op.grad.take_backward(grad, x, index, axis)]
    spread = bb.emit(op.expand_dims(grad, axis))
    return [op.where(_is_chosen(call, index, axis, spread), spread, _like(grad, 0))]
