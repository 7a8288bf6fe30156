"""How the hand-written kernels lay out channels, weights and pixels, and what scratch memory they may take."""

import math
from collections.abc import Callable, Sequence

from tvm import te
from tvm.target import Target

from ...autotvm.space import require
from ...kernels import builder as k
from ...kernels.batched_matmul import Matrix
from ...kernels.builder import Array, Expr
from ...kernels.float32_products import SplitProduct, warpgroup_product
from ...kernels.matmul import BlockProduct, Tile
from ...kernels.memory import VECTOR_BYTES, vector_width
from ...kernels.pixel_rows import Channels, Chunk, Repacker, Rows
from ...kernels.reduce import sum_parts
from ...kernels.tensor_core import round_to_tf32
from ...kernels.warpgroup import WarpgroupProduct, why_not_warpgroups
from ...runtime.lengths import Length, typical
from ...runtime.target import capability
from ...runtime.workload import CHANNELS_LAST, INT32_LIMIT, TensorSpec, itemsize
from ..operator import BACKWARD_DATA, FORWARD
from .compute import weight_at
from .workload import DeformWorkload

LINE_VECTORS = 8  # In a cache line.
_BUNDLE_FILTERS = 128


class Packing:
    """Channels are padded so that a 16-byte vector lies in one offset group and one bundle.

    A bundle is a few weight groups, which a product takes as one with a block-diagonal matrix.
    """

    def __init__(self, w: DeformWorkload, target: Target, vector: int | None = None) -> None:
        """Given a `vector` of some other length, all the groups make one bundle."""
        require(capability(target) >= 80, "needs compute capability 8.0")
        require("float64" not in (w.dtype, w.out_dtype), "has no float64 form")
        require(w.batch != 0, "needs an image")
        self.w, self.vector = w, vector or VECTOR_BYTES // itemsize(w.dtype)
        self.splits = w.splits
        self.volume, self.pixels = math.prod(w.size), math.prod(w.out_size)
        most = min(LINE_VECTORS * self.vector // w.in_channels, _BUNDLE_FILTERS // w.out_channels)
        self.members = w.groups if vector else largest_divisor(w.groups, most)
        self.bundles = w.groups // self.members
        run = math.gcd(self.members * w.in_channels, w.channels // w.offset_groups)
        self.channels = Channels(w.channels, run, k.round_up(run, self.vector))
        self.bundle_width = self.channels.width // self.bundles
        self.group_width = self.channels.width // w.offset_groups
        self.shared_width = math.gcd(self.bundle_width, self.group_width)  # In one bundle and one offset group.
        self.bundle_filters = self.members * w.out_channels
        self.filters = Channels(w.filters, self.bundle_filters, k.round_up(self.bundle_filters, self.vector))
        self.depth = w.taps * self.bundle_width  # Columns of one bundle: [tap, channel].
        self.image = Repacker("image_rows", w.layout, self.volume, self.channels, w.dtype)
        self.grad = Repacker("grad_rows", w.layout, self.pixels, self.filters, w.dtype)
        self.out_dtype = w.out_dtype or w.dtype
        self.is_plain = self.members == 1 and not self.channels.is_padded
        longest = w.batch * k.maximum(self.volume * self.channels.width, self.pixels * self.filters.width)
        require(typical(longest) // self.vector <= INT32_LIMIT // 2, "has too many vectors to count in 32 bits")

    def require_warpgroups(self, depth: int, target: Target) -> None:
        reason = why_not_warpgroups(self.w.dtype, depth, target)
        require(reason is None, str(reason))

    def block_product(self, a: Tile, b: Tile, warps: Sequence[int], depth: Expr = None) -> BlockProduct:
        """`depth` is the most terms of a sum, if that is known."""
        return SplitProduct(a, b, warps, depth) if self.splits else BlockProduct(a, b, warps)

    def warpgroup_product(
        self, rows: int, columns: int, depth_first: Sequence[bool] = (False, False), depth: Expr = None
    ) -> WarpgroupProduct:
        return warpgroup_product(rows, columns, self.w.dtype, self.splits, depth_first, depth)

    def operand(self, value: Expr) -> Expr:
        """A float32 value on its way to the tensor cores."""
        return round_to_tf32(value) if self.w.tf32 else value

    def weight_index(self, kernel: Array, out_channel: Expr, tap: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Whether an element of a bundle's matrix is a weight, and its index in the kernel or its gradient."""
        w, (exists, channel) = self.w, self.channels.unpacked(column)
        own = self.members == 1 or k.equal(channel // w.in_channels, out_channel // w.out_channels % self.members)
        at = weight_at(w, out_channel, channel % w.in_channels, tap)
        return k.all_of(exists, own), kernel.offset(at, k.row_major(w._specs()[1].shape))

    def output(self, out: Array, chunk: Chunk) -> Matrix:
        """The forward pass's result, as (pixel of the chunk, filter) for each bundle."""
        w = self.w

        def index(bundle: Expr, pixel: Expr, member: Expr) -> Expr:
            channel = bundle * self.bundle_filters + member
            if w.result_layout == CHANNELS_LAST:
                return out.offset([chunk.first * self.pixels + pixel, channel], [w.filters, 1])
            n, flat = k.unravel(pixel, [chunk.count, self.pixels])
            return out.offset([chunk.first + n, channel, flat], k.row_major([w.batch, w.filters, self.pixels]))

        return Matrix(out, (chunk.count * self.pixels, self.bundle_filters), index)

    def output_width(self, *pixel_runs: Expr) -> int:
        """The longest vectors in which it can be written, by a kernel whose pixels are neighbours in such runs."""
        multiples = [self.bundle_filters] if self.w.result_layout == CHANNELS_LAST else [self.pixels, *pixel_runs]
        return vector_width(self.out_dtype, *multiples)

    def grad_matrix(self, rows: Rows, chunk: Chunk) -> Matrix:
        """The output's gradient, as (pixel of the chunk, filter) for each bundle."""
        run = self.filters.padded_run
        shape = (chunk.count * self.pixels, run)
        return Matrix(rows.array, shape, lambda bundle, pixel, member: rows.index(pixel, bundle * run + member))

    def column_row(self, pixel: Expr, tap: Expr) -> Expr:
        """Where a sample's columns start. They lie as [pixel, bundle, tap, channel of the bundle]."""
        return pixel * (self.bundles * self.depth) + tap * self.bundle_width

    def column_step(self, column: Expr) -> Expr:
        """How far from there a packed channel lies."""
        return k.dot(k.unravel(column, [self.bundles, self.bundle_width]), [self.depth, 1])

    def partial(self, parts: Expr) -> TensorSpec:
        """Parts of the weights' gradient, as [filter, tap, channel of the bundle]."""
        return TensorSpec("partial", (parts, self.w.filters, self.depth), "float32")

    def finish_weights(self, partial: Array, parts: Expr, out: Array) -> None:
        w = self.w

        def place(index: Expr) -> tuple[Expr, Expr]:
            return self.weight_index(out, *k.unravel(index, [w.filters, w.taps, self.bundle_width]))

        sum_parts(partial, parts, out, place, w.filters * self.depth)

    @property
    def allowance(self) -> Expr:
        """Scratch that keeps a pass's peak memory under that of a plain columns algorithm, such as torchvision's.

        That holds the whole batch's columns, copies of the output or its gradient, and copies in its own layout.
        """
        w = self.w
        data, kernel, grad = (spec.nbytes for spec in w._specs())
        columns = w.batch * self.pixels * w.taps * w.channels * itemsize(w.dtype)
        held = {FORWARD: 2 * grad, BACKWARD_DATA: grad - kernel}.get(w.direction, grad + data)
        return k.minimum(k.maximum(columns + held + (data + kernel) * int(w.layout == CHANNELS_LAST), 8 << 20), 1 << 30)

    def affords(self, images: int, scratch: Sequence[TensorSpec]) -> bool:
        """Whether a chunk of so many images may take this scratch. One image always may."""
        return images == 1 or sum(spec.nbytes for spec in scratch) <= self.allowance

    def chunk_choices(
        self, scratch: Callable[[int], Sequence[TensorSpec]], fixed: Sequence[TensorSpec] = ()
    ) -> list[int]:
        """Images in a chunk, largest first, from the most whose scratch the allowance holds beside the `fixed`."""
        batch = self.w.batch
        sizes = sorted({k.ceil_div(batch, parts) for parts in (3, *(1 << n for n in range(32)))}, reverse=True)
        require(max(spec.size for spec in scratch(1)) <= INT32_LIMIT // 2, "has too many columns in one image")
        return [size for size in sizes if self.affords(size, [*scratch(size), *fixed])]


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(1, min(limit, number)) + 1) if number % divisor == 0)


def stage(
    w: DeformWorkload,
    inputs: Sequence[te.Tensor],
    scratch: Sequence[TensorSpec],
    body: Callable[..., None],
    images: Expr = None,
) -> list[te.Tensor]:
    """The workload's outputs, from body(inputs, outputs, scratch by name), which may go by `chunks` of `images`.

    An epilogue's operands come before the outputs, and not among the inputs, as `Outlet.of` takes them.
    """
    count, own = len(w.outputs), len(w.plain.inputs)

    def emit(*arrays: Array) -> None:
        end = len(inputs) + count
        body(arrays[:own], arrays[own:end], {spec.name: array for spec, array in zip(scratch, arrays[end:])})

    turns = k.ceil_div(w.batch, images) if isinstance(images, Length) else None
    return k.extern(w.op, inputs, [*w.outputs, *scratch], emit, turns)[:count]
