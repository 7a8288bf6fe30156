"""Writes `tirx` kernels from plain Python, as `te.extern` stages that compile beside scheduled ones.

Python's own `for` and `if` run while the kernel is built. `unrolled`, `serial` and `when` emit the device's.
"""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ..runtime.lengths import Length, combine, expression, naming
from ..runtime.overlap import PLACE_IN_GROUP
from ..runtime.schedule import stage
from ..runtime.workload import INT32_ELEMENTS, INT32_LIMIT, TensorSpec, itemsize

Expr: TypeAlias = Any  # A TVM expression, a `Length`, or a Python number or bool.
TURN = Length("turn", 0)  # Counts the `turns` of an `extern`.
_places: contextvars.ContextVar[Iterator[int] | None] = contextvars.ContextVar("places", default=None)


def ceil_div(a: Expr, b: Expr) -> Expr:
    return (a + (b - 1)) // b if isinstance(a, Length) or isinstance(b, Length) else -(-a // b)


def round_up(a: Expr, multiple: int) -> Expr:
    return ceil_div(a, multiple) * multiple


def steps(stop: Expr, step: int) -> range:
    """The multiples of `step` that may lie below `stop`."""
    return range(0, stop if isinstance(stop, int) else INT32_LIMIT, step)


class Array:
    """A flat array in global, shared or thread-local memory."""

    def __init__(self, buffer: Any, size: Expr, dtype: str) -> None:
        self.buffer, self.size, self.dtype = buffer, size, dtype

    def __getitem__(self, index: Expr) -> Expr:
        return tirx.BufferLoad(self.buffer, [index])

    def __setitem__(self, index: Expr, value: Expr) -> None:
        T.buffer_store(self.buffer, cast(value, self.dtype), [index])

    def at(self, index: Expr) -> Expr:
        """The address of an element."""
        return T.address_of(self[index])

    def offset(self, coordinates: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
        """A flat index, in 64 bits if this array is, or may be, too long for 32."""
        dtype = _index_dtype(self.size)
        terms = [cast(at, dtype) * cast(step, dtype) for at, step in zip(coordinates, strides, strict=True)]
        return sum(terms[1:], terms[0])

    def clear(self) -> None:
        for i in unrolled(self.size):
            self[i] = 0


def cast(value: Expr, dtype: str) -> Expr:
    return tirx.const(value, dtype) if isinstance(value, int | float) else T.cast(value, dtype)


def extern(
    name: str,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[TensorSpec],
    body: Callable[..., None],
    turns: Length | None = None,
) -> list[te.Tensor]:
    """A stage that runs `body(*inputs, *outputs)` over flat arrays. The body opens one or more `launch`es.

    Shapes may hold the inputs' run-time lengths. The host works out each `Length`, and kernels get it as an argument.
    Given `turns`, the host does all that so many times, and lengths may depend on `TURN`.
    """

    def emit(in_buffers: list[Any], out_buffers: list[Any]) -> tirx.Stmt:
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            arrays = [_flatten(buffer) for buffer in (*in_buffers, *out_buffers)]
            with naming() as named:
                body(*arrays)
        once = tirx.SeqStmt([_bind_on_host(named), builder.get().body]) if named else builder.get().body
        if turns is None:
            return once
        count = tirx.Var("turns", "int32")
        loop = tirx.For(TURN.asobject(), 0, count, tirx.ForKind.SERIAL, once)
        return tirx.SeqStmt([_bind_on_host({turns.formula: count}), loop])

    return stage(name, inputs, outputs, emit)


def _bind_on_host(named: dict[Any, tirx.Var]) -> tirx.Stmt:
    """Each step goes through memory, or TVM would expand the formulas and move them into the kernel."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        stack = T.Bind(tirx.tvm_stack_alloca("shape", 1))
        cell = Array(T.decl_buffer((1,), "int64", data=stack, layout=None), 1, "int64")

        @functools.cache
        def value(formula: Any) -> Expr:
            if not isinstance(formula, tuple):
                return expression(formula, "int64")
            cell[0] = expression(formula, "int64", value)
            return let(cell[0])

        for formula, variable in named.items():
            cell[0] = value(formula)
            T.Bind(cast(cell[0], "int32"), var=variable)
    return builder.get().body


def _flatten(buffer: Any) -> Array:
    dtype = str(buffer.dtype)
    if all(isinstance(length, tirx.IntImm) for length in buffer.shape):
        size = math.prod(map(int, buffer.shape))
    elif all(str(length.ty.dtype) == "int32" for length in buffer.shape):
        size = math.prod(buffer.shape)
    else:
        size = math.prod(length.astype("int64") for length in buffer.shape)
    return Array(T.decl_buffer((cast(size, _index_dtype(size)),), dtype, data=buffer.data, layout=None), size, dtype)


def _index_dtype(size: Expr) -> str:
    if isinstance(size, int):
        return "int32" if size <= INT32_ELEMENTS else "int64"
    return str(size.ty.dtype)


@contextlib.contextmanager
def launch(blocks: Expr, threads: int, min_blocks_per_sm: int = 0) -> Iterator[tuple[Expr, Expr]]:
    """One kernel. Yields the block's and the thread's index."""
    # The kernel places its own barriers, and NVRTC unrolls much faster than TVM does.
    attributes = {"hand_threaded": 1, "pragma_unroll_explicit": 0}
    if min_blocks_per_sm:
        attributes["tirx.launch_bounds_min_blocks_per_sm"] = min_blocks_per_sm
    if places := _places.get():
        attributes[PLACE_IN_GROUP] = next(places)
    with (
        T.launch_thread("blockIdx.x", blocks) as block,
        T.launch_thread("threadIdx.x", threads) as thread,
        T.attr(attributes),
    ):
        yield block, thread


@contextlib.contextmanager
def side_by_side() -> Iterator[None]:
    """The kernels launched within may run at once, so none may touch what another writes.

    If there are several, the host must never skip the first.
    """
    token = _places.set(itertools.count())
    try:
        yield
    finally:
        _places.reset(token)


def local(name: str, size: int, dtype: str) -> Array:
    """An array in registers, provided that every index is a constant once loops are unrolled."""
    buffer = T.alloc_buffer((size,), dtype, scope="local", layout=None, align=16)
    IRBuilder.name(name, buffer)
    array = Array(buffer, size, dtype)
    if size > 1:
        # TVM trims an array to the elements that it sees used, and it does not see how far a vector move reaches.
        array[0] = array[size - 1] = 0
    return array


def shared_bytes(*arrays: tuple[int, str]) -> int:
    return sum(round_up(size * itemsize(dtype), 128) for size, dtype in arrays)


def shared(*arrays: tuple[int, str], reused_as: tuple[int, str] | None = None) -> list[Array]:
    """All of a kernel's shared memory, as arrays of (size, dtype). `reused_as` is one more, which overlays them.

    It is one allocation: TVM would overlay several, as it does not see accesses through an address.
    """
    placed = [(array, shared_bytes(*arrays[:position])) for position, array in enumerate(arrays)]
    placed += [(reused_as, 0)] if reused_as else []
    total = max(start + shared_bytes(array) for array, start in placed)
    # TVM gives the pool the dtype of its views but keeps its length, and all kernels of a module share its name.
    unit = arrays[0][1]
    pool = T.alloc_buffer((total // itemsize(unit),), unit, scope="shared.dyn", layout=None, align=128)
    IRBuilder.name(f"shared_{unit}", pool)
    views = []
    for (size, dtype), first_byte in placed:
        start = first_byte // itemsize(dtype)
        view = T.decl_buffer((size,), dtype, data=pool.data, elem_offset=start, scope="shared.dyn", layout=None)
        views.append(Array(view, size, dtype))
    return views


def unrolled(count: int) -> Iterator[Expr]:
    if count == 1:
        yield 0
    elif count > 1:
        with T.unroll(count) as index:
            yield index


def serial(count: Expr) -> Iterator[Expr]:
    if isinstance(count, int) and count <= 1:
        yield from range(count)
    else:
        with T.serial(count, unroll=False) as index:
            yield index


def shared_out(count: Expr, thread: Expr, threads: int, unroll: bool = False) -> Iterator[Expr]:
    """Deals `count` items to a block's threads in turn."""
    for turn in (unrolled if unroll else serial)(ceil_div(count, threads)):
        item = let(turn * threads + thread)
        with when(any_of(count % threads == 0, unroll and turn < count // threads, item < count)):
            yield item


def share_of(count: Expr, taker: Expr, takers: Expr) -> Expr:
    """How many of `count` items go to `taker`, when they are dealt in turn."""
    rounded_up = count + takers - 1 - taker
    return divide(rounded_up, takers)[0] if isinstance(takers, Length) else rounded_up // takers


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(cast(condition, "bool")), T.Then():
            yield


def all_of(*conditions: Expr) -> Expr:
    if any(condition is False for condition in conditions):
        return False
    open_ones = [condition for condition in conditions if condition is not True]
    return functools.reduce(tirx.And, open_ones) if open_ones else True


def any_of(*conditions: Expr) -> Expr:
    if any(condition is True for condition in conditions):
        return True
    open_ones = [condition for condition in conditions if condition is not False]
    return functools.reduce(tirx.Or, open_ones) if open_ones else False


def equal(a: Expr, b: Expr) -> Expr:
    # TVM's own `==` gives a placeholder that Python may take for a plain bool.
    return a == b if isinstance(a, int) and isinstance(b, int) else tirx.EQ(cast(a, "int32"), cast(b, "int32"))


def within(index: Expr, length: Expr) -> Expr:
    """0 <= index < length."""
    if isinstance(length, Length):
        return cast(index, "uint32") < cast(length, "uint32")
    return all_of(index >= 0, index < length)


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return tirx.if_then_else(condition, if_true, if_false)


def minimum(a: Expr, b: Expr) -> Expr:
    return combine("Min", a, b)


def maximum(a: Expr, b: Expr) -> Expr:
    return combine("Max", a, b)


def let(value: Expr) -> Expr:
    """Evaluates `value` once, here."""
    return value if isinstance(value, int | float | Length) else T.Bind(value)


def held(value: Expr) -> Expr:
    """A `let` that TVM cannot see through. It substitutes pure values, and nested ones then grow exponentially."""
    if isinstance(value, int | float | Length):
        return value
    dtype = str(value.ty.dtype)
    cell = local("held", 1, "int32" if dtype == "bool" else dtype)
    cell[0] = value
    return cast(let(cell[0]), dtype)


def unravel(index: Expr, lengths: Sequence[Expr]) -> list[Expr]:
    """The row-major coordinates of a non-negative index. The first is not wrapped."""
    if any(isinstance(length, Length) for length in lengths[1:]):
        rest, last = divide(index, lengths[-1])
        return [*unravel(rest, lengths[:-1]), last]
    coordinates: list[Expr] = []
    for position, length in enumerate(lengths):
        if length == 1 and position:
            coordinates.append(0)
        else:
            quotient = _truncated(tirx.truncdiv, index, math.prod(lengths[position + 1 :]))
            coordinates.append(let(_truncated(tirx.truncmod, quotient, length) if position else quotient))
    return coordinates


def divide(index: Expr, length: Expr) -> list[Expr]:
    """The quotient and remainder of a non-negative index. A `Length` divides by two multiplications.

    Use it for `//` and `%` of a `held` or loaded value under a `when` that bounds it from above. TVM would add nearly
    2^31 to make it positive, and the constants of the index that it goes into would overflow.
    """
    if not isinstance(length, Length):
        return unravel(index, [1, length])
    # 2^62 / length, rounded up, is exact for every 31-bit index. Twice that makes two 32-bit arguments.
    index, reciprocal = held(index), ceil_div(1 << 62, length)
    code = (
        "__forceinline__ __device__ int divide(unsigned index, unsigned high, unsigned low) {\n"
        "  return ((unsigned long long)(2 * index) * high + __umulhi(2 * index, low)) >> 32;\n}"
    )
    halves = (cast(half, "int32") for half in (reciprocal // 2**31, reciprocal % 2**31 * 2))
    quotient = held(helper("divide", code, index, *halves, returns="int32"))
    return [quotient, held(index - quotient * length)]


def _truncated(operation: Callable[[Expr, Expr], Expr], value: Expr, by: int) -> Expr:
    """Divides as unsigned, which needs no sign fix-up and which TVM's simplifier leaves alone."""
    return cast(operation(cast(value, "uint32"), tirx.const(by, "uint32")), "int32")


def row_major(lengths: Sequence[Expr]) -> list[Expr]:
    """The strides of a dense array."""
    return [math.prod(lengths[position + 1 :]) for position in range(len(lengths))]


def dot(coordinates: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return sum(at * step for at, step in zip(coordinates, strides, strict=True))


def barrier() -> None:
    T.evaluate(T.cuda.cta_sync())


def ptx(instruction: str, *operands: Expr) -> None:
    T.evaluate(T.ptx[instruction](*operands))


def helper(name: str, source: str, *arguments: Expr, returns: str = "void") -> Expr:
    """Calls an inline CUDA function, for what TVM has no instruction for."""
    call = T.cuda.func_call(name, *arguments, source_code=source + "\n", return_type=returns)
    return T.evaluate(call) if returns == "void" else call
