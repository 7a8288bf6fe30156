"""Sampling of 2-D and 3-D images at a grid of positions, and the gradients of the image and the grid."""

from ..operator import BACKWARD, FORWARD, RESULT, Image, LikeResult, Operator, Pass, Plain
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import BACKWARD_GRID, GridSampleWorkload

__all__ = ["BACKWARD_GRID", "OPERATOR", "GridSampleWorkload"]

OPERATOR = Operator(
    "grid_sample",
    "grid sampling",
    GridSampleWorkload,
    operands={"data": Image("input"), "grid": Plain("grid"), RESULT: LikeResult()},
    passes={
        FORWARD: Pass([calls.forward], reads=("data", "grid"), gives=(RESULT,)),
        BACKWARD: Pass([calls.backward], reads=(RESULT, "grid"), gives=("data",), own_arguments=("deterministic",)),
        BACKWARD_GRID: Pass([calls.backward_grid], reads=(RESULT, "data", "grid"), gives=("grid",)),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
)
