"""Finds the workloads of a Relax module."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

from tvm import ir, relax
from tvm.target import Target

from ..autotvm.task import Task
from ..runtime.target import resolve_target
from ..runtime.workload import Workload
from . import gradients
from .layer import OPS, calls_in, name_of, resolve
from .legalize import create_task
from .ops import STOCK
from .rewriting import with_final_workloads
from .stock import Unsupported, translate

_OP_NAMES = {*OPS, *STOCK}
_ADJOINT = "_adjoint"  # What the `Gradient` pass adds to the name of a function, and of each variable.


def count_workloads(mod: ir.IRModule | relax.Function, backward: bool = False) -> dict[Workload, int]:
    """Each distinct workload with its number of calls, in order of first use.

    `backward` adds the gradients of each function that has not been differentiated already.
    """
    return {workload: len(names) for workload, names in layer_names(mod, backward).items()}


def layer_names(mod: ir.IRModule | relax.Function, backward: bool = False) -> dict[Workload, list[str]]:
    """The same with a name for each call, which is empty unless the module was imported."""
    mod = _as_module(mod)
    given = {name.name_hint: one for name, one in mod.functions_items()}
    functions = {name.name_hint: one for name, one in with_final_workloads(mod).functions_items()}
    calls = []
    for name, function in functions.items():
        if isinstance(function, relax.Function):
            own = [ours for ours in map(_as_ours, calls_in(function, _OP_NAMES)) if ours is not None]
            calls += [(call, name_of(call)) for call in own]
            if backward and name + _ADJOINT not in functions and not _is_adjoint(given[name]):
                calls += [(gradient, name_of(call)) for call in reversed(own) for gradient in _gradient_calls(call)]
    found = collections.defaultdict(list)
    for call, name in calls:
        if (layer := resolve(call)).workload.batch:
            found[layer.kernel_workload].append(name)
    return dict(found)


def extract_tasks(
    mod: ir.IRModule | relax.Function,
    params: Mapping[str, Any] | None,
    target: Target | str | dict | None,
    ops: Collection[str] | None,
    backward: bool,
) -> list[Task]:
    mod, target = _as_module(mod), resolve_target(target)
    if not isinstance(params, Mapping | None):
        raise TypeError(f"params must map names to tensors, got {type(params).__name__}; the target comes after it")
    if params:
        mod = relax.transform.BindParams("main", dict(params))(mod)
    known = [name.removeprefix("topi_ext.") for name in OPS]
    if ops is not None and (isinstance(ops, str) or not set(ops) <= set(known)):
        raise ValueError(f"ops must be a list of some of {', '.join(known)}; got {ops!r}")
    tasks = []
    for workload, count in count_workloads(mod, backward).items():
        if ops is None or workload.op in ops:
            tasks.append(create_task(workload, target))
            tasks[-1].count = count
    return tasks


def _as_module(mod: Any) -> ir.IRModule:
    if not isinstance(mod, ir.IRModule | relax.Function):
        raise TypeError(f"mod must be an IRModule or a relax.Function, got {type(mod).__name__}")
    return mod if isinstance(mod, ir.IRModule) else ir.IRModule({"main": mod})


def _is_adjoint(function: relax.Function) -> bool:
    """Its operators cannot tell, since a forward pass may use a backward one, as a transposed convolution does."""
    return any(variable.name.endswith((_ADJOINT, f"{_ADJOINT}_out")) for variable in relax.analysis.all_vars(function))


def _as_ours(call: relax.Call) -> relax.Call | None:
    """None for a call that TVM lowers itself."""
    if call.op.name in OPS:
        return call
    try:
        translation = translate(call)
    except Unsupported:
        return None
    return None if translation.only_differentiates else translation.stand_in()


def _gradient_calls(call: relax.Call) -> list[relax.Call]:
    """Empty for a call that has no gradient."""
    result, grad = (relax.Var(name, resolve(call).result_type) for name in ("result", "grad"))
    bb = relax.BlockBuilder()
    with bb.function("gradient", [*relax.analysis.free_vars(call), result, grad]):
        try:
            partials = gradients.partials(bb, call, result, grad)
        except (TypeError, ValueError):
            partials = []
        bb.emit_func_output([one for one in partials if one is not None])
    return calls_in(bb.get()["gradient"], _OP_NAMES)
