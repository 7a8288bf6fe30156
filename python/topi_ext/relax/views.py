"""Moves a tensor between any of Relax's layouts, such as CHWN or NCHW4c, and one that the kernels take."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import relax

from ..runtime.workload import accumulator
from .layer import shape_of


def as_dtype(bb: relax.BlockBuilder, tensor: relax.Expr, dtype: str) -> relax.Expr:
    return tensor if str(tensor.ty.dtype) == dtype else bb.emit(relax.op.astype(tensor, dtype))


def widened(bb: relax.BlockBuilder, tensor: relax.Expr) -> relax.Expr:
    """In at least float32."""
    return as_dtype(bb, tensor, accumulator(str(tensor.ty.dtype)))


def is_nan(bb: relax.BlockBuilder, floats: relax.Expr) -> relax.Expr:
    """In at least float32, since TVM's `isnan` does not take bfloat16."""
    return relax.op.isnan(widened(bb, floats))


def length_tensor(length: Any) -> relax.Expr:
    """A scalar that holds a static or symbolic length."""
    if isinstance(length, int):
        return relax.const(length, "int64")
    return relax.op.reshape(relax.op.arange(length, length + 1, 1, "int64"), [])


def letters(layout: str) -> str:
    """One for each axis. A small one is the inner part of its capital."""
    return re.sub(r"\d", "", layout)


class View(NamedTuple):
    """A tensor of type `ty` in layout `theirs`, as the kernels see it: in layout `ours`, with `dtype`."""

    ty: relax.TensorType
    theirs: str
    ours: str
    dtype: str

    def our_shape(self, name: str) -> list[Any]:
        lengths = dict(zip(letters(self.theirs), shape_of(name, self.ty)))
        inner = {axis.upper(): length for axis, length in lengths.items() if axis.islower()}
        return [lengths[axis] * inner[axis] if axis in inner else lengths[axis] for axis in self.ours]

    def stand_in(self, name: str) -> relax.Var:
        return relax.Var(name, relax.TensorType(self.our_shape(name), self.dtype, self.ty.vdevice))

    def to_ours(self, bb: relax.BlockBuilder, tensor: relax.Expr) -> relax.Expr:
        tensor = _permuted(bb, tensor, letters(self.theirs), self._split)
        if len(self._split) > len(self.ours):
            tensor = bb.emit(relax.op.reshape(tensor, self.our_shape("tensor")))
        return as_dtype(bb, tensor, self.dtype)

    def to_theirs(self, bb: relax.BlockBuilder, tensor: relax.Expr) -> relax.Expr:
        tensor = as_dtype(bb, bb.emit(tensor), str(self.ty.dtype))
        if len(self._split) > len(self.ours):
            lengths = dict(zip(letters(self.theirs), self.ty.shape.values))
            tensor = bb.emit(relax.op.reshape(tensor, [lengths[axis] for axis in self._split]))
        return _permuted(bb, tensor, self._split, letters(self.theirs))

    @property
    def _split(self) -> list[str]:
        """Their axes in our order."""
        return [part for axis in self.ours for part in (axis, axis.lower()) if part in self.theirs]


def _permuted(bb: relax.BlockBuilder, tensor: relax.Expr, old: Sequence[str], new: Sequence[str]) -> relax.Expr:
    if list(old) == list(new):
        return tensor
    return bb.emit(relax.op.permute_dims(tensor, [old.index(axis) for axis in new]))
