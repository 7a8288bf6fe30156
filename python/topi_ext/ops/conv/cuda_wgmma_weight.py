"""Dense backward-weight on Hopper: a `wgmma` sums over a row's pixels, for 64 pairs of an input channel and a tap.

One warpgroup stages rows, in either layout as they lie, while the others multiply. A warp has 16 input channels at
one depth and width tap, and the sums of all its height taps, which share each fragment of the input.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, InstantiationError, require
from ...kernels import builder as k
from ...kernels import hopper
from ...kernels.builder import Array, Expr
from ...kernels.hopper import WARPGROUP, Barriers
from ...kernels.memory import commit_copies, wait_for_copies
from ...kernels.reduce import GridSum, sum_parts
from ...kernels.registers import cleared, held
from ...kernels.resources import MULTIPROCESSORS, REGISTER_FILE, launch_features, set_default
from ...kernels.tensor_core import TILE_ROWS, WARP
from ...kernels.warp import shuffle
from ...runtime.lengths import evaluate
from ...runtime.schedule import divisors_among
from ...runtime.target import shared_memory_limit
from ...runtime.workload import TensorSpec, itemsize
from .bias_gradient import bias_gradient
from .geometry import Gather, gather_of
from .row_walk import MOST_STEPS, GradientRows, InputRows, Walk
from .staging import Bundles, up_to
from .workload import ConvWorkload

_STAGING_REGISTERS = 56
_ADDRESS_REGISTERS = 24
_MOST_TEAMS = 5  # Warpgroups that multiply.
_MOST_COPIES = 96  # A thread's in one step, which are unrolled.


class WgmmaWeight(Template):
    name = "conv_wgmma_weight.cuda"
    resizable = fuses = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        require(hopper.is_hopper(target), "needs sm_90a")
        gather = _flattened(workload)
        Bundles(gather, target)
        require(not workload.splits, "would round float32 to TF32, which is not allowed")
        require(gather.groups == 1 and gather.result_width > 16, "takes one group, with over 16 output channels")
        depth, height, across = gather.axes
        tiles, spans = (
            k.ceil_div(gather.source_width, TILE_ROWS),
            k.ceil_div(across.length * itemsize(gather.dtype), 32),
        )
        cfg.define_knob("columns", up_to(gather.result_width, 64, 32, 128, 256))  # Output channels in a block.
        cfg.define_knob("channel_tiles", up_to(tiles, 1, 2, 3, 4, 5, 8, 9, 16))  # Of 16 input channels, in a block.
        cfg.define_knob("depth_taps", divisors_among(depth.taps, *range(1, depth.taps + 1)))
        # Of 32 bytes of pixels, in a step. Those that leave the fewest past the end of a row.
        fitting = [n for n in range(1, min(spans, 8) + 1) if k.round_up(spans, n) <= 1.15 * spans]
        cfg.define_knob("spans", fitting)
        cfg.define_knob("images", up_to(gather.source.batch, 1, 2, 4) if spans < 8 else [1])
        cfg.define_knob("slots", [4, 2, 3, 6])
        depth_taps = depth.taps if tiles * across.taps * depth.taps <= 4 * _MOST_TEAMS else 1
        wide = min(fitting, key=lambda n: (n < 3, k.round_up(spans, n), -n))
        taps = across.taps * depth_taps

        def padded(count: int) -> int:
            return k.ceil_div(tiles, count) * k.round_up(count * taps, WARPGROUP // WARP)

        counts = [n for n in cfg.knobs["channel_tiles"] if n * taps <= (12 if depth_taps == 1 else 4 * _MOST_TEAMS)]
        wishes = [
            {
                "columns": 192 // height.taps,
                "channel_tiles": min(reversed(counts), key=padded, default=1),
                "depth_taps": depth_taps,
                "spans": wide,
                "images": 4 // wide,
            },
            {"slots": 3},
            {"spans": wide // 2, "images": 1},
            {"slots": 2},
            {"spans": 1, "columns": 32},
            {"channel_tiles": 1, "depth_taps": 1},
        ]
        set_default(self, cfg, workload, target, wishes)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(workload, cfg)
        total, shared = kernel.total, k.shared_bytes(*kernel.shared)
        rings = (kernel.gradient, kernel.input)
        require(kernel.resident * (shared + 1024) <= shared_memory_limit(target) + 1024, "needs too much shared memory")
        products = total.values * total.lanes * kernel.walk.images * kernel.walk.width
        blocks = total.splits * total.tiles
        return {
            **launch_features(target, blocks, kernel.threads, shared, kernel.even_registers, kernel.resident),
            "tile_use": workload.flops / 2 / (products * kernel.walk.steps * total.tiles),
            "results": total.values,
            "staged_per_result": sum(ring.size for ring in rings) / products,
            "load_bytes": min(ring.run for ring in rings) * itemsize(workload.dtype),
            "turns": kernel.turns,
            "scratch_share": total.partial.nbytes / workload.nbytes,
        }

    def resizes(self, cfg: ConfigEntity, stand_in: ConvWorkload, exact: ConvWorkload) -> bool:
        """Flattened rows may be less aligned than the typical shape's, for which the config is legal."""
        try:
            return evaluate(_Kernel(stand_in, cfg).walk.steps, exact.runtime_sizes) < MOST_STEPS
        except InstantiationError:
            return False

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel = _Kernel(workload, cfg)
        partials = k.extern(f"{workload.op}_partial", inputs, kernel.partials, kernel.emit)
        outs = k.extern(workload.op, partials, workload.outputs[: len(partials)], kernel.finish)
        return outs if kernel.sums_bias else [*outs, *bias_gradient(workload, inputs)]


