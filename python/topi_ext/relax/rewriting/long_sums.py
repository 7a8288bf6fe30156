"""Splits a long sum with few results into stages, for which a GPU has enough threads. The order stays fixed.

TVM gives a result at most one thread block, so a loss's mean would run on one multiprocessor.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx, topi

from ...kernels.builder import ceil_div
from ...runtime.workload import FLOAT_DTYPES, INT32_ELEMENTS, accumulator
from ..views import as_dtype
from .graph import Graph, dtype_of, op_name, reduced_axes, static_shape

PARTIAL_SUMS = "partial_sums"  # The name of a stage, whose schedule gives each sum a thread.
_THREADS = 1 << 18  # About as many as a large GPU holds.
_LEAST_ELEMENTS = 1 << 16
_LEAST_TERMS = 16  # Of a thread.
_ENOUGH_ROWS = 1024  # With a block each, so many contiguous sums fill the GPU.
_REDUCTION = 3  # TVM's pattern for a function that the elementwise ones before it join.


def split_long_sums(graph: Graph) -> None:
    for var, call in graph.calls():
        if op_name(call) not in ("sum", "mean") or (shape := static_shape(call.args[0])) is None:
            continue
        axes, dtype = reduced_axes(call), dtype_of(call)
        is_summable = dtype in FLOAT_DTYPES or (op_name(call) == "sum" and dtype in ("int32", "int64"))
        if is_summable and _parts(shape, axes):
            total = graph.bb.emit(relax.op.reshape(_in_stages(graph.bb, call.args[0], axes), var.ty.shape))
            if op_name(call) == "mean":
                total = graph.bb.emit(total / relax.const(math.prod(shape[axis] for axis in axes), dtype_of(total)))
            graph.replace({var: as_dtype(graph.bb, total, dtype)})


def _ends_in_sum(shape: Sequence[int], axes: Sequence[int]) -> bool:
    return max(axis for axis, length in enumerate(shape) if length > 1) in axes


def _parts(shape: Sequence[int], axes: Sequence[int]) -> int:
    """How many threads share each sum. It is 0 where TVM's own kernel will do."""
    elements, terms = math.prod(shape), math.prod(shape[axis] for axis in axes)
    if not _LEAST_ELEMENTS <= elements <= INT32_ELEMENTS or terms < 2 * _LEAST_TERMS:
        return 0
    if elements // terms >= (_ENOUGH_ROWS if _ends_in_sum(shape, axes) else _THREADS):
        return 0
    return 1 << int(math.log2(min(terms / _LEAST_TERMS, 2 * _THREADS * terms / elements)))


def _in_stages(bb: relax.BlockBuilder, x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    shape = static_shape(x) or ()
    if not (parts := _parts(shape, axes)):
        return relax.op.sum(x, list(axes))
    attributes = {"primfunc_name_hint": PARTIAL_SUMS, "primfunc_attrs": {"op_pattern": _REDUCTION}}
    partial = bb.emit_te(lambda tensor: _partial_sums(tensor, shape, axes, parts), x, **attributes)
    return _in_stages(bb, partial, [1 if _ends_in_sum(shape, axes) else 0])


def _partial_sums(x: te.Tensor, shape: Sequence[int], axes: Sequence[int], parts: int) -> te.Tensor:
    """A matrix of results by parts or the reverse, so that neighbouring threads read neighbouring elements."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    summed_lengths, kept_lengths = ([shape[axis] for axis in some] for some in (axes, kept))
    terms, order = math.prod(summed_lengths), 1 if _ends_in_sum(shape, axes) else -1
    wide = accumulator(str(x.dtype)) if str(x.dtype) in FLOAT_DTYPES else str(x.dtype)
    turn = te.reduce_axis((tirx.const(0, "int64"), tirx.const(ceil_div(terms, parts), "int64")), "turn")

    def total(*index: Any) -> Any:
        result, part = index[::order]
        term = turn * parts + part
        at = dict(zip(axes, topi.utils.unravel_index(term, summed_lengths)))
        at |= dict(zip(kept, topi.utils.unravel_index(result, kept_lengths)))
        value = x(*(at[axis] for axis in range(len(shape)))).astype(wide)
        return te.sum(tirx.if_then_else(term < terms, value, tirx.const(0, wide)) if terms % parts else value, turn)

    return te.compute([tirx.const(n, "int64") for n in (math.prod(kept_lengths), parts)[::order]], total, PARTIAL_SUMS)
