"""Batch, instance and group norm on the GPU: in one kernel where a block takes whole slices, and else in two."""

import contextlib
from collections.abc import Iterator

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.resources import MULTIPROCESSORS, REGISTER_FILE, launch_features, set_default
from ...kernels.warp import LANES
from ...runtime.lengths import typical
from ...runtime.target import capability
from ...runtime.workload import INT32_ELEMENTS, TensorSpec, itemsize
from ..operator import FORWARD, RESULT
from . import channel_results
from .channel_results import TERMS, Tensors, kernel_stage
from .patches import Patch, Team, power_of_two_below
from .slice_block import Block, Plan
from .workload import NormWorkload

_MOST_LANES = 256
_LINE_BYTES = 128
_LARGE_BYTES = 150 << 20  # The traffic of a pass past which the L2 spares it little.
_SPARE_REGISTERS = 26  # For indices, addresses and the values on their way.


def _lane_counts(w: NormWorkload, patch: Patch, whole: bool) -> list[int]:
    """Those whose tile holds whole slices or, unless it must, an even part of one."""
    vectors, size = w.channels // patch.channels, w.slice_channels
    fitting = [
        lanes
        for lanes in range(1, min(vectors, _MOST_LANES) + 1)
        if (tile := lanes * patch.channels) % size == 0 or (size % tile == 0 and not whole)
    ]
    even = [lanes for lanes in fitting if vectors % lanes == 0]
    # A ragged last tile is only for channels that no fair number of lanes divides.
    return even if any(4 <= lanes <= 32 for lanes in even) or vectors <= 32 else sorted({*even, *fitting[:32]})


def _run_bytes(w: NormWorkload, patch: Patch, lanes: int) -> int:
    """What so many lanes read of one pixel."""
    return lanes * patch.channels * itemsize(w.dtype)


