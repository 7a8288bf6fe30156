"""Backward-weight on the plain cores, for depthwise and other narrow groups.

A thread keeps the sums of some taps in registers while it walks over tiles of the incoming gradient.
"""

import math

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.reduce import GridSum, Joined
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks, set_default
from ...runtime.lengths import typical
from ...runtime.workload import itemsize
from .bias_gradient import bias_gradient
from .geometry import Gather, Sweep, gather_of
from .register_tile import RegisterTile, preferred_tile, spare_registers
from .workload import ConvWorkload


class DirectWeight(Template):
    name = "conv_direct_weight.cuda"
    resizable = fuses = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        gather = gather_of(workload)
        RegisterTile.define_knobs(cfg, gather)
        depth, height, _ = (axis.taps for axis in gather.axes)
        # The taps along each leading axis that one thread sums. Other blocks take the rest.
        cfg.define_knob("depth_taps", [depth, 1])
        cfg.define_knob("height_taps", [height, *(n for n in (4, 2) if height > 5), 1])
        cfg.define_knob("lanes", [64, 32, 16, 8] if gather.result.channels_last else [1])
        cfg.define_knob("register_cap", [128, 255, 168, 96, 80, 64])
        cfg.define_knob("waves", [1, 2, 4, 8])
        wishes = [
            {**preferred_tile(gather), "depth_taps": depth if gather.taps <= 27 else 1},
            {"register_cap": 168},
            {"height": 2},
            {
                "height_taps": 1,
                "height": 1,
                "depth_taps": 1,
                "width": 14 if gather.result.size[-1] % 14 == 0 else 16,
            },
            {"vector": 1},
            {"width": 4},
            {"width": 1, "register_cap": 255},
        ]
        set_default(self, cfg, workload, target, wishes)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        total = kernel.total
        values = math.prod(kernel.tile) * kernel.vector + total.values + len(kernel.source_row.accesses)
        registers = values * itemsize(kernel.wide) // 4 + 28
        spare = spare_registers(cfg, registers)
        launch = launch_features(target, kernel.blocks, kernel.threads, kernel.shared, registers, kernel.resident)
        return {
            **launch,
            **kernel.features(kernel.sweeps, launch["resident_threads"]),
            "lane_bytes": kernel.lanes * kernel.vector,
            "spare_registers": spare,
            "rereads": math.prod(kernel.owners[1:]),
            "turns": kernel.turns,
            "turn_use": math.prod(kernel.items) / (kernel.turns * total.splits * total.replicas),
            "scratch_share": total.partial.nbytes / workload.nbytes,
        }

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        partial = k.extern(f"{workload.op}_partial", inputs, [kernel.total.partial], kernel.emit)
        if kernel.sums_grad:
            return k.extern(workload.op, partial, workload.outputs, kernel.finish)
        return [*k.extern(workload.op, partial, workload.outputs[:1], kernel.finish), *bias_gradient(workload, inputs)]


