"""Hopper's `wgmma`: four warps multiply 64 rows straight from shared memory, while they go on with other work."""

from collections.abc import Iterable, Sequence

from tvm import tirx
from tvm.target import Target

from ..runtime.workload import itemsize
from . import builder as k
from . import hopper
from .builder import Array, Expr
from .matmul import BlockProduct, Tile
from .memory import move
from .registers import held
from .tensor_core import TILE_ROWS, WARP

_ROWS, _ROW_BYTES = 64, hopper.SWIZZLE_BYTES


def why_not_warpgroups(dtype: str, depth: int, target: Target) -> str | None:
    if not hopper.is_hopper(target):
        return "needs sm_90a"
    return None if depth * itemsize(dtype) == _ROW_BYTES else f"needs {_ROW_BYTES} bytes of channels at once"


class WarpgroupProduct(BlockProduct):
    """Its sums lie as those of warps with 16 rows each. Both tiles must start at multiples of 1024 bytes."""

    is_async = True

    def __init__(self, rows: int, columns: int, dtype: str, depth_first: Sequence[bool] = (False, False)) -> None:
        """Only 16-bit tiles, in whole rows of 128 bytes, can be `depth_first`."""
        depth = _ROW_BYTES // itemsize(dtype)
        a, b = (Tile(length, depth, dtype, first, swizzled=True) for length, first in zip((rows, columns), depth_first))
        super().__init__(a, b, (rows // TILE_ROWS, 1))
        self.registers = self.sums_per_thread + 16

    @property
    def is_whole(self) -> bool:
        return self.a.length % _ROWS == 0 and self.b.length % 8 == 0

    def begin(self, thread: Expr) -> None:
        super().begin(thread)
        self._own_rows = held(thread // (4 * WARP) * _ROWS * self.a.depth)
        hopper.pin(self._sums)

    def multiply(self, a: Array, a_at: Expr, b: Array, b_at: Expr, steps: range | None = None) -> None:
        """Only starts the product. `barrier` waits for it."""
        transposed = self.a.depth_first, self.b.depth_first
        layouts = [hopper.swizzled(self.a.depth * _ROW_BYTES) if one else hopper.swizzled() for one in transposed]
        starts = [k.let(hopper.describe(*tile)) for tile in zip((a, b), (a_at + self._own_rows, b_at), layouts)]
        strides = [_ROW_BYTES if one else 2 for one in transposed]  # A step is 16 rows on, or 32 bytes along them.
        hopper.begin_products()
        for step in range(self.steps) if steps is None else steps:
            *a_start, b_start = (start + tirx.const(by * step, "uint64") for start, by in zip(starts, strides))
            hopper.multiply_add_async(self.a.dtype, self.b.length, self._sums, 0, a_start, b_start, *transposed[::-1])
        hopper.commit_products()

    def multiply_fragments(self, a: Array, b: Array, b_at: Expr) -> None:
        """The same with four registers of `a` for each step, which are in use until `wait`."""
        self._start_fragments(self.a.dtype, a, b, b_at)
        hopper.commit_products()

    def _start_fragments(self, dtype: str, a: Array, b: Array, b_at: Expr) -> None:
        start = k.let(hopper.describe(b, b_at, hopper.swizzled()))
        hopper.pin(a)
        hopper.begin_products()
        for step in range(self.steps):
            registers, b_start = [a[4 * step + i] for i in range(4)], start + tirx.const(2 * step, "uint64")
            hopper.multiply_add_async(dtype, self.b.length, self._sums, 0, registers, b_start)

    def wait(self, *operands: Array) -> None:
        hopper.wait_for_products(self._sums, *operands)

    def _pairs(self, dtype: str) -> Iterable[tuple[Expr, Expr, Array]]:
        """Rounded two at a time. Where sums are rounded one by one, ptxas makes each `wgmma` wait for the last."""
        for row, column, pair in super()._pairs(dtype):
            if itemsize(dtype) == 2:
                word = k.local("word", 1, "uint32")
                move(word, 0, pair, 0, 1)
                hopper.pin(word)
                move(pair, 0, word, 0, 2)
            yield row, column, pair

    def barrier(self) -> None:
        self.wait()
        hopper.fence_shared_memory()
        k.barrier()
