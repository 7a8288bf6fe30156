"""Batch, instance and group norm on the GPU: in one kernel where a block takes whole slices, and else in two."""

import contextlib
from collections.abc import Iterator

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels import hopper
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


def _positions(w: NormWorkload, patch: Patch) -> int:
    return w.pixels // patch.pixels * (w.batch if w.spans_batch else 1)


def _wanted_lanes(w: NormWorkload, patch: Patch, line_bytes: int) -> int:
    """Enough for a run of so many bytes, and for 256 threads to have a few patches each."""
    for_runs = line_bytes // (patch.channels * itemsize(w.dtype)) if patch.any_last else 1
    return max(for_runs, 256 * 4 // max(4, _positions(w, patch)), 1)


def _whole_lanes(w: NormWorkload, patch: Patch) -> int | None:
    """The widest tile, up to a cache line, that still gives most multiprocessors a block."""
    least, most = _wanted_lanes(w, patch, 32), _wanted_lanes(w, patch, 128)
    counts = _lane_counts(w, patch, True)
    counts = [lanes for lanes in counts if lanes >= least] or counts[-1:]
    vectors = w.channels // patch.channels * (1 if w.spans_batch else w.batch)
    return max((n for n in counts if n <= most and vectors >= n * 120), default=next(iter(counts), None))


def whole_slices_pay(w: NormWorkload) -> bool:
    """Where they keep the GPU busy, or are too short for a second launch to be worth it."""
    patch = Patch.of(w)
    if not (w.batch and (lanes := _whole_lanes(w, patch))):
        return False
    block_bytes = _positions(w, patch) * lanes * patch.size * itemsize(w.dtype)
    return w.spec("data").nbytes >= 96 * block_bytes or block_bytes <= 64 << 10


class _Slices(Template):
    resizable = True
    is_whole: bool

    def _define(self, cfg: ConfigEntity, w: NormWorkload) -> Patch:
        patch = Patch.of(w)
        require(0 < _positions(w, patch) <= INT32_ELEMENTS // 2, "takes neither an empty batch nor 2^29 pixels")
        require(bool(counts := _lane_counts(w, patch, self.is_whole)), "finds no tile that fits the groups")
        cfg.define_knob("lanes", counts)
        cfg.define_knob("threads", [512, 128, 256, 1024])
        cfg.define_knob("loads", [4, 1, 2, 8, 16])
        cfg.define_knob("resident", [2, 1, 3, 4, 8])  # Blocks on a multiprocessor.
        cfg.define_knob("streams", [1, 0, 2])
        cfg.define_knob("kept", [0, 20, 32])
        return patch

    def _plan(self, cfg: ConfigEntity, w: NormWorkload) -> Plan:
        patch, lanes = Patch.of(w), cfg["lanes"].val
        useful = 2 * power_of_two_below(_positions(w.typical, patch) - 1)
        replicas = max(1, min(cfg["threads"].val // lanes, useful))
        if not patch.any_last:  # Replicas exchange sums within their warp, which must be whole.
            replicas = power_of_two_below(replicas)
            replicas *= 1 if lanes * replicas % LANES == 0 else LANES // min(LANES, replicas)
        plan = Plan(
            w, patch, Team(lanes, replicas, patch.any_last), cfg["loads"].val, 1, cfg["streams"].val, cfg["kept"].val
        )
        if self.is_whole:
            return plan
        room = MULTIPROCESSORS * cfg["resident"].val // plan.blocks
        return plan._replace(splits=k.maximum(1, k.minimum(room, plan.turns)))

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

    def _wishes(self, w: NormWorkload, patch: Patch, threads: int) -> Iterator[dict[str, int]]:
        """About 64 bytes in flight for each of 1024 threads, or failing that twice as many for 512."""
        loads = max(1, 16 // patch.registers(w))
        yield {"threads": threads, "resident": 1024 // threads, "loads": loads}
        yield {"threads": min(threads, 512), "resident": 512 // min(threads, 512), "loads": 2 * loads}
        yield {"loads": loads}
        yield {"threads": 256, "resident": 1, "loads": 1}
        yield {"lanes": 1}

    @contextlib.contextmanager
    def _launch(self, cfg: ConfigEntity, plan: Plan) -> Iterator[tuple[Expr, Expr]]:
        with k.launch(plan.blocks, plan.team.threads, cfg["resident"].val) as indices:
            yield indices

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
        lanes = _whole_lanes(workload, patch) or 1
        patches = _positions(workload, patch) * lanes
        threads = min(1024, max(128, power_of_two_below(patches // 8)))
        set_default(
            self, cfg, workload, target, [{"lanes": lanes} | wish for wish in self._wishes(workload, patch, threads)]
        )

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
        cfg.define_knob("early", [1, 0] if capability(target) >= 90 and workload.training else [0])
        lanes = _wanted_lanes(workload, patch, 64 if patch.any_first else 128)
        set_default(
            self, cfg, workload, target, [{"lanes": lanes} | wish for wish in self._wishes(workload, patch, 512)]
        )

    def compute(self, cfg: ConfigEntity, workload: NormWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        w, plan, starts_early = workload, self._plan(cfg, workload), cfg["early"].val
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
                if starts_early:
                    hopper.wait_for_earlier_kernels(arrays["partial"])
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
        with k.side_by_side() if starts_early else contextlib.nullcontext():
            partial = kernel_stage(w, "sums", summed, [TensorSpec("partial", (rows, w.channels, 2), w.wide)], sums)
            made = kernel_stage(w, "apply", tensors | partial, self._outputs(w, w.batch), results)
        return self._finished(w, tensors, made, w.batch)
