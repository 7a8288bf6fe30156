"""What the region templates share: the pixels that each tap joins, and a plain matrix product over channels.

With a wide dilation on a small image, many of a convolution's products are with the padding. These templates skip them.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, InstantiationError, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.float32_products import SplitProduct, warpgroup_product
from ...kernels.hopper import SWIZZLE_BYTES, is_hopper
from ...kernels.images import Image
from ...kernels.matmul import BlockProduct, Tile
from ...kernels.memory import VECTOR_BYTES, ConstantTable
from ...kernels.pixel_rows import in_other_layout
from ...kernels.resources import launch_features, resident_blocks
from ...kernels.tensor_core import why_not_tensor_cores
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, INT32_ELEMENTS, itemsize
from .geometry import Axis, Gather

_LEAST_CHANNELS = 64
_MOST_TAPS = 27
# The other templates stage a pixel once for all its taps, so they lose only where this little is left to multiply.
_MOST_LEFT = 0.8
_WARPS = {(128, 256): (2, 4), (128, 128): (2, 2), (64, 128): (2, 2)}  # For each tile.


@functools.lru_cache(4096)
def readers(axis: Axis, tap: int) -> range:
    """The result pixels that this tap joins to a source pixel."""
    offset = axis.reads(0, tap)[1]
    first = min(axis.length, max(0, k.ceil_div(-offset, axis.spread)))
    return range(first, max(first, min(axis.length, k.ceil_div(axis.source_length - offset, axis.spread))))


def stretches(axis: Axis) -> list[tuple[range, range]]:
    """Cuts the result's axis wherever a tap starts or stops reading. Gives each part's pixels and its taps."""
    reached = [readers(axis, tap) for tap in range(axis.taps)]
    cuts = sorted({0, axis.length, *(end for pixels in reached if pixels for end in (pixels.start, pixels.stop))})
    found = []
    for start, stop in itertools.pairwise(cuts):
        taps = [tap for tap, pixels in enumerate(reached) if start in pixels]
        found.append((range(start, stop), range(taps[0], taps[-1] + 1) if taps else range(0)))
    return found


def share_left(gather: Gather) -> float:
    """Of all products, that of those which are not with the padding."""
    return math.prod(
        sum(len(readers(axis, tap)) for tap in range(axis.taps)) / (axis.taps * axis.length) for axis in gather.axes
    )


def define_knobs(cfg: ConfigEntity, gather: Gather, target: Target) -> None:
    w = gather.workload
    require(gather.groups == 1 and gather.taps <= _MOST_TAPS, f"takes one group, and up to {_MOST_TAPS} taps")
    require(all(axis.phases == 1 for axis in gather.axes), "has no strided backward-data form")
    require(share_left(gather) <= _MOST_LEFT, "gains only where a fifth of the products are with the padding")
    if reason := why_not_tensor_cores(gather.dtype, True, target):
        raise InstantiationError(reason)
    widths = gather.source_width, gather.result_width
    is_wide = min(widths) >= _LEAST_CHANNELS and math.gcd(*widths) * itemsize(gather.dtype) % VECTOR_BYTES == 0
    require(is_wide, f"takes {_LEAST_CHANNELS} channels or more, in multiples of {VECTOR_BYTES} bytes")
    require(max(spec.size for spec in (*w.inputs, *w.outputs)) < INT32_ELEMENTS, "takes under 2^30 elements")
    cfg.define_knob("rows", [128, 64])
    cfg.define_knob("columns", [128, 256])
    cfg.define_knob("slots", [3, 4, 6])


class Product:
    """A block's product as the knobs describe it, with `table` words of shared memory beside its tiles."""

    def __init__(
        self, cfg: ConfigEntity, target: Target, gather: Gather, depth_first: Sequence[bool], table: int
    ) -> None:
        tile, self.slots, self._target = (cfg["rows"].val, cfg["columns"].val), cfg["slots"].val, target
        require(tile in _WARPS, "has no such tile")
        self.block: BlockProduct
        dtype, splits = gather.dtype, gather.workload.splits
        if is_hopper(target) and not (gather.workload.tf32 and any(depth_first)):
            self.block = warpgroup_product(tile[0], tile[1], dtype, splits, depth_first)
        else:
            depth = SWIZZLE_BYTES // itemsize(dtype)
            a, b = (Tile(length, depth, dtype, first) for length, first in zip(tile, depth_first))
            self.block = (SplitProduct if splits else BlockProduct)(a, b, _WARPS[tile])
        self.shared = [(self.slots * one.size, dtype) for one in (self.block.a, self.block.b)]
        self.shared += [*self.block.own_stages, (table, "int32")]
        self._needs = (
            self.block.threads,
            k.shared_bytes(*self.shared),
            self.block.kernel_registers(self.block.registers + 40),
        )
        self.resident = resident_blocks(target, *self._needs)

    def features(self, blocks: int) -> dict[str, float]:
        return {**launch_features(self._target, blocks, *self._needs), "results": self.block.sums_per_thread}


def read_row(table: ConstantTable, row: Expr, length: int) -> list[Expr]:
    """Of a table whose rows are `length` integers, a multiple of 4."""
    found = k.local("row", length, "int32")
    table.read(found, 0, k.held(row * length), length)
    return [found[i] for i in range(length)]


def place_in(number: Expr, starts: Sequence[Expr], lengths: Sequence[Expr]) -> list[Expr]:
    """Where a region's points are numbered through the batch: one's image, and its place along each axis."""
    rest, place = k.held(number), list[Expr]()
    for start, length in zip(reversed(starts), reversed(lengths)):
        quotient = k.held(k.cast(k.cast(rest, "uint32") // k.cast(length, "uint32"), "int32"))
        rest, place = quotient, [k.held(start + rest - quotient * length), *place]
    return [rest, *place]


def pixel_index(image: Image, array: Array, place: Sequence[Expr]) -> Expr:
    """Where the first channel of a pixel lies."""
    return array.offset([place[0], 0, *place[1:]], image.strides)


def as_rows(image: Image, tensor: te.Tensor, name: str) -> te.Tensor:
    return tensor if image.layout == CHANNELS_LAST else in_other_layout(tensor, CHANNELS_FIRST, f"{name}_rows")
