"""The indexing that `run_decompositions` makes of an interpolation, where TVM's importer gets it wrong."""

from typing import Any

from tvm import relax

from ..layer import same_length, shape_of


def _index(node: Any, importer: Any) -> relax.Expr:
    """Indices that each run along an axis of their own select a grid. With three, TVM loses the axes before them."""
    bb, (data, indices) = importer.block_builder, importer.retrieve_args(node)
    first = next(at for at, index in enumerate(indices) if index is not None)
    if not (first and len(indices) - first > 2 and _is_grid(indices[first:])):
        return importer._index_tensor(node)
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


EXPORTED = {"index.Tensor": _index, "clamp.default": _clamp}
