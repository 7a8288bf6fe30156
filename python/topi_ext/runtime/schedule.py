"""Schedules that suit any tensor expression: the base of the general templates, and the tuner's oracle."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.target import Target

from . import exact_math
from .lengths import axis, is_own_axis
from .target import is_cuda
from .workload import INT32_LIMIT, TensorSpec

# Leaves room for the threads past the end of a ragged split.
_INT32_ELEMENTS = INT32_LIMIT - (1 << 16)
# Fewer turns of a stage's innermost loop take less time than waking other threads does.
LEAST_PARALLEL_WORK = 1 << 16


def stage(
    name: str, inputs: Sequence[te.Tensor], outputs: Sequence[TensorSpec], emit: Callable[[Any, Any], Any]
) -> list[te.Tensor]:
    """`te.extern` over dense buffers with no offset: its own buffers have one, which intermediates leave undefined."""

    def declare(tensor: Any) -> Any:
        return tirx.decl_buffer(tensor.shape, tensor.dtype, tensor.name, layout=None)

    outputs = [spec._replace(shape=tuple(map(axis, spec.shape))) for spec in outputs]
    buffers = {"in_buffers": list(map(declare, inputs)), "out_buffers": list(map(declare, outputs))}
    made = te.extern([spec.shape for spec in outputs], list(inputs), emit, name=name, **buffers)
    return made if isinstance(made, list) else [made]


def stages(outs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """Every tensor that `outs` depend on, themselves included, producers first."""
    seen: dict[te.Tensor, None] = {}

    def visit(tensor: te.Tensor) -> None:
        if tensor not in seen:
            for source in tensor.op.input_tensors:
                visit(source)
            seen[tensor] = None

    for out in outs:
        visit(out)
    return list(seen)


def _known_product(lengths: Sequence[Any]) -> int:
    """Run-time lengths count as 1."""
    return math.prod(int(length) for length in lengths if isinstance(length, tirx.IntImm))


def to_schedule(args: Sequence[te.Tensor]) -> s_tir.Schedule:
    """A schedule of the function over `args`, with 64-bit indices if a tensor needs them."""
    computed = [tensor for tensor in stages(args) if isinstance(tensor.op, te.ComputeOp)]
    touched = [tensor for one in computed for tensor in (one, *one.op.input_tensors)]
    sizes = [_known_product(tensor.shape) for tensor in touched]
    huge = max(sizes, default=0) > _INT32_ELEMENTS
    made = [tensor.op.output(i) for tensor in stages(args) for i in range(tensor.op.num_outputs)]
    # These are parameters until `expose_scratch` puts the tensors that bind them in their place.
    axes = {str(length.name): length for tensor in made for length in tensor.shape if is_own_axis(length)}
    return s_tir.Schedule(exact_math.marked(te.create_prim_func([*args, *axes.values()], "int64" if huge else None)))


def split_loops(s: s_tir.Schedule, block: SBlockRV) -> tuple[list[LoopRV], list[LoopRV]]:
    """The spatial and the reduction loops of a block that no primitive has touched."""
    loops = s.get_loops(block)
    count = sum(variable.iter_type == tirx.IterVar.DataPar for variable in s.get(block).iter_vars)
    return list(loops[:count]), list(loops[count:])


def extent(s: s_tir.Schedule, loops: Sequence[LoopRV]) -> int:
    return _known_product([s.get(loop).extent for loop in loops])


def divisors_among(length: int, *choices: int) -> list[int]:
    return [choice for choice in choices if length % choice == 0]


def fuse(s: s_tir.Schedule, block: SBlockRV, loops: Sequence[LoopRV]) -> LoopRV:
    """Gives at most 2^31 iterations, and leaves the rest outside: past that, TVM overflows even with 64-bit indices."""
    while extent(s, loops) > _INT32_ELEMENTS:
        first, *loops = loops
        if (room := _INT32_ELEMENTS // extent(s, loops)) > 1:
            loops = [s.split(first, [None, room])[1], *loops]
    if loops:
        return s.fuse(*loops)
    inner = s.get_loops(block)
    return s.add_unit_loop(inner[0] if inner else block)


def spread_over_cores(s: s_tir.Schedule, block: SBlockRV, loops: Sequence[LoopRV]) -> None:
    """Runs these outer loops of a block in parallel, unless all of its work is known to be too little for that."""
    lengths = [s.get(loop).extent for loop in s.get_loops(block)]
    if _known_product(lengths) >= LEAST_PARALLEL_WORK or not all(isinstance(one, tirx.IntImm) for one in lengths):
        s.parallel(fuse(s, block, loops))


def bind_elements(s: s_tir.Schedule, block: SBlockRV, threads: int = 256, per_thread: int = 1) -> LoopRV:
    """Spreads a block's elements over the grid. Returns the loop over one thread's elements."""
    spatial, _ = split_loops(s, block)
    grid, own, thread = s.split(fuse(s, block, spatial), [None, per_thread, threads])
    s.reorder(grid, thread, own)
    s.bind(grid, "blockIdx.x")
    s.bind(thread, "threadIdx.x")
    return own


def bind_sums(s: s_tir.Schedule, block: SBlockRV, threads: int = 256) -> None:
    """Gives each element of a reduction a thread block, which adds its threads' sums in a fixed order."""
    spatial, reduction = split_loops(s, block)
    s.bind(fuse(s, block, spatial), "blockIdx.x")
    s.bind(s.split(fuse(s, block, reduction), [None, threads])[1], "threadIdx.x")


def sum_in_registers(s: s_tir.Schedule, total: SBlockRV, loop: LoopRV) -> None:
    """Computes the reduction `total` under a loop of its only consumer."""
    s.compute_at(total, loop)
    s.set_scope(total, 0, "local")


def unscheduled_blocks(s: s_tir.Schedule) -> Iterator[SBlockRV]:
    """The blocks with plain loops only. A hand-written kernel is a block with no loop variables."""
    for block in s.get_child_blocks(s.get_sblock("root")):
        node, loops = s.get(block), s.get_loops(block)
        plain = all(s.get(loop).kind == tirx.ForKind.SERIAL for loop in loops)
        if plain and (node.iter_vars or isinstance(node.body, tirx.BufferStore)):
            yield block


def has_root(func: tirx.PrimFunc) -> bool:
    return isinstance(func.body, s_tir.SBlockRealize) and func.body.block.name_hint == "root"


def schedule_rest(s: s_tir.Schedule, target: Target) -> s_tir.Schedule:
    """Runs each stage that is still unscheduled as a loop of its own, over a GPU's threads or a CPU's cores."""
    if not has_root(s.mod["main"]):
        return s  # The function is one hand-written kernel.
    for block in unscheduled_blocks(s):
        spatial, reduction = split_loops(s, block)
        if not is_cuda(target):
            spread_over_cores(s, block, spatial[:-1] or spatial)
        elif extent(s, reduction) >= 1024 and extent(s, spatial) < 1 << 18:
            bind_sums(s, block)
        else:
            bind_elements(s, block)
    return s
