"""Exported arithmetic that TVM's importer lacks, gives another dtype, or drops an argument of."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax

from ...runtime.workload import FLOAT_DTYPES, accumulator
from ..translation import dtype_of, exported_arguments
from ..views import as_dtype, is_nan

_COMPARISONS = {"eq": "equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}


def _wide(dtype: str) -> str:
    return accumulator(dtype) if dtype in FLOAT_DTYPES else dtype


def _product(node: Any, importer: Any) -> relax.Expr:
    """beta x bias + alpha x (left @ right), summed in at least float32."""
    bb, given, wide = importer.block_builder, exported_arguments(node, importer), _wide(dtype_of(node))
    *bias, left, right = (one for one in given.values() if isinstance(one, relax.Expr))
    terms = [(bb.emit(relax.op.matmul(left, right, out_dtype=wide)), given.get("alpha", 1))]
    terms += [(as_dtype(bb, one, wide), given["beta"]) for one in bias if given["beta"]]
    first, *rest = (term if factor == 1 else term * relax.const(factor, wide) for term, factor in terms)
    return as_dtype(bb, bb.emit(sum(rest, first)), dtype_of(node))


def _operands(node: Any, importer: Any, *further: Any) -> list[relax.Expr]:
    """The node's first two and any `further` ones, as tensors. Floats have at least float32."""
    bb, wide = importer.block_builder, _wide(dtype_of(node))
    given = (*importer.retrieve_args(node)[:2], *further)
    return [as_dtype(bb, one, wide) if isinstance(one, relax.Expr) else relax.const(one, wide) for one in given]


def _with_alpha(of_tensors: Any, of_numbers: Any, node: Any, importer: Any) -> relax.Expr:
    """left + alpha x right, or the difference."""
    alpha = node.kwargs.get("alpha", node.args[2] if node.args[2:] else 1)
    if alpha == 1:
        return importer._binary_op(of_tensors, of_numbers)(node)
    bb, (left, right, alpha) = importer.block_builder, _operands(node, importer, alpha)
    return as_dtype(bb, bb.emit(of_tensors(left, alpha * right)), dtype_of(node))


def _elu(node: Any, importer: Any) -> relax.Expr:
    """SELU is this with a `scale`, and CELU with an `input_scale`."""
    bb, given, wide = importer.block_builder, exported_arguments(node, importer), _wide(dtype_of(node))
    zero, one, alpha, scale, input_scale = (
        relax.const(value, wide) for value in (0, 1, given["alpha"], given["scale"], given["input_scale"])
    )
    is_positive = bb.emit(relax.op.greater(x := as_dtype(bb, given["input"], wide), zero))
    below = alpha * (relax.op.exp(relax.op.where(is_positive, zero, x) * input_scale) - one)
    return as_dtype(bb, bb.emit(scale * relax.op.where(is_positive, x, below)), dtype_of(node))


def _reduced(reduce: Any, node: Any, importer: Any) -> relax.Expr:
    """An empty list of axes means all of them."""
    bb, given = importer.block_builder, exported_arguments(node, importer)
    return bb.emit(reduce(as_dtype(bb, given["input"], dtype_of(node)), given["dim"] or None, given["keepdim"]))


def _floored(bb: relax.BlockBuilder, left: relax.Expr, right: relax.Expr) -> tuple[relax.Expr, relax.Expr]:
    """The quotient and the remainder. For floats TVM's start from a rounded ratio, so 1 // 0.1 would be 10."""
    op, dtype = relax.op, str(left.ty.dtype)
    if dtype not in FLOAT_DTYPES:
        return op.floor_divide(left, right), op.floor_mod(left, right)
    zero, rest = relax.const(0, dtype), bb.emit(op.mod(left, right))
    is_past = bb.emit(op.less(op.sign(rest) * op.sign(right), zero))
    whole = op.round((left - rest) / right) - op.astype(is_past, dtype)
    return op.where(op.equal(right, zero), op.floor(left / right), whole), op.where(is_past, rest + right, rest)


def _divided(node: Any, importer: Any) -> relax.Expr:
    bb, (left, right), mode = importer.block_builder, _operands(node, importer), node.kwargs.get("rounding_mode")
    if mode == "floor":
        return bb.emit(_floored(bb, left, right)[0])
    is_rounded = mode == "trunc" and dtype_of(node) in FLOAT_DTYPES  # Integers divide towards zero.
    return bb.emit(relax.op.trunc(left / right) if is_rounded else left / right)


