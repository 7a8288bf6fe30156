"""Resize in 1-D to 3-D, and its exact transpose."""

from ..operator import BACKWARD, FORWARD, RESULT, Image, Operator, Pass
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import ResizeWorkload

__all__ = ["OPERATOR", "ResizeWorkload"]

OPERATOR = Operator(
    "resize",
    "resize",
    ResizeWorkload,
    operands={"data": Image("input"), RESULT: Image()},
    passes={
        FORWARD: Pass(
            [calls.resize],
            reads=("data",),
            gives=(RESULT,),
            sized_by={"size": "out_size"},
            own_arguments=("extrapolation_value",),
        ),
        BACKWARD: Pass([calls.resize_backward], reads=(RESULT,), gives=("data",), sized_by={"input_size": "size"}),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
    is_linear=True,
    other_functions=calls.ADAPTIVE_POOLS,
)
