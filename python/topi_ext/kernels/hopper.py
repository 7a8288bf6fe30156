"""Hopper's own instructions: `wgmma`, bulk copies by the TMA, and the barriers in shared memory that go with them."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.target import Target
from tvm.tirx.script import builder as T

from ..runtime.overlap import wait_for_writes_to
from ..runtime.workload import itemsize
from .builder import Array, Expr, cast, helper, ptx, unrolled

WARPGROUP = 128
SWIZZLE_BYTES = 128
_OPERANDS = {"float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16", "float32": "k8.f32.tf32.tf32"}
# Unswizzled operands are [8 rows, 16 bytes] matrices: the next in depth is 128 bytes on, and the next 8 rows 256.
_PLAIN = (128 >> 4) << 16 | (256 >> 4) << 32


def is_hopper(target: Target) -> bool:
    return target.attrs["arch"] == "sm_90a"


class Barriers(NamedTuple):
    """Each completes a phase once its count of arrivals, and any bytes that it expects, are in."""

    words: Array  # Of uint64, in shared memory.

    def start(self, arrivals: Sequence[int]) -> None:
        """One thread does this, before a barrier of the whole block."""
        for index, count in enumerate(arrivals):
            ptx("mbarrier.init.shared.b64", self.words.at(index), cast(count, "uint32"))
        fence_shared_memory()

    def end(self) -> None:
        """One thread does this between two barriers of the whole block, if the words are then to hold other data."""
        for index in range(self.words.size):
            ptx("mbarrier.inval.shared.b64", self.words.at(index))

    def arrive(self, index: Expr) -> None:
        ptx("mbarrier.arrive.shared.b64", self.words.at(index))

    def arrive_after_copies(self, index: Expr) -> None:
        """Arrives once this thread's `copy_async` calls so far have landed."""
        ptx("cp.async.mbarrier.arrive.noinc.shared.b64", self.words.at(index))

    def copy(self, index: Expr, to: Array, to_index: Expr, source: Array, start: Expr, count: int) -> None:
        """Arrives, and has the TMA copy `count` elements from global memory, which the phase then waits for."""
        size = cast(count * itemsize(to.dtype), "uint32")
        ptx("mbarrier.arrive.expect_tx.shared.b64", self.words.at(index), size)
        instruction = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        ptx(instruction, to.at(to_index), source.at(start), size, self.words.at(index))

    def wait(self, index: Expr, phase: Expr) -> None:
        """Until phase number `phase` is complete. Phase -1 is from the start."""
        T.evaluate(T.cuda.mbarrier_wait(self.words.at(index), cast(phase, "int32") & 1))


def fence_shared_memory() -> None:
    """Comes between ordinary writes and the products or bulk copies that depend on them."""
    ptx("fence.proxy.async.shared::cta")


def wait_for_earlier_kernels(*written: Array) -> None:
    """In a kernel launched `side_by_side` with others, the arrays that they write can be read after this."""
    for call in wait_for_writes_to(*(array.buffer for array in written)):
        T.evaluate(call)


def set_registers(count: int, more: bool) -> None:
    """Gives up or claims registers for a warpgroup."""
    ptx(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32", count)


def swizzled(block_bytes: int = 16) -> int:
    """The layout with 128-byte lines, whose 16-byte chunks are permuted in each eight lines.

    In a transposed operand, lines follow in depth, and `block_bytes` lead to the next 128 bytes of columns.
    """
    return 1 << 62 | (8 * SWIZZLE_BYTES >> 4) << 32 | (block_bytes >> 4) << 16


def describe(tile: Array, index: Expr, layout: int = _PLAIN) -> Expr:
    """The descriptor of an operand in shared memory. Adding n moves it on by 16 n bytes."""
    return cast(T.cuda.cvta_generic_to_shared(tile.at(index)) >> 4, "uint64") | tirx.const(layout, "uint64")


def begin_products() -> None:
    """Comes between writing registers and the products that use them."""
    ptx("wgmma.fence.sync.aligned")


def multiply_add_async(
    dtype: str,
    columns: int,
    sums: Array,
    at: Expr,
    a: Sequence[Expr],
    b: Expr,
    transposed_b: bool = False,
    transposed_a: bool = False,
) -> None:
    """64 rows by `columns` sums += A x B. Each warp has 16 rows. `a` is a descriptor, or four registers."""
    transposed = [] if dtype == "float32" else [int(transposed_a)] * (len(a) == 1) + [int(transposed_b)]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}{_OPERANDS[dtype]}"
    ptx(instruction, *(sums[at + i] for i in range(columns // 2)), *a, b, True, 1, 1, *transposed)


def commit_products() -> None:
    ptx("wgmma.commit_group.sync.aligned")


def wait_for_products(*in_use: Array) -> None:
    """`in_use` are the registers that they read or write."""
    ptx("wgmma.wait_group.sync.aligned", 0)
    for registers in in_use:
        pin(registers)


def pin(registers: Array) -> None:
    """Keeps the compiler from moving their reads or writes across `begin_products` or the wait."""
    kind, letter = ("float", "f") if registers.dtype == "float32" else ("unsigned", "r")
    code = (
        f'__forceinline__ __device__ void pin_{letter}({kind}& x) {{ asm volatile("" : "+{letter}"(x) :: "memory"); }}'
    )
    for i in unrolled(registers.size):
        helper(f"pin_{letter}", code, registers[i])
