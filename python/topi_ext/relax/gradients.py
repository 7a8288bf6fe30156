"""The gradients of topi_ext's ops, as more of them."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from ..ops.conv import ConvWorkload
from ..ops.conv.workload import BACKWARD_DATA, FORWARD
from ..ops.deform_conv import DeformWorkload
from ..ops.resize import ResizeWorkload
from ..ops.roi_align import RoiAlignWorkload
from . import op
from .layer import RelaxOp, attributes, resolve
from .views import as_dtype

# One for each of a call's arguments, and None for those that get no gradient.
Partials = list[relax.Expr | None]


def partials(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr | None, grad: relax.Expr) -> Partials:
    """`result` is the call's value, if the graph has it."""
    workload = resolve(call).workload
    shared = {
        name: value
        for name, value in attributes(call).items()
        if name not in ("out_dtype", "kernel_size", "size", "input_size", "output_size")
    }
    if isinstance(workload, RoiAlignWorkload):
        return _roi_align(bb, call, workload, shared, result, grad)
    rules: dict[type, Callable[..., Partials]] = {
        ConvWorkload: _convolution,
        DeformWorkload: _deformable,
        ResizeWorkload: _resize,
    }
    return rules[type(workload)](bb, call, workload, shared, grad)


def _passes(w: ConvWorkload) -> list[RelaxOp]:
    return [getattr(op, w.turned(FORWARD).op + suffix) for suffix in ("", "_backward_data", "_backward_weight")]


def _convolution(
    bb: relax.BlockBuilder, call: relax.Call, w: ConvWorkload, shared: dict[str, Any], grad: relax.Expr
) -> Partials:
    """Each pass is linear in both of its operands, and the other two passes are its gradients."""
    if w.dtype == "int8":
        raise TypeError(f"{call.op.name} has no gradient for dtype int8")
    (forward, to_data, to_weight), (first, second, *_) = _passes(w), call.args
    grad = as_dtype(bb, grad, w.dtype)
    if w.direction == FORWARD:
        return [to_data(grad, second, first.ty.shape, **shared), to_weight(grad, first, w.kernel, **shared)]
    if w.direction == BACKWARD_DATA:
        return [forward(grad, second, **shared), to_weight(first, grad, w.kernel, **shared), None]
    return [forward(second, grad, **shared), to_data(first, grad, second.ty.shape, **shared)]


def _deformable(
    bb: relax.BlockBuilder, call: relax.Call, w: DeformWorkload, shared: dict[str, Any], grad: relax.Expr
) -> Partials:
    if w.direction != FORWARD:
        raise ValueError(f"{call.op.name} has no gradient: deformable convolution is differentiable once")
    (_, to_data, to_weight), (data, offset, kernel, *mask) = _passes(w), call.args
    grad, shared = as_dtype(bb, grad, w.dtype), {**shared, "mask": mask[0] if mask else None}
    moved = bb.emit(to_data(grad, data, offset, kernel, **shared))
    of_data, of_offset, *of_mask = (relax.TupleGetItem(moved, at) for at in range(2 + len(mask)))
    return [of_data, of_offset, to_weight(grad, data, offset, w.kernel, **shared), *of_mask]


def _resize(
    bb: relax.BlockBuilder, call: relax.Call, w: ResizeWorkload, shared: dict[str, Any], grad: relax.Expr
) -> Partials:
    other, size = (op.resize_backward, w.size) if w.direction == FORWARD else (op.resize, w.out_size)
    return [other(grad, size, out_dtype=w.dtype, **shared)]


def _roi_align(
    bb: relax.BlockBuilder,
    call: relax.Call,
    w: RoiAlignWorkload,
    shared: dict[str, Any],
    result: relax.Expr | None,
    grad: relax.Expr,
) -> Partials:
    data, rois, *_ = call.args
    if w.direction != FORWARD:
        if w.mode == "max":
            raise ValueError(f"{call.op.name} has no gradient in mode 'max'")
        return [op.roi_align(grad, rois, w.out_size, **shared), None, None]
    if w.mode == "max":
        shared["index"] = relax.TupleGetItem(bb.emit(call) if result is None else result, 1)
        grad = relax.TupleGetItem(grad, 0) if isinstance(grad.ty, relax.TupleType) else grad
    is_pyramid = isinstance(data.ty, relax.TupleType)
    shape = [level.shape for level in data.ty.fields] if is_pyramid else data.ty.shape
    return [op.roi_align_backward(grad, rois, shape, **shared), None]
