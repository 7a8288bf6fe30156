"""Backward-weight with no columns in memory. A block owns some taps of a slab of channels, and walks over patches."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.matmul import BlockProduct, Tile
from ...kernels.pixel_rows import Chunk
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks, set_default
from ...kernels.tensor_core import WARP
from ...kernels.warpgroup import WarpgroupProduct
from .cuda_fused import filter_tiles
from .offsets import Offsets
from .packing import Packing, largest_divisor, stage
from .patches import Patches
from .samplers import WarpSampler, slab_lanes
from .scheduled import DeformTemplate
from .workload import DeformWorkload

_ONE_WAVE = 1 << 16  # As many splits of the pixels as fill the GPU once.


class FusedWeight(DeformTemplate):
    name = "deform_fused_weight.cuda"
    resizable = True
    warpgroups = False

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        cfg.define_knob("filters", filter_tiles(packing, 128, 64))
        cfg.define_knob("taps", [largest_divisor(workload.taps, most) for most in (5, 9)])
        cfg.define_knob("tap_warps", [2, 4, 1])  # They share a tap's pixels, and its filters.
        cfg.define_knob("pixels", [16, 32, 64])
        cfg.define_knob("in_flight", [4, 2, 1])  # Samples that a thread loads at once.
        cfg.define_knob("most_splits", [_ONE_WAVE, 16, 1])
        warps = max(2, cfg["filters"].val * slab_lanes(packing) * packing.vector // (64 * WARP))
        is_tight = packing.splits and cfg["filters"].val > 64  # The carry leaves two blocks few registers.
        wishes = [
            {"tap_warps": warps, "pixels": 16 * warps, "in_flight": 2 if is_tight else 4},
            {"in_flight": 2},
            {"in_flight": 1},
            {"tap_warps": 1, "pixels": 16, "filters": 64},
        ]
        set_default(self, cfg, workload, target, wishes)

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(cfg, workload, target, self.warpgroups)
        product, sampler = kernel.product, kernel.sampler
        require(product.is_whole and sampler.is_whole, "has too many warps for its tile")
        require(product.sums_per_thread <= 128, "has too large a tile a warp")
        return {
            **launch_features(target, math.prod(kernel.grid), product.threads, kernel.shared_bytes, kernel.registers),
            "tile_use": kernel.patches.use,
            "samplings": kernel.grid[-1],
            "results": product.sums_per_thread,
            "samples_per_step": sampler.rounds,
            "partial_bytes": kernel.packing.partial(kernel.grid[0]).nbytes,
        }

    def workspace_reductions(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target
    ) -> Iterator[dict[str, Any]]:
        return ({"most_splits": splits} for splits in (16, 1) if splits < cfg["most_splits"].val)

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = _Kernel(cfg, workload, target, self.warpgroups)
        return stage(workload, inputs, [*kernel.copies, kernel.packing.partial(kernel.grid[0])], kernel.emit)


class FusedWeightWarpgroups(FusedWeight):
    """With `wgmma`. A block is one warpgroup with one tap, whose slab of channels is the 64 rows of its product."""

    name = "deform_fused_weight_wgmma.cuda"
    warpgroups = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        packing.require_warpgroups(slab_lanes(packing) * packing.vector, target)
        require(workload.dtype != "float32", "transposes only 16-bit operands")
        require(packing.bundle_filters > 32, "has too few filters for its tile")
        cfg.define_knob("filters", filter_tiles(packing, 128, 64))
        cfg.define_knob("in_flight", [4, 2, 1])
        cfg.define_knob("most_splits", [_ONE_WAVE, 16, 1])
        set_default(self, cfg, workload, target, [{}, {"in_flight": 2}, {"in_flight": 1}])


class _Kernel:
    def __init__(self, cfg: ConfigEntity, w: DeformWorkload, target: Target, warpgroups: bool) -> None:
        self.w, self.packing, self.warpgroups = w, (packing := Packing(w, target)), warpgroups
        shape = [1, 4, 64] if warpgroups else [cfg[name].val for name in ("taps", "tap_warps", "pixels")]
        filters, (self.taps, tap_warps, pixels) = cfg["filters"].val, shape
        self.patches = Patches(w.batch, w.out_size, pixels)
        self.sampler = WarpSampler(packing, pixels // tap_warps, tap_warps * self.taps, cfg["in_flight"].val)
        columns = self.taps * self.sampler.slab
        if warpgroups:
            self.product: BlockProduct = WarpgroupProduct(columns, filters, w.dtype, (True, True))
            self.samples, self.grads = self.product.a, self.product.b
        else:
            self.grads, self.samples = (Tile(length, pixels, w.dtype, True) for length in (filters, columns))
            self.product = packing.block_product(self.grads, self.samples, (tap_warps, self.taps))
        self.shared = [(2 * self.grads.size, w.dtype), (2 * self.samples.size, w.dtype), *self.sampler.shared]
        self.shared_bytes = k.shared_bytes(*self.shared)
        self.registers = self.product.kernel_registers(self.product.sums_per_thread + self.sampler.registers + 28)
        self.resident = resident_blocks(target, self.product.threads, self.shared_bytes, self.registers)
        self.copies = [*packing.image.scratch(w.batch), *packing.grad.scratch(w.batch)]
        tiles = [packing.bundles, self.sampler.slabs, w.taps // self.taps, k.ceil_div(packing.bundle_filters, filters)]
        affordable = (packing.allowance - sum(spec.nbytes for spec in self.copies)) // packing.partial(1).nbytes
        splits = min(MULTIPROCESSORS * self.resident // math.prod(tiles), cfg["most_splits"].val)
        self.steps = k.ceil_div(self.patches.count, k.maximum(1, k.minimum(splits, affordable)))
        self.grid = [k.ceil_div(self.patches.count, self.steps), *tiles]

    def emit(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
        w, packing, product, sampler = self.w, self.packing, self.product, self.sampler
        (grad, data, *offset_and_mask), batch, partial = inputs, Chunk(0, w.batch), scratch["partial"]
        with k.side_by_side():
            grad_rows, image = packing.grad.pack(grad, scratch, batch), packing.image.pack(data, scratch, batch)
        with k.launch(math.prod(self.grid), product.threads, self.resident) as (block, thread):
            grads, samples, *table = k.shared(*self.shared)
            split, bundle, slab, tap_block, filter_block = k.unravel(block, self.grid)
            share, own_tap, _ = k.unravel(thread, [*product.warps, WARP])
            first_filter, first_pixel = filter_block * self.grads.length, share * sampler.pixels

            def work(step: Expr) -> tuple[Callable[[Expr], Expr], Expr, Expr]:
                patch = split * self.steps + step
                return (
                    lambda row: self.patches.pixel(patch, first_pixel + row)[1],
                    tap_block * self.taps + own_tap,
                    slab,
                )

            def fill(step: Expr, slot: Expr) -> None:
                def place(member: Expr, row: Expr) -> tuple[Expr, Expr]:
                    exists, pixel = self.patches.pixel(split * self.steps + step, row)
                    count = packing.filters.padded_run
                    exists = k.all_of(exists, k.any_of(count % self.grads.length == 0, first_filter + member < count))
                    return exists, packing.grad_matrix(grad_rows, batch).index(bundle, pixel, first_filter + member)

                self.grads.fill(grads, slot * self.grads.size, grad_rows.array, place, thread, product.threads)

            def multiply(slot: Expr) -> None:
                a, b = (samples, grads) if self.warpgroups else (grads, samples)
                product.multiply(a, slot * product.a.size, b, slot * product.b.size)

            def sample_at(slot: Expr, row: Expr, channel: Expr) -> Expr:
                return slot * self.samples.size + self.samples.index(
                    own_tap * sampler.slab + channel, first_pixel + row
                )

            def result(member: Expr, tile_column: Expr) -> tuple[Expr, Expr]:
                member, column = first_filter + member, slab * sampler.slab + tile_column - own_tap * sampler.slab
                at = [split, bundle, member, tap_block * self.taps + own_tap, column]
                lengths = [self.grid[0], packing.bundles, packing.bundle_filters, w.taps, packing.bundle_width]
                exists = k.all_of(member < packing.bundle_filters, column < packing.bundle_width)
                return exists, partial.offset(at, k.row_major(lengths))

            product.begin(thread)
            sampler.begin(table, image, Offsets(w, *offset_and_mask), bundle, thread, self.steps, work)
            sampler.run(samples, sample_at, fill, multiply, product.barrier)
            product.store_directly(partial, result, transposed=self.warpgroups)
        packing.finish_weights(partial, self.grid[0], outputs[0])
