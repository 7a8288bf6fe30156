"""Lets each kernel of a function be launched while the one before it ends (programmatic dependent launch)."""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import tvm_ffi
from tvm import tirx
from tvm.target import Target
from tvm.tirx.script import builder as T

from .target import capability, is_cuda

PLACE_IN_GROUP = "topi_ext.side_by_side"  # An attribute. Above 0, a kernel may run beside the one before it.
_LAUNCH_EARLY = "tirx.use_programtic_dependent_launch"  # As TVM spells it.
_MAY_HAVE_CHANGED = (
    '__forceinline__ __device__ void may_have_changed(void* array) { asm volatile("" :: "l"(array) : "memory"); }\n'
)
Launch: TypeAlias = tirx.AttrStmt | tirx.For  # A kernel's outermost thread axis.


def overlap_launches(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """A kernel then begins by waiting for the results of those before it. A lone kernel stays as it is.

    In a group only the first does. The others wait at their end, so that whoever waits for the last has them all.
    """
    if not is_cuda(target) or capability(target) < 90:
        return func
    places: list[int | None] = []

    def note_place(node: Launch) -> Launch:
        places.append(_place_of(node))
        return node

    _map_launches(func.body, note_place)
    if len(places) < 2:
        return func
    # A stage that came between two members of a group may make what the second reads.
    follows = [before is not None and place == before + 1 for before, place in itertools.pairwise(places)]
    neighbours = itertools.pairwise([False, *follows, False])

    def with_wait(node: Launch) -> Launch:
        joins, is_joined = next(neighbours)
        # Only for a kernel that has work to do meanwhile: one that would wait measured slower.
        call_next = [tirx.Evaluate(T.ptx["griddepcontrol.launch_dependents"]())] * is_joined
        if joins:
            # Only where the axis is 0, as a waiting block keeps others off its multiprocessor.
            is_first = tirx.EQ(node.node.var, tirx.const(0, str(node.node.var.ty.dtype)))
            steps = [*call_next, node.body, tirx.IfThenElse(is_first, tirx.Evaluate(*wait_for_writes_to()), None)]
        else:
            steps = [*map(tirx.Evaluate, wait_for_writes_to(*_global_buffers(node))), *call_next, node.body]
        body = tirx.SeqStmt(steps)
        if isinstance(node, tirx.AttrStmt):
            return tirx.AttrStmt(node.node, node.attr_key, node.value, body)
        return tirx.For(node.loop_var, node.min, node.extent, node.kind, body, node.thread_binding, node.annotations)

    return func.with_body(_map_launches(func.body, with_wait)).with_attr("tirx.kernel_launch_params", [_LAUNCH_EARLY])


def wait_for_writes_to(*buffers: Any) -> list[Any]:
    """The calls after which a kernel may read what earlier kernels wrote to these buffers.

    The wait alone is not enough. TVM declares every array `__restrict__`, so one that a kernel only reads counts as
    constant throughout (`ld.global.nc`), and the compiler may load it before the wait. An `asm` that is given the
    address might write there, which rules that out and costs no instruction.
    """
    starts = (T.address_of(tirx.BufferLoad(buffer, [0] * len(buffer.shape))) for buffer in buffers)
    marks = [T.cuda.func_call("may_have_changed", start, source_code=_MAY_HAVE_CHANGED) for start in starts]
    return [T.ptx["griddepcontrol.wait"](), *marks]


def _global_buffers(kernel: Launch) -> list[Any]:
    used = tirx.analysis.undefined_vars(kernel)
    return [one for one in used if isinstance(one.ty, tirx.BufferType) and one.scope() == "global"]


def _map_launches(body: tirx.Stmt, change: Callable[[Launch], Launch]) -> tirx.Stmt:
    """Changes each kernel, in order."""

    def visit(node: Launch, mutator: Any) -> Any:
        return change(node) if _is_launch(node) else mutator.default_mutate(node)

    return tvm_ffi.structural_mutate(body, [(tirx.AttrStmt, visit), (tirx.For, visit)])


def _is_launch(node: Launch) -> bool:
    """Whether TVM runs what is under it on the device. A virtual thread is only a loop."""
    if isinstance(node, tirx.AttrStmt):
        return node.attr_key in ("thread_extent", "device_scope")
    return node.kind == tirx.ForKind.THREAD_BINDING and not node.thread_binding.thread_tag.startswith("vthread")


def _place_of(node: Any) -> int | None:
    while isinstance(node, tirx.AttrStmt):
        if node.attr_key == PLACE_IN_GROUP:
            return int(node.value)
        node = node.body
    return None
