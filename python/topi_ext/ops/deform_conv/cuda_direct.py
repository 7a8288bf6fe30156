"""Forward and backward-weight for groups of a few channels, down to depthwise, with plain multiply-adds.

A thread samples a vector of channels, which holds whole groups, and meets only those groups' filters.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move, vector_width
from ...kernels.pixel_rows import Channels, Chunk
from ...kernels.reduce import GridSum
from ...kernels.registers import held
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks
from ...runtime.workload import CHANNELS_LAST
from ..outlet import Outlet
from .compute import weight_at
from .offsets import Offsets
from .packing import LINE_VECTORS, Packing, largest_divisor, stage
from .patches import Patches
from .samplers import sample_vector
from .scheduled import DeformTemplate
from .workload import DeformWorkload

_MOST_WEIGHTS = 64  # That a thread holds for one tap.


class _Vectors:
    """How threads share the channels. A thread's weights for a tap are [filter, channel of its group]."""

    def __init__(self, w: DeformWorkload, target: Target) -> None:
        self.w, self.width = w, vector_width(w.dtype, w.channels // w.offset_groups)
        require(self.width % w.in_channels == 0, "needs whole groups in a 16-byte vector of one offset group")
        while self.width > w.in_channels and self.width * w.out_channels > _MOST_WEIGHTS:
            self.width //= 2
        self.weights, self.filters = self.width * w.out_channels, self.width // w.in_channels * w.out_channels
        require(self.weights <= _MOST_WEIGHTS, "has too many filters in a group")
        self.packing, self.count = Packing(w, target, self.width), w.channels // self.width
        self.lanes = math.gcd(self.count, LINE_VECTORS)

    def terms(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Each weight of a thread, with its filter and its channel of the vector."""
        w = self.w
        for own_filter in k.unrolled(self.filters):
            for member in k.unrolled(w.in_channels):
                yield (
                    own_filter * w.in_channels + member,
                    own_filter,
                    own_filter // w.out_channels * w.in_channels + member,
                )

    def kernel_index(self, vector: Expr, weight: Expr, tap: Expr) -> tuple[Expr, ...]:
        w = self.w
        return weight_at(w, vector * self.filters + weight // w.in_channels, weight % w.in_channels, tap)


def _move_run(to: Array, to_index: Expr, source: Array, index: Expr, count: int, valid: Expr = True) -> None:
    """`move`, for any count that both indices are multiples of."""
    width = vector_width(to.dtype, count)
    for start in range(0, count, width):
        move(to, to_index + start, source, index + start, width, valid)


class Direct(DeformTemplate):
    name = "deform_direct.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        _Vectors(workload, target)
        cfg.define_knob("threads", [256, 128])
        cfg.define_knob("registers", [80, 128])

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        vectors, threads = _Vectors(workload, target), cfg["threads"].val
        blocks = (
            Patches(workload.batch, workload.out_size, threads // vectors.lanes).count * vectors.count // vectors.lanes
        )
        return launch_features(target, blocks, threads, 0, cfg["registers"].val)

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        w, vectors, threads, batch = workload, _Vectors(workload, target), cfg["threads"].val, Chunk(0, workload.batch)
        packing, patches = vectors.packing, Patches(w.batch, w.out_size, threads // vectors.lanes)
        grid, resident = (
            [patches.count, vectors.count // vectors.lanes],
            self.features(cfg, w.typical, target)["resident_blocks"],
        )

        def emit(inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
            (data, weights, *offset_and_mask), outlet = inputs, Outlet.of(w.epilogue, outputs)
            image, out = packing.image.pack(data, scratch, batch), packing.output(outlet.result, batch)
            with k.launch(math.prod(grid), threads, int(resident)) as (block, thread):
                (patch, line), (member, lane) = k.unravel(block, grid), k.unravel(thread, [patches.size, vectors.lanes])
                (exists, pixel), vector = patches.pixel(patch, member), held(line * vectors.lanes + lane)
                sums, own = k.local("sums", vectors.filters, "float32"), k.local("own", vectors.weights, w.dtype)
                sums.clear()
                for tap in (k.unrolled if w.taps <= 9 else k.serial)(w.taps):
                    sample = sample_vector(
                        packing, Offsets(w, *offset_and_mask), image, batch, pixel, tap, vector * vectors.width
                    )
                    _move_run(own, 0, weights, (tap * vectors.count + vector) * vectors.weights, vectors.weights)
                    for weight, own_filter, channel in vectors.terms():
                        sums[own_filter] += sample(channel) * k.cast(own[weight], "float32")
                done, run = (
                    k.local("done", vectors.filters, packing.out_dtype),
                    vectors.filters if w.result_layout == CHANNELS_LAST else 1,
                )
                for i in k.unrolled(vectors.filters):
                    channel = vector * vectors.filters + i
                    done[i] = outlet.finished(sums[i], exists, channel, out.index(0, pixel, channel))
                with k.when(exists):
                    for first in k.unrolled(vectors.filters // run):
                        _move_run(out.array, out.index(0, pixel, vector * vectors.filters + first), done, first, run)

        data, kernel, *others = inputs
        weights = te.compute(
            (w.taps, vectors.count, vectors.weights),
            lambda tap, vector, weight: kernel(*vectors.kernel_index(vector, weight, tap)),
            f"{w.op}_weights",
        )
        return stage(w, [data, weights, *others], packing.image.scratch(w.batch), emit)


class DirectWeight(DeformTemplate):
    name = "deform_direct_weight.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        _Vectors(workload, target)
        cfg.define_knob("pixels", [2, 1, 4])  # That a thread samples at once.
        cfg.define_knob("blocks", [3 * MULTIPROCESSORS, 8 * MULTIPROCESSORS, 16])

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        kernel = _WeightKernel(cfg, workload, target)
        shared = k.shared_bytes(kernel.sum.staging)
        return launch_features(target, math.prod(kernel.grid), kernel.threads, shared, kernel.registers)

    def workspace_reductions(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target
    ) -> Iterator[dict[str, Any]]:
        yield {"blocks": 16}

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = _WeightKernel(cfg, workload, target)
        copies = [*kernel.packing.image.scratch(workload.batch), *kernel.grad.scratch(workload.batch)]
        return stage(workload, inputs, [*copies, kernel.sum.partial], kernel.emit)


class _WeightKernel:
    """A thread keeps one tap's sums for its vector, over a share of the pixels."""

    def __init__(self, cfg: ConfigEntity, w: DeformWorkload, target: Target) -> None:
        self.w, self.vectors, self.at_once = w, (vectors := _Vectors(w, target)), cfg["pixels"].val
        self.packing = vectors.packing
        self.grad = self.packing.grad._replace(channels=Channels(w.filters, w.filters, w.filters))
        self.team = [largest_divisor(w.taps, 9), vectors.lanes]
        self.tiles = [w.taps // self.team[0], vectors.count // vectors.lanes]
        replicas = 288 // math.prod(self.team)
        self.threads = replicas * math.prod(self.team)
        self.sum = GridSum(math.prod(self.tiles), replicas, math.prod(self.team), vectors.weights, "float32")
        rounds = k.ceil_div(w.batch * self.packing.pixels, replicas * self.at_once)
        self.turns = self.sum.split(rounds, cfg["blocks"].val, self.packing.allowance // 4)
        self.grid = [self.sum.splits, *self.tiles]
        self.registers = vectors.weights + 20 * self.at_once + 24
        self.resident = resident_blocks(target, self.threads, k.shared_bytes(self.sum.staging), self.registers)

    def emit(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
        w, vectors, packing, replicas = self.w, self.vectors, self.packing, self.sum.replicas
        (grad, data, *offset_and_mask), batch, pixels = inputs, Chunk(0, w.batch), w.batch * packing.pixels
        grad_rows, image = self.grad.pack(grad, scratch, batch), packing.image.pack(data, scratch, batch)

        def tap_and_vector(tile: Sequence[Expr], member: Sequence[Expr]) -> list[Expr]:
            return [held(outer * count + inner) for outer, count, inner in zip(tile, self.team, member)]

        with k.launch(math.prod(self.grid), self.threads, self.resident) as (block, thread):
            (split, *tile), (replica, *member) = k.unravel(block, self.grid), k.unravel(thread, [replicas, *self.team])
            (tap, vector), sums = tap_and_vector(tile, member), k.local("sums", vectors.weights, "float32")
            sums.clear()
            for turn in k.serial(self.turns):
                for i in k.unrolled(self.at_once):
                    wanted = held(((split * self.turns + turn) * self.at_once + i) * replicas + replica)
                    pixel, grads = held(k.minimum(wanted, pixels - 1)), k.local("grads", vectors.filters, w.dtype)
                    sample = sample_vector(
                        packing, Offsets(w, *offset_and_mask), image, batch, pixel, tap, vector * vectors.width
                    )
                    index = grad_rows.index(pixel, vector * vectors.filters)
                    _move_run(grads, 0, grad_rows.array, index, vectors.filters, wanted < pixels)
                    for weight, own_filter, channel in vectors.terms():
                        sums[weight] += sample(channel) * k.cast(grads[own_filter], "float32")
            self.sum.write(sums, scratch["partial"], block, thread)

        def place(tile: Expr, weight: Expr, member: Expr) -> tuple[Expr, Expr]:
            tap, vector = tap_and_vector(k.unravel(tile, self.tiles), k.unravel(member, self.team))
            return True, outputs[0].offset(vectors.kernel_index(vector, weight, tap), k.row_major(w.outputs[0].shape))

        self.sum.finish(scratch["partial"], outputs[0], place)
