"""Host code around a kernel, for the lengths that Relax knows only at run time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import s_tir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.target import Target
from tvm.tirx.script import builder as T

from ..kernels import builder as k
from ..kernels.builder import Expr
from ..runtime.schedule import has_root
from ..runtime.target import is_cuda
from .layer import Axis, Layer

_THREADS = 256
Buffer = Any


def over_chunks(func: tirx.PrimFunc, layer: Layer, target: Target) -> tirx.PrimFunc:
    """Runs a kernel for a static batch on any batch, a chunk at a time.

    Each chunk is copied, so that it is aligned and the last one can be filled up with zeros.
    """
    chunks, count = _Chunks(layer.workload.batch, target), len(layer.inputs)
    kernel_inputs, kernel_outputs = func.params[:count], func.params[count : count + len(layer.workload.outputs)]
    inputs = [
        chunks.images_in(buffer) if axis is Axis.BATCH else buffer
        for buffer, axis in zip(kernel_inputs, layer.input_axes)
    ]
    if layer.input_axes[-1] is Axis.BOXES:  # The boxes themselves come last.
        inputs[-1] = chunks.boxes_in(kernel_inputs[-1])
    outputs = []
    for buffer, spec in zip(kernel_outputs, layer.workload.outputs):
        if layer.output_axis is Axis.WEIGHTS:
            outputs.append(chunks.sum_out(buffer, spec.dtype))
        elif layer.output_axis is Axis.BOXES:
            outputs.append(chunks.rows_out(buffer, boxes=kernel_inputs[-1]))
        else:
            outputs.append(chunks.images_out(buffer))
    scratch = [buffer for buffer in (*func.params, *chunks.totals) if not any(map(buffer.same_as, inputs))]
    return _rebuilt(func, [*inputs, *outputs, *scratch], chunks.loop)


def unless_no_boxes(func: tirx.PrimFunc, layer: Layer, target: Target) -> tirx.PrimFunc:
    """TVM would launch a block even on an empty tensor. With no boxes, a map's gradient is zero."""
    count = len(layer.inputs)
    boxes = func.params[count - 1].shape[0]
    maps = func.params[count : count + len(layer.workload.outputs)] if layer.output_axis is Axis.BATCH else []
    zeros = [_fill(out, out.shape, target, lambda _, out=out: k.cast(0, str(out.dtype))) for out in maps]
    otherwise = _in_turn(zeros) if zeros else None
    return _rebuilt(func, func.params, lambda body: tirx.IfThenElse(boxes > 0, body, otherwise))


