"""Forward, with samples going through shared memory straight to the tensor cores. A block owns a patch of pixels."""

import math
from collections.abc import Callable, Sequence

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.matmul import BlockProduct, Tile
from ...kernels.pixel_rows import Chunk
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks, set_default
from ...kernels.tensor_core import TILE_ROWS
from ...kernels.warpgroup import WarpgroupProduct
from ...runtime.workload import CHANNELS_FIRST
from .motion import Motion
from .packing import Packing, stage
from .patches import Patches
from .sampling import WarpSampler, slab_lanes
from .scheduled import DeformTemplate
from .workload import DeformWorkload


def filter_tiles(packing: Packing, *choices: int) -> list[int]:
    """Filters in a block: of `choices`, those that waste least, or one that holds a narrow bundle."""
    count = packing.bundle_filters
    least = min(k.round_up(count, choice) for choice in choices)
    fitting = [choice for choice in choices if k.round_up(count, choice) <= 1.25 * least]
    return fitting if count > 32 else [k.round_up(count, 16)]


def fusing_pays(w: DeformWorkload) -> bool:
    """It samples again for each tile of filters, and needs enough patches to fill the GPU."""
    return w.out_channels <= 128 or (w.out_channels <= 256 and w.batch * math.prod(w.out_size) >= 32 * MULTIPROCESSORS)


class Fused(DeformTemplate):
    name = "deform_fused.cuda"
    resizable = True
    warpgroups = False

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        cfg.define_knob("pixels", [128, 64, 32])
        cfg.define_knob("filters", filter_tiles(packing, 128, 64))
        cfg.define_knob("warps", [8, 4, 16])
        cfg.define_knob("in_flight", [2, 1])  # Samples that a thread loads at once.
        many = _has_many_patches(packing, cfg)
        wishes = [
            {"pixels": 128 if many else 64, "warps": 8 if many else 4},
            {"in_flight": 1},
            {"pixels": 64, "warps": 4},
        ]
        set_default(self, cfg, workload, target, wishes)

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(cfg, workload, target, self.warpgroups)
        product, sampler = kernel.product, kernel.sampler
        require(product.is_whole and sampler.is_whole, "has too many warps for its tile")
        require(sampler.in_flight == cfg["in_flight"].val, "has fewer samples than it would load at once")
        require(32 <= product.sums_per_thread <= 64 or product.b.length < 64, "has too small or large a tile a warp")
        return {
            **launch_features(target, math.prod(kernel.grid), product.threads, kernel.shared_bytes, kernel.registers),
            "tile_use": kernel.patches.use,
            "samples_per_step": sampler.parts * sampler.in_flight,
            "samplings": kernel.grid[2],
            "results": product.sums_per_thread,
        }

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel, (data, weights, *motion) = _Kernel(cfg, workload, target, self.warpgroups), inputs
        scratch = kernel.packing.image.scratch(workload.batch)
        return stage(workload, [data, kernel.packing.weights(weights), *motion], scratch, kernel.emit)


class FusedWarpgroups(Fused):
    """With `wgmma`, whose products run while the warps sample, and which needs no registers for its operands."""

    name = "deform_fused_wgmma.cuda"
    warpgroups = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        packing.require_warpgroups(slab_lanes(packing) * packing.vector, target)
        cfg.define_knob("pixels", [128, 64])
        cfg.define_knob("filters", filter_tiles(packing, 128, 64))
        cfg.define_knob("in_flight", [2, 4, 1])
        wishes = [
            {"pixels": 128 if _has_many_patches(packing, cfg) else 64, "in_flight": 4},
            {"in_flight": 2},
            {"in_flight": 1},
        ]
        set_default(self, cfg, workload, target, wishes, resident=2)


def _has_many_patches(packing: Packing, cfg: ConfigEntity) -> bool:
    tiles = packing.bundles * k.ceil_div(packing.bundle_filters, cfg["filters"].val)
    return packing.w.batch * packing.pixels * tiles >= 192 * MULTIPROCESSORS


