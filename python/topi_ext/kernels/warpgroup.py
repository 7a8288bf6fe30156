"""Hopper's `wgmma`: four warps multiply 64 rows straight from shared memory, while they go on with other work."""

from tvm import tirx
from tvm.target import Target
from tvm.tirx.script import builder as T

from ..runtime.target import capability
from ..runtime.workload import itemsize
from . import builder as k
from .builder import Array, Expr
from .matmul import BlockProduct, Tile
from .registers import held
from .tensor_core import TILE_ROWS, WARP

_ROWS, _ROW_BYTES = 64, 128
_SHAPES = {"float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16", "float32": "k8.f32.tf32.tf32"}
# The 128-byte swizzle, with 1024 bytes from each eight rows to the next.
_DESCRIPTOR = 1 << 62 | 64 << 32 | 1 << 16
_PIN = '__forceinline__ __device__ void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }'


def why_not_warpgroups(dtype: str, tensor_cores: bool, depth: int, target: Target) -> str | None:
    if capability(target) != 90 or not str(target.attrs["arch"]).endswith("a"):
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
        self._pin()

    def _pin(self) -> None:
        """Keeps the compiler from moving a use of the sums across this point."""
        for i in k.unrolled(self.sums_per_thread):
            k.helper("pin", _PIN, self._sums[i])

    def multiply(self, a: Array, a_at: Expr, b: Array, b_at: Expr, steps: range | None = None) -> None:
        """Only starts the product. `barrier` waits for it."""
        instruction = f"wgmma.mma_async.sync.aligned.m64n{self.b.length}{_SHAPES[self.a.dtype]}"
        flags = (True, 1, 1) if self.a.dtype == "float32" else (True, 1, 1, 0, 0)  # Add; no negation; no transposes.
        starts = [k.let(_describe(address)) for address in (a.at(a_at + self._own_rows), b.at(b_at))]
        sums = [self._sums[i] for i in range(self.sums_per_thread)]
        k.ptx("wgmma.fence.sync.aligned")
        for step in range(self.steps) if steps is None else steps:
            k.ptx(instruction, *sums, *(start + tirx.const(2 * step, "uint64") for start in starts), *flags)
        k.ptx("wgmma.commit_group.sync.aligned")

    def barrier(self) -> None:
        k.ptx("wgmma.wait_group.sync.aligned", 0)
        self._pin()
        k.ptx("fence.proxy.async.shared::cta")
        k.barrier()


def _describe(address: Expr) -> Expr:
    return k.cast(T.cuda.cvta_generic_to_shared(address) >> 4, "uint64") | tirx.const(_DESCRIPTOR, "uint64")
