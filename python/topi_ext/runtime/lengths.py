"""Lengths that depend on run-time sizes.

A formula is one as plain data: a number, a size's name, or (operation, left, right). Templates compute with `Length`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import tvm_ffi
from tvm import tirx

# Each operation on numbers, and on TVM's expressions.
_OPERATIONS: dict[str, tuple[Callable[[int, int], int], Callable[[Any, Any], Any]]] = {
    "Add": (operator.add, operator.add),
    "Sub": (operator.sub, operator.sub),
    "Mul": (operator.mul, operator.mul),
    "FloorDiv": (operator.floordiv, operator.floordiv),
    "Min": (min, tirx.min),
    "Max": (max, tirx.max),
}
# Each bucket's least value, and its typical one. Typical sides have an odd factor, so that large tiles do not fit.
BATCH_BUCKETS = ((1, 2), (8, 32))
SIDE_BUCKETS = ((1, 1), (2, 8), (12, 24), (48, 80), (192, 320))
SIDES = ("depth", "height", "width")
_stood_for: dict[str, Any] = {}  # The formula behind each variable that `axis` made.
_named: contextvars.ContextVar[dict[Any, tirx.Var] | None] = contextvars.ContextVar("named", default=None)


def formula(length: Any) -> Any:
    if isinstance(length, int):
        return length
    if isinstance(length, Length):
        return length.formula
    if isinstance(length, tirx.IntImm):
        return int(length)
    if isinstance(length, tirx.Cast):
        return formula(length.value)
    if isinstance(length, tirx.Var):
        return _stood_for.get(str(length.name), str(length.name))
    if type(length).__name__ not in _OPERATIONS:
        raise ValueError(f"a run-time length may use only +, -, *, //, min and max, got {length}")
    return (type(length).__name__, formula(length.a), formula(length.b))


def evaluate(length: Any, sizes: Mapping[str, int]) -> int:
    """The value of a formula or a `Length`."""
    if isinstance(length, int):
        return length
    if isinstance(length, str):
        return sizes[length]
    if isinstance(length, Length):
        return evaluate(length.formula, sizes)
    return _remembered(length, *[sizes[name] for name in _names(length)])


@functools.cache
def _names(length: Any) -> tuple[str, ...]:
    if isinstance(length, tuple):
        return tuple(sorted({*_names(length[1]), *_names(length[2])}))
    return (length,) if isinstance(length, str) else ()


@functools.lru_cache(1 << 14)
def _remembered(length: tuple[Any, ...], *values: int) -> int:
    """ROIAlign sizes its scratch at every call, and most of those lengths do not depend on the boxes."""
    (name, left, right), sizes = length, dict(zip(_names(length), values))
    return _OPERATIONS[name][0](evaluate(left, sizes), evaluate(right, sizes))


@functools.cache
def _variable(name: str) -> tirx.Var:
    return tirx.Var(name, "int32")


def expression(length: Any, dtype: str, operand: Callable[[Any], Any] | None = None) -> Any:
    """A formula as a TVM expression that computes in `dtype`. `operand` gives the expressions of its parts."""
    if isinstance(length, int):
        return tirx.const(length, dtype)
    if isinstance(length, str):
        return _variable(length).astype(dtype)
    name, left, right = length
    return _OPERATIONS[name][1](*(operand(part) if operand else expression(part, dtype) for part in (left, right)))


def _steps(length: Any) -> Iterator[tuple[Any, ...]]:
    if isinstance(length, tuple):
        yield length
        for part in length[1:]:
            yield from _steps(part)


def _in_32_bits(length: Any) -> Any:
    # A product may pass 2^31 on the way to a result that does not.
    return expression(length, "int64" if any(step[0] == "Mul" for step in _steps(length)) else "int32").astype("int32")


def axis(length: Any) -> Any:
    """A `Length` or a formula, for the shape of a tensor that the caller allocates.

    TVM takes many seconds over a division by a variable, so such an axis is a variable that the tensor itself binds.
    """
    if not isinstance(length, Length | str | tuple):
        return length
    plain = formula(length) if isinstance(length, Length) else length
    if all(name != "FloorDiv" or isinstance(right, int) for name, _, right in _steps(plain)):
        return _in_32_bits(plain)
    name = f"axis_{hashlib.sha256(repr(plain).encode()).hexdigest()[:12]}"
    _stood_for[name] = plain
    return _variable(name)


def is_own_axis(length: Any) -> bool:
    """Whether it is a variable that `axis` made."""
    return isinstance(length, tirx.Var) and str(length.name) in _stood_for


@contextlib.contextmanager
def naming() -> Iterator[dict[Any, tirx.Var]]:
    """Within it each derived length turns into a variable, listed here by formula, for the caller to bind."""
    named: dict[Any, tirx.Var] = {}
    token = _named.set(named)
    try:
        yield named
    finally:
        _named.reset(token)


def _arithmetic(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda self, other: combine(name, self, other), lambda self, other: combine(name, other, self)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: compare(self.asobject(), other)


@dataclasses.dataclass(frozen=True)
class Length(tvm_ffi.ObjectConvertible):
    """A whole number that a kernel learns only when it is called. It leaves `remainder` when divided by `modulus`.

    Arithmetic with numbers gives another one, and TVM takes it for a 32-bit expression. `==` holds only where it is
    sure to, and `<` gives an expression. Python cannot branch or count on it: decide by `typical`, for speed only.
    """

    formula: Any
    typical: int
    modulus: int = 1
    remainder: int = 0

    @classmethod
    def bucketed(cls, name: str, value: int, buckets: Sequence[tuple[int, int]], alignment: int = 1) -> "Length":
        """The size `name`, for all values in the bucket of `value` that share its factors with `alignment`."""
        return cls.aligned(name, value, typical_in(buckets, value), alignment)

    @classmethod
    def aligned(cls, name: str, value: int, near: int, alignment: int = 1, least: int = 1) -> "Length":
        """As `bucketed`. Its typical value is the nearest to `near`, from `least` on, that is aligned as `value` is."""
        multiple = math.gcd(value, alignment)
        around = range(max(least, near - alignment), max(least, near) + alignment)
        alike = (n for n in around if math.gcd(n, alignment) == multiple)
        return cls(name, min(alike, key=lambda n: abs(n - near)), multiple)

    def asobject(self) -> Any:
        named = _named.get()
        if named is not None and not isinstance(self.formula, str):
            return named.setdefault(self.formula, tirx.Var(f"length{len(named)}", "int32"))
        return _in_32_bits(self.formula)

    __add__, __radd__ = _arithmetic("Add")
    __sub__, __rsub__ = _arithmetic("Sub")
    __mul__, __rmul__ = _arithmetic("Mul")
    __floordiv__, __rfloordiv__ = _arithmetic("FloorDiv")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> Any:
        return combine("Sub", 0, self)

    def __mod__(self, other: Any) -> Any:
        if isinstance(other, int) and self.modulus % other == 0:
            return self.remainder % other
        return self - self // other * other

    def __bool__(self) -> NoReturn:
        raise TypeError(f"the length {self.formula} is known only at run time")

    __index__ = __bool__

    def __str__(self) -> str:
        return f"{self.formula} near {self.typical}" + f", {self.remainder} mod {self.modulus}" * (self.modulus > 1)


def typical_in(buckets: Sequence[tuple[int, int]], value: int) -> int:
    return max(usual for least, usual in buckets if least <= value)


def typical(value: Any) -> Any:
    """A number, or a tuple or list of them, with each `Length` at its typical value."""
    return with_lengths(value, lambda length: length.typical)


def with_lengths(value: Any, change: Callable[[Length], Any]) -> Any:
    if isinstance(value, tuple | list):
        items = [with_lengths(item, change) for item in value]
        return getattr(value, "_make", type(value))(items)
    return change(value) if isinstance(value, Length) else value


def known_factor(value: Any) -> int:
    """The largest number that is sure to divide a number or a `Length`."""
    return math.gcd(*_congruence(value))


def combine(name: str, a: Any, b: Any) -> Any:
    """An operation on numbers, lengths or TVM's expressions. The result is of the more general kind."""
    on_numbers, on_expressions = _OPERATIONS[name]
    if not (isinstance(a, int | Length) and isinstance(b, int | Length)):
        return on_expressions(*(value.asobject() if isinstance(value, Length) else value for value in (a, b)))
    value, (modulus, remainder) = on_numbers(typical(a), typical(b)), _combined_congruence(name, a, b)
    if modulus == 0 or (isinstance(a, int) and isinstance(b, int)):
        return value
    return Length(_folded(name, formula(a), formula(b)), value, modulus, remainder % modulus)


