"""Backward-data on Hopper with no columns. Each warp finishes a window of 2 x 8 pixels of the input's gradient.

For each tap, the warp gathers the output's gradient into its window, through the sorted samples. That times the tap's
weights adds to the input's gradient. The window's values times the same weights, dotted with a sample's row of the
output's gradient, give the corner sums from which the gradients of the offsets and the mask follow.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels import hopper, warp
from ...kernels.builder import Array, Expr
from ...kernels.hopper import Barriers
from ...kernels.memory import move, store, wait_for_copies
from ...kernels.pixel_rows import InPlace
from ...kernels.registers import cleared, held
from ...kernels.resources import launch_features, resident_blocks, set_default
from ...kernels.tensor_core import WARP
from ...runtime.workload import INT32_LIMIT, TensorSpec
from .offsets import Offsets
from .packing import LINE_VECTORS, Packing, stage
from .record_stream import RecordStream, Window
from .scheduled import DeformTemplate
from .tap_samples import read_sample
from .tap_sort import TapSort
from .tap_weights import SLOTS, StageRing, TapWeights
from .window_offset_gradient import write_offset_gradient
from .window_products import ACROSS, WindowProducts
from .workload import DeformWorkload

_WIDEST = 128  # Channels in a slab.
_OTHER_REGISTERS = 48
_MOST_RANKED = 1 << 16  # Output pixels. Should they all sample one cell, ordering them takes the square of that.


class _Vector(NamedTuple):
    """One of a lane's vectors of channels."""

    number: int
    line: int  # Of the window.
    exists: Expr
    place: tuple[Expr, Expr, Expr]  # Its image, pixel and column.


def _slabs(needed: int, least: int, most: int) -> list[int]:
    """The widths that are worth a trial, widest first."""
    return [slab for slab in (128, 64) if least < slab <= most and slab < 2 * needed] + [least]


