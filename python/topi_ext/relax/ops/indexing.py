"""Exported indexing that TVM's importer gets wrong, such as what `run_decompositions` makes of an interpolation."""

from typing import Any

from tvm import relax

from ..layer import same_length, shape_of


def _index(node: Any, importer: Any) -> relax.Expr:
    """Indices that each run along an axis of their own select a grid.

    With three, TVM loses the axes before them. With fewer, it reads outside the tensor for a negative one.
    """
    bb, (data, indices) = importer.block_builder, importer.retrieve_args(node)
    first = next(at for at, index in enumerate(indices) if index is not None)
    if len(indices) == first + 1:
        return bb.emit(relax.op.take(data, indices[first], axis=first, mode="wrap"))
    if not (first and _is_grid(indices[first:])):
        result = bb.emit(importer._index_tensor(node))
        if result.ty.ndim != node.meta["val"].ndim:
            raise ValueError("after a whole axis, several indices must each run along an axis of their own")
        return result
    for at, index in enumerate(indices[first:], first):
        data = bb.emit(relax.op.take(data, relax.op.flatten(index), axis=at, mode="wrap"))
    return data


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


EXPORTED = {"index.Tensor": _index, "select.int": _select, "clamp.default": _clamp}
