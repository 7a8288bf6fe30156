"""Enters topi_ext's ops, gradients and legalizations in TVM's registries."""

import functools
from collections.abc import Callable

import tvm
from tvm import ir, relax
from tvm.target import Target

from ..runtime.target import is_cuda
from . import gradients, keeping_nan, ops, stock_gradients, targets
from .differentiation import with_clear_errors
from .gpu_schedules import take_gradient, with_our_rules
from .keeping_nan import Lowering
from .layer import OPS, resolve
from .legalize import legalize, target_of
from .rewriting import before_lowering
from .stock import Unsupported, translate, translated_partials

_LEVEL = 11  # Above TVM's own.


@functools.cache
def register() -> None:
    """Gives our gradients and kernels to Relax's own ops, for the rest of the process."""
    mend_lowering()
    for name in ops.STOCK:
        _lower_with(name, _legalize_stock)
        if name not in stock_gradients.RULES:
            relax.op.register_gradient(name, _stock_gradient, _LEVEL)
    for name, rule in stock_gradients.RULES.items():
        relax.op.register_gradient(name, functools.partial(_by_rule, rule), _LEVEL)
    passes = relax.transform._ffi_api  # Looked up at each call, and so reached by earlier imports too.
    passes.Gradient = with_clear_errors(passes.Gradient)
    _lower_with("relax.grad.take_backward", take_gradient)


@functools.cache
def mend_lowering() -> None:
    """The part of `register` that an imported model needs too. Relax's own convolutions stay TVM's."""
    for name, lowering in keeping_nan.LOWERINGS.items():
        _lower_with(name, lowering)
    cuda = relax.backend.cuda.pipeline
    stock = cuda.legalize_passes
    cuda.legalize_passes = lambda target: [_rewriting(target), *map(with_our_rules, stock(target))]


def _lower_with(name: str, lowering: Callable[..., relax.Expr]) -> None:
    """It gets TVM's own lowering as its first argument."""
    ir.register_op_attr(name, "FLegalize", functools.partial(lowering, ir.Op.get(name).get_attr("FLegalize")), _LEVEL)


def _rewriting(target: Target) -> tvm.transform.Pass:
    def run(mod: ir.IRModule, _: tvm.transform.PassContext) -> ir.IRModule:
        with target:
            return before_lowering(mod, target, stock_too=bool(register.cache_info().currsize))

    return tvm.transform.module_pass(run, opt_level=0, name="topi_ext.Rewrite")


def _for_the_cpu_by_default(make_pipeline: Callable[[], tvm.transform.Pass]) -> Callable[[], tvm.transform.Pass]:
    """`tvm.compile` with no target builds for llvm, but does not tell its pipeline so."""

    def run(mod: ir.IRModule, _: tvm.transform.PassContext) -> ir.IRModule:
        with Target.current(allow_none=True) or Target("llvm") as target:
            return make_pipeline()(mod if is_cuda(target) else _rewriting(target)(mod))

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
    return _for_relax(call, translated_partials(bb, call, grad))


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