def _wanted_lanes(w: NormWorkload, patch: Patch, run_bytes: int) -> int:
    """Enough for a run of so many bytes, and for 256 threads to have a few patches each."""
    for_runs = run_bytes // _run_bytes(w, patch, 1) if patch.any_last else 1
    return max(for_runs, 256 * 4 // max(4, patch.positions(w)), 1)


def _whole_lanes(w: NormWorkload, patch: Patch) -> int:
    """The narrowest tile that reads whole cache lines. 0 if none holds whole slices."""
    counts, least = _lane_counts(w, patch, True), _wanted_lanes(w, patch, _LINE_BYTES)
    return next((lanes for lanes in counts if lanes >= least), max(counts, default=0))


def _block_bytes(w: NormWorkload, patch: Patch, lanes: int) -> int:
    return patch.positions(w) * lanes * patch.size * itemsize(w.dtype)


def _leaves_many_idle(blocks: int, at_once: int) -> bool:
    return blocks < 0.7 * k.round_up(blocks, at_once)


def whole_slices_pay(w: NormWorkload) -> bool:
    """Where they keep the GPU busy, or are too short for a second launch to be worth it."""
    patch = Patch.of(w)
    if not (w.batch and (lanes := _whole_lanes(w, patch))):
        return False
    size = _block_bytes(w, patch, lanes)
    blocks = w.spec("data").nbytes // size
    if size <= 256 << 10:
        return blocks >= 96 or size <= 64 << 10
    return not _leaves_many_idle(blocks, MULTIPROCESSORS) and (size <= 512 << 10 or not patch.any_last)


def _streams(w: NormWorkload, patch: Patch) -> int:
    """Giving lines up early pays while the L2 holds much of the tensors, and a warp uses its lines whole."""
    return int(w.nbytes < _LARGE_BYTES and not (patch.any_last and patch.any_first))


class _Slices(Template):
    resizable = True
    is_whole: bool

    def _define(self, cfg: ConfigEntity, w: NormWorkload) -> Patch:
        patch = Patch.of(w)
        require(0 < patch.positions(w) <= INT32_ELEMENTS // 2, "takes neither an empty batch nor 2^29 pixels")
        require(bool(counts := _lane_counts(w, patch, self.is_whole)), "finds no tile that fits the groups")
        cfg.define_knob("lanes", counts)
        cfg.define_knob("threads", [512, 128, 256, 1024])
        cfg.define_knob("loads", [4, 1, 2, 8, 16])
        cfg.define_knob("resident", [2, 1, 3, 4, 8])  # Blocks on a multiprocessor.
        cfg.define_knob("streams", [1, 0, 2])
        return patch

    def _plan(self, cfg: ConfigEntity, w: NormWorkload) -> Plan:
        patch, lanes = Patch.of(w), cfg["lanes"].val
        useful = 2 * power_of_two_below(patch.positions(w.typical) - 1)
        replicas = max(1, min(cfg["threads"].val // lanes, useful))
        if not patch.any_last:  # Replicas exchange sums within their warp, which must be whole.
            replicas = power_of_two_below(replicas)
            replicas *= 1 if lanes * replicas % LANES == 0 else LANES // min(LANES, replicas)
        plan = Plan(w, patch, Team(lanes, replicas, patch.any_last), cfg["loads"].val, 1, cfg["streams"].val)
        if self.is_whole:
            return plan
        at_once = MULTIPROCESSORS * cfg["resident"].val
        splits = k.maximum(1, k.minimum(at_once // plan.blocks, plan.turns))
        if _leaves_many_idle(typical(plan.blocks * splits), at_once):  # Several waves even that out.
            splits = k.maximum(splits, k.minimum(4 * at_once // plan.blocks, plan.turns // 8))
        return plan._replace(splits=splits)

    def _registers(self, plan: Plan) -> int:
        w, patch = plan.w, plan.patch
        of_slice = 1 if w.slice_channels % patch.channels == 0 else patch.channels
        constants = 2 * patch.channels + of_slice
        if w.direction != FORWARD:
            constants = patch.channels * (2 if w.activation else 1) + 3 * max(
                of_slice, patch.channels * (not w.training)
            )
        staged = k.ceil_div(patch.size * itemsize(w.spec(RESULT).dtype), 4)
        return _SPARE_REGISTERS + constants * itemsize(w.wide) // 4 + plan.loads * patch.registers(w) + staged

    def features(self, cfg: ConfigEntity, workload: NormWorkload, target: Target) -> dict[str, float]:
        plan, resident = self._plan(cfg, workload), cfg["resident"].val
        threads, registers = plan.team.threads, self._registers(plan)
        shared = k.shared_bytes(*((length, workload.wide) for length in plan.shared.values()))
        warps = k.ceil_div(threads, LANES) * resident
        require(warps <= (64 if capability(target) in (80, 90, 100, 103) else 48), "needs too many threads")
        require(registers <= REGISTER_FILE // (k.round_up(warps, 4) * LANES) // 8 * 8, "needs too many registers")
        found = launch_features(target, plan.blocks, threads, shared, registers, resident)
        return found | {"turns": plan.turns, "splits": plan.splits}

    def _wishes(self, w: NormWorkload, patch: Patch, threads: int, **fixed: int) -> Iterator[dict[str, int]]:
        """About 64 bytes in flight for each of 1024 threads, or where registers are short, more for each of 512."""
        loads = max(1, 64 // patch.nbytes(w))
        yield {"streams": _streams(w, patch), "threads": threads, "resident": 1024 // threads, "loads": loads} | fixed
        yield {"threads": min(threads, 512), "resident": 512 // min(threads, 512), "loads": min(2 * loads, 4)}
        yield {"loads": loads}
        yield {"threads": 256, "resident": 1, "loads": 1}
        yield {"lanes": 1}

    def _launch(self, cfg: ConfigEntity, plan: Plan) -> contextlib.AbstractContextManager[tuple[Expr, Expr]]:
        return k.launch(plan.blocks, plan.team.threads, cfg["resident"].val)

    def _finished(self, w: NormWorkload, inputs: Tensors, made: Tensors, rows: Expr) -> list[te.Tensor]:
        if TERMS in made:
            made |= channel_results.summed_terms(w, inputs, made[TERMS], rows)
        return [made[spec.name] for spec in w.outputs]

    def _outputs(self, w: NormWorkload, rows: Expr) -> list[TensorSpec]:
        """Of the kernel that applies. If a channel's results take `rows` of terms, those stand in for them."""
        per_channel = channel_results.specs_of(w)
        if not per_channel or (w.spans_batch and w.training):
            return list(w.outputs)
        return [
            *(spec for spec in w.outputs if spec not in per_channel),
            TensorSpec(TERMS, (rows, w.channels, 2), w.wide),
        ]


class Whole(_Slices):
    """A block sums its slices and then applies the result. They are still in its registers, or else in the caches."""

    name = "normalisation_whole.cuda"
    is_whole = True

    def define_knobs(self, cfg: ConfigEntity, workload: NormWorkload, target: Target) -> None:
        require(workload.training, "is for training")
        patch = self._define(cfg, workload)
        w, lanes = workload, _whole_lanes(workload, patch)
        size = _block_bytes(w, patch, lanes)
        blocks = w.spec("data").nbytes // size
        threads = min(1024, max(128, power_of_two_below(patch.positions(w) * lanes // 8)))
        if MULTIPROCESSORS < blocks <= 2 * MULTIPROCESSORS and size <= 256 << 10:  # They all run at once.
            threads = min(threads, 512)
        fixed = {"lanes": lanes}
        if w.direction == FORWARD and not patch.any_last and w.nbytes >= _LARGE_BYTES:
            fixed["streams"] = 2  # Its results would push the slices that are under way out of the L2.
        if not patch.any_last and lanes * power_of_two_below(threads // lanes) < threads * 0.7:
            fixed["loads"] = 128 // patch.nbytes(w)  # The block has fewer threads than that.
        set_default(self, cfg, w, target, self._wishes(w, patch, threads, **fixed))

    def compute(self, cfg: ConfigEntity, workload: NormWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        plan, tensors = self._plan(cfg, workload), {spec.name: one for spec, one in zip(workload.inputs, inputs)}

        def body(arrays: dict[str, Array]) -> None:
            with self._launch(cfg, plan) as (index, thread):
                block = Block(plan, arrays, index, thread, spans=True)
                block.load(0)
                block.stage_constants()
                k.barrier()
                block.add_up(block.accumulate())
                block.finish_sums()
                block.apply()

        made = kernel_stage(workload, "whole", tensors, self._outputs(workload, workload.batch), body)
        return self._finished(workload, tensors, made, workload.batch)


class Split(_Slices):
    """Many blocks share a slice. Each block of a second kernel adds up their sums for itself, and applies them."""

    name = "normalisation_split.cuda"
    is_whole = False

    def define_knobs(self, cfg: ConfigEntity, workload: NormWorkload, target: Target) -> None:
        patch = self._define(cfg, workload)
        w, is_mixed = workload, patch.any_first and patch.any_last
        # Wide tiles read memory best, but each block then has more sums to add.
        lanes = _wanted_lanes(w, patch, _LINE_BYTES // 2 if is_mixed and w.direction != FORWARD else _LINE_BYTES)
        if patch.any_last and not is_mixed and w.nbytes >= _LARGE_BYTES and 2 * lanes in cfg.knobs["lanes"]:
            lanes *= 2
        set_default(self, cfg, w, target, self._wishes(w, patch, 512, lanes=lanes))

    def compute(self, cfg: ConfigEntity, workload: NormWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        w, plan = workload, self._plan(cfg, workload)
        tensors, rows = {spec.name: one for spec, one in zip(w.inputs, inputs)}, plan.grid[0] * plan.splits

        def sums(arrays: dict[str, Array]) -> None:
            with self._launch(cfg, plan) as (index, thread):
                block = Block(plan, arrays, index, thread, spans=False)
                block.load(0)
                block.stage_constants()
                k.barrier()
                block.add_up(block.accumulate())
                block.write_partial(arrays["partial"])

        def results(arrays: dict[str, Array]) -> None:
            with self._launch(cfg, plan) as (index, thread):
                in_one_wave = typical(plan.blocks) <= MULTIPROCESSORS * cfg["resident"].val
                block = Block(plan, arrays, index if in_one_wave else plan.blocks - 1 - index, thread, spans=True)
                block.load(plan.turns - 1, is_last_use=True)
                block.stage_constants()
                block.read_partial(arrays["partial"])
                block.finish_sums()
                block.apply()

        def evaluation(arrays: dict[str, Array]) -> None:
            with self._launch(cfg, plan) as (index, thread):
                block = Block(plan, arrays, index, thread, spans=False)
                block.load(0, is_last_use=True)
                block.stage_constants()
                k.barrier()
                own = block.new_sums() if TERMS in arrays else None
                block.apply(own)
                if own:
                    block.add_up(own)
                    block.write_partial(arrays[TERMS], scales=True)

        if not w.training:
            return self._finished(
                w, tensors, kernel_stage(w, "apply", tensors, self._outputs(w, rows), evaluation), rows
            )
        summed = {"data": tensors["data"]} if w.direction == FORWARD else tensors
        partial = kernel_stage(w, "sums", summed, [TensorSpec("partial", (rows, w.channels, 2), w.wide)], sums)
        made = kernel_stage(w, "apply", tensors | partial, self._outputs(w, w.batch), results)
        return self._finished(w, tensors, made, w.batch)
