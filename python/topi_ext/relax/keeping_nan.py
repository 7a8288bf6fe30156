"""Lowers maxima, minima and products so that a NaN comes through, as in PyTorch and ONNX.

TVM's own drop it or not, by the target and the order of the operands: ReLU gives 0, and a clip its upper bound.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from tvm import relax, te, tirx, topi

from ..kernels import builder as k
from ..runtime.target import is_cuda
from ..runtime.workload import FLOAT_DTYPES, accumulator
from .legalize import target_of
from .rewriting.graph import number_in
from .views import as_dtype

Lowering: TypeAlias = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]


def _selected(sign: str, first: Any, second: Any) -> Any:
    """The larger for the sign ">", and the smaller for "<"."""
    beats = second > first if sign == ">" else second < first
    return tirx.Select(tirx.Or(beats, tirx.isnan(second)), second, first)


def _called(sign: str, first: Any, second: Any) -> Any:
    """For CUDA, where stages are inlined. TVM takes minutes to simplify a few nested selections."""
    name, dtype = "larger_or_nan" if sign == ">" else "smaller_or_nan", str(first.ty)
    source = (
        f"template <class T> __forceinline__ __device__ T {name}(T a, T b) {{ return b {sign} a || b != b ? b : a; }}"
    )
    return k.helper(name, source, first, second, returns=dtype)


def _extreme(call: relax.Call, sign: str, *values: Any) -> Any:
    dtype, target = str(call.ty.dtype), target_of(call.ty)
    winner = _called if target is not None and is_cuda(target) else _selected
    return winner(sign, *(value.astype(accumulator(dtype)) for value in values)).astype(dtype)


def _clipped(call: relax.Call, x: te.Tensor, *bounds: Any) -> te.Tensor:
    """The upper bound wins over a lower one that is above it."""

    def element(*index: Any) -> Any:
        value = x(*index)
        for sign, bound, unbounded in zip("><", bounds, (-math.inf, math.inf)):
            if getattr(bound, "value", None) != unbounded:
                value = _extreme(call, sign, value, bound)
        return value

    return te.compute(x.shape, element, "clip")


def _relu(stock: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return bb.call_te(lambda x: _clipped(call, x, tirx.const(0.0)), call.args[0], primfunc_name_hint="relu")


def _clip(stock: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return bb.call_te(lambda *args: _clipped(call, *args), *call.args, primfunc_name_hint="clip")


def _of_two(sign: str, stock: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def compute(first: te.Tensor, second: te.Tensor) -> te.Tensor:
        shape = topi.add(first, second).shape
        both = [topi.broadcast_to(tensor, shape) for tensor in (first, second)]
        return te.compute(shape, lambda *at: _extreme(call, sign, *(x(*at) for x in both)), "extreme")

    return bb.call_te(compute, *call.args, primfunc_name_hint=call.op.name.removeprefix("relax."))


def _along_axes(worst: float, stock: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's schedules know only its own reducers, which also start from a finite number. A sum finds both faults."""
    op, dtype = relax.op, str(call.ty.dtype)
    x, wide = as_dtype(bb, call.args[0], accumulator(dtype)), accumulator(dtype)
    others = op.where(op.isnan(x), x, op.astype(op.not_equal(x, relax.const(worst, wide)), wide))
    count = bb.emit(op.sum(others, call.attrs.axis, call.attrs.keepdims))
    found = op.where(op.equal(count, relax.const(0, wide)), relax.const(worst, wide), op.astype(stock(bb, call), wide))
    return op.astype(op.where(op.isnan(count), count, found), dtype)


def _product(stock: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM would write a constant 0 into the kernel, and simplify the product away. So that one stays a tensor."""
    return bb.call_te(topi.multiply, *call.args) if 0 in map(number_in, call.args) else stock(bb, call)


def _for_floats(ours: Callable[..., relax.Expr], stock: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> Any:
    return ours(stock, bb, call) if str(call.ty.dtype) in FLOAT_DTYPES else stock(bb, call)


_OURS: dict[str, Callable[..., relax.Expr]] = {
    "nn.relu": _relu,
    "clip": _clip,
    "multiply": _product,
    "maximum": functools.partial(_of_two, ">"),
    "minimum": functools.partial(_of_two, "<"),
    "max": functools.partial(_along_axes, -math.inf),
    "min": functools.partial(_along_axes, math.inf),
}
# Each takes TVM's lowering first.
LOWERINGS = {f"relax.{name}": functools.partial(_for_floats, lowering) for name, lowering in _OURS.items()}
