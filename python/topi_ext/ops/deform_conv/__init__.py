"""Deformable convolution in 2-D and 3-D: forward, backward-data and backward-weight."""

from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, RESULT, Image, LikeResult, Operator, Pass, Weights
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import DeformWorkload

__all__ = ["OPERATOR", "DeformWorkload"]

OPERATOR = Operator(
    "deform_conv",
    "deformable convolution",
    DeformWorkload,
    operands={
        "data": Image("input"),
        "kernel": Weights("weight"),
        "offset": Image("offset"),
        "mask": Image("mask", optional=True),
        RESULT: LikeResult(),
    },
    passes={
        FORWARD: Pass(calls.forward, reads=("data", "kernel", "offset", "mask"), gives=(RESULT,)),
        BACKWARD_DATA: Pass(
            calls.backward_data, reads=(RESULT, "data", "kernel", "offset", "mask"), gives=("data", "offset", "mask")
        ),
        BACKWARD_WEIGHT: Pass(
            calls.backward_weight,
            reads=(RESULT, "data", "offset", "mask"),
            gives=("kernel",),
            sized_by={"kernel_size": "kernel"},
        ),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
)
