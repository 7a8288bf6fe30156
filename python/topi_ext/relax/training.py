"""A whole training step, from a PyTorch module that returns its loss."""

import re
from collections.abc import Sequence
from typing import Any

from tvm import ir, relax

from ..ops import arguments
from ..runtime.workload import NARROW_DTYPES
from .importers import from_exported_program
from .randomness import Draws
from .registration import register
from .rewriting.graph import rewritten
from .rewriting.norm_epilogues import fuse_into_norms
from .views import as_dtype, widened

# TVM adds in the dtype of the terms, and PyTorch in float32.
_SUMS = re.compile(r"relax\.(sum|mean|variance|std|cumsum|collapse_sum_\w+|nn\.(log_)?softmax|\w+\.avg_pool\w+)")


def training_step(program: Any, *, dtype: Any = None) -> ir.IRModule:
    """The step of a `torch.export.ExportedProgram` whose result is a scalar loss, as a module for `tvm.compile`.

    Its `main(*inputs, *parameters, *buffers)` returns `(loss, *gradients, *new_buffers)`, in the order of the PyTorch
    module's `parameters()` and `buffers()`. `dtype` is the 16-bit type to compute in, as under autocast.
    """
    from .flat_program import flattened  # It imports PyTorch.

    register()
    narrow = None if dtype is None else arguments.one_of("dtype", str(dtype).removeprefix("torch."), NARROW_DTYPES)
    flat = flattened(program, narrow)
    trained = [len(flat.inputs) + place for place, one in enumerate(flat.parameters.values()) if one.requires_grad]
    if not trained:
        raise ValueError("program has no parameter that requires a gradient")
    mod = _imported(flat.program, [*range(len(flat.inputs)), trained[0], trained[-1]])
    own_types = [parameter.ty for parameter in mod["main"].params]
    mod["main"] = _for_the_gradient_pass(_FlatIntegers(mod).visit_expr(_WideSums(mod).visit_expr(mod["main"])), trained)
    mod = rewritten(mod, fuse_into_norms)  # Before their gradients, which then include the activation's.
    mod = relax.transform.Gradient("main", [mod["main"].params[place] for place in trained])(mod)
    names = [re.sub(r"\W", "_", name) for name in (*flat.inputs, *flat.parameters, *flat.buffers)]
    params = [relax.Var(name, ty) for name, ty in zip(names, own_types)]
    weights = range(len(flat.inputs), len(flat.inputs) + len(flat.parameters))
    mod["main"] = _flat_step(mod["main_adjoint"], params, weights, trained)
    del mod["main_adjoint"]
    mod["main"] = _WideSums(mod).visit_expr(mod["main"])
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))


def _imported(program: Any, seed_places: Sequence[int]) -> ir.IRModule:
    import torch

    arguments = program.graph_signature.user_inputs
    converters = Draws([arguments[place] for place in seed_places]).converters()
    calls = {node.target for node in program.graph.nodes if node.op == "call_function"}
    random = {call.__name__ for call in calls if torch.Tag.nondeterministic_seeded in getattr(call, "tags", ())}
    if unknown := sorted(random - converters.keys()):  # TVM would draw once, at import.
        raise ValueError(f"program draws random numbers in ways that a step cannot: {', '.join(unknown)}")
    converters["without_gradient.default"] = lambda node, importer: importer.block_builder.emit(
        relax.op.grad.no_grad(importer.env[node.args[0]])
    )
    return from_exported_program(program, custom_convert_map=converters, run_ep_decomposition=False)


@relax.expr_functor.mutator
class _WideSums(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        dtype, name = str(getattr(call.ty, "dtype", "")), getattr(call.op, "name", "")
        call = self.visit_expr_post_order(call)
        if dtype not in NARROW_DTYPES or not _SUMS.fullmatch(name):
            return call
        args = [relax.op.astype(one, "float32") if isinstance(one.ty, relax.TensorType) else one for one in call.args]
        return relax.op.astype(relax.Call(call.op, args, call.attrs), dtype)


@relax.expr_functor.mutator
class _FlatIntegers(relax.PyExprMutator):
    """As in PyTorch, integers that come of floats end a gradient's path, such as the indices of a sort."""

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        result, *args = (str(getattr(one.ty, "dtype", "")) for one in (call, *call.args))
        call = self.visit_expr_post_order(call)
        return relax.op.grad.no_grad(call) if "int" in result and any("float" in one for one in args) else call


def _inlined(bb: relax.BlockBuilder, function: relax.Function, args: Sequence[relax.Var]) -> relax.Expr:
    """Emits a function's one block, on `args` in the dtypes that it takes. Returns its result."""
    if len(function.body.blocks) != 1 or not isinstance(function.body.blocks[0], relax.DataflowBlock):
        raise ValueError(
            "program must have no torch.cond and no assertion on a tensor, which Relax cannot differentiate"
        )
    for parameter, given in zip(function.params, args):
        bb.emit_normalized(relax.VarBinding(parameter, as_dtype(bb, given, str(parameter.ty.dtype))))
    for binding in function.body.blocks[0].bindings:
        bb.emit_normalized(binding)
    return function.body.body


def _for_the_gradient_pass(function: relax.Function, trained: Sequence[int]) -> relax.Function:
    """That pass takes no bfloat16 parameter or loss. The result becomes (the loss in float32, the old result)."""
    params = [
        relax.Var(one.name, relax.TensorType(one.ty.shape, "float32"))
        if place in trained and str(one.ty.dtype) == "bfloat16"
        else relax.Var(one.name, one.ty)
        for place, one in enumerate(function.params)
    ]
    bb = relax.BlockBuilder()
    with bb.function("main", params):
        with bb.dataflow():
            result = _inlined(bb, function, params)
            outputs = [bb.emit_output(widened(bb, bb.emit(result[0]))), bb.emit_output(result)]
        bb.emit_func_output(outputs)
    return bb.get()["main"]


def _flat_step(
    adjoint: relax.Function, params: Sequence[relax.Var], weights: Sequence[int], trained: Sequence[int]
) -> relax.Function:
    """A frozen parameter's gradient is zero."""
    bb = relax.BlockBuilder()
    with bb.function("main", list(params)):
        with bb.dataflow():
            (_, result), partials = _inlined(bb, adjoint, params)
            loss, *buffers = (bb.emit(result[place]) for place in range(len(result.ty.fields)))
            found = {place: as_dtype(bb, one, str(params[place].ty.dtype)) for place, one in zip(trained, partials)}
            gradients = [found[place] if place in found else relax.op.zeros_like(params[place]) for place in weights]
            flat = bb.emit_output(relax.Tuple([loss, *gradients, *buffers]))
        bb.emit_func_output(flat)
    return bb.get()["main"]
