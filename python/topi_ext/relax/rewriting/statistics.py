"""Has a batch norm in training take its mean and variance from the kernel that makes its input, and read that once."""

import dataclasses

from tvm import relax

from ..layer import OPS, resolve
from ..legalize import fuses, lowered, target_of
from ..views import as_dtype
from .graph import Graph, bytes_of, dtype_of, op_name

_LEAST_BYTES = 40 << 20  # A smaller input is still in the L2 for the norm's own first pass.


def fuse_statistics(graph: Graph) -> None:
    for var, call in graph.calls():
        maker = graph.values.get(call.args[0]) if op_name(call) == "topi_ext.batch_norm" else None
        if op_name(maker) in OPS and bytes_of(maker) >= _LEAST_BYTES:
            _fuse(graph, var, call.args[0])


def _fuse(graph: Graph, outputs: relax.Var, data: relax.Var) -> None:
    call, layer = graph.values[outputs], resolve(graph.values[data])
    norm, op, target = resolve(call).workload, OPS[call.op.name], target_of(data.ty)
    if not (layer.workload.takes_moments and norm.training and norm.layout == layer.workload.layout):
        return
    if not fuses(fused := dataclasses.replace(layer.workload, moments=True), target):
        return
    layer = layer._replace(workload=fused, gives_tuple=True, fixed_outputs=frozenset(one.name for one in fused.outputs))
    result, *moments = lowered(graph.bb, layer, target).fields
    mean, variance = map(graph.bb.emit, moments)
    applied = graph.bb.emit(op.changed(call, running_mean=mean, running_var=variance, training=False))

    def updated(name: str, found: relax.Expr, factor: float) -> relax.Expr:
        old = op.arguments_of(call)[name]
        kept = as_dtype(graph.bb, old, norm.wide) * relax.const(1 - norm.momentum, norm.wide)
        new = graph.bb.emit(kept + found * relax.const(norm.momentum * factor, norm.wide))
        return as_dtype(graph.bb, new, dtype_of(old))

    fields = [relax.TupleGetItem(applied, at) for at in range(3)]
    if norm.momentum is not None:
        unbiased = norm.slice_length / (norm.slice_length - 1)
        fields += [updated("running_mean", mean, 1), updated("running_var", variance, unbiased)]
    graph.replace({data: result, outputs: relax.Tuple(fields)})
