"""Backward-weight for small images: a block samples eight channels of one from shared memory.

A lane's samples are already fragments of the product, whose depth is the pixels. Each row of lanes has one of the first
eight taps, and each channel is a tile. The ninth tap is one more tile, with a channel for each row.
"""

import itertools
import math
from collections.abc import Sequence

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels import warp
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.plane import CHANNELS, HALF, Box, upper_half_first
from ...kernels.reduce import sum_parts
from ...kernels.registers import cleared, held
from ...kernels.resources import launch_features, resident_blocks, set_default
from ...kernels.sampling import total
from ...kernels.tensor_core import TILE_ROWS, WARP, multiply_add
from ...runtime.workload import TensorSpec, itemsize
from .offsets import Offsets
from .packing import Packing, stage
from .scheduled import DeformTemplate
from .slabs import MANY_PLANES, STRIP, Samples, Slabs
from .workload import DeformWorkload

_ROWS, _QUAD = 8, 4  # Of lanes.
_TAPS = _ROWS + 1
_OTHER_REGISTERS = 80


class PlanesWeight(DeformTemplate):
    name = "deform_planes_weight.cuda"
    defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        require(workload.taps == _TAPS, "needs nine taps")
        require(not workload.splits, "would round float32 to TF32, which is not allowed")
        cfg.define_knob("warps", [16, 12, 8])
        set_default(self, cfg, workload, target, [{"warps": warps} for warps in (16, 12, 8)])

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(cfg, workload, target)
        partial_bytes = kernel.partial.nbytes
        require(partial_bytes <= kernel.slabs.packing.allowance, "has too many images for a sum of its own each")
        launch = launch_features(target, math.prod(kernel.slabs.grid), *kernel.needs)
        kernel.slabs.require_blocks(MANY_PLANES)
        return {**launch, "partial_bytes": partial_bytes}

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = _Kernel(cfg, workload, target)
        return stage(workload, inputs, [kernel.partial], kernel.emit)


def _visitor(lane: Expr) -> Expr:
    """The lane as `Box` should take it, so that a row has the halves of its channels in one order."""
    return held(lane & 1 | lane >> 1 & 2 | (lane & 2) * 2)


