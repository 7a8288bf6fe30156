"""Comparisons of two 16-bit values at a time, in one register. They need compute capability 8.0."""

from collections.abc import Sequence
from typing import NamedTuple

from ..runtime.workload import itemsize
from . import builder as k
from .builder import Array, Expr

PAIRED_LABELS = 0x7C  # This byte, doubled, is the first NaN.
_PAIR_TYPES = {"float16": "half2", "bfloat16": "nv_bfloat162"}


def _function(name: str, returns: str, parameters: str, body: str, *arguments: Expr) -> Expr:
    spelled = {"uint32": "unsigned", "float32": "float", "void": "void"}[returns]
    source = f"__forceinline__ __device__ {spelled} {name}({parameters}) {{\n  {body}\n}}"
    return k.helper(name, source, *arguments, returns=returns)


def pair(array: Array, low: Expr, high: Expr) -> Expr:
    """Two elements of a 16-bit array in registers, as one word."""
    body = "return *(const unsigned short*)low | (unsigned)*(const unsigned short*)high << 16;"
    return _function("pair", "uint32", "const void* low, const void* high", body, array.at(low), array.at(high))


class Words(NamedTuple):
    """Values of `dtype` as whole registers: a float32 in each, or two 16-bit floats. Each value may have a label,
    a small number in the same lane of a uint32."""

    dtype: str

    @property
    def lanes(self) -> int:
        return 4 // itemsize(self.dtype)

    @property
    def word(self) -> str:
        return "uint32" if self.lanes == 2 else self.dtype

    def read(self, array: Array, *indices: Expr) -> Expr:
        """The word of one element for each lane."""
        return pair(array, *indices) if self.lanes == 2 else array[indices[0]]

    def larger(self, a: Expr, b: Expr) -> Expr:
        """Lane by lane. A NaN wins."""
        if self.lanes == 1:
            body = 'asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));\n  return a;'
            return _function("larger", "float32", "float a, float b", body, a, b)
        kind = _PAIR_TYPES[self.dtype]
        body = f"{kind} larger = __hmax2_nan(*({kind}*)&a, *({kind}*)&b);\n  return *(unsigned*)&larger;"
        return _function(f"larger_{kind}", "uint32", "unsigned a, unsigned b", body, a, b)

    def label_of_larger(self, a: Expr, b: Expr, label_a: Expr, label_b: Expr) -> Expr:
        """Lane by lane. A tie goes to `a`, and so does a comparison with NaN."""
        if self.lanes == 1:
            return k.select(b > a, label_b, label_a)
        kind = _PAIR_TYPES[self.dtype]
        body = f"return __hgt2_mask(*({kind}*)&b, *({kind}*)&a);"
        mask = k.held(_function(f"exceeded_{kind}", "uint32", "unsigned a, unsigned b", body, a, b))
        return label_b & mask | label_a & ~mask

    def labels(self, *numbers: Expr) -> Expr:
        """From a number for each lane, or one for all."""
        return k.cast(numbers[0] + (numbers[-1] * 65536 if self.lanes == 2 else 0), "uint32")

    def label(self, labels: Array, first_word: Expr, element: Expr) -> Expr:
        word = labels[first_word + element // self.lanes]
        return k.cast(word >> k.cast(element % 2 * 16, "uint32") & 0xFFFF if self.lanes == 2 else word, "int32")


def add_where_equal(
    sums: Array, at: Sequence[Expr], terms: Sequence[Expr], labels: Array, places: Sequence[Expr], wanted: Expr
) -> None:
    """Adds each of two terms to its sum if its label, a byte in registers, is `wanted`, which is under `PAIRED_LABELS`.

    Each byte is doubled into a float16, and one comparison of those sets both predicates.
    """
    body = "return __byte_perm(words[a / 4], words[b / 4], a % 4 * 0x11 + (4 + b % 4) * 0x1100);"
    body = "const unsigned* words = (const unsigned*)bytes;\n  " + body
    found = _function("doubled_bytes", "uint32", "const void* bytes, int a, int b", body, labels.at(0), *places)
    wanted = k.cast(wanted, "uint32") * 0x01010101
    body = (
        'asm("{.reg .pred p, q; setp.eq.f16x2 p|q, %2, %3; @p add.f32 %0, %0, %4; @q add.f32 %1, %1, %5;}"'
        ' : "+f"(*low), "+f"(*high) : "r"(labels), "r"(wanted), "f"(a), "f"(b));'
    )
    parameters = "float* low, float* high, unsigned labels, unsigned wanted, float a, float b"
    _function("add_where_equal", "void", parameters, body, *map(sums.at, at), found, wanted, *terms)
