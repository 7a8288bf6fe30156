"""Exported indexing that TVM's importer gets wrong, such as what `run_decompositions` makes of an interpolation."""

import math
from typing import Any

from tvm import relax

from ..layer import same_length, shape_of
from ..views import as_dtype


def _index(node: Any, importer: Any) -> relax.Expr:
    """With several indices TVM mixes up the axes, and it reads outside the tensor for a negative one."""
    bb, (data, indices) = importer.block_builder, importer.retrieve_args(node)
    _refuse_masks(indices)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if len(given) == 1:
        return bb.emit(relax.op.take(data, *given.values(), *given, mode="wrap"))
    if _is_grid(indices[min(given) :]):
        for axis, index in given.items():
            data = bb.emit(relax.op.take(data, relax.op.flatten(index), axis, mode="wrap"))
        return data
    shape = shape_of("data", data.ty)
    if all(isinstance(shape[axis], int) for axis in given):
        return _take_together(bb, data, given)
    if len(given) < len(indices):
        raise ValueError("beside a whole axis, several indices must be into axes of a static length")
    return bb.emit(importer._index_tensor(node))


def _take_together(bb: relax.BlockBuilder, data: relax.Expr, indices: dict[int, relax.Expr]) -> relax.Expr:
    """From their axes merged into one. That comes first if they are not neighbours, as in NumPy."""
    shape, flat = shape_of("data", data.ty), relax.const(0, "int64")
    for axis, index in indices.items():
        length = relax.const(shape[axis], "int64")
        flat = bb.emit(flat * length + relax.op.floor_mod(as_dtype(bb, index, "int64"), length))
    others = [axis for axis in range(len(shape)) if axis not in indices]
    place = min(indices) if max(indices) - min(indices) < len(indices) else 0
    before, after = others[:place], others[place:]
    lengths = [shape[axis] for axis in others]
    lengths.insert(place, math.prod(shape[axis] for axis in indices))
    merged = relax.op.reshape(relax.op.permute_dims(data, [*before, *indices, *after]), lengths)
    return bb.emit(relax.op.take(merged, flat, place, mode="clip"))


def _index_put(node: Any, importer: Any) -> relax.Expr:
    """TVM would read a mask as indices, and pair the whole axes with each other."""
    bb, (data, indices, values, *accumulate) = importer.block_builder, importer.retrieve_args(node)
    whole = [index is None for index in indices]
    mask = indices[-1]
    if whole == [*[True] * (len(whole) - 1), False] and str(mask.ty.dtype) == "bool" and values.ty.ndim == 0:
        last_axes = range(mask.ty.ndim, data.ty.ndim - sum(whole))
        mask = relax.op.expand_dims(mask, list(last_axes)) if last_axes else mask
        return bb.emit(relax.op.where(mask, data + values if any(accumulate) else values, data))
    _refuse_masks(indices)
    if any(whole[1:]):
        raise ValueError("only the first axis may be whole beside the indices of an assignment")
    return importer._index_put(node)


def _refuse_masks(indices: list[Any]) -> None:
    if any(index is not None and str(index.ty.dtype) in ("bool", "uint8") for index in indices):
        raise ValueError("a mask selects a number of elements that only the data decide: use torch.where")


def _is_grid(indices: list[Any]) -> bool:
    """Whether their shapes are like (d, 1, 1), (h, 1) and (w,)."""
    return all(
        index is not None
        and index.ty.ndim == len(indices) - at
        and all(same_length(length, 1) for length in shape_of("index", index.ty)[1:])
        for at, index in enumerate(indices)
    )


def _clamp(node: Any, importer: Any) -> relax.Expr:
    """TVM makes a missing bound infinite, which integers cannot be."""
    data, *given = importer.retrieve_args(node)
    bounds = dict(zip(("min", "max"), given)) | dict(node.kwargs)
    if "int" not in str(data.ty.dtype) or not all(isinstance(bound, int | None) for bound in bounds.values()):
        return importer._clamp(node)
    for name, limit in (("min", relax.op.maximum), ("max", relax.op.minimum)):
        if bounds.get(name) is not None:
            data = importer.block_builder.emit(limit(data, relax.const(bounds[name], str(data.ty.dtype))))
    return data


def _select(node: Any, importer: Any) -> relax.Expr:
    """TVM reads before the tensor's start for a negative index."""
    data, axis, index = importer.retrieve_args(node)
    if not isinstance(index, int) or index >= 0:
        return importer._select(node)
    return importer.block_builder.emit(relax.op.take(data, relax.const(index, "int64"), axis, mode="wrap"))


EXPORTED = {"index.Tensor": _index, "index_put.default": _index_put, "select.int": _select, "clamp.default": _clamp}