class _Kernel:
    def __init__(self, cfg: ConfigEntity, w: DeformWorkload, target: Target) -> None:
        self.w, self.warps, self.slabs = w, cfg["warps"].val, (slabs := Slabs(Packing(w, target)))
        self.tiles, self.length = k.ceil_div(slabs.filters, TILE_ROWS), slabs.packing.vector // 2  # Pixels of a lane.
        self.results = [_TAPS, self.tiles, 2, 2, _ROWS, _QUAD]  # A block's, by register and lane.
        self.partial = TensorSpec("partial", (*slabs.grid, math.prod(self.results)), "float32")
        self.shared = [(slabs.plane.slots * CHANNELS, "float32"), (self.warps * self._ninth_at(STRIP), "float32")]
        self.staging = (self.warps * math.prod(self.results), "float32")
        shared_bytes = max(k.shared_bytes(*self.shared), k.shared_bytes(self.staging))
        self.needs = self.warps * WARP, shared_bytes, self.tiles * 4 * (_TAPS + 1) + _OTHER_REGISTERS
        self.resident = resident_blocks(target, *self.needs)

    def _ninth_at(self, pixel: Expr) -> Expr:
        """Where a warp keeps a pixel's sample of the ninth tap. Padded against bank conflicts."""
        return (pixel + pixel // self.length) * CHANNELS

    def emit(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
        slabs, threads, partial = self.slabs, self.warps * WARP, scratch["partial"]
        (self._grad, data, *offset_and_mask), count = inputs, math.prod(self.results)
        self._offsets = Offsets(self.w, *offset_and_mask)
        with k.launch(math.prod(slabs.grid), threads, self.resident) as (block, thread):
            self._words, self._ninth, staging = k.shared(*self.shared, reused_as=self.staging)
            self._warp, self._lane = map(held, k.unravel(thread, [self.warps, WARP]))
            slabs.begin(block)
            slabs.fill(self._words, data, thread, threads)
            k.barrier()
            sums = self._sum_strips()
            k.barrier()
            for i in k.unrolled(sums.size):
                staging[self._warp * count + i * WARP + self._lane] = sums[i]
            k.barrier()
            for item in k.shared_out(count, thread, threads):
                index = partial.offset([block, item], [count, 1])
                partial[index] = total(staging[other * count + item] for other in range(self.warps))
        sum_parts(partial, self.w.batch, outputs[0], lambda index: self._place(outputs[0], index))

    def _place(self, out: Array, index: Expr) -> tuple[Expr, Expr]:
        """Whether one of an image's sums is a weight's gradient, and where."""
        block, kind, tile, lower, side, row, pair = map(held, k.unravel(index, [1, *self.results]))
        self.slabs.begin(block)
        column, is_ninth = held(2 * pair + side), kind >= _ROWS
        channel = k.select(is_ninth, column, kind ^ upper_half_first(_visitor(column * _QUAD)) * HALF)
        own_filter = (row * self.tiles + tile) * 2 + lower
        return self.slabs.weight(out, own_filter, held(channel), held(k.select(is_ninth, _ROWS, column)))

    def _sum_strips(self) -> Array:
        """Offsets are loaded a step ahead, since few warps are there to cover the wait."""
        slabs, lane, steps = self.slabs, self._lane, STRIP // (_QUAD * self.length)
        (row, pair), last = map(held, k.unravel(lane, [_ROWS, _QUAD])), slabs.strips - 1
        sums, own = cleared("sums", _TAPS * self.tiles * 4, "float32"), held(self._warp * self._ninth_at(STRIP))

        def ninth(strip: Expr) -> Samples:
            return Samples(held(k.minimum(strip, last) * STRIP + lane), 1, _ROWS)

        def others(strip: Expr, step: Expr) -> Samples:
            return Samples(held(k.minimum(strip, last) * STRIP + (step * _QUAD + pair) * self.length), self.length, row)

        ahead = [slabs.stored(self._offsets, samples) for samples in (ninth(self._warp), others(self._warp, 0))]
        for turn in k.serial(held(k.share_of(slabs.strips, self._warp, self.warps))):
            strip = held(turn * self.warps + self._warp)
            (values,) = self._sample(ninth(strip), ahead[0], ninth(strip + self.warps))
            warp.sync()
            for half in range(2):
                start = (upper_half_first(_visitor(lane)) ^ half) * HALF
                move(self._ninth, own + self._ninth_at(lane) + start, values, half * HALF, HALF)
            warp.sync()
            for step in k.serial(steps):
                samples, wraps = others(strip, step), step >= steps - 1
                shape = self.length, 2 * self.tiles  # A row of lanes has a run of filters, two in each tile.
                grads = slabs.grads(self._grad, samples.pixel, row * shape[1], shape, self.tiles * TILE_ROWS)
                following = others(held(strip + k.select(wraps, self.warps, 0)), held(k.select(wraps, 0, step + 1)))
                found = self._sample(samples, ahead[1], following)
                warp.sync()
                a = self._fragments(grads)
                first = held(own + (step * _QUAD + pair) * self._ninth_at(self.length) + row)
                for kind in range(_TAPS):
                    b = k.local("b", self.length, self.w.dtype)
                    for i in range(self.length):
                        b[i] = slabs.packing.operand(
                            found[i][kind] if kind < _ROWS else self._ninth[first + i * CHANNELS]
                        )
                    words = _as_words(b)
                    for tile in k.unrolled(self.tiles):
                        multiply_add(self.w.dtype, sums, (kind * self.tiles + tile) * 4, a, 4 * tile, words, 0)
        return sums

    def _sample(self, samples: Samples, stored: Sequence[Array], following: Samples) -> list[Array]:
        """Each sample's channels, as `Box.read` orders them. `stored` has its offsets, and gets the `following`."""
        slabs, found = self.slabs, []
        decoded = [slabs.decode(self._offsets, samples, stored, i) for i in range(samples.length)]
        for now, later in zip(stored, slabs.stored(self._offsets, following)):
            move(now, 0, later, 0, now.size)
        warp.sync()  # Or the assembler starts every load just before its use.
        for position, scale in decoded:
            box = Box(slabs.plane, position, _visitor(self._lane))
            factor = held(box.if_near(scale))
            corners = list(zip([held(weight * factor) for weight in box.weights], box.read(self._words)))
            found.append(k.local("sample", CHANNELS, "float32"))
            for c in range(CHANNELS):
                found[-1][c] = total(weight * values[c] for weight, values in corners)
        return found

    def _fragments(self, grads: Sequence[Sequence[Expr]]) -> Array:
        ordered, per_word = k.local("ordered", 2 * self.tiles * self.length, self.w.dtype), self.length // 2
        for at, (tile, deeper, lower, i) in enumerate(itertools.product(*map(range, (self.tiles, 2, 2, per_word)))):
            ordered[at] = grads[deeper * per_word + i][2 * tile + lower]
        return _as_words(ordered)


def _as_words(values: Array) -> Array:
    per_word = 4 // itemsize(values.dtype)
    words = k.local("words", values.size // per_word, "uint32")
    for i in k.unrolled(words.size):
        move(words, i, values, i * per_word, 1)
    return words
