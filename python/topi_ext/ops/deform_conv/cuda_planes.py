"""Backward-data with no columns and no sort, for small images: a block keeps eight channels of one in shared memory.

It goes through its samples twice. First the plane holds the input, for the gradients of the offsets and the mask.
Then it holds the sums of the input's gradient. Both times the tensor cores make the columns' gradients in registers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels import split
from ...kernels.builder import Array, Expr
from ...kernels.memory import move, store, vector_width
from ...kernels.pixel_rows import Channels, Chunk, InPlace
from ...kernels.plane_sums import CHANNELS, HALF, Box, Plane, PlaneSums
from ...kernels.reduce import sum_parts
from ...kernels.registers import held
from ...kernels.resources import launch_features, resident_blocks, set_default
from ...kernels.sampling import total
from ...kernels.tensor_core import WARP
from ...runtime.workload import CHANNELS_FIRST, TensorSpec
from .offsets import Offsets
from .packing import Packing, stage
from .scheduled import DeformTemplate
from .slab_columns import STRIP, Round, SlabColumns
from .workload import DeformWorkload

_SAMPLE_REGISTERS = 60


class Planes(DeformTemplate):
    name = "deform_planes.cuda"
    defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        require(len(workload.size) == 2, "needs 2-D images")
        cfg.define_knob("warps", [16, 12, 8])
        set_default(self, cfg, workload, target, [{"warps": warps} for warps in (16, 12, 8)])

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(cfg, workload, target)
        packing = kernel.packing
        require(not (packing.splits and split.needs_carry(kernel.columns.filters)), "has too many filters a group")
        require(packing.pixels * workload.taps < 1 << 22, "has too many samples for sums of 32 bits")
        partial_bytes = sum(spec.nbytes for spec in kernel.partials)
        require(partial_bytes <= packing.allowance, "has too many slabs in an offset group")
        return {**launch_features(target, math.prod(kernel.grid), *kernel.needs), "partial_bytes": partial_bytes}

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = _Kernel(cfg, workload, target)
        return stage(workload, inputs, kernel.partials, kernel.emit)


class _Sample(NamedTuple):
    box: Box
    grads: Sequence[Expr]
    scale: Expr
    adds: Expr  # Whether it has a share in the input's gradient.


class _Kernel:
    def __init__(self, cfg: ConfigEntity, w: DeformWorkload, target: Target) -> None:
        self.w, self.packing, self.warps = w, Packing(w, target), cfg["warps"].val
        self.columns, self.plane = SlabColumns(self.packing), Plane(w.size)
        self.sums = PlaneSums(self.plane, precise=self.packing.splits)
        self.grid = [w.batch, w.offset_groups, self.columns.slabs]
        self.shared = [(self.plane.slots * CHANNELS, "uint32"), self.columns.shared, *self.sums.shared * w.gives_data]
        self.needs = self.warps * WARP, k.shared_bytes(*self.shared), self.columns.registers + _SAMPLE_REGISTERS
        self.resident = resident_blocks(target, *self.needs)
        moved = w.outputs[w.gives_data :] if self.columns.slabs > 1 else ()
        self.partials = [TensorSpec(f"{one.name}_parts", (self.columns.slabs, one.size), "float32") for one in moved]

    def emit(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
        w, plane, sums, threads = self.w, self.plane, self.sums, self.warps * WARP
        self._grad, data, kernel, *offset_and_mask = inputs
        self._offsets, moved = Offsets(w, *offset_and_mask), outputs[w.gives_data :]
        partials, width = list(scratch.values()), self.columns.group_width
        channels = Channels(w.channels, width, k.round_up(width, CHANNELS))
        image = InPlace(data, w.layout, self.packing.volume, channels, Chunk(0, w.batch))
        with k.launch(math.prod(self.grid), threads, self.resident) as (block, thread):
            words, table, *cells = k.shared(*self.shared)
            self._image, self._group, self._slab = map(held, k.unravel(block, self.grid))
            self._warp, self._lane = map(held, k.unravel(thread, [self.warps, WARP]))
            column = held((self._group * self.columns.slabs + self._slab) * CHANNELS)
            self.columns.begin(table, kernel, self._group, self._slab, thread, threads)
            if w.gives_offsets:
                self._fill(words, image, column, thread)
            if w.gives_data:
                sums.open(words, cells, thread, threads)
            k.barrier()
            self._first_pass(words, partials or moved)
            if w.gives_data:
                k.barrier()
                sums.begin()
                k.barrier()
                self._second_pass()
                k.barrier()
                out = image._replace(array=outputs[0])
                for _, pixel, slot, channel in plane.halves(thread, threads, border=0):
                    out.write(self._image, pixel, column + channel, sums.read(slot, channel), store)
        with k.side_by_side():
            for partial, gradient in zip(partials, moved):
                sum_parts(partial, self.columns.slabs, gradient, lambda index: (True, index))

    def _fill(self, words: Array, image: InPlace, column: Expr, thread: Expr) -> None:
        for inside, pixel, slot, channel in self.plane.halves(thread, self.warps * WARP, border=1):
            values = image.read(self._image, pixel, column + channel, HALF, inside)
            wide = k.local("wide", HALF, "float32")
            for v in k.unrolled(HALF):
                wide[v] = values[v]
            move(words, slot * CHANNELS + channel, wide, 0, HALF)

    def _first_pass(self, words: Array, outs: Sequence[Array]) -> None:
        for one in self._rounds():
            found = [k.local("found", count * one.samples, out.dtype) for out, count in zip(outs, (2, 1))]
            for i, sample in enumerate(self._samples(one)):
                if self.w.gives_data:
                    self.sums.announce(*sample)
                for component, value in enumerate(self._offset_gradient(words, sample) if outs else ()):
                    found[component // 2][self._place(one, 2 - component // 2, i, component % 2)] = value
            for out, values in zip(outs, found):
                for at, run, exists, index in self._runs(one, out, values.size // one.samples):
                    start = out.offset([self._slab], [out.size // self.columns.slabs])
                    with k.when(exists):
                        store(out, start + index, values, at, run)

    def _offset_gradient(self, words: Array, sample: _Sample) -> list[Expr]:
        """Along each axis, and then the mask's."""
        box, grads, scale, _ = sample
        sums = [held(total(grad * values[c] for c, grad in enumerate(grads))) for values in box.read(words)]
        *slopes, of_mask = box.slopes_and_value(sums)
        return [slope * scale for slope in slopes] + [of_mask] * self.w.masked

    def _second_pass(self) -> None:
        for one in self._rounds():
            for sample in self._samples(one):
                self.sums.add(*sample)

    def _rounds(self) -> Iterator[Round]:
        strips = k.ceil_div(self.packing.pixels, STRIP)
        for turn in k.serial(held(k.share_of(strips, self._warp, self.warps))):
            yield from self.columns.rounds(self._grad, self._image, turn * self.warps + self._warp)

    def _samples(self, one: Round) -> Iterator[_Sample]:
        """The offsets are on their way while the tensor cores work."""
        offsets, stored = self._offsets, []
        for array, count in zip(offsets.arrays, (2, 1)):
            stored.append(k.local("stored", count * one.samples, array.dtype))
            for at, run, exists, index in self._runs(one, array, count):
                move(stored[-1], at, array, index, run, exists)
        for i, grads in enumerate(self.columns.gradients(one)):
            own = [stored[0][self._place(one, 2, i, axis)] for axis in range(2)] + [mask[i] for mask in stored[1:]]
            position, scale = offsets.decode([held(at) for at in offsets.origin(held(one.pixel + i), one.tap)], own)
            box = Box(self.plane, [held(at) for at in position], self._lane)
            yield _Sample(box, grads, held(scale), held(k.all_of(self.columns.has(one.pixel + i), box.is_near)))

    def _place(self, one: Round, per_sample: int, pixel: int, component: int) -> int:
        """Where a round's offsets, masks or their gradients lie in registers, which is in the order of memory."""
        return component * one.samples + pixel if self.w.layout == CHANNELS_FIRST else pixel * per_sample + component

    def _runs(self, one: Round, array: Array, per_sample: int) -> Iterator[tuple[int, int, Expr, Expr]]:
        """Those values as aligned vectors: the place in registers, the length, whether it exists, and the index."""
        first = self.w.layout == CHANNELS_FIRST
        run = vector_width(array.dtype, one.samples, self.packing.pixels) if first else per_sample
        channel = held((self._group * self.w.taps + one.tap) * per_sample)
        for pixel in range(0, one.samples, run if first else 1):
            for component in range(per_sample if first else 1):
                index = self._offsets.index(array, per_sample, self._image, one.pixel + pixel, channel + component)
                yield self._place(one, per_sample, pixel, component), run, self.columns.has(one.pixel + pixel), index
