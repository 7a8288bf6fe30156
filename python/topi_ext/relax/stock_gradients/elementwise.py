"""Gradients of the ops that work on each element alone."""

import math
from collections.abc import Callable
from typing import Any

from tvm import ir, relax
from tvm.relax import op

from ..gradients import Partials
from ..layer import plain
from ..views import as_dtype, widened
from .rules import along_axis, fitted, like, rule


def _elementwise(name: str, partial: Callable[..., relax.Expr]) -> None:
    """`partial(attrs, x, grad)` gets tensors of at least float32."""

    @rule(name)
    def of_call(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
        wide = partial(call.attrs, widened(bb, call.args[0]), widened(bb, grad))
        return [as_dtype(bb, bb.emit(wide), str(grad.ty.dtype))]


def _gelu(_: Any, x: relax.Expr, grad: relax.Expr) -> relax.Expr:
    half = like(x, 0.5)
    density = op.exp(-half * x * x) * like(x, 1 / math.sqrt(2 * math.pi))
    return grad * (half + half * op.erf(x * like(x, math.sqrt(0.5))) + x * density)


def _gelu_tanh(_: Any, x: relax.Expr, grad: relax.Expr) -> relax.Expr:
    one, scale, cubic = like(x, 1), like(x, math.sqrt(2 / math.pi)), like(x, 0.044715) * x * x
    tanh = op.tanh(scale * x * (one + cubic))
    return grad * like(x, 0.5) * (one + tanh + x * (one - tanh * tanh) * scale * (one + like(x, 3) * cubic))


def _softplus(attrs: Any, x: relax.Expr, grad: relax.Expr) -> relax.Expr:
    scaled = x * like(x, attrs.beta)
    return op.where(op.greater(scaled, like(x, attrs.threshold)), grad, grad * op.sigmoid(scaled))


def _leaky_relu(attrs: Any, x: relax.Expr, grad: relax.Expr) -> relax.Expr:
    return op.where(op.greater(x, like(x, 0)), grad, grad * like(x, attrs.alpha))


_elementwise("erf", lambda _, x, grad: grad * op.exp(-x * x) * like(x, 2 / math.sqrt(math.pi)))
_elementwise("rsqrt", lambda _, x, grad: grad * like(x, -0.5) * op.rsqrt(x) / x)
_elementwise("square", lambda _, x, grad: grad * (x + x))
_elementwise("tan", lambda _, x, grad: grad / op.square(op.cos(x)))
_elementwise("sinh", lambda _, x, grad: grad * op.cosh(x))
_elementwise("cosh", lambda _, x, grad: grad * op.sinh(x))
_elementwise("asin", lambda _, x, grad: grad * op.rsqrt(like(x, 1) - x * x))
_elementwise("acos", lambda _, x, grad: -grad * op.rsqrt(like(x, 1) - x * x))
_elementwise("atan", lambda _, x, grad: grad / (like(x, 1) + x * x))
_elementwise("nn.gelu", _gelu)
_elementwise("nn.gelu_tanh", _gelu_tanh)
_elementwise("nn.softplus", _softplus)
_elementwise("nn.leakyrelu", _leaky_relu)


@rule("floor", "ceil", "round", "trunc", "sign", "floor_divide", "grad.no_grad")
def _flat(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return []


@rule("astype")
def _astype(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """Zero for a cast to integers. TVM's passes the gradient on, cut to a whole number."""
    return [op.astype(grad, call.args[0].ty.dtype)] if "float" in str(result.ty.dtype) else []


@rule("atan2")
def _atan2(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """Zero at the origin."""
    y, x, wide = (widened(bb, one) for one in (*call.args, grad))
    squared, zero = bb.emit(x * x + y * y), like(x, 0)
    share = bb.emit(op.where(op.equal(squared, zero), zero, wide / squared))
    return [op.astype(fitted(bb, share * other, one), one.ty.dtype) for one, other in zip(call.args, (x, -y))]


@rule("mod")
def _mod(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    dividend, divisor = call.args
    return [fitted(bb, grad, dividend), fitted(bb, grad * op.round((result - dividend) / divisor), divisor)]


@rule("nn.relu")
def _relu(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's passes the gradient at 0, where a channel that starts at zero lies. It also keeps the input alive."""
    return [op.where(op.less_equal(result, like(grad, 0)), like(grad, 0), grad)]


@rule("abs")
def _abs(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    return [grad * op.sign(call.args[0])]


@rule("clip")
def _clip(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """None on a bound, as for ReLU6."""
    x, *bounds = call.args
    for is_beyond, bound in zip((op.less_equal, op.greater_equal), bounds):
        if math.isfinite(number := plain(getattr(bound, "value", bound))):
            grad = bb.emit(op.where(is_beyond(x, like(grad, number)), like(grad, 0), grad))
    return [grad]


@rule("maximum", "minimum")
def _extreme(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    share = bb.emit(op.where(op.equal(*call.args), grad * like(grad, 0.5), grad))
    return [fitted(bb, op.where(op.equal(one, result), share, like(grad, 0)), one) for one in call.args]


@rule("power")
def _power(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's is NaN at a base of 0, where the power is flat."""
    (base, exponent), zero = call.args, like(grad, 0)
    if isinstance(exponent, ir.GenericConst) and exponent.ty.ndim == 0:  # Its lower power is then a known one too.
        number = float(exponent.value.numpy())
        return [grad * exponent * op.power(base, like(grad, number - 1))] if number else []
    by_base = op.where(op.equal(exponent, zero), zero, grad * exponent * op.power(base, exponent - like(grad, 1)))
    is_flat = op.logical_and(op.equal(base, zero), op.greater_equal(exponent, zero))
    return [fitted(bb, by_base, base), fitted(bb, op.where(is_flat, zero, grad * result * op.log(base)), exponent)]


@rule("where")
def _where(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM's forgets that an operand may have been broadcast."""
    condition, first, second = call.args
    chosen = op.where(condition, grad, like(grad, 0)), op.where(condition, like(grad, 0), grad)
    return [None, fitted(bb, chosen[0], first), fitted(bb, chosen[1], second)]


@rule("nn.prelu")
def _prelu(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    x, slopes = call.args
    along = bb.emit(op.reshape(slopes, along_axis(call.attrs.axis, x)))
    is_positive = bb.emit(op.greater(x, like(x, 0)))
    summed = fitted(bb, op.where(is_positive, like(x, 0), grad * x), along)
    return [op.where(is_positive, grad, grad * along), op.reshape(summed, slopes.ty.shape)]


@rule("nn.dropout")
def _dropout(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr, grad: relax.Expr) -> Partials:
    """TVM runs it as in evaluation, with a mask of ones."""
    return [relax.TupleGetItem(grad, 0)]
