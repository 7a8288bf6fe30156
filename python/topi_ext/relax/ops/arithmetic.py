"""Exported arithmetic that TVM's importer lacks, gives another dtype, or drops an argument of."""

import functools
import operator
from typing import Any

from tvm import relax

from ...runtime.workload import FLOAT_DTYPES, accumulator
from ..translation import dtype_of, exported_arguments
from ..views import as_dtype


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


def _with_alpha(of_tensors: Any, of_numbers: Any, node: Any, importer: Any) -> relax.Expr:
    """left + alpha x right, or the difference."""
    alpha = node.kwargs.get("alpha", node.args[2] if node.args[2:] else 1)
    if alpha == 1:
        return importer._binary_op(of_tensors, of_numbers)(node)
    bb, wide = importer.block_builder, _wide(dtype_of(node))
    left, right, alpha = (
        as_dtype(bb, one, wide) if isinstance(one, relax.Expr) else relax.const(one, wide)
        for one in (*importer.retrieve_args(node)[:2], alpha)
    )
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


def _extreme(reduce: Any, node: Any, importer: Any) -> relax.Expr:
    given = exported_arguments(node, importer)
    return importer.block_builder.emit(reduce(given["input"], given["dim"] or None, given["keepdim"]))


def _average_pool(stock: str, node: Any, importer: Any) -> relax.Expr:
    if exported_arguments(node, importer)["divisor_override"] is not None:
        raise ValueError("Relax's pooling has no divisor_override")
    return getattr(importer, stock)(node)


EXPORTED = {
    **dict.fromkeys(("mm.default", "bmm.default", "addmm.default"), _product),
    **dict.fromkeys(("add.Tensor", "add.Scalar"), functools.partial(_with_alpha, relax.op.add, operator.add)),
    **dict.fromkeys(("sub.Tensor", "sub.Scalar"), functools.partial(_with_alpha, relax.op.subtract, operator.sub)),
    "elu.default": _elu,
    "amax.default": functools.partial(_extreme, relax.op.max),
    "amin.default": functools.partial(_extreme, relax.op.min),
    **{f"avg_pool{rank}d.default": functools.partial(_average_pool, f"_avg_pool{rank}d") for rank in (2, 3)},
}
