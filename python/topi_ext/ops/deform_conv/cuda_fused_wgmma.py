"""Forward on Hopper. Samples stay in registers for `wgmma`, and the TMA brings the weights.

Shared memory and the L1 are one array, whose bandwidth limits the other fused kernels.
"""

import itertools
from collections.abc import Sequence

from tvm.target import Target

from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels import hopper, warp
from ...kernels.builder import Array, Expr
from ...kernels.float32_products import PreparedProduct
from ...kernels.hopper import Barriers
from ...kernels.memory import move
from ...kernels.registers import held
from ...kernels.resources import set_default
from ...kernels.tensor_core import TILE_ROWS, WARP
from ...kernels.warpgroup import WarpgroupProduct
from .cuda_fused import Fused, FusedKernel, Place, filter_tiles, has_many_patches
from .packing import LINE_VECTORS, Packing
from .samplers import WarpSampler, slab_lanes
from .weights import Weights
from .workload import DeformWorkload

_SLOTS = 2
_WORDS = 4  # In a vector.


class FusedWarpgroups(Fused):
    name = "deform_fused_wgmma.cuda"

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        packing.require_warpgroups(slab_lanes(packing) * packing.vector, target)
        cfg.define_knob("pixels", [128, 64, 256])
        cfg.define_knob("filters", filter_tiles(packing, 128, 64))
        cfg.define_knob("in_flight", [2, 4, 1])
        wishes = [{"pixels": 128 if has_many_patches(packing, cfg) else 64}, {"in_flight": 1}]
        is_alone = packing.splits and cfg["filters"].val > 64  # Its registers allow no second block in any case.
        if packing.splits:
            cfg.define_knob("overlapped", [int(is_alone), 1 - is_alone])  # 1 samples beside the last step's product.
            wishes[0]["in_flight"] = 4 if is_alone else 2
        set_default(self, cfg, workload, target, wishes, resident=1 if is_alone else 2)

    def kernel(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> FusedKernel:
        return _Kernel(cfg, workload, target)


class _Kernel(FusedKernel):
    product: WarpgroupProduct
    waits_for_copies = True

    def _arrange(self, cfg: ConfigEntity) -> None:
        packing, pixels, filters = self.packing, cfg["pixels"].val, cfg["filters"].val
        self.sampler = WarpSampler(packing, TILE_ROWS, pixels // TILE_ROWS, cfg["in_flight"].val)
        self.product = packing.warpgroup_product(pixels, filters)
        self.is_overlapped = packing.splits and bool(cfg["overlapped"].val)
        self.own_registers = 4 * _WORDS * self.is_overlapped
        parts = 1 + packing.splits  # A step's tile of weights, and then that of their corrections.
        self._step_size = parts * self.product.b.size
        self.stages = [(_SLOTS * self._step_size, self.w.dtype), (2 * _SLOTS, "uint64")]
        self.is_staged = packing.out_dtype != "float32"  # Its staging would be larger than the rest, and cost L1.
        tiles = (packing.bundles, k.ceil_div(packing.bundle_filters, filters), self.sampler.slabs, self.w.taps)
        is_correction = (lambda *index: index[-1] >= filters) if packing.splits else None
        shape = (*tiles, parts * filters, self.sampler.slab)
        self.weights = Weights(packing, shape, self._source, is_correction=is_correction)

    def _source(self, bundle: Expr, block: Expr, slab: Expr, tap: Expr, row: Expr, place: Expr) -> Sequence[Expr]:
        """A tile is swizzled, and its channels are in the order of the fragments: see `_sample`."""
        packing, per_word = self.packing, self.packing.vector // _WORDS
        stored, word, part = k.unravel(place, [LINE_VECTORS, _WORDS, per_word])
        half, register = k.unravel(held(stored ^ row & 7), [2, _WORDS])
        column = slab * self.sampler.slab + ((half * _WORDS + word) * _WORDS + register) * per_word + part
        member = block * self.product.b.length + (row % self.product.b.length if packing.splits else row)
        exists = k.all_of(member < packing.bundle_filters, column < packing.bundle_width)
        return exists, bundle * packing.bundle_filters + member, tap, column

    def _sum(self, stages: Sequence[Array], weights: Array, place: Place, thread: Expr) -> None:
        (filters, words), product, sampler = stages, self.product, self.sampler
        barriers = Barriers(words)  # For each slot one that says it is full, then for each one that it is free.
        first_tile, size = k.let((place.bundle * self.grid[2] + place.filter_block) * self.steps), self._step_size
        lane, is_first = held(thread & WARP - 1), k.equal(thread, 0)

        def fill(step: Expr, slot: Expr) -> None:
            barriers.copy(slot, filters, slot * size, weights, (first_tile + step) * size, size)

        def release(slot: Expr, wanted: Expr = True) -> None:
            product.wait(fragments)
            warp.sync()
            with k.when(k.all_of(wanted, k.equal(lane, 0))):
                barriers.arrive(_SLOTS + slot)

        with k.when(is_first):
            barriers.start([1] * _SLOTS + [product.threads // WARP] * _SLOTS)
        k.barrier()
        fragments = k.local("fragments", 4 * _WORDS, "uint32")
        sampler.tabulate(0)
        hopper.wait_for_earlier_kernels(weights, *[sampler.image.array] * self.packing.image.copies)
        with k.when(is_first):
            fill(0, 0)
        for step in k.serial(self.steps):
            lap, slot = k.unravel(step, [1, _SLOTS])
            found, is_odd = self._sample(step, lane)
            if self.is_overlapped:
                release(1 - slot, step > 0)
            self._fragments(fragments, found, is_odd)
            with k.when(k.all_of(is_first, step + 1 < self.steps)):
                barriers.wait(_SLOTS + 1 - slot, lap + slot - 1)
                fill(step + 1, 1 - slot)
            barriers.wait(slot, lap)
            warp.sync()
            if isinstance(product, PreparedProduct):
                product.multiply_split(fragments, filters, slot * size, filters, slot * size + product.b.size)
            else:
                product.multiply_fragments(fragments, filters, slot * size)
            sampler.tabulate(step + 1)
            if not self.is_overlapped:
                release(slot)  # Now, since the next loads need the fragments' registers.
        if self.is_staged:  # The results are staged over the barriers.
            k.barrier()
            with k.when(is_first):
                barriers.end()

    def _sample(self, step: Expr, lane: Expr) -> tuple[Array, Expr]:
        """A lane samples vectors `lane % 4` and 4 more, of its quad's two pixels. Each `wgmma` takes half of one.

        Odd quads begin with the second, so that the eight lanes of one access use all the banks.
        """
        places = [(8 * half + (lane >> 2), lane & 7 ^ 4 * turn) for half in range(2) for turn in range(2)]
        found, is_odd = k.local("found", 4 * _WORDS, "uint32"), held(lane & 4 > 0)
        for first, done in self.sampler.blend(step, places):
            for i in range(self.sampler.in_flight):
                move(found, (first + i) * _WORDS, done, i * self.packing.vector, _WORDS)
        return found, is_odd

    def _fragments(self, fragments: Array, found: Array, is_odd: Expr) -> None:
        for half, side, word in itertools.product(range(2), range(2), range(_WORDS)):
            if_odd, if_even = (found[(2 * half + turn) * _WORDS + word] for turn in (1 - side, side))
            fragments[2 * (side * _WORDS + word) + half] = k.select(is_odd, if_odd, if_even)
