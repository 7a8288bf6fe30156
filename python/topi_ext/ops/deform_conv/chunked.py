"""What the templates that keep columns in memory share: chunks of the batch, and the knobs of their product."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.batched_matmul import Matmul, Matrix
from ...kernels.builder import Array, Expr
from ...kernels.matmul import Tile
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks
from ...runtime.lengths import Length, typical
from ...runtime.workload import TensorSpec
from .packing import LINE_VECTORS, Packing
from .scheduled import DeformTemplate
from .workload import DeformWorkload

# A block's rows and columns, then its warps along each. Warpgroups have their own arrangement.
_TILES = [
    (128, 128, 2, 4),
    (128, 128, 2, 2),
    (128, 144, 4, 3),
    (128, 144, 4, 1),
    (128, 96, 4, 1),
    (128, 64, 2, 2),
    (64, 128, 2, 2),
    (64, 128, 2, 4),
    (64, 64, 2, 2),
    (128, 16, 4, 1),
    (16, 128, 1, 4),
]
_WARPGROUP_TILES = [(128, 128), (64, 128), (128, 64), (64, 64), (128, 256), (128, 192), (64, 192)]


class ChunkedTemplate(DeformTemplate):
    """Its knob `chunk` is the number of images whose columns exist at once."""

    resizable = True

    def workspace_reductions(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target
    ) -> Iterator[dict[str, Any]]:
        declared = ConfigEntity()
        self.define_knobs(declared, workload, target)
        splits = {"splits": 1} if "splits" in declared.knobs else {}
        return ({"chunk": size, **splits} for size in declared.knobs["chunk"] if size <= cfg["chunk"].val)


def chunk_size(
    cfg: ConfigEntity,
    packing: Packing,
    scratch: Callable[[int], Sequence[TensorSpec]],
    fixed: Sequence[TensorSpec] = (),
) -> Expr:
    """A run-time batch is cut into as many chunks as the typical one, or more if the allowance asks for it."""
    batch = packing.w.batch
    if not isinstance(batch, Length):
        return cfg["chunk"].val
    room = k.maximum(packing.allowance - sum(spec.nbytes for spec in fixed), 0)
    affordable = k.maximum(room // sum(spec.nbytes for spec in scratch(1)), 1)
    parts = k.maximum(k.ceil_div(batch, affordable), k.ceil_div(batch.typical, cfg["chunk"].val))
    return k.ceil_div(batch, parts)


def columns_spec(packing: Packing, images: Expr) -> TensorSpec:
    return TensorSpec("columns", (images * packing.pixels, packing.bundles, packing.depth), packing.w.dtype)


def columns_matrix(packing: Packing, columns: Array, images: Expr) -> Matrix:
    """As (pixel, column) for each bundle."""
    shape = (images * packing.pixels, packing.depth)
    return Matrix(columns, shape, lambda bundle, pixel, column: (pixel * packing.bundles + bundle) * shape[1] + column)


def weights_matrix(packing: Packing, weights: Array, by_column: bool = False) -> Matrix:
    """As (filter, column) for each bundle, and for each further set of weights in the array.

    `by_column` says that they come from `weights.by_column`.
    """
    shape = (packing.depth, packing.filters.padded_run) if by_column else (packing.bundle_filters, packing.depth)
    stored = Matrix(weights, shape, lambda *at: weights.offset(at, [math.prod(shape), shape[1], 1]))
    return stored.transposed if by_column else stored


def takes_warpgroups(cfg: ConfigEntity) -> bool:
    return len(cfg["tile"].val) == 2


def define_product(
    cfg: ConfigEntity,
    packing: Packing,
    shape: Sequence[int],
    splits: int = 1,
    warpgroups: Sequence[bool] = (False,),
    transposes: bool = False,
) -> None:
    """Declares the knobs of a product of (rows, columns, depth) for each bundle.

    `warpgroups` lists the kinds of tile to choose from, the preferred one first. `transposes` says that warpgroups
    would have to transpose float32 operands, in shared memory of their own.
    """
    rows, columns, depth = shape

    slabs = k.ceil_div(depth, splits * LINE_VECTORS * packing.vector)

    def cost(tile: Sequence[int]) -> float:
        """The multiply-adds and the loads of the busiest multiprocessor."""
        height, width = tile[:2]
        blocks = packing.bundles * splits * k.ceil_div(rows, height) * k.ceil_div(columns, width)
        work = k.ceil_div(blocks, MULTIPROCESSORS) * (height * width + 64 * (height + width))
        # A short product hides its first loads and its stores only behind other blocks, so several must fit.
        widest = 96 if slabs <= 4 else 128 if slabs <= 16 else 256
        return work * (1.4 if height * width > 128 * widest else 1)

    large = _WARPGROUP_TILES + [(128, 144)] * transposes
    if packing.splits or transposes:  # They take more registers and shared memory.
        large = [tile for tile in large if tile[1] <= 192]
    kinds = [sorted(large, key=cost) if kind else sorted(_TILES, key=cost)[:5] for kind in warpgroups]
    kinds = [ranked for ranked in kinds if cost(ranked[0]) <= 2 * cost(kinds[-1][0])]
    cfg.define_knob("tile", [tile for ranked in kinds for tile in ranked if cost(tile) <= 1.5 * cost(ranked[0])])
    cfg.define_knob(
        "slots", ([3, 4, 6, 8] if transposes else [4, 3, 6, 8]) if slabs > 16 else [3, 2] if slabs > 4 else [2]
    )


class Product:
    """The product that those knobs describe. `depth_first` says how each operand lies in memory."""

    def __init__(
        self,
        cfg: ConfigEntity,
        packing: Packing,
        target: Target,
        shape: Sequence[Expr],
        depth_first: Sequence[bool],
        out_dtype: str,
        by_column: bool = False,
        splits: int = 1,
    ) -> None:
        height, width, *warps = cfg["tile"].val
        if not takes_warpgroups(cfg):
            slab = min(LINE_VECTORS * packing.vector, k.round_up(typical(shape[2]), 2 * packing.vector))
            a, b = (Tile(length, slab, packing.w.dtype, first) for length, first in zip((height, width), depth_first))
            block = packing.block_product(a, b, warps, shape[2])
        else:
            block = packing.warpgroup_product(height, width, depth_first, shape[2])
        self.target = target
        self.matmul = Matmul(block, packing.bundles, shape, cfg["slots"].val, out_dtype, by_column, splits)
        self._needs = (block.threads, self.matmul.shared_bytes, self.matmul.registers)
        self.resident = resident_blocks(target, *self._needs)

    def features(self) -> dict[str, float]:
        matmul = self.matmul
        require(matmul.product.is_whole, "has too many warps for its tile")
        return {
            **launch_features(self.target, math.prod(matmul.grid), *self._needs),
            "tile_use": matmul.use,
            "results": matmul.product.sums_per_thread,
            "turns": matmul.turns,
        }