class _Kernel:
    def __init__(self, cfg: ConfigEntity, w: DeformWorkload, target: Target, warpgroups: bool) -> None:
        self.w, self.packing = w, Packing(w, target)
        pixels, filters = cfg["pixels"].val, cfg["filters"].val
        warps = pixels // TILE_ROWS if warpgroups else cfg["warps"].val
        self.patches = Patches(w.batch, w.out_size, pixels)
        self.sampler = WarpSampler(self.packing, pixels // warps, warps, cfg["in_flight"].val)
        if warpgroups:
            self.product: BlockProduct = WarpgroupProduct(pixels, filters, w.dtype)
        else:
            a, b = (Tile(length, self.sampler.slab, w.dtype, False) for length in (pixels, filters))
            across = max(1, min(warps * 32 // pixels, filters // 16))
            self.product = BlockProduct(a, b, (warps // across, across), self.packing.tensor_cores)
        self.grid = [self.packing.bundles, self.patches.count, k.ceil_div(self.packing.bundle_filters, filters)]
        self.by_column = w.layout == CHANNELS_FIRST
        self.shared = [*((2 * tile.size, w.dtype) for tile in (self.product.a, self.product.b)), *self.sampler.shared]
        self.staging = self.product.staging(self.packing.out_dtype, self.by_column)
        self.shared_bytes = max(k.shared_bytes(*self.shared), k.shared_bytes(self.staging))
        self.registers = self.product.sums_per_thread + self.sampler.registers + 28
        self.resident = resident_blocks(target, self.product.threads, self.shared_bytes, self.registers)

    def emit(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
        w, packing, product, sampler = self.w, self.packing, self.product, self.sampler
        (data, weights, *motion), batch = inputs, Chunk(0, w.batch)
        image = packing.image.pack(data, scratch, batch)
        with k.launch(math.prod(self.grid), product.threads, self.resident) as (block, thread):
            samples, filters, *table, staging = k.shared(*self.shared, reused_as=self.staging)
            bundle, patch, filter_block = k.unravel(block, self.grid)
            first_filter, first_pixel = filter_block * product.b.length, k.let(thread // 32 * sampler.pixels)

            def has_filter(member: Expr) -> Expr:
                whole = packing.bundle_filters % product.b.length == 0
                return k.any_of(whole, first_filter + member < packing.bundle_filters)

            def work(step: Expr) -> tuple[Callable[[Expr], Expr], Expr, Expr]:
                slab, tap = k.unravel(step, [sampler.slabs, w.taps])  # A slab's taps read the same cache lines.
                return lambda row: self.patches.pixel(patch, first_pixel + row)[1], tap, slab

            def fill(step: Expr, slot: Expr) -> None:
                _, tap, slab = work(step)

                def place(member: Expr, deep: Expr) -> tuple[Expr, Expr]:
                    column, row = slab * sampler.slab + deep, bundle * packing.bundle_filters + first_filter + member
                    exists = k.any_of(packing.bundle_width % sampler.slab == 0, column < packing.bundle_width)
                    index = weights.offset([row, tap, column], [packing.depth, packing.bundle_width, 1])
                    return k.all_of(exists, has_filter(member)), index

                product.b.fill(filters, slot * product.b.size, weights, place, thread, product.threads)

            def multiply(slot: Expr) -> None:
                product.multiply(samples, slot * product.a.size, filters, slot * product.b.size)

            def sample_at(slot: Expr, row: Expr, channel: Expr) -> Expr:
                return slot * product.a.size + product.a.index(first_pixel + row, channel)

            def result(row: Expr, member: Expr) -> tuple[Expr, Expr]:
                exists, pixel = self.patches.pixel(patch, row)
                index = packing.output(outputs[0], batch).index(bundle, pixel, first_filter + member)
                return k.all_of(exists, has_filter(member)), index

            product.begin(thread)
            sampler.begin(table, image, Motion(w, *motion), bundle, thread)
            sampler.run(sampler.slabs * w.taps, work, samples, sample_at, fill, multiply, product.barrier)
            width = packing.output_width(self.patches.width, w.out_size[-1])
            product.store(staging, outputs[0], result, width, self.by_column)
