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
Launch: TypeAlias = tirx.AttrStmt | tirx.For


def overlap_launches(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """A kernel then begins by waiting for the results of those before it. A lone kernel stays as it is.

    In a group only the first does. The others wait at their end, so that whoever waits for the last has them all.
    """
    if not is_cuda(target) or capability(target) < 90:
        return func
    places: list[int] = []

    def note_place(node: Launch) -> Launch:
        places.append(_place_of(node))
        return node

    _map_launches(func.body, note_place)
    if len(places) < 2:
        return func
    neighbours = itertools.pairwise([0, *places[1:], 0])

    def with_wait(node: Launch) -> Launch:
        joins, is_joined = map(bool, next(neighbours))
        wait = tirx.Evaluate(T.ptx["griddepcontrol.wait"]())
        # Only for a kernel that has work to do meanwhile: one that would wait measured slower.
        call_next = [tirx.Evaluate(T.ptx["griddepcontrol.launch_dependents"]())] * is_joined
        if joins:
            # In one block only, as a waiting block keeps others off its multiprocessor.
            steps = [*call_next, node.body, tirx.IfThenElse(tirx.EQ(node.node.var, 0), wait, None)]
        else:
            steps = [wait, *call_next, node.body]
        body = tirx.SeqStmt(steps)
        if isinstance(node, tirx.AttrStmt):
            return tirx.AttrStmt(node.node, node.attr_key, node.value, body)
        return tirx.For(node.loop_var, node.min, node.extent, node.kind, body, node.thread_binding, node.annotations)

    return func.with_body(_map_launches(func.body, with_wait)).with_attr("tirx.kernel_launch_params", [_LAUNCH_EARLY])


def _map_launches(body: tirx.Stmt, change: Callable[[Launch], Launch]) -> tirx.Stmt:
    def visit(node: Launch) -> Launch:
        axis = node.thread_binding if isinstance(node, tirx.For) else node.node
        return change(node) if isinstance(axis, tirx.IterVar) and axis.thread_tag == "blockIdx.x" else node

    return tvm_ffi.structural_map(body, [(tirx.AttrStmt, visit), (tirx.For, visit)])


def _place_of(node: Any) -> int:
    while isinstance(node, tirx.AttrStmt):
        if node.attr_key == PLACE_IN_GROUP:
            return int(node.value)
        node = node.body
    return 0
