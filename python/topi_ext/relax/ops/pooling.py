"""Exported pooling, where TVM's importer would drop an argument or make up a result."""

import functools
from typing import Any

import numpy as np
from tvm import relax

from ..pool_gradients import Windows
from ..translation import exported_arguments


def _average(stock: str, node: Any, importer: Any) -> relax.Expr:
    if exported_arguments(node, importer)["divisor_override"] is not None:
        raise ValueError("Relax's pooling has no divisor_override")
    return getattr(importer, stock)(node)


def _maximum(rank: int, node: Any, importer: Any) -> relax.Expr:
    """TVM gives zeros for the indices, and fails on the empty stride that stands for the window's size."""
    bb, given = importer.block_builder, exported_arguments(node, importer)
    x, window = given["input"], given["kernel_size"]
    image = x if x.ty.ndim == rank + 2 else bb.emit(relax.op.expand_dims(x, 0))
    geometry = (window, given["stride"] or window, given["padding"], given["dilation"])
    per_axis = (np.broadcast_to(one, rank).tolist() for one in geometry)
    call = bb.normalize(getattr(relax.op.nn, f"max_pool{rank}d")(image, *per_axis, given["ceil_mode"]))
    results = [bb.emit(call)]
    if any(user.args[1] == 1 for user in node.users):
        results.append(bb.emit(relax.op.astype(Windows(bb, call).first_largest(image, results[0]), "int64")))
    return relax.Tuple([one if image is x else bb.emit(relax.op.squeeze(one, 0)) for one in results])


EXPORTED = {
    **{f"avg_pool{n}d.default": functools.partial(_average, f"_avg_pool{n}d") for n in (2, 3)},
    **{f"max_pool{n}d_with_indices.default": functools.partial(_maximum, n) for n in (2, 3)},
}
