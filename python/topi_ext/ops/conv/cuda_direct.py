"""Forward and backward-data on the plain cores, for depthwise and other narrow groups.

A thread keeps a tile of results in registers, and streams the source rows under it through the L1 cache.
"""

import math
from typing import Any

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.resources import launch_features, resident_blocks, set_default
from ...runtime.workload import itemsize
from ..outlet import Outlet
from . import compute
from .geometry import Gather, Sweep, gather_of
from .register_tile import RegisterTile, preferred_tile, spare_registers
from .result_store import RowStore
from .workload import ConvWorkload


class Direct(Template):
    name = "conv_direct.cuda"
    resizable = fuses = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        gather = gather_of(workload)
        RegisterTile.define_knobs(cfg, gather)
        # How many of the leading axes are walked by a real loop.
        cfg.define_knob("rolled", [0, *(n + 1 for n in range(2) if gather.axes[n].taps > 1)])
        # The most channel vectors that neighbouring threads take, before the next thread takes another tile.
        cfg.define_knob("lanes", [4096, 32, 16, 8] if gather.result.channels_last else [1])
        cfg.define_knob("register_cap", [0, 168, 128, 96, 80, 64])  # 0 leaves it to the compiler.
        cfg.define_knob("pack", [int(gather.result.channels_last), 0, 1])
        wishes: list[dict[str, Any]] = [
            {**preferred_tile(gather), "rolled": int(gather.axes[0].taps > 1)},
            {"rolled": 2, "height": 1, "width": 14 if gather.result.size[-1] % 14 == 0 else 16},
            {"vector": 1},
            {"width": 4},
            {"width": 1},
        ]
        set_default(self, cfg, workload, target, wishes)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        values = math.prod(kernel.tile) * kernel.vector + kernel.weights_held + len(kernel.source_row.accesses)
        registers = values * itemsize(kernel.wide) // 4 + 24
        spare = spare_registers(cfg, registers)
        launch = launch_features(target, kernel.blocks, kernel.threads, 0, registers, kernel.resident)
        return {
            **launch,
            **kernel.features(kernel.sweeps, launch["resident_threads"]),
            "lane_bytes": kernel.lanes * kernel.vector,
            "spare_registers": spare,
        }

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        source, weights, *operands = inputs
        if cfg["pack"].val:
            weights = compute.wide_taps(workload, weights)
        return k.extern(
            workload.op, [source, weights, *operands], workload.outputs, _Kernel(gather_of(workload), cfg, target).emit
        )


class _Kernel(RegisterTile):
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        super().__init__(gather, cfg)
        self.cfg, self.threads = cfg, cfg["threads"].val
        self.sweeps = [Sweep(gather.axes[n], self.tile[n], n < cfg["rolled"].val) for n in range(2)]
        self.held = [self.sweeps[0].taps_held, self.sweeps[1].taps_held, gather.axes[2].taps]
        self.weights_held = math.prod(self.held) * self.vector
        self.lanes = max(n for n in range(1, min(self.vectors, cfg["lanes"].val) + 1) if self.vectors % n == 0)
        self.items = [gather.result.batch, self.vectors // self.lanes, *self.counts, self.lanes]
        self.blocks = k.ceil_div(math.prod(self.items), self.threads)
        cap = cfg["register_cap"].val
        self.resident = cap and resident_blocks(target, self.threads, 0, cap)

    def emit(self, source: Array, weights: Array, *others: Array) -> None:
        outlet = Outlet.of(self.gather.workload.epilogue, others)
        with k.launch(self.blocks, self.threads, self.resident) as (block, thread):
            image, outer, *place, lane = k.unravel(block * self.threads + thread, self.items)
            with k.when(image < self.items[0]):
                channel = k.let((outer * self.lanes + lane) * self.vector)
                sums = self._sum(source, weights, image, channel, place)
                rows = RowStore(outlet, self.result_row, channel)
                for start, pixel, exists in self.result_rows(place):
                    with k.when(exists):
                        rows.write(image, pixel, lambda *at, start=start: sums[start + self.result_row.index(*at)])

    def _sum(self, source: Array, weights: Array, image: Expr, channel: Expr, place: list[Expr]) -> Array:
        sums = k.local("sums", self.tile[0] * self.tile[1] * self.result_row.size, self.wide)
        sums.clear()
        origin = [at * axis.step(tile) for at, axis, tile in zip(place, self.gather.axes, self.tile)]
        for member in k.serial(self.gather.source_width):
            corner = [image, self.source_channel(channel, member), *origin]
            for first_d in self.sweeps[0].first_taps():
                for first_h in self.sweeps[1].first_taps():
                    held = self._weights(weights, member, channel, first_d, first_h)
                    for pixel, tap, v, value in self.products(source, corner, self.sweeps, [first_d, first_h]):
                        weight = held[k.dot(tap, k.row_major(self.held)) * self.vector + v]
                        sums[self.result_index(pixel, v)] += weight * value
        return sums

    def _weights(self, weights: Array, member: Expr, channel: Expr, first_d: Expr, first_h: Expr) -> Array:
        gather, held = self.gather, k.local("weights", self.weights_held, self.wide)
        for i in k.unrolled(math.prod(self.held)):
            kd, kh, kw = (i // stride % count for stride, count in zip(k.row_major(self.held), self.held))
            tap = [first_d + kd, first_h + kh, kw]
            if self.cfg["pack"].val:
                lengths = [*(axis.taps for axis in gather.axes), gather.source_width, gather.result.channels]
                move(
                    held,
                    i * self.vector,
                    weights,
                    k.dot([*tap, member, channel], k.row_major(lengths)),
                    self.vector,
                )
            else:
                for v in k.unrolled(self.vector):
                    held[i * self.vector + v] = weights[gather.weight_offset(member, channel + v, tap)]
        return held
