"""Enters topi_ext's ops, gradients and legalizations in TVM's registries."""

import functools
from collections.abc import Callable

import tvm
from tvm import ir, relax
from tvm.target import Target

from . import gradients, ops, stock_gradients, targets
from .differentiation import with_clear_errors
from .gpu_schedules import take_gradient, with_plain_schedules
from .layer import OPS, resolve
from .legalize import legalize, target_of
from .stock import Unsupported, translate

_LEVEL = 11  # Above TVM's own.
Lowering = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]


@functools.cache
def register() -> None:
    """Gives our gradients and kernels to Relax's own ops, for the rest of the process."""
    for name in ops.STOCK:
        lowering = functools.partial(_legalize_stock, ir.Op.get(name).get_attr("FLegalize"))
        ir.register_op_attr(name, "FLegalize", lowering, _LEVEL)
        if name not in stock_gradients.RULES:
            relax.op.register_gradient(name, _stock_gradient, _LEVEL)
    for name, rule in stock_gradients.RULES.items():
        relax.op.register_gradient(name, functools.partial(_by_rule, rule), _LEVEL)
    passes = relax.transform._ffi_api  # Looked up at each call, and so reached by earlier imports too.
    passes.Gradient = with_clear_errors(passes.Gradient)
    lowering = functools.partial(take_gradient, ir.Op.get(name := "relax.grad.take_backward").get_attr("FLegalize"))
    ir.register_op_attr(name, "FLegalize", lowering, _LEVEL)
    cuda = relax.backend.cuda.pipeline
    cuda.legalize_passes = with_plain_schedules(cuda.legalize_passes)


def _for_the_cpu_by_default(make_pipeline: Callable[[], tvm.transform.Pass]) -> Callable[[], tvm.transform.Pass]:
    """`tvm.compile` with no target builds for llvm, but does not tell its pipeline so."""

    def run(mod: ir.IRModule, _: tvm.transform.PassContext) -> ir.IRModule:
        with Target.current(allow_none=True) or Target("llvm"):
            return make_pipeline()(mod)

    return lambda: tvm.transform.module_pass(run, opt_level=0)


def _legalize_stock(own_lowering: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    try:
        translation = translate(call)
    except Unsupported as reason:
        lowered = _by_tvm(own_lowering, bb, call, str(reason))
        if lowered.same_as(call):
            raise ValueError(f"{call.op.name}: {reason}; and TVM has no lowering for its layouts") from None
        return lowered
    if translation.only_differentiates:
        return own_lowering(bb, call)
    target = target_of(call.ty)
    if target is None:
        return call
    if target.kind.name not in targets.KINDS:
        lowered = _by_tvm(own_lowering, bb, call, f"target {target.kind.name} has no templates")
        if not lowered.same_as(call):
            return lowered
    return translation.emit(bb, call)


def _by_tvm(own_lowering: Lowering, bb: relax.BlockBuilder, call: relax.Call, reason: str) -> relax.Expr:
    fallback = ops.FALLBACK_LOWERING.get(call.op.name)
    lowered = fallback(bb, call, reason) if fallback else None
    return own_lowering(bb, call) if lowered is None else lowered


def _stock_gradient(result: relax.Var, call: relax.Call, grad: relax.Var, bb: relax.BlockBuilder) -> list[relax.Expr]:
    call = bb.normalize(call)
    try:
        translation = translate(call)
    except Unsupported as reason:
        raise ValueError(f"{call.op.name} has no gradient here: {reason}") from None
    return _for_relax(call, translation.partials(bb, call, grad))


def _by_rule(
    rule: stock_gradients.Rule, result: relax.Var, call: relax.Call, grad: relax.Var, bb: relax.BlockBuilder
) -> list[relax.Expr]:
    partials = rule(bb, bb.normalize(call), result, grad)
    return _for_relax(call, [*partials, *[None] * (len(call.args) - len(partials))])


def _own_gradient(result: relax.Var, call: relax.Call, grad: relax.Var, bb: relax.BlockBuilder) -> list[relax.Expr]:
    return _for_relax(call, gradients.partials(bb, call, result, grad))


def _for_relax(call: relax.Call, partials: gradients.Partials) -> list[relax.Expr]:
    return [relax.op.grad.no_grad(arg) if one is None else one for arg, one in zip(call.args, partials, strict=True)]


# New ops change no existing graph, so they need not wait for `register`.
for _name in OPS:
    ir.register_op_attr(_name, "FPurity", True)
    ir.register_op_attr(_name, "FInferType", lambda call, _: resolve(call).result_type)
    ir.register_op_attr(_name, "FLegalize", legalize)
    relax.op.register_gradient(_name, _own_gradient)
for _name in ("default", "default_build"):
    relax.pipeline.PIPELINE_MAP[_name] = _for_the_cpu_by_default(relax.pipeline.PIPELINE_MAP[_name])