class _Chunks:
    """Each method adds the copy for one of the kernel's parameters, and returns the whole tensor to pass instead."""

    def __init__(self, size: int, target: Target) -> None:
        self.size, self.target = size, target
        self.batch, self.number = te.var("batch", "int64"), te.var("chunk", "int64")
        self.first = self.number * size
        self.before: list[tirx.Stmt] = []
        self.after: list[tirx.Stmt] = []
        self.totals: list[Buffer] = []

    def loop(self, kernel: tirx.Stmt) -> tirx.Stmt:
        # An empty batch still gets one turn, which writes the outputs that are not empty.
        turns = tirx.max((self.batch + (self.size - 1)) // self.size, 1)
        body = _in_turn([*self.before, kernel, *self.after])
        return tirx.For(self.number, k.cast(0, "int64"), turns, tirx.ForKind.SERIAL, body)

    def _in_whole(self, index: Sequence[Expr]) -> list[Expr]:
        return [self.first + index[0], *index[1:]]

    def images_in(self, part: Buffer) -> Buffer:
        whole = _like(part, "whole", self.batch)

        def pixel(index: Sequence[Expr]) -> Expr:
            at = self._in_whole(index)
            return k.select(at[0] < self.batch, tirx.BufferLoad(whole, at), k.cast(0, str(part.dtype)))

        self.before.append(_fill(part, part.shape, self.target, pixel))
        return whole

    def boxes_in(self, part: Buffer) -> Buffer:
        """A box of another chunk gets an image that is out of range, which gives no gradient."""
        whole = _like(part, "whole")

        def field(index: Sequence[Expr]) -> Expr:
            value = tirx.BufferLoad(whole, index)
            image = te.trunc(k.cast(value, "float32")) - k.cast(self.first, "float32")
            inside = k.all_of(image >= 0, image < k.cast(tirx.min(self.batch - self.first, self.size), "float32"))
            own = k.cast(k.select(inside, image, k.cast(-1, "float32")), str(part.dtype))
            return k.select(k.equal(index[1], 0), own, value)

        self.before.append(_fill(part, part.shape, self.target, field))
        return whole

    def images_out(self, part: Buffer) -> Buffer:
        whole = _like(part, "whole", self.batch)

        def store(index: Sequence[Expr]) -> None:
            at = self._in_whole(index)
            with k.when(at[0] < self.batch):
                T.buffer_store(whole, tirx.BufferLoad(part, index), at)

        self.after.append(_for_each(part.shape, self.target, store))
        return whole

    def rows_out(self, part: Buffer, boxes: Buffer) -> Buffer:
        """The first chunk writes every row, so that a box of no image gets the kernel's NaNs."""
        whole = _like(part, "whole")

        def store(index: Sequence[Expr]) -> None:
            image = k.cast(tirx.BufferLoad(boxes, [index[0], 0]), "float32")
            with k.when(k.any_of(self.number < 1, image >= 0)):
                T.buffer_store(whole, tirx.BufferLoad(part, index), index)

        self.after.append(_for_each(part.shape, self.target, store))
        return whole

    def sum_out(self, part: Buffer, dtype: str) -> Buffer:
        whole, total = _like(part, "whole", dtype=dtype), _like(part, "total")

        def store(index: Sequence[Expr]) -> None:
            so_far = k.select(self.number > 0, tirx.BufferLoad(total, index), k.cast(0, str(part.dtype)))
            T.buffer_store(total, so_far + tirx.BufferLoad(part, index), index)
            T.buffer_store(whole, k.cast(tirx.BufferLoad(total, index), dtype), index)

        self.totals.append(total)
        self.after.append(_for_each(part.shape, self.target, store))
        return whole


def _like(buffer: Buffer, suffix: str, length: Expr = None, dtype: str | None = None) -> Buffer:
    shape = buffer.shape if length is None else [length, *(k.cast(n, "int64") for n in buffer.shape[1:])]
    return tirx.decl_buffer(shape, dtype or str(buffer.dtype), f"{buffer.name}_{suffix}", layout=None)


def _fill(out: Buffer, shape: Sequence[Expr], target: Target, value: Callable[..., Expr]) -> tirx.Stmt:
    return _for_each(shape, target, lambda index: T.buffer_store(out, value(index), index))


def _for_each(shape: Sequence[Expr], target: Target, body: Callable[[list[Expr]], None]) -> tirx.Stmt:
    rows, rest = k.cast(shape[0], "int64"), [int(length) for length in shape[1:]]
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        for flat in _spread(rows * math.prod(rest), target):
            steps = k.row_major([1, *rest])
            body([flat // steps[0], *(flat // step % length for step, length in zip(steps[1:], rest))])
    return builder.get().body


def _spread(count: Expr, target: Target) -> Iterator[Expr]:
    if not is_cuda(target):
        with T.parallel(k.cast(0, "int64"), count) as flat:
            yield flat
        return
    blocks = k.cast(tirx.max((count + (_THREADS - 1)) // _THREADS, 1), "int32")
    with k.launch(blocks, _THREADS) as (block, thread):
        flat = k.cast(block, "int64") * _THREADS + thread
        with k.when(flat < count):
            yield flat


def _in_turn(statements: Sequence[tirx.Stmt]) -> tirx.Stmt:
    flat = [one for item in statements for one in (item.seq if isinstance(item, tirx.SeqStmt) else [item])]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0]


def _rebuilt(func: tirx.PrimFunc, params: Sequence[Buffer], around: Callable[[tirx.Stmt], tirx.Stmt]) -> tirx.PrimFunc:
    if has_root(func):
        root = func.body.block
        parts = (around(root.body), None, root.alloc_buffers, root.match_buffers, root.annotations)
        block = s_tir.SBlock([], [], [], "root", *parts)
    else:
        block = s_tir.SBlock([], [], [], "root", around(func.body))
    return tirx.PrimFunc(list(params), s_tir.SBlockRealize([], True, block), attrs=func.attrs)