def _remainder(node: Any, importer: Any) -> relax.Expr:
    return importer.block_builder.emit(_floored(importer.block_builder, *_operands(node, importer))[1])


def _arange(node: Any, importer: Any) -> relax.Expr:
    """TVM miscounts one that steps down, and may round the count of floats the other way."""
    given, (count,), dtype = exported_arguments(node, importer), node.meta["val"].shape, dtype_of(node)
    start, step = given["start"], given["step"]
    if isinstance(start, int) and step == 1 and not isinstance(given["end"], float):
        return importer._arange(node)
    if not all(isinstance(one, int | float) for one in (start, step, count)):
        if isinstance(step, int | float) and step < 0:
            raise ValueError("a range that steps down must have static bounds: flip one that steps up")
        return importer._arange(node)
    wide = "float64" if dtype in FLOAT_DTYPES else "int64"
    numbers = relax.op.arange(0, count, 1, wide) * relax.const(step, wide) + relax.const(start, wide)
    return importer.block_builder.emit(relax.op.astype(numbers, dtype))


def _comparison(of_tensors: Any, of_numbers: Any, node: Any, importer: Any) -> relax.Expr:
    """TVM simplifies as if there were no NaN: `x == x` to true, and `not x < y` to `x >= y`."""
    bb = importer.block_builder
    holds = bb.normalize(importer._binary_op(of_tensors, of_numbers)(node))
    for one in map(importer.env.get, node.all_input_nodes):
        if isinstance(one.ty, relax.TensorType) and str(one.ty.dtype) in FLOAT_DTYPES:
            holds = relax.op.logical_and(holds, relax.op.logical_not(is_nan(bb, one)))
    return bb.emit(holds)


def _unequal(node: Any, importer: Any) -> relax.Expr:
    return importer.block_builder.emit(relax.op.logical_not(_comparison(relax.op.equal, operator.eq, node, importer)))


def _exact_near_zero(formula: Any, series: Sequence[float], node: Any, importer: Any) -> relax.Expr:
    """The plain `formula(x, one)` loses a small x in the 1. `series` has the factors of x, x² and so on."""
    bb, wide = importer.block_builder, _wide(dtype_of(node))
    x, reach = as_dtype(bb, importer.env[node.args[0]], wide), np.finfo(wide).eps ** (1 / (len(series) + 1))
    is_small = bb.emit(relax.op.less(relax.op.abs(x), relax.const(reach, wide)))
    small = bb.emit(relax.op.where(is_small, x, total := relax.const(0, wide)))
    for factor in reversed(series):
        total = bb.emit((total + relax.const(factor, wide)) * small)
    return bb.emit(relax.op.where(is_small, total, formula(x, relax.const(1, wide))))


EXPORTED = {
    **dict.fromkeys(("mm.default", "bmm.default", "addmm.default"), _product),
    **dict.fromkeys(("add.Tensor", "add.Scalar"), functools.partial(_with_alpha, relax.op.add, operator.add)),
    **dict.fromkeys(("sub.Tensor", "sub.Scalar"), functools.partial(_with_alpha, relax.op.subtract, operator.sub)),
    "elu.default": _elu,
    "amax.default": functools.partial(_reduced, relax.op.max),
    "amin.default": functools.partial(_reduced, relax.op.min),
    "mean.dim": functools.partial(_reduced, relax.op.mean),
    **dict.fromkeys(("div.Tensor_mode", "div.Scalar_mode"), _divided),
    **dict.fromkeys(("remainder.Tensor", "remainder.Scalar"), _remainder),
    "arange.start_step": _arange,
    **{
        f"{name}.{other}": functools.partial(_comparison, getattr(relax.op, relax_name), getattr(operator, name))
        for name, relax_name in _COMPARISONS.items()
        for other in ("Tensor", "Scalar")
    },
    **dict.fromkeys(("ne.Tensor", "ne.Scalar"), _unequal),
    "log1p.default": functools.partial(
        _exact_near_zero, lambda x, one: relax.op.log(one + x), (1, -1 / 2, 1 / 3, -1 / 4)
    ),
    "expm1.default": functools.partial(
        _exact_near_zero, lambda x, one: relax.op.exp(x) - one, (1, 1 / 2, 1 / 6, 1 / 24)
    ),
}
