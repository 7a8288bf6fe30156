"""Multi-scale deformable attention on `te.Tensor`s."""

from collections.abc import Sequence
from typing import cast

from tvm import te

from .. import arguments
from ..function import Described, TensorFunction
from ..operator import BACKWARD
from .workload import NAME, AttentionWorkload


def _forward(
    value: te.Tensor,
    shapes: te.Tensor,
    locations: te.Tensor,
    weights: te.Tensor,
    points: Sequence[int] | None = None,
    in_pixels: bool = False,
) -> Described:
    """For each query and head, the weighted sum of bilinear samples of `value`, as (batch, queries, heads x channels).

    `value` is (batch, pixels of all levels, heads, channels), and `shapes` holds each level's height and width in
    int64. `locations` is (batch, queries, heads, levels, points, 2), as (x, y) from 0 to 1 unless `in_pixels`.
    Given `points`, a count for each level, it and `weights` have one axis for the levels and their points.
    """
    if isinstance(shapes, te.Tensor) and str(shapes.dtype) != "int64":
        raise TypeError(f"shapes must be int64, got {shapes.dtype}")
    tensors = [value, shapes, locations, weights]
    specs = [
        arguments.float_tensor("value", value, (4,)),
        arguments.float_tensor("shapes", shapes, (2,), also="int64"),
        arguments.float_tensor("locations", locations, (5, 6)),
        arguments.float_tensor("weights", weights, (4, 5)),
    ]
    dtypes = [spec.dtype for spec in specs if spec.name != "shapes"]
    workload = AttentionWorkload.create([spec.shape for spec in specs], dtypes, points, in_pixels)
    arguments.match_inputs(workload, tensors)
    return Described(workload, tensors)


def _backward(
    grad: te.Tensor,
    value: te.Tensor,
    shapes: te.Tensor,
    locations: te.Tensor,
    weights: te.Tensor,
    points: Sequence[int] | None = None,
    in_pixels: bool = False,
    deterministic: bool = False,
) -> Described:
    """The gradients of a multi-scale deformable attention's value, locations and weights."""
    arguments.float_tensor("grad", grad, (3,))
    forward, tensors, _ = _forward(value, shapes, locations, weights, points, in_pixels)
    workload = cast(AttentionWorkload, forward).for_pass(BACKWARD, deterministic)
    arguments.match_inputs(workload, [grad, *tensors])
    return Described(workload, [grad, *tensors])


forward = TensorFunction(NAME, _forward)
backward = TensorFunction(f"{NAME}_backward", _backward)
