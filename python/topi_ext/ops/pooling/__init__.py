"""Max and average pooling in 1-D to 3-D, and their gradients. Adaptive average pooling is a resize by area."""

from ..operator import BACKWARD, FORWARD, RESULT, Image, Operator, Pass
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import PoolWorkload

__all__ = ["OPERATOR", "PoolWorkload"]

OPERATOR = Operator(
    "pooling",
    "pooling",
    PoolWorkload,
    operands={"data": Image("input"), RESULT: Image(), "index": Image(differentiable=False, optional=True)},
    passes={
        FORWARD: Pass(calls.FORWARDS, reads=("data",), gives=(RESULT, "index"), own_arguments=("with_index",)),
        BACKWARD: Pass(calls.BACKWARDS, reads=(RESULT, "index"), gives=("data",), sized_by={"input_size": "size"}),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
    is_linear=True,
)
