"""Stores from registers to global memory that stay whole."""

from ...kernels.builder import Array, Expr, helper
from ...kernels.memory import move, vector_width
from ...runtime.workload import itemsize

_WORDS = {8: "uint2", 16: "uint4"}


def store(to: Array, to_index: Expr, source: Array, index: Expr, count: int) -> None:
    """As `move`, whose plain vector stores NVRTC may split into words."""
    width = vector_width(to.dtype, count)
    size = width * itemsize(to.dtype)
    if size not in _WORDS:
        move(to, to_index, source, index, count)
        return
    code = (
        f"__forceinline__ __device__ void store_{size}(void* to, const void* from) {{\n"
        f"  __stwb(({_WORDS[size]}*)to, *(const {_WORDS[size]}*)from);\n}}"
    )
    for start in range(0, count, width):
        helper(f"store_{size}", code, to.at(to_index + start), source.at(index + start))