class FusedData(DeformTemplate):
    name = "deform_fused_data.cuda"
    defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        line, run = LINE_VECTORS * packing.vector, packing.shared_width
        packing.require_warpgroups(line, target)
        require(len(workload.size) == 2, "takes only 2-D images")
        require(not packing.splits, "would round float32 to TF32, which is not allowed")
        require(workload.gives_data, "sorts for the input's gradient, which is not wanted")
        require(2 * run > line, "has too few channels in an offset group")
        require(not workload.deterministic or packing.pixels <= _MOST_RANKED, "has too many samples to order")
        cfg.define_knob("channels", _slabs(run, line, _WIDEST))
        cfg.define_knob("filters", _slabs(packing.filters.padded_run, line, 2 * line))
        cfg.define_knob("warps", [8, 12, 16, 4])
        cfg.define_knob("depth", [3, 2])  # Steps of records that a warp holds.
        cfg.define_knob("cached", [1, 0])
        set_default(
            self, cfg, workload, target, [{"warps": 16, "depth": 2}, {"warps": 12}, {"warps": 8}, {"filters": line}]
        )

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(cfg, workload, target)
        scratch, packing = kernel.scratch, kernel.packing
        longest = max(workload.inputs[0].size, *(spec.size for spec in scratch))
        require(longest <= INT32_LIMIT // 2, "has too many samples to count in 32 bits")
        require(sum(spec.nbytes for spec in scratch) <= packing.allowance, "has too many slabs' corner sums")
        return {**launch_features(target, math.prod(kernel.grid), *kernel.needs), "turns": kernel.stream.turns}

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = _Kernel(cfg, workload, target)
        return stage(workload, inputs, kernel.scratch, kernel.emit)


class _Kernel:
    def __init__(self, cfg: ConfigEntity, w: DeformWorkload, target: Target) -> None:
        self.w, self.warps, self.packing = w, cfg["warps"].val, (packing := Packing(w, target))
        self.weights = weights = TapWeights(packing, cfg["channels"].val, cfg["filters"].val)
        self.sort, self.products = TapSort(packing), WindowProducts(packing, weights.filters // packing.vector)
        self.stream = RecordStream(self.sort, self.products, self.warps, cfg["depth"].val, bool(cfg["cached"].val))
        # A block's windows lie one above the other, and so share many rows of the output's gradient.
        self.windows = [w.batch, k.ceil_div(w.size[1], ACROSS), k.ceil_div(w.size[0], 2)]
        self.grid = [k.ceil_div(math.prod(self.windows), self.warps), *weights.slabs]
        values = max(1, self.warps * 2 * ACROSS * weights.channels * w.gives_offsets)
        self.shared = [
            (SLOTS * weights.stage_size, w.dtype),
            (values, w.dtype),
            (2 * SLOTS, "uint64"),
            *self.stream.shared,
        ]
        held_sums = weights.channels // 2 + self.products.registers
        self.needs = self.warps * WARP, k.shared_bytes(*self.shared), held_sums + _OTHER_REGISTERS
        self.resident = resident_blocks(target, *self.needs)
        slabs = packing.group_width // weights.run * weights.slabs[1] * self.stream.slabs
        self.corner_sums = TensorSpec("corner_sums", (slabs, self.sort.samples, 4), "float32")
        self.scratch = [*packing.grad.scratch(w.batch), *weights.copy.scratch, *self.sort.scratch]
        self.scratch += [self.corner_sums] * w.gives_offsets

    def emit(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
        packing, chunk, (grad, data, kernel, *offset_and_mask) = self.packing, self.sort.chunk, inputs
        image, out = (
            InPlace(one, self.w.layout, packing.volume, packing.channels, chunk) for one in (data, outputs[0])
        )
        offsets = Offsets(self.w, *offset_and_mask)

        def pack() -> None:
            packing.grad.pack(grad, scratch, chunk)
            self.weights.copy.pack(kernel, scratch)

        self.sort.run(functools.partial(read_sample, packing, chunk, offsets), scratch, last=pack)
        self._gather(scratch, packing.grad.rows(grad, scratch, chunk).array, image, out, scratch["weights"])
        if self.w.gives_offsets:
            write_offset_gradient(packing, self.sort, self.corner_sums, scratch, image, offsets, outputs[1:])

    def _gather(self, scratch: dict[str, Array], rows: Array, image: InPlace, out: InPlace, packed: Array) -> None:
        """A turn's last product runs on into the next turn, which waits for it along with its own first."""
        weights, products, stream = self.weights, self.products, self.stream
        with k.launch(math.prod(self.grid), self.warps * WARP, self.resident) as (block, thread):
            stages, values, barriers, *for_stream = k.shared(*self.shared)
            own_warp, lane = map(held, k.unravel(thread, [self.warps, WARP]))
            own_warp = warp.shuffle(own_warp, 0)  # So that the compiler keeps what follows from it once for the warp.
            patch, run, slab = map(held, k.unravel(block, self.grid))
            first_stage = held((run * weights.slabs[1] + slab) * stream.turns)
            ring = StageRing(stages, Barriers(barriers), packed, first_stage, stream.turns, thread)
            ring.begin(self.warps)
            window = self._window(held(patch * self.warps + own_warp), run, slab)
            vectors = functools.partial(self._own_vectors, window, lane, run, slab)
            wanted = vectors() if self.w.gives_offsets else ()
            loaded = [(one, image.read(*one.place, self.packing.vector, one.exists)) for one in wanted]
            stream.begin(for_stream, scratch, rows, window, own_warp, lane)
            self._keep_values(values, loaded, own_warp, lane)
            hopper.fence_shared_memory()
            k.barrier()
            sums = cleared("sums", weights.channels // 2, "float32")
            grads = cleared("grads", products.window.size, "uint32")
            for turn in k.serial(stream.turns):
                at = ring.arrived(turn)
                if self.w.gives_offsets:
                    results = cleared("results", weights.filters // 2, "float32")
                    weights.start_forward(results, values, own_warp, stages, at)
                    hopper.wait_for_products(sums, grads, results)
                    ring.release_last(turn)
                    weights.round_to_operand(products.window, results)
                else:
                    hopper.wait_for_products(sums, grads)
                    ring.release_last(turn)
                products.sums.clear()
                for first in stream.steps(turn):
                    if self.w.gives_offsets:
                        stream.write_corner_sums(first)
                weights.round_to_operand(grads, products.sums)
                ring.refill_last(turn)
                weights.start_backward(sums, grads, stages, at)
            hopper.wait_for_products(sums)
            wait_for_copies()
            self._write(out, sums, vectors())

    def _window(self, number: Expr, run: Expr, slab: Expr) -> Window:
        packing, weights, count = self.packing, self.weights, math.prod(self.windows)
        image, across, down = k.unravel(held(k.minimum(number, count - 1)), self.windows)
        group, own_run = k.unravel(run, [self.w.offset_groups, packing.group_width // weights.run])
        bundle, _ = k.unravel(run, [packing.bundles, packing.bundle_width // weights.run])
        first_filter = bundle * packing.filters.padded_run
        first_sums = (own_run * weights.slabs[1] + slab) * self.stream.slabs
        return Window(*map(held, (number < count, image, 2 * down, across * ACROSS, group, first_filter, first_sums)))

    def _own_vectors(self, window: Window, lane: Expr, run: Expr, slab: Expr) -> Iterator[_Vector]:
        weights, width, size = self.weights, self.packing.vector, self.w.size
        across, member = map(held, k.unravel(lane, [ACROSS, 4]))
        for line in range(2):
            y, x = window.top + line, window.left + across
            has_pixel, pixel = held(k.all_of(window.exists, y < size[0], x < size[1])), held(y * size[1] + x)
            for number in range(weights.channels // (4 * width)):
                channel = slab * weights.channels + (4 * number + member) * width
                exists = k.all_of(has_pixel, k.any_of(weights.run % weights.channels == 0, channel < weights.run))
                yield _Vector(number, line, exists, (window.image, pixel, held(run * weights.run + channel)))

    def _keep_values(self, tile: Array, loaded: Sequence[tuple[_Vector, Array]], own_warp: Expr, lane: Expr) -> None:
        """Writes the window of the input where the tensor cores read it."""
        per_word, (across, member) = self.packing.vector // 4, k.unravel(lane, [ACROSS, 4])
        for (vector, values), word in itertools.product(loaded, range(4)):
            rounded = k.local("rounded", per_word, self.w.dtype)
            for i in range(per_word):
                rounded[i] = self.packing.operand(values[word * per_word + i])
            at = self.weights.value_index(own_warp, vector.line * ACROSS + across, 4 * vector.number + word, member)
            move(tile, at, rounded, 0, per_word)

    def _write(self, out: InPlace, sums: Array, vectors: Iterator[_Vector]) -> None:
        width = self.packing.vector
        for number, line, exists, place in vectors:
            own = [sums[2 * (number * width + v - v % 2) + 2 * line + v % 2] for v in range(width)]
            with k.when(exists):
                out.write(*place, own, store)
