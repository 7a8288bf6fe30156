"""`mma.sync` on 16 x 8 tiles with float32 sums. float32 operands are taken as TF32.

A warp's lane is 4 x row + pair. It holds sums (row, 2 pair), (row, 2 pair + 1), and the same for row + 8.
"""

from tvm import tirx
from tvm.target import Target

from ..runtime.target import capability
from .builder import Array, Expr, ptx

WARP = 32
TILE_ROWS, TILE_COLUMNS = 16, 8
_INSTRUCTIONS = {
    "float16": "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
    "bfloat16": "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",
    "float32": "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
}


def why_not_tensor_cores(dtype: str, allow_tf32: bool, target: Target) -> str | None:
    if capability(target) < 80:
        return "needs compute capability 8.0"
    if dtype not in _INSTRUCTIONS:
        return f"has no {dtype} form"
    if dtype == "float32" and not allow_tf32:
        return "would round float32 to TF32, which is not allowed"
    return None


def round_to_tf32(value: Expr) -> Expr:
    """Adds half of TF32's last place, since the instruction itself only drops the bits below."""
    nudged = tirx.reinterpret("float32", tirx.reinterpret("uint32", value) + tirx.const(1 << 12, "uint32"))
    return tirx.Select(tirx.isnan(value), value, nudged)


def multiply_add(dtype: str, sums: Array, at: Expr, a: Array, a_at: Expr, b: Array, b_at: Expr) -> None:
    """Four sums += four registers of A x two registers of B."""
    tile = [sums[at + i] for i in range(4)]
    ptx(_INSTRUCTIONS[dtype], *tile, *(a[a_at + i] for i in range(4)), b[b_at], b[b_at + 1], *tile)


def load_matrices(to: Array, at: Expr, count: int, row_address: Expr, transpose: bool = False) -> None:
    """Loads `count` matrices of 8 rows of 16 bytes. Lane i gives the address of row i % 8 of matrix i // 8."""
    instruction = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transpose}.shared.b16"
    ptx(instruction, *(to[at + i] for i in range(count)), row_address)
