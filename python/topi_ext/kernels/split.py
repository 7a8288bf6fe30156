"""float32 products on the tensor cores, at nearly float32's accuracy.

A TF32 product reads only the high part of each operand. What it misses is low(a) b + a low(b), which is a thousandth
of the whole, so that bfloat16 is enough for it. An operand's *correction* is its two factors of that in one word.
Corrections lie in registers and tiles just as their operands do, and one bfloat16 product of them adds the rest.
"""

from tvm import tirx

from . import builder as k
from .builder import Array, Expr
from .registers import cleared, held

CARRY_DEPTH = 128  # Terms that tensor cores may add to one sum. They truncate, by about 2e-8 of it for each term.
_HIGH_BITS = 0xFFFFE000
_LOW_LIMIT = 2.0**118  # Above the low part of any finite number.


def _masked(word: Expr, bits: int) -> Expr:
    return tirx.reinterpret("float32", word & tirx.const(bits, "uint32"))


def _bfloat16_pair(first: Expr, second: Expr) -> Expr:
    """Rounded to the nearest finite values. A NaN stays."""
    code = (
        "__forceinline__ __device__ unsigned finite_bfloat16_pair(float first, float second) {\n  unsigned pair;\n"
        '  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));\n  return pair;\n}'
    )
    return k.helper("finite_bfloat16_pair", code, first, second, returns="uint32")


def _halves(pair: Expr) -> tuple[Expr, Expr]:
    return tirx.reinterpret("float32", pair << tirx.const(16, "uint32")), _masked(pair, 0xFFFF0000)


def correction(value: Expr, is_b: bool) -> Expr:
    """Of a float32, or of its bits. That of an infinity is finite, so the TF32 product alone decides such a sum."""
    value = value if str(value.ty.dtype) == "float32" else tirx.reinterpret("float32", value)
    difference = value - _masked(tirx.reinterpret("uint32", value), _HIGH_BITS)
    low = tirx.call_pure_extern("float32", "fminf", difference, tirx.const(_LOW_LIMIT, "float32"))  # Drops a NaN.
    return _bfloat16_pair(value, low) if is_b else _bfloat16_pair(low, value)


def corrections(operands: Array, is_b: bool) -> Array:
    """Of each value in an array of registers."""
    words = k.local("corrections", operands.size, "uint32")
    for i in k.unrolled(operands.size):
        words[i] = correction(operands[i], is_b)
    return words


def product_dtypes(dtype: str, splits: bool) -> list[str]:
    """That of the operands' product, and then that of their corrections' if they have any."""
    return [dtype, "bfloat16"] if splits else [dtype]


def needs_carry(depth: Expr) -> bool:
    """Whether a sum of so many terms does. None stands for any number."""
    return not isinstance(depth, int) or depth > CARRY_DEPTH


class Carry:
    """Keeps the tensor cores' sums small, and with them what truncation loses.

    Now and then it moves each sum's leading bits into a bfloat16, which takes half a register, and leaves the rest.
    """

    def __init__(self, sums: Array) -> None:
        self._sums = sums
        self._leading, self._terms = cleared("leading", sums.size // 2, "uint32"), cleared("terms", 1, "int32")

    def count(self, terms: int) -> None:
        """Notes that each sum gets so many more terms. No product may be in flight."""
        self._terms[0] += terms
        with k.when(self._terms[0] >= CARRY_DEPTH):
            self._terms[0] = 0
            self._move_leading_bits()

    def _move_leading_bits(self) -> None:
        for i in k.unrolled(self._leading.size):
            totals = [held(self._sums[2 * i + side] + half) for side, half in enumerate(_halves(self._leading[i]))]
            self._leading[i] = _bfloat16_pair(*totals)
            for side, half in enumerate(_halves(self._leading[i])):
                self._sums[2 * i + side] = totals[side] - half

    def finish(self) -> None:
        """Makes the sums whole."""
        for i in k.unrolled(self._leading.size):
            for side, half in enumerate(_halves(self._leading[i])):
                self._sums[2 * i + side] += half