class _Kernel(RegisterTile):
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        super().__init__(gather, cfg)
        self.held = [cfg["depth_taps"].val, cfg["height_taps"].val, gather.axes[2].taps]
        self.sweeps = [Sweep(gather.axes[n]._replace(taps=self.held[n]), self.tile[n]) for n in range(2)]
        most = min(self.vectors, cfg["lanes"].val)
        self.lanes = next((n for n in range(most, most // 2, -1) if self.vectors % n == 0), most)
        replicas = max(1, cfg["threads"].val // self.lanes)
        self.threads = replicas * self.lanes
        # A block owns some channels, one source channel of their groups, and some taps.
        tap_groups = [k.ceil_div(axis.taps, held) for axis, held in zip(gather.axes[:2], self.held)]
        self.owners = [k.ceil_div(self.vectors, self.lanes), gather.source_width, *tap_groups]
        self.items = [gather.result.batch, *self.counts]
        require(typical(math.prod(self.items)) < 1 << 30, "has too many tiles")
        # The bias gradient is one more tap's sums, with the gradient's tile in registers already.
        self.taps, self.sums_grad = math.prod(self.held), gather.workload.bias_gradient == "grad"
        values = (self.taps + self.sums_grad) * self.vector
        self.total = GridSum(math.prod(self.owners), replicas, self.lanes, values, self.wide)
        self.shared = k.shared_bytes(self.total.staging)
        self.resident = resident_blocks(target, self.threads, self.shared, cfg["register_cap"].val)
        blocks = MULTIPROCESSORS * self.resident * cfg["waves"].val
        self.turns = self.total.split(k.ceil_div(math.prod(self.items), replicas), blocks, gather.workload.nbytes)
        self.blocks = self.total.splits * self.total.tiles

    def emit(self, grad: Array, data: Array, partial: Array) -> None:
        with k.launch(self.blocks, self.threads, self.resident) as (block, thread):
            split, outer, member, *tap_group = k.unravel(block, [self.total.splits, *self.owners])
            replica, lane = k.unravel(thread, [self.total.replicas, self.lanes])
            channel = k.let((outer * self.lanes + lane) * self.vector)
            sums = k.local("sums", self.total.values, self.wide)
            sums.clear()
            for turn in k.serial(self.turns):
                item = (split * self.turns + turn) * self.total.replicas + replica
                image, *place = k.unravel(item, self.items)
                with k.when(k.all_of(image < self.items[0], channel < self.gather.result.channels)):
                    tile = k.local("grad", self.tile[0] * self.tile[1] * self.result_row.size, self.wide)
                    for start, pixel, exists in self.result_rows(place):
                        self.result_row.load(tile, start, grad, [image, channel, *pixel], exists)
                    if self.sums_grad:
                        self._add_up(tile, sums)
                    axes = zip(place, self.gather.axes, self.tile, [*tap_group, 0], self.held)
                    origin = [at * axis.step(n) + group * held * axis.gap for at, axis, n, group, held in axes]
                    corner = [image, self.source_channel(channel, member), *origin]
                    for pixel, tap, v, value in self.products(data, corner, self.sweeps, [0, 0]):
                        at = k.dot(tap, k.row_major(self.held)) * self.vector + v
                        sums[at] += tile[self.result_index(pixel, v)] * value
            self.total.write(sums, partial, block, thread)

    def _add_up(self, tile: Array, sums: Array) -> None:
        for row in k.unrolled(self.tile[0] * self.tile[1]):
            for column in k.unrolled(self.tile[2]):
                for v in k.unrolled(self.vector):
                    sums[self.taps * self.vector + v] += tile[self.result_index([0, row, column], v)]

    def finish(self, partial: Array, *results: Array) -> None:
        def place(owner: Expr, value: Expr, lane: Expr) -> tuple[Expr, Expr]:
            outer, member, *tap_group = k.unravel(owner, self.owners)
            *held_tap, v = k.unravel(value, [*self.held, self.vector])
            taps = [group * held + tap for group, held, tap in zip([*tap_group, 0], self.held, held_tap)]
            channel = (outer * self.lanes + lane) * self.vector + v
            exists = [tap < axis.taps for tap, axis in zip(taps, self.gather.axes)]
            wanted, index = k.all_of(*exists), self.gather.weight_offset(member, channel, taps)
            if self.sums_grad:  # Each owner of a channel has its sum, and the first one's counts.
                is_bias = value >= self.taps * self.vector
                wanted = k.any_of(
                    k.all_of(is_bias, k.equal(member + sum(tap_group), 0)),
                    k.all_of(value < self.taps * self.vector, wanted),
                )
                index = k.select(is_bias, results[0].size + channel, index)
            return k.all_of(channel < self.gather.result.channels, wanted), index

        self.total.finish(partial, Joined(*results) if self.sums_grad else results[0], place)
