"""Schedules TVM's own kernels for CUDA where it would crash, or give a wrong or a slow one."""

import itertools
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, s_tir, te, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from ..runtime.schedule import bind_elements, has_root, schedule_rest, split_loops
from ..runtime.target import is_cuda
from ..runtime.workload import accumulator
from . import targets
from .elementwise_kernel import inlined, vectorised
from .rewriting.long_sums import PARTIAL_SUMS
from .views import as_dtype

_WIDEST_TILE = 64
_LOADS_IN_FLIGHT = 8
# A power of a negative number is NaN under it, and the others lose up to half of their digits or more.
_SPOILED_BY_FAST_MATH = ("pow", "tanh", "sin", "cos", "tan", "log", "log2", "log10")


def _is_whole_product(func: tirx.PrimFunc) -> bool:
    """The GEMV rule takes any sum of products, and writes past the end of a result that ends in part of a tile."""
    s = s_tir.Schedule(func)
    blocks = map(s.get, s.get_child_blocks(s.get_sblock("root")))
    widths = [
        block.writes[0].region[-1].extent for block in blocks if "matmul" in block.name_hint and block.writes[0].region
    ]
    return bool(widths) and all(isinstance(width, tirx.IntImm) and int(width) % _WIDEST_TILE == 0 for width in widths)


def _launches_in_a_loop(s: s_tir.Schedule) -> bool:
    """The general rule for reductions gives the mean of a whole tensor a launch for each element."""
    for block in s.get_child_blocks(s.get_sblock("root")) if has_root(s.mod["main"]) else ():
        loops = [s.get(loop) for loop in s.get_loops(block)]
        on_host = itertools.takewhile(lambda loop: loop.kind != tirx.ForKind.THREAD_BINDING, loops)
        if any(not isinstance(loop.extent, tirx.IntImm) or int(loop.extent) > 1 for loop in on_host):
            return True
    return False


class _Guarded(dlight.ScheduleRule):
    """A rule that declines a function which it would crash on, such as a sum over an axis of length 1, or get wrong."""

    def __init__(self, rule: dlight.ScheduleRule) -> None:
        self.rule = rule

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        try:
            if isinstance(self.rule, dlight.gpu.GEMV) and not _is_whole_product(func):
                return None
            s = self.rule.apply(func, target, tunable)
            if s is None or ("pow" in _called_in(func) and _uses_tensor_cores(s.mod["main"])):
                return None
            return _Plain().apply(func, target, tunable) if _launches_in_a_loop(s) else s
        except Exception:  # They fail by assertions, and by errors of the schedule's primitives.
            return None


class _Vectorised(dlight.ScheduleRule):
    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        return vectorised(func)


class _PartialSums(dlight.ScheduleRule):
    """A thread for each sum, with several loads in flight."""

    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        if not has_root(func) or not func.params[-1].name.startswith(PARTIAL_SUMS):
            return None
        s, block = inlined(func)
        (turns,) = split_loops(s, block)[1]
        stored = s.cache_write(block, 0, "local")
        bind_elements(s, block)
        s.reverse_compute_at(stored, s.get_loops(block)[1])
        s.decompose_reduction(block, turns)
        s.unroll(s.split(turns, [None, _LOADS_IN_FLIGHT])[1])
        return s


class _Plain(dlight.ScheduleRule):
    def apply(self, func: tirx.PrimFunc, target: Target, tunable: bool) -> s_tir.Schedule | None:
        return schedule_rest(s_tir.Schedule(func), target) if has_root(func) else None


def take_gradient(
    stock: Callable[[relax.BlockBuilder, relax.Call], relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """TVM's is a loop on the host, whatever the target. On a GPU each element looks through the indices instead."""
    target, (grad, data, indices) = Target.current(allow_none=True), call.args
    if target is None or not is_cuda(target) or call.attrs.axis is None:
        return stock(bb, call)
    axis, wide = int(call.attrs.axis) % data.ty.ndim, accumulator(str(grad.ty.dtype))

    def compute(grad: te.Tensor, data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        place = [te.reduce_axis((0, length), f"place{number}") for number, length in enumerate(indices.shape)]

        def total(*at: Any) -> Any:
            term = grad(*at[:axis], *place, *at[axis + 1 :]).astype(wide)
            return te.sum(tirx.Select(indices(*place).astype("int64") == at[axis], term, tirx.const(0, wide)), place)

        return te.compute(data.shape, total, "take_gradient")

    return as_dtype(bb, bb.emit_te(compute, grad, data, indices), str(grad.ty.dtype))


def with_our_rules(one: tvm.transform.Pass) -> tvm.transform.Pass:
    """If it is the pass that schedules, a function that no rule takes then gets a kernel for each of its stages."""
    if not isinstance(one, dlight.ApplyDefaultSchedule):
        return one
    schedule = dlight.ApplyDefaultSchedule(*map(_Guarded, (_Vectorised(), _PartialSums(), *one.rules)), _Plain())

    def run(mod: ir.IRModule, _: tvm.transform.PassContext) -> ir.IRModule:
        names = [name for name, func in mod.functions_items() if _needs_exact_math(func)]
        mod = schedule(mod)
        for name in names:
            target = mod[name].attrs.get("target") or Target.current()
            if is_cuda(target) and not _uses_tensor_cores(mod[name]):
                mod[name] = targets.without_fast_math(mod[name], target)
        return mod

    return tvm.transform.module_pass(run, opt_level=0, name=one.info.name)


def _needs_exact_math(func: ir.BaseFunc) -> bool:
    """A kernel that the user has scheduled keeps TVM's compiler."""
    is_open = isinstance(func, tirx.PrimFunc) and not func.attrs.get("tirx.is_scheduled")
    return is_open and not _called_in(func).isdisjoint(_SPOILED_BY_FAST_MATH)


def _called_in(func: tirx.PrimFunc) -> set[str]:
    """The intrinsics' names, without their namespace."""
    called: set[str] = set()
    tvm_ffi.structural_walk(func.body, [(ir.Call, lambda call: called.add(getattr(call.op, "name", "")))])
    return {name.rpartition(".")[2] for name in called}


def _uses_tensor_cores(func: tirx.PrimFunc) -> bool:
    """dlight's kernels for them need the CUDA toolkit's headers, which only TVM's compiler looks for."""
    return "tvm_mma_sync" in _called_in(func)
