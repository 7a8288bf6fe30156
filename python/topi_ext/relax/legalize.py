"""Lowers a call of a topi_ext op to the kernel that the strategy and the logs choose."""

from typing import Any

import tvm_ffi
from tvm import relax, sym, te, tirx
from tvm.target import Target

from .. import strategy
from ..autotvm.dispatch import DispatchContext
from ..autotvm.fallback import choose_buildable
from ..autotvm.floor import moving_seconds
from ..autotvm.task import Task
from ..runtime.overlap import overlap_launches
from ..runtime.target import is_cuda
from ..runtime.workload import Workload
from . import host_loops, settings, targets
from .layer import Axis, Layer, resolve

_OPAQUE = 8  # Fusion leaves a function with this pattern alone.


class _ChosenFunctions(dict[tuple[Workload, str, bool], tirx.PrimFunc]):
    """By workload, target and whether other libraries may be called."""


def target_of(ty: Any) -> Target | None:
    first = ty.fields[0] if isinstance(ty, relax.TupleType) else ty
    return first.vdevice.target if first.vdevice is not None else Target.current(allow_none=True)


def create_task(workload: Workload, target: Target) -> Task:
    return strategy.create_task(workload, targets.kernel_target(target), externs=settings.current().externs)


def legalize(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """With no target in force the call stays, for the pipeline of `tvm.compile` to lower."""
    target = target_of(call.ty)
    return call if target is None else lowered(bb, resolve(call), target)


def fuses(workload: Any, target: Target) -> bool:
    """Whether a kernel should do the work that is fused into this workload.

    If the logs' first choice cannot, the nearest records say whether one that can beats it and a further kernel.
    """
    task, context = create_task(workload.plain, target), DispatchContext.current
    fusing_task = create_task(workload, target).only(lambda template: template.fuses)
    first = context.choose(task, timed=False).config.implementation
    if first in fusing_task.templates:
        return True
    plain, fusing = (context.guesses(one).nearest for one in (task, fusing_task))
    if not (plain and fusing and plain.input.key == fusing.input.key and plain.input.config.implementation == first):
        return False
    like = workload.plain.like(plain.input.workload)
    read = like.inputs[workload.bias_gradient == "data"] if workload.takes_bias_gradient else like.outputs[0]
    moved = read.nbytes * (2 if workload.epilogue else 1)
    return fusing.result.seconds < plain.result.seconds + moving_seconds(moved, task.target)


def lowered(bb: relax.BlockBuilder, layer: Layer, target: Target) -> relax.Expr:
    func = choose_kernel(layer, target) if target.kind.name in targets.KINDS else _definition(layer, target)
    inputs = [bb.emit(tensor) if isinstance(tensor, relax.TupleGetItem) else tensor for tensor in layer.inputs]
    types = [*layer.output_types, *_scratch_types(func, layer)]
    if is_cuda(target):
        func = targets.without_fast_math(func, target)
    elif layer.vdevice is not None:
        func = func.with_attr("target", target)
    if "target" in func.attrs:
        # FoldConstant would run it on the host's tensors if all arguments were constant tensors. This one is not.
        params = [*func.params[: len(inputs)], te.var("unfolded", "int64"), *func.params[len(inputs) :]]
        func, inputs = tirx.PrimFunc(params, func.body, attrs=func.attrs), [*inputs, relax.prim_value(0)]
    function = bb.add_func(func.without_attr("global_symbol"), targets.PREFIX + layer.workload.op)
    result = bb.emit(relax.call_tir(function, inputs, types))
    outputs = [relax.TupleGetItem(result, at) for at in range(len(layer.output_types))] if len(types) > 1 else [result]
    return relax.Tuple(outputs) if layer.gives_tuple else outputs[0]


def choose_kernel(layer: Layer, target: Target) -> tirx.PrimFunc:
    workload, context = layer.kernel_workload, DispatchContext.current
    chosen, key = context.cache(_ChosenFunctions), (workload, str(target), settings.current().externs)
    if key not in chosen:
        task = create_task(workload, target)
        if workload.plain is not workload:
            task = task.only(lambda template: template.fuses)
        chosen[key] = task.program(choose_buildable(task).config).func
    func, boxes = chosen[key], layer.lengths.get(Axis.BOXES, 1)
    if layer.is_chunked:
        func = host_loops.over_chunks(func, layer, target)
    if not isinstance(boxes, int) or boxes == 0:
        func = host_loops.unless_no_boxes(func, layer, target)
    return overlap_launches(func, target).with_attr({"tirx.is_scheduled": True, "op_pattern": _OPAQUE})


def _definition(layer: Layer, target: Target) -> tirx.PrimFunc:
    """Unscheduled, for a target that has no templates."""
    if layer.is_chunked:
        raise ValueError(f"{layer.workload.op} takes a symbolic batch on cuda and llvm only, not {target.kind.name}")
    inputs = layer.workload.placeholders()
    return te.create_prim_func([*inputs, *layer.workload.define(*inputs)]).with_attr("op_pattern", _OPAQUE)


def _scratch_types(func: tirx.PrimFunc, layer: Layer) -> list[relax.TensorType]:
    """Scratch tensors are further outputs, so Relax plans their memory. Only boxes give one a run-time length."""
    boxes = layer.lengths.get(Axis.BOXES)

    def length(expr: Any) -> Any:
        if isinstance(expr, tirx.IntImm):
            return int(expr)
        count = tirx.const(boxes, "int64") if isinstance(boxes, int) else boxes
        return sym.Analyzer().simplify(tvm_ffi.structural_map(expr, (tirx.Var, lambda _: count)).astype("int64"))

    scratch = func.params[len(layer.inputs) + len(layer.workload.outputs) :]
    return [relax.TensorType(list(map(length, buffer.shape)), buffer.dtype, layer.vdevice) for buffer in scratch]
