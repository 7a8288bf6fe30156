"""Vector moves, asynchronous copies and constant tables."""

import hashlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from ..runtime.lengths import known_factor
from ..runtime.workload import itemsize
from .builder import Array, Expr, barrier, cast, helper, ptx, select, serial, when

VECTOR_BYTES = 16
_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


def vector_width(dtype: str, *multiples: Expr) -> int:
    """The most elements in one access whose index is a sum of multiples of `multiples`."""
    return math.gcd(VECTOR_BYTES // itemsize(dtype), *map(known_factor, multiples))


def move(to: Array, to_index: Expr, source: Array, index: Expr, count: int, valid: Expr = True) -> None:
    """Copies `count` elements, a power of two, in the widest accesses; both indices must be aligned to those.

    Where `valid` is false it reads nothing and writes zeros.
    """
    width = vector_width(to.dtype, count)
    for start in range(0, count, width):
        _move_bytes(to.at(to_index + start), source.at(index + start), width * itemsize(to.dtype), valid)


def store(to: Array, to_index: Expr, source: Array, index: Expr, count: int) -> None:
    """From registers to global memory, as `move`, whose plain vector stores NVRTC may split into words."""
    width = vector_width(to.dtype, count)
    size = width * itemsize(to.dtype)
    if size < 8:
        move(to, to_index, source, index, count)
        return
    code = (
        f"__forceinline__ __device__ void store_{size}(void* to, const void* from) {{\n"
        f"  __stwb(({_WORDS[size]}*)to, *(const {_WORDS[size]}*)from);\n}}"
    )
    for start in range(0, count, width):
        helper(f"store_{size}", code, to.at(to_index + start), source.at(index + start))


def move_once(to: Array, to_index: Expr, source: Array, index: Expr, count: int, valid: Expr = True) -> None:
    """One access from global memory to registers, as `move`. The caches give up what it read before all else."""
    size = count * itemsize(to.dtype)
    _guarded_load(f"move_once_{size}", to.at(to_index), source.at(index), size, valid, read="__ldcs({})")


def load_or(outside: float, to: Array, to_index: Expr, source: Array, index: Expr, count: int, valid: Expr) -> None:
    """One access of 16-bit or 32-bit values, as `move` makes it, but which gives `outside` in place of zeros."""
    size, bits = count * itemsize(to.dtype), int(np.full(2, outside, to.dtype).view(np.uint32)[0])
    words = ", ".join([hex(bits >> 16 if size == 2 else bits)] * max(size // 4, 1))
    _guarded_load(f"load_{size}_or_{bits:x}", to.at(to_index), source.at(index), size, valid, otherwise=words)


def store_once(to: Array, to_index: Expr, source: Array, index: Expr, count: int) -> None:
    """One access from registers to global memory, as `store`. The caches give up what it wrote before all else."""
    size = count * itemsize(to.dtype)
    code = (
        f"__forceinline__ __device__ void store_once_{size}(void* to, const void* from) {{\n"
        f"  __stcs(({_WORDS[size]}*)to, *(const {_WORDS[size]}*)from);\n}}"
    )
    helper(f"store_once_{size}", code, to.at(to_index), source.at(index))


def _move_bytes(to: Expr, source: Expr, size: int, valid: Expr) -> None:
    # TVM vectorises only where it can prove alignment, and falls back to scalars silently.
    _guarded_load(f"move_{size}", to, source, size, valid)


def _guarded_load(
    name: str, to: Expr, source: Expr, size: int, valid: Expr, read: str = "*{}", otherwise: str = ""
) -> None:
    """In CUDA's words, `read` loads from a pointer, and `otherwise` initialises what is given where not `valid`."""
    word = _WORDS[size]
    loaded = read.format(f"(const {word}*)from")
    code = (
        f"__forceinline__ __device__ void {name}(void* to, const void* from, bool valid) {{\n"
        f"  {word} value = {{{otherwise}}};\n  if (valid) value = {loaded};\n  *({word}*)to = value;\n}}"
    )
    helper(name, code, to, source, cast(valid, "bool"))


def copy_async(
    to: Array, to_index: Expr, source: Array, index: Expr, count: int, valid: Expr, cached: bool = False
) -> None:
    """Starts a copy of 4, 8 or 16 bytes from global to shared memory, or of zeros where `valid` is false.

    16 bytes go past the L1 unless they are to be `cached`.
    """
    size = count * itemsize(to.dtype)
    instruction = f"cp.async.{'cg' if size == 16 and not cached else 'ca'}.shared.global.L2::128B"
    read = cast(select(valid, size, 0), "uint32")
    ptx(instruction, to.at(to_index), source.at(index), size, read)


def copy_async_once(address: Expr, source: Array, index: Expr, valid: Expr) -> None:
    """The same for 16 bytes, which the cache then gives up before all else.

    `address` is in shared memory, and must come from `warp.shared_address`.
    """
    code = (
        "__forceinline__ __device__ void copy_async_once(unsigned to, const void* from, unsigned read) {\n"
        '  asm volatile("{.reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p, 1.0; "\n'
        '    "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, p;}"\n'
        '    :: "r"(to), "l"(from), "r"(read) : "memory");\n}'
    )
    helper("copy_async_once", code, address, source.at(index), cast(select(valid, VECTOR_BYTES, 0), "uint32"))


def commit_copies() -> None:
    ptx("cp.async.commit_group")


def wait_for_copies(pending_groups: int = 0) -> None:
    ptx("cp.async.wait_group", pending_groups)


def pipelined(count: Expr, slots: int, fill: Callable[[Expr, Expr], None]) -> Iterator[tuple[Expr, Expr]]:
    """Yields (turn, slot) once the whole block's `fill(turn, slot)` has landed, while later fills are in flight."""
    if slots == 1:
        for turn in serial(count):
            if not isinstance(turn, int):
                barrier()
            fill(turn, 0)
            commit_copies()
            wait_for_copies()
            barrier()
            yield turn, 0
        return
    for ahead in serial(count + slots - 1):
        wait_for_copies(slots - 2)
        barrier()
        with when(ahead < count):
            fill(ahead, ahead % slots)
        commit_copies()
        with when(ahead >= slots - 1):
            yield ahead - (slots - 1), (ahead + 1) % slots


class ConstantTable:
    """32-bit values that are compiled into the module, so that a kernel needs no parameter or set-up for them."""

    def __init__(self, values: np.ndarray) -> None:
        words = np.ascontiguousarray(values).ravel().view(np.uint32)
        self._name = f"table_{hashlib.sha256(words.tobytes()).hexdigest()[:12]}"
        self._code = (
            f"__device__ const unsigned __attribute__((aligned(16))) {self._name}_data[] = "
            f"{{{','.join(map(hex, words.tolist()))}}};\n"
            f"__forceinline__ __device__ void* {self._name}(int i) {{ return (void*)({self._name}_data + i); }}"
        )

    def read(self, to: Array, to_index: Expr, index: Expr, count: int = 1) -> None:
        """Copies `count` values from an index that is a multiple of `count`."""
        width = vector_width(to.dtype, count)
        for start in range(0, count, width):
            address = helper(self._name, self._code, index + start, returns="handle")
            _move_bytes(to.at(to_index + start), address, 4 * width, True)
