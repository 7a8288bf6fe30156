"""A CUDA kernel for one of TVM's elementwise functions, in which a thread moves 16 bytes at a time.

dlight's moves one element, which in 16 bits keeps too few bytes in flight to reach the memory's speed. TVM's own
vectoriser would also widen the arithmetic, for some of which it emits CUDA that does not compile.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax, s_tir, sym, te, tirx

from ..kernels import builder as k
from ..kernels.memory import move, store, vector_width
from ..runtime.schedule import has_root
from ..runtime.workload import FLOAT_DTYPES, INT32_ELEMENTS, TensorSpec, itemsize
from .layer import plain

_THREADS = 256
_LEAST_ELEMENTS = 1 << 16  # Fewer take no longer than the launch.
_INDEX = "int64"  # As in Relax's functions. TVM narrows it later.
_DTYPES = (*FLOAT_DTYPES, "int32", "int64")


def inlined(func: tirx.PrimFunc) -> tuple[s_tir.Schedule, s_tir.schedule.SBlockRV]:
    """With all stages inside the last, which is returned too. TVM raises if one cannot be."""
    s = s_tir.Schedule(func)
    *earlier, last = s.get_child_blocks(s.get_sblock("root"))
    for block in earlier:
        s.compute_inline(block)
    return s, last


def vectorised(func: tirx.PrimFunc) -> s_tir.Schedule | None:
    """None unless the function is a large and static one, whose last argument is its only output."""
    if not has_root(func) or not all(map(_is_plain_buffer, func.params)):
        return None
    *inputs, output = specs = [TensorSpec(one.name, tuple(map(int, one.shape)), str(one.dtype)) for one in func.params]
    narrowest = min((one.dtype for one in specs if one.size == output.size), key=itemsize)
    width = vector_width(narrowest, output.size)
    if output.size < _LEAST_ELEMENTS or width == 1 or max(spec.size for spec in specs) > INT32_ELEMENTS:
        return None
    if relax.analysis.has_reshape_pattern(func):  # TVM will make it a view, if it can still tell.
        return None
    s, last = inlined(func)
    if not _fills(s, last):
        return None
    tensors = [spec.placeholder() for spec in inputs]
    outs = k.extern("elementwise", tensors, [output], _Kernel(s.get(last), s.mod["main"].params, width).emit)
    return s_tir.Schedule(te.create_prim_func([*tensors, *outs]).with_attrs(func.attrs))


def _is_plain_buffer(parameter: Any) -> bool:
    if not isinstance(parameter.ty, tirx.BufferType) or str(parameter.dtype) not in _DTYPES or parameter.strides:
        return False
    return plain(parameter.elem_offset) == 0 and all(isinstance(length, tirx.IntImm) for length in parameter.shape)


def _fills(s: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> bool:
    """Whether it is a loop for each axis of the output, around one store at those loops' variables."""
    loops, body, output = list(map(s.get, s.get_loops(block))), s.get(block).body, s.mod["main"].params[-1]
    if not loops or not isinstance(body, tirx.BufferStore) or not body.buffer.same_as(output):
        return False
    whole = [(plain(loop.min), plain(loop.extent)) for loop in loops] == [(0, int(length)) for length in output.shape]
    realize, axes = loops[-1].body, s.get(block).iter_vars
    if not whole or not isinstance(realize, s_tir.SBlockRealize) or plain(realize.predicate) != 1:
        return False
    return len(axes) == len(loops) and all(
        axis.iter_type == tirx.IterVar.DataPar and axis.var.same_as(index) and value.same_as(loop.loop_var)
        for axis, index, value, loop in zip(axes, body.indices, realize.iter_values, loops)
    )


class _Kernel:
    def __init__(self, block: s_tir.SBlock, buffers: Sequence[Any], width: int) -> None:
        self._block, self._buffers, self._width = block, list(buffers), width
        self._shape = [int(length) for length in self._buffers[-1].shape]
        self._runs = math.prod(self._shape) // width
        self._run, self._lane, self._analyzer = tirx.Var("run", _INDEX), tirx.Var("lane", _INDEX), sym.Analyzer()
        for var, count in ((self._run, self._runs), (self._lane, width)):
            self._analyzer.bind(var, ir.Range(k.cast(0, _INDEX), k.cast(count, _INDEX)))

    def emit(self, *arrays: k.Array) -> None:
        by_buffer, width = dict(zip(self._buffers, arrays)), self._width
        with k.launch(k.ceil_div(self._runs, _THREADS), _THREADS) as (block, thread):
            run = block * _THREADS + thread
            with k.when(self._runs % _THREADS == 0 or run < self._runs):
                loaded: dict[tuple[Any, str], k.Array] = {}

                def read(load: Any) -> Any:
                    array, index = by_buffer[load.source], self._flat(load)
                    if (start := self._vector_start(index, array.size)) is None:
                        return array[index]
                    if (key := (load.source, str(start))) not in loaded:
                        loaded[key] = k.local("loaded", width, array.dtype)
                        move(loaded[key], 0, array, _substituted(start, {self._run: run}), width)
                    return loaded[key][self._lane]

                value = tvm_ffi.structural_map(self._value(), (ir.TensorLoad, read))
                done = k.local("done", width, arrays[-1].dtype)
                for lane in k.unrolled(width):
                    done[lane] = _substituted(value, {self._run: run, self._lane: lane})
                store(arrays[-1], run * width, done, 0, width)

    def _value(self) -> Any:
        """Of the element at a lane of a run."""
        place = self._run * self._width + self._lane
        axes = zip(self._block.iter_vars, k.row_major(self._shape), self._shape)
        at = {axis.var: place // step % length for axis, step, length in axes}
        return _substituted(self._block.body.value, at)

    def _flat(self, load: Any) -> Any:
        steps = k.row_major([int(length) for length in load.source.shape])
        return self._analyzer.simplify(k.cast(k.dot(load.indices, steps), _INDEX))

    def _vector_start(self, index: Any, size: int) -> Any:
        """The first lane's index, if the lanes read one aligned vector that lies inside whatever guards the load."""
        start = self._analyzer.simplify(index - self._lane)
        is_whole = not any(one.same_as(self._lane) for one in tirx.analysis.undefined_vars(start))
        conditions = start % self._width <= 0, start >= 0, start + self._width <= size
        return start if is_whole and all(map(self._analyzer.can_prove, conditions)) else None


def _substituted(expr: Any, values: dict[Any, Any]) -> Any:
    return tvm_ffi.structural_map(
        expr, (tirx.Var, lambda var: k.cast(values[var], str(var.ty)) if var in values else var)
    )
