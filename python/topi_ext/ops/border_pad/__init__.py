"""Reflect, replicate and circular padding in 1-D to 3-D, and its exact transpose."""

from ..operator import BACKWARD, FORWARD, RESULT, Image, Operator, Pass
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import PadWorkload

__all__ = ["OPERATOR", "PadWorkload"]

OPERATOR = Operator(
    "border_pad",
    "padding",
    PadWorkload,
    operands={"data": Image("input"), RESULT: Image()},
    passes={
        FORWARD: Pass([calls.pad], reads=("data",), gives=(RESULT,)),
        BACKWARD: Pass([calls.pad_backward], reads=(RESULT,), gives=("data",)),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
    is_linear=True,
)
