"""Around TVM's `Gradient` pass, which asks every op before the loss for a gradient, and stops at one with none."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import ir, relax

_CHECKPOINTS = ("relax.grad.start_checkpoint", "relax.grad.end_checkpoint")
_READS_NO_VALUES = ("relax.grad.no_grad", "relax.zeros_like", "relax.ones_like", "relax.full_like")


def with_clear_errors(make_gradient: Callable[..., tvm.transform.Pass]) -> Callable[..., tvm.transform.Pass]:
    """The pass, which then names all ops that lack a gradient, and passes over those that need none."""

    def make(name: str, require_grads: Sequence[relax.Var] | None, target_index: int) -> tvm.transform.Pass:
        def run(mod: ir.IRModule, _: tvm.transform.PassContext) -> ir.IRModule:
            gradient = make_gradient(name, require_grads, target_index)
            if name not in mod or len(mod[name].body.blocks) != 1:
                return gradient(mod)  # It says what it cannot take.
            flow = _Flow(mod[name], require_grads, target_index)
            if any(not isinstance(call.op, ir.Op) for call in flow.lacking):  # TVM would give such a call zeros.
                raise flow.error()
            if not flow.has_constant_without_gradient():  # A try that fails prints a warning.
                with contextlib.suppress(Exception):
                    return gradient(mod)
            changed = mod.clone()
            changed[name] = flow.with_constants_marked()
            try:
                result = gradient(relax.transform.Normalize()(changed))
            except Exception as error:
                raise (flow.error() if flow.lacking else error) from None
            result[name] = mod[name]
            return result

        return tvm.transform.module_pass(run, opt_level=0, name="Gradient")

    return make


def _holds_floats(ty: ir.Type) -> bool:
    if isinstance(ty, relax.TupleType):
        return any(map(_holds_floats, ty.fields))
    return isinstance(ty, relax.TensorType) and "float" in str(ty.dtype)


def _is_flag(ty: ir.Type) -> bool:
    """A comparison ends a gradient's path. Integers do not, so that an op on them can refuse its gradient."""
    return isinstance(ty, relax.TensorType) and str(ty.dtype) == "bool"


def _op_name(value: relax.Expr) -> str | None:
    """None for what only passes a value on."""
    if not isinstance(value, relax.Call):
        return None
    if not isinstance(value.op, ir.Op):
        return f"a call of the function {getattr(value.op, 'name_hint', '')}".rstrip()
    return None if value.op.name in _CHECKPOINTS else value.op.name


def _has_gradient(op: relax.Expr) -> bool:
    if not isinstance(op, ir.Op):
        return False
    return op.name == "relax.call_tir_with_grad" or op.get_attr("FPrimalGradient") is not None


class _Flow:
    """Which values of a function vary with the parameters, and which of them the loss reads."""

    def __init__(self, function: relax.Function, parameters: Sequence[relax.Var] | None, target_index: int) -> None:
        self.function, (self.block,), result = function, function.body.blocks, function.body.body
        reads = {binding.var: relax.analysis.free_vars(binding.value) for binding in self.block.bindings}
        self.varying = set(function.params if parameters is None else parameters)
        for binding in self.block.bindings:
            may_vary = _op_name(binding.value) not in _READS_NO_VALUES and not _is_flag(binding.var.ty)
            if may_vary and not self.varying.isdisjoint(reads[binding.var]):
                self.varying.add(binding.var)
        self.read = set(list(result.fields)[target_index:][:1]) if isinstance(result, relax.Tuple) else {result}
        self.lacking: list[relax.Call] = []
        for binding in reversed(self.block.bindings):
            is_call = _op_name(binding.value) is not None
            if binding.var in self.read and (binding.var in self.varying or not is_call):
                self.read.update(reads[binding.var])
                self.lacking += [binding.value] if is_call and not _has_gradient(binding.value.op) else []

    def has_constant_without_gradient(self) -> bool:
        constants = (one for one in self.block.bindings if one.var not in self.varying and not _is_flag(one.var.ty))
        return any(_op_name(one.value) and not _has_gradient(one.value.op) for one in constants)

    def error(self) -> ValueError:
        names = sorted({str(_op_name(call)) for call in self.lacking})
        return ValueError(f"the loss depends on ops that have no gradient: {', '.join(names)}")

    def with_constants_marked(self) -> relax.Function:
        def marked(binding: Any) -> Any:
            is_constant = binding.var in self.read and binding.var not in self.varying and _holds_floats(binding.var.ty)
            if is_constant and isinstance(binding, relax.VarBinding) and _op_name(binding.value):
                return relax.VarBinding(binding.var, relax.op.grad.no_grad(binding.value))
            return binding

        old = self.function
        body = relax.SeqExpr([type(self.block)(list(map(marked, self.block.bindings)))], old.body.body)
        return relax.Function(old.params, body, old.ret_ty, old.is_pure, old.attrs)