def _folded(name: str, a: Any, b: Any) -> Any:
    """Gathers constants, so that equal lengths mostly have one formula, and a kernel one argument for them."""
    if name == "Sub" and isinstance(b, int):
        return _folded("Add", a, -b)
    if name in ("Add", "Mul") and isinstance(a, int):
        return _folded(name, b, a)
    if name in ("Add", "Mul") and isinstance(a, tuple) and a[0] == name and all(isinstance(c, int) for c in (a[2], b)):
        return _folded(name, a[1], _OPERATIONS[name][0](a[2], b))
    return a if (name, b) in (("Add", 0), ("Mul", 1), ("FloorDiv", 1)) else (name, a, b)


def _congruence(value: Any) -> tuple[int, int]:
    return (value.modulus, value.remainder) if isinstance(value, Length) else (0, value)


def _combined_congruence(name: str, a: Any, b: Any) -> tuple[int, int]:
    (m, r), (n, s) = _congruence(a), _congruence(b)
    if name in ("Add", "Sub"):
        return math.gcd(m, n), _OPERATIONS[name][0](r, s)
    if name == "Mul":
        return math.gcd(m * n, m * s, n * r), r * s
    if name == "FloorDiv" and n == 0 and m % s == 0:
        return abs(m // s), r // s
    return 1, 0
