"""Hopper's `wgmma`: four warps multiply 64 rows straight from shared memory, while they go on with other work."""

from tvm import tirx
from tvm.target import Target

from ..runtime.workload import itemsize
from . import builder as k
from . import hopper
from .builder import Array, Expr
from .matmul import BlockProduct, Tile
from .registers import held
from .tensor_core import TILE_ROWS, WARP

_ROWS, _ROW_BYTES = 64, hopper.SWIZZLE_BYTES


def why_not_warpgroups(dtype: str, tensor_cores: bool, depth: int, target: Target) -> str | None:
    if not hopper.is_hopper(target):
        return "needs sm_90a"
    if not tensor_cores:
        return "would round float32 to TF32, which is not allowed"
    return None if depth * itemsize(dtype) == _ROW_BYTES else f"needs {_ROW_BYTES} bytes of channels at once"


class WarpgroupProduct(BlockProduct):
    """Its sums lie as those of warps with 16 rows each. Both tiles must start at multiples of 1024 bytes."""

    is_async = True

    def __init__(self, rows: int, columns: int, dtype: str) -> None:
        a, b = (Tile(length, _ROW_BYTES // itemsize(dtype), dtype, False, swizzled=True) for length in (rows, columns))
        super().__init__(a, b, (rows // TILE_ROWS, 1), tensor_cores=True)
        self.registers = self.sums_per_thread + 16

    @property
    def is_whole(self) -> bool:
        return self.a.length % _ROWS == 0 and self.b.length % 8 == 0

    def begin(self, thread: Expr) -> None:
        super().begin(thread)
        self._own_rows = held(thread // (4 * WARP) * _ROWS * self.a.pitch)
        hopper.pin(self._sums)

    def multiply(self, a: Array, a_at: Expr, b: Array, b_at: Expr, steps: range | None = None) -> None:
        """Only starts the product. `barrier` waits for it."""
        tiles = (a, a_at + self._own_rows), (b, b_at)
        starts = [k.let(hopper.describe(*tile, hopper.swizzled())) for tile in tiles]
        hopper.begin_products()
        for step in range(self.steps) if steps is None else steps:
            *a_start, b_start = (start + tirx.const(2 * step, "uint64") for start in starts)
            hopper.multiply_add_async(self.a.dtype, self.b.length, self._sums, 0, a_start, b_start)
        hopper.commit_products()

    def barrier(self) -> None:
        hopper.wait_for_products()
        hopper.pin(self._sums)
        hopper.fence_shared_memory()
        k.barrier()
