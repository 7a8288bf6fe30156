"""Forward, with samples going through shared memory straight to the tensor cores. A block owns a patch of pixels."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.matmul import Tile
from ...kernels.pixel_rows import Chunk
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks, set_default
from ...kernels.tensor_core import WARP
from ...runtime.workload import CHANNELS_FIRST
from ..outlet import Outlet
from .offsets import Offsets
from .packing import Packing, stage
from .patches import Patches
from .samplers import WarpSampler
from .scheduled import DeformTemplate
from .weights import by_filter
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

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        cfg.define_knob("pixels", [128, 64, 32])
        cfg.define_knob("filters", filter_tiles(packing, 128, 64))
        cfg.define_knob("warps", [8, 4, 16])
        cfg.define_knob("in_flight", [2, 1])  # Samples that a thread loads at once.
        many = has_many_patches(packing, cfg)
        wishes = [
            {"pixels": 128 if many else 64, "warps": 8 if many else 4},
            {"in_flight": 1},
            {"pixels": 64, "warps": 4},
        ]
        set_default(self, cfg, workload, target, wishes)

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        kernel = self.kernel(cfg, workload, target)
        product, sampler = kernel.product, kernel.sampler
        require(product.is_whole and sampler.is_whole, "has too many warps for its tile")
        require(sampler.in_flight == cfg["in_flight"].val, "has fewer samples than it would load at once")
        require(32 <= product.sums_per_thread <= 64 or product.b.length < 64, "has too small or large a tile a warp")
        return {
            **launch_features(target, math.prod(kernel.grid), product.threads, kernel.shared_bytes, kernel.registers),
            "tile_use": kernel.patches.use,
            "samples_per_step": sampler.rounds,
            "samplings": kernel.grid[2],
            "results": product.sums_per_thread,
        }

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = self.kernel(cfg, workload, target)
        scratch = [*kernel.packing.image.scratch(workload.batch), *kernel.weights.scratch]
        return stage(workload, inputs, scratch, kernel.emit)

    def kernel(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> "FusedKernel":
        return FusedKernel(cfg, workload, target)


def has_many_patches(packing: Packing, cfg: ConfigEntity) -> bool:
    tiles = packing.bundles * k.ceil_div(packing.bundle_filters, cfg["filters"].val)
    return packing.w.batch * packing.pixels * tiles >= 192 * MULTIPROCESSORS


class Place(NamedTuple):
    """A block's, in the grid."""

    bundle: Expr
    patch: Expr
    filter_block: Expr


