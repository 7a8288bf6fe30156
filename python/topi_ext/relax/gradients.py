"""The gradients of topi_ext's ops, as more of them."""

from typing import Any

from tvm import relax

from ..ops.operator import FORWARD
from ..runtime.workload import FLOAT_DTYPES
from .layer import OPS, PREFIX, SHAPE_OPERAND, RelaxOp, attributes, resolve
from .views import as_dtype

# One for each of a call's arguments, and None for those that get no gradient.
Partials = list[relax.Expr | None]


def partials(bb: relax.BlockBuilder, call: relax.Call, result: relax.Expr | None, grad: relax.Expr) -> Partials:
    """`result` is the call's value, if the graph has it."""
    op, workload = OPS[call.op.name], resolve(call).workload
    operator, own = op.operator, op.operator.passes[op.pass_name]
    known = op.arguments_of(call)
    if workload.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{call.op.name} has no gradient for dtype {workload.dtype}")
    if op.pass_name != FORWARD and not operator.is_linear_with(list(known)):
        raise ValueError(f"{call.op.name} has no gradient: this {operator.title} is differentiable once")
    if more := workload.arguments_for_gradient:
        return partials(bb, op.call(**known, **attributes(call) | more), None, grad)
    # An output that has no gradient, such as an index, is read as it is.
    for place, name in enumerate(own.gives[: len(workload.outputs)]):
        if not operator.operands[name].differentiable:
            result = bb.emit(call) if result is None else result
            known[name] = relax.TupleGetItem(result, place)
            grad = relax.TupleGetItem(grad, 0) if isinstance(grad.ty, relax.TupleType) else grad
    unshared = ("out_dtype", *own.sized_by, *own.own_arguments)
    shared = {name: value for name, value in attributes(call).items() if name not in unshared}
    found: dict[str, relax.Expr] = {}
    for name in operator.gradient_passes(op.pass_name):
        other, described = workload.for_pass(name), operator.passes[name]
        read_as = other.inputs[described.reads.index(own.gives[0])].dtype
        known[own.gives[0]] = grad if isinstance(grad.ty, relax.TupleType) else as_dtype(bb, bb.emit(grad), read_as)
        sizes = {keyword: getattr(other, field) for keyword, field in described.sized_by.items()}
        given = [one for one in described.gives if one in known and operator.operands[one].differentiable]
        made = bb.emit(_call(OPS[PREFIX + other.op], known, known[given[0]].ty, shared | sizes))
        found |= {one: relax.TupleGetItem(made, at) if len(given) > 1 else made for at, one in enumerate(given)}
    return [found.get(name) for name in op.arguments_of(call)]


def _call(op: RelaxOp, known: dict[str, relax.Expr], like: Any, keywords: dict[str, Any]) -> relax.Call:
    """The pass whose first output has the type `like`."""
    tensors = {name: known.get(name) for name in op.operands}
    if SHAPE_OPERAND in tensors:
        is_pyramid = isinstance(like, relax.TupleType)
        tensors[SHAPE_OPERAND] = [level.shape for level in like.fields] if is_pyramid else like.shape
    if "out_dtype" in op.function.signature.parameters:
        keywords["out_dtype"] = str(like.dtype)
    return op.call(**tensors, **keywords)
