"""Exported indexing that TVM's importer gets wrong, such as what `run_decompositions` makes of an interpolation."""

import functools
import itertools
import math
from collections.abc import Collection
from typing import Any

from tvm import relax

from ..layer import same_length, shape_of
from ..translation import exported_arguments
from ..views import as_dtype, length_tensor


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


def _others_and_place(rank: int, indexed: Collection[int]) -> tuple[list[int], int]:
    """The whole axes, and where the picked ones go among them: first unless they are neighbours, as in NumPy."""
    are_neighbours = max(indexed) - min(indexed) < len(indexed)
    return [axis for axis in range(rank) if axis not in indexed], min(indexed) if are_neighbours else 0


def _take_together(bb: relax.BlockBuilder, data: relax.Expr, indices: dict[int, relax.Expr]) -> relax.Expr:
    """From their axes merged into one."""
    shape, flat = shape_of("data", data.ty), relax.const(0, "int64")
    for axis, index in indices.items():
        length = relax.const(shape[axis], "int64")
        flat = bb.emit(flat * length + relax.op.floor_mod(as_dtype(bb, index, "int64"), length))
    others, place = _others_and_place(len(shape), indices)
    before, after = others[:place], others[place:]
    lengths = [shape[axis] for axis in others]
    lengths.insert(place, math.prod(shape[axis] for axis in indices))
    merged = relax.op.reshape(relax.op.permute_dims(data, [*before, *indices, *after]), lengths)
    return bb.emit(relax.op.take(merged, flat, place, mode="clip"))


def _index_put(node: Any, importer: Any) -> relax.Expr:
    """TVM would read a mask as indices, pair the whole axes with each other, and read past values that broadcast."""
    bb, (data, indices, values, *accumulate) = importer.block_builder, importer.retrieve_args(node)
    whole = [index is None for index in indices]
    mask = indices[-1]
    if whole == [*[True] * (len(whole) - 1), False] and str(mask.ty.dtype) == "bool" and values.ty.ndim == 0:
        last_axes = range(mask.ty.ndim, data.ty.ndim - sum(whole))
        mask = relax.op.expand_dims(mask, list(last_axes)) if last_axes else mask
        return bb.emit(relax.op.where(mask, data + values if any(accumulate) else values, data))
    _refuse_masks(indices)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    return _scattered(bb, data, given, values, "add" if any(accumulate) else "update")


def _scattered(
    bb: relax.BlockBuilder, data: relax.Expr, indices: dict[int, relax.Expr], values: relax.Expr, reduction: str
) -> relax.Expr:
    """With the indexed axes first. `scatter_nd` goes through the indices in order, so a repeated one loses nothing."""
    shape, wide = shape_of("data", data.ty), {axis: as_dtype(bb, index, "int64") for axis, index in indices.items()}
    picked = shape_of("index", bb.normalize(functools.reduce(relax.op.add, wide.values())).ty)
    others, place = _others_and_place(len(shape), indices)
    lengths, count = [shape[axis] for axis in others], math.prod(picked)
    if isinstance(count, int) and not count:
        return data
    values = relax.op.broadcast_to(values, [*lengths[:place], *picked, *lengths[place:]])
    rows = relax.op.reshape(values, [*lengths[:place], count, *lengths[place:]])
    rows = relax.op.permute_dims(rows, [place, *range(place), *range(place + 1, len(others) + 1)])
    places = (
        relax.op.floor_mod(relax.op.broadcast_to(index, list(picked)), length_tensor(shape[axis]))
        for axis, index in wide.items()
    )
    table = relax.op.concat([relax.op.reshape(one, [count, 1]) for one in places], 1)
    order = [*indices, *others]
    out = relax.op.scatter_nd(relax.op.permute_dims(data, order), table, rows, reduction)
    return bb.emit(relax.op.permute_dims(out, [order.index(axis) for axis in range(len(shape))]))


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
    """TVM reads before the tensor's start for a negative index, and prints a warning for any other."""
    data, axis, index = importer.retrieve_args(node)
    if not isinstance(index, int):
        return importer._select(node)
    return importer.block_builder.emit(relax.op.take(data, relax.const(index, "int64"), axis, mode="wrap"))


def _is_empty(like: Any) -> bool:
    return all(isinstance(length, int) for length in like.shape) and not like.numel()


def _empty(bb: relax.BlockBuilder, like: Any) -> relax.Expr:
    return bb.emit(relax.op.zeros(list(like.shape), str(like.dtype).removeprefix("torch.")))


def _slice(node: Any, importer: Any) -> relax.Expr:
    """TVM refuses one that ends before it starts."""
    like = node.meta["val"]
    return _empty(importer.block_builder, like) if _is_empty(like) else importer._slice(node)


def _split(node: Any, importer: Any) -> relax.Expr:
    """TVM's takes no empty part, and has no gradient for a single one."""
    bb, given = importer.block_builder, exported_arguments(node, importer)
    sizes = [size for size, like in zip(given["split_sizes"], node.meta["val"]) if not _is_empty(like)]
    if len(sizes) == len(node.meta["val"]) > 1:
        return importer._split(node)
    parts = [given["input"]]
    if len(sizes) > 1:
        split = bb.emit(relax.op.split(given["input"], [*itertools.accumulate(sizes[:-1])], given["dim"]))
        parts = [bb.emit(split[place]) for place in range(len(sizes))]
    return relax.Tuple([_empty(bb, like) if _is_empty(like) else parts.pop(0) for like in node.meta["val"]])


def _cat(node: Any, importer: Any) -> relax.Expr:
    """TVM's gradient takes no empty part."""
    bb, axis = importer.block_builder, exported_arguments(node, importer)["dim"]
    parts = [importer.env[part] for part in node.args[0] if not _is_empty(part.meta["val"])]
    return bb.emit(relax.op.concat(parts, axis)) if parts else _empty(bb, node.meta["val"])


def _as_strided(node: Any, importer: Any) -> relax.Expr:
    """TVM makes it a reshape, whatever the order in which PyTorch stores the tensor."""
    if not (like := node.args[0].meta["val"]).is_contiguous() or like.storage_offset():
        raise ValueError("its input must be contiguous, and start where its storage does")
    return importer._as_strided(node)


EXPORTED = {
    "index.Tensor": _index,
    "index_put.default": _index_put,
    "select.int": _select,
    "slice.Tensor": _slice,
    "split_with_sizes.default": _split,
    "cat.default": _cat,
    "as_strided.default": _as_strided,
    "clamp.default": _clamp,
}