class FusedKernel:
    waits_for_copies = False  # Itself, and so it can start beside the kernels that copy the image and the weights.
    own_registers = 0  # Beside those of the product and the sampler.

    def __init__(self, cfg: ConfigEntity, w: DeformWorkload, target: Target) -> None:
        self.w, self.packing, self.by_column = w, Packing(w, target), w.result_layout == CHANNELS_FIRST
        self.patches = Patches(w.batch, w.out_size, cfg["pixels"].val)
        self._arrange(cfg)
        product, self.steps = self.product, self.sampler.slabs * w.taps
        self.grid = [
            self.packing.bundles,
            self.patches.count,
            k.ceil_div(self.packing.bundle_filters, product.b.length),
        ]
        self.shared = [*self.stages, *self.sampler.shared]
        self.staging = product.staging(self.packing.out_dtype, self.by_column) if self.is_staged else self.stages[0]
        self.shared_bytes = max(k.shared_bytes(*self.shared), k.shared_bytes(self.staging))
        plain = product.sums_per_thread + self.sampler.registers + self.own_registers + 28
        self.registers = product.kernel_registers(plain)
        self.resident = resident_blocks(target, product.threads, self.shared_bytes, self.registers)

    def _arrange(self, cfg: ConfigEntity) -> None:
        """Chooses how a block samples and multiplies."""
        pixels, filters, warps = (cfg[name].val for name in ("pixels", "filters", "warps"))
        self.sampler = WarpSampler(self.packing, pixels // warps, warps, cfg["in_flight"].val)
        a, b = (Tile(length, self.sampler.slab, self.w.dtype, False) for length in (pixels, filters))
        across = max(1, min(warps * WARP // pixels, filters // 16))
        self.product = self.packing.block_product(a, b, (warps // across, across))
        self.stages = [(2 * tile.size, self.w.dtype) for tile in (a, b)]
        self.weights, self.is_staged = by_filter(self.packing), True

    def _slab_and_tap(self, step: Expr) -> list[Expr]:
        """A slab's taps come together, as they read the same cache lines."""
        return k.unravel(step, [self.sampler.slabs, self.w.taps])

    def _filter(self, place: Place, member: Expr) -> tuple[Expr, Expr]:
        """Whether the bundle has this filter of a block, and its number there."""
        count, length = self.packing.bundle_filters, self.product.b.length
        number = place.filter_block * length + member
        return k.any_of(count % length == 0, number < count), number

    def emit(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
        w, packing, product, outlet = self.w, self.packing, self.product, Outlet.of(self.w.epilogue, outputs)
        (data, kernel, *offset_and_mask), batch = inputs, Chunk(0, w.batch)
        with contextlib.ExitStack() as stack:
            stack.enter_context(k.side_by_side())
            weights, image = self.weights.pack(kernel, scratch), packing.image.pack(data, scratch, batch)
            if not self.waits_for_copies:
                stack.close()
            block, thread = stack.enter_context(k.launch(math.prod(self.grid), product.threads, self.resident))
            *arrays, staging = k.shared(*self.shared, reused_as=self.staging)
            stages, table = arrays[: len(self.stages)], arrays[len(self.stages) :]
            place, first_pixel = Place(*k.unravel(block, self.grid)), k.let(thread // WARP * self.sampler.pixels)

            def work(step: Expr) -> tuple[Callable[[Expr], Expr], Expr, Expr]:
                slab, tap = self._slab_and_tap(step)
                return lambda row: self.patches.pixel(place.patch, first_pixel + row)[1], tap, slab

            def result(row: Expr, member: Expr) -> tuple[Expr, Expr]:
                (has_pixel, pixel), (has_filter, number) = (
                    self.patches.pixel(place.patch, row),
                    self._filter(place, member),
                )
                index = packing.output(outlet.result, batch).index(place.bundle, pixel, number)
                return k.all_of(has_pixel, has_filter), index

            def finished(row: Expr, member: Expr, value: Expr) -> Expr:
                exists, index = result(row, member)
                channel = place.bundle * packing.bundle_filters + self._filter(place, member)[1]
                return outlet.finished(value, exists, channel, index)

            product.begin(thread)
            self.sampler.begin(table, image, Offsets(w, *offset_and_mask), place.bundle, thread, self.steps, work)
            self._sum(stages, weights, place, thread)
            if outlet.steps:
                product.apply(finished)
            width = packing.output_width(self.patches.width, w.out_size[-1])
            if self.is_staged:
                product.store(staging, outlet.result, result, width, self.by_column)
            elif self.by_column or width == 1:
                product.store_directly(outlet.result, lambda member, row: result(row, member), transposed=True)
            else:
                product.store_directly(outlet.result, result, transposed=False)

    def _sum(self, stages: Sequence[Array], weights: Array, place: Place, thread: Expr) -> None:
        (samples, filters), packing, product, sampler = stages, self.packing, self.product, self.sampler
        first_pixel = k.let(thread // WARP * sampler.pixels)

        def fill(step: Expr, slot: Expr) -> None:
            slab, tap = self._slab_and_tap(step)

            def source(member: Expr, deep: Expr) -> tuple[Expr, Expr]:
                column, (has_filter, number) = slab * sampler.slab + deep, self._filter(place, member)
                exists = k.any_of(packing.bundle_width % sampler.slab == 0, column < packing.bundle_width)
                at = [place.bundle * packing.bundle_filters + number, tap, column]
                return k.all_of(exists, has_filter), weights.offset(at, [packing.depth, packing.bundle_width, 1])

            product.b.fill(filters, slot * product.b.size, weights, source, thread, product.threads)

        def multiply(slot: Expr) -> None:
            product.multiply(samples, slot * product.a.size, filters, slot * product.b.size)

        def sample_at(slot: Expr, row: Expr, channel: Expr) -> Expr:
            return slot * product.a.size + product.a.index(first_pixel + row, channel)

        sampler.run(samples, sample_at, fill, multiply, product.barrier)