@functools.lru_cache(256)
def _flattened(w: ConvWorkload) -> Gather:
    """Trailing axes that the kernel does not reach along are one long row."""
    while len(w.size) > 1 and (w.kernel[-2:], w.stride[-2:], w.padding[-2:]) == ((1, 1), (1, 1), ((0, 0), (0, 0))):
        shorter = {name: getattr(w, name)[:-1] for name in ("kernel", "stride", "padding", "dilation")}
        w = dataclasses.replace(w, size=(*w.size[:-2], w.size[-2] * w.size[-1]), **shorter)
    return gather_of(w)


class _Kernel:
    def __init__(self, workload: ConvWorkload, cfg: ConfigEntity) -> None:
        self.gather = gather = _flattened(workload)
        self.columns, self.slots = cfg["columns"].val, cfg["slots"].val
        depth, height, across = gather.axes
        self.tiles = [cfg["depth_taps"].val, cfg["channel_tiles"].val, across.taps]
        self.teams = k.ceil_div(math.prod(self.tiles), WARPGROUP // WARP)
        require(self.teams <= _MOST_TEAMS, "needs too many warps")
        self.threads = (1 + self.teams) * WARPGROUP
        self.resident = 2 if self.teams == 1 else 1  # The tensor cores need other work while a team loads.
        self.walk = walk = Walk(gather, cfg["images"].val, cfg["spans"].val)
        self.gradient = GradientRows(gather.result, walk, self.columns)
        self.input = InputRows(gather, walk, self.tiles[1] * TILE_ROWS, self.tiles[0])
        copies = sum(ring.size / ring.run for ring in (self.gradient, self.input)) / WARPGROUP
        require(copies <= _MOST_COPIES, "needs too many copies in a step")
        self.gradient_slots = self.slots + walk.lag
        self.shared = [
            (self.gradient_slots * self.gradient.size, gather.dtype),
            (self.slots * self.input.size, gather.dtype),
            (2 * self.slots, "uint64"),
        ]
        self.values = [height.taps, self.columns // 2]
        self.even_registers = REGISTER_FILE // (self.resident * self.threads) // 8 * 8
        spare = self.even_registers * (1 + self.teams) - _STAGING_REGISTERS
        self.team_registers = spare // self.teams // 8 * 8
        free = self.team_registers - math.prod(self.values) - _ADDRESS_REGISTERS
        self.spans_at_once = min(4, free // (6 * len(walk.phases)))
        require(self.spans_at_once > 0 and self.columns // 2 + 32 <= self.even_registers, "needs too many registers")
        self.owners = [
            depth.taps // self.tiles[0],
            k.ceil_div(gather.source_width, self.input.channels),
            k.ceil_div(gather.result_width, self.columns),
        ]
        self.total = GridSum(math.prod(self.owners), 1, self.teams * WARPGROUP, math.prod(self.values), "float32")
        wave = MULTIPROCESSORS * self.resident  # More waves only where one would leave many multiprocessors idle.
        blocks = next((n for n in (wave, 2 * wave) if n % self.total.tiles < 0.2 * n), 3 * wave)
        self.turns = self.total.split(walk.steps, blocks, 3 * workload.nbytes)
        self.sums_bias = workload.bias_gradient == "grad" and walk.stages_every_row
        # Blocks that stage the same gradient take turns to sum it. Within one, so many threads share two channels.
        self.summers = [math.prod(self.owners[:2]), self.total.lanes // (self.columns // 2)]
        bias_parts = (self.total.splits * math.prod(self.summers), self.owners[2] * self.columns)
        self.partials = [self.total.partial, *[TensorSpec("bias_partial", bias_parts, "float32")] * self.sums_bias]

    def emit(self, grad: Array, data: Array, partial: Array, bias_partial: Array | None = None) -> None:
        with k.launch(self.total.splits * self.total.tiles, self.threads, self.resident) as (block, thread):
            gradients, inputs, words = k.shared(*self.shared)
            barriers = Barriers(words)  # For each slot one that says it is full, then for each one that it is free.
            with k.when(k.equal(thread, 0)):
                barriers.start([WARPGROUP] * self.slots + [self.total.lanes] * self.slots)
            k.barrier()
            split, *owner = k.unravel(block, [self.total.splits, *self.owners])
            team, member = k.unravel(thread, [1 + self.teams, WARPGROUP])
            team = shuffle(team, 0)  # The compiler then knows that warps stay whole, and uses uniform registers.
            with k.when(team >= self.teams):
                hopper.set_registers(_STAGING_REGISTERS, more=False)
                for turn, step, slot, lap in self._steps(split):
                    place, first = self.walk.place(step), (owner[1] * self.input.channels, owner[0] * self.tiles[0])
                    barriers.wait(self.slots + slot, lap - 1)
                    self.gradient.fill(gradients, self._kept(turn), grad, place, owner[2] * self.columns, member)
                    with k.when(self._counts(turn, step)):
                        self.input.fill(inputs, slot, data, place, first, member)
                    barriers.arrive_after_copies(slot)
                commit_copies()
                wait_for_copies()  # A thread must outlive its copies.
            with k.when(team < self.teams):
                hopper.set_registers(self.team_registers, more=True)
                origin, sums = self._origin(thread), k.local("sums", self.total.values, "float32")
                sums.clear()
                sibling, bias = owner[0] * self.owners[1] + owner[1], cleared("bias", 2, "float32")
                summer, pair = k.unravel(thread, [1, self.columns // 2])
                for turn, step, slot, lap in self._steps(split):
                    barriers.wait(slot, lap)
                    hopper.fence_shared_memory()
                    with k.when(self._counts(turn, step)):
                        rows = [self.gradient.describe(gradients, self._kept(turn, lag)) for lag, _ in self.walk.taps]
                        self._multiply(sums, inputs, slot, origin, rows)
                    if bias_partial:
                        is_own = k.equal(k.unravel(turn, [1, self.summers[0]])[1], sibling)
                        with k.when(k.all_of(turn >= self.walk.lag, is_own, summer < self.summers[1])):
                            self.gradient.add_up(bias, gradients, self._kept(turn), pair, (summer, self.summers[1]))
                    barriers.arrive(self.slots + slot)
                self.total.write(sums, partial, block, thread)
                if bias_partial:
                    part = (split * self.summers[0] + sibling) * self.summers[1] + summer
                    with k.when(summer < self.summers[1]):
                        for side in range(2):
                            channel = owner[2] * self.columns + self.gradient.pair_channel(pair, side)
                            bias_partial[part * self.owners[2] * self.columns + channel] = bias[side]

    def _steps(self, split: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Yields each turn, its step, its slot, and how often that has been used. The first turns only stage."""
        first = k.let(split * self.turns)
        for turn in k.serial(k.minimum(self.turns, self.walk.steps - first) + self.walk.lag):
            lap, slot = k.unravel(turn, [1, self.slots])
            step = first + turn - self.walk.lag
            yield turn, held(k.select(step < 0, self.walk.steps, step)), slot, lap

    def _counts(self, turn: Expr, step: Expr) -> Expr:
        return k.all_of(self.walk.lag == 0 or turn >= self.walk.lag, self.walk.has_input(step))

    def _kept(self, turn: Expr, lag: int = 0) -> Expr:
        """The slot of the gradient's row from `lag` turns ago."""
        return k.unravel(turn + -lag % self.gradient_slots, [1, self.gradient_slots])[1]

    def _origin(self, thread: Expr) -> Expr:
        """Warps beyond the last tile repeat it."""
        warp, lane = k.unravel(thread, [1, WARP])
        kd, tile, kw = k.unravel(k.minimum(warp, math.prod(self.tiles) - 1), self.tiles)
        return held(self.input.origin(kd, tile * TILE_ROWS, kw, lane))

    def _multiply(self, sums: Array, inputs: Array, slot: Expr, origin: Expr, rows: list[Expr]) -> None:
        count, phases = self.walk.images * self.walk.spans, len(self.walk.phases)
        at_once = k.ceil_div(count, k.ceil_div(count, self.spans_at_once))
        for first in range(0, count, at_once):
            spans = range(first, min(count, first + at_once))
            fragments = list(itertools.product(spans, range(phases)))
            a = k.local("a", 4 * len(fragments), "uint32")
            for position, (span, phase) in enumerate(fragments):
                self.input.load(a, 4 * position, inputs, slot, origin, phase, span)
            hopper.pin(a)
            hopper.pin(sums)
            hopper.begin_products()
            for position, (span, phase) in enumerate(fragments):
                for kh in (kh for kh, (_, taken) in enumerate(self.walk.taps) if taken == phase):
                    at, b = kh * self.values[1], self.gradient.moved(rows[kh], span)
                    operands = [a[4 * position + i] for i in range(4)], b
                    hopper.multiply_add_async(
                        self.gather.dtype, self.columns, sums, at, *operands, self.gradient.is_transposed
                    )
            hopper.commit_products()
            hopper.wait_for_products(sums)

    def finish(self, *arrays: Array) -> None:
        """From the `partials` to their outputs."""

        def place(owner: Expr, value: Expr, thread: Expr) -> tuple[Expr, Expr]:
            depth_block, source_block, result_block = k.unravel(owner, self.owners)
            warp, row, pair = k.unravel(thread, [1, 8, 4])
            kh, eight, half, part = k.unravel(value, [self.values[0], self.columns // 8, 2, 2])
            kd, tile, kw = k.unravel(warp, self.tiles)
            source = source_block * self.input.channels + tile * TILE_ROWS + half * 8 + row
            channel = result_block * self.columns + eight * 8 + pair * 2 + part
            exists = k.all_of(kd < self.tiles[0], source < self.gather.source_width, channel < self.gather.result_width)
            return exists, self.gather.weight_offset(source, channel, [depth_block * self.tiles[0] + kd, kh, kw])

        if not self.sums_bias:
            return self.total.finish(arrays[0], arrays[1], place)
        parts, length = self.partials[1].shape
        with k.side_by_side():
            self.total.finish(arrays[0], arrays[2], place)
            sum_parts(
                arrays[1], parts, arrays[3], lambda channel: (channel < self.gather.result_width, channel), length
            )
