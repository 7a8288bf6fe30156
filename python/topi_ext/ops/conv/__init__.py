"""Convolution in 1-D to 3-D: forward, backward-data and backward-weight."""

from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, RESULT, Image, Operator, Pass, Weights
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import ConvWorkload

__all__ = ["OPERATOR", "ConvWorkload"]


class _Data(Image):
    def layout(self, workload: ConvWorkload) -> str:
        return workload.layout_of("data")


class _Result(Image):
    def layout(self, workload: ConvWorkload) -> str:
        return workload.layout_of(RESULT)


OPERATOR = Operator(
    "conv",
    "convolution",
    ConvWorkload,
    operands={"data": _Data("input"), "kernel": Weights("weight"), RESULT: _Result()},
    passes={
        FORWARD: Pass(calls.forward, reads=("data", "kernel"), gives=(RESULT,)),
        BACKWARD_DATA: Pass(calls.backward_data, reads=(RESULT, "kernel"), gives=("data",)),
        BACKWARD_WEIGHT: Pass(
            calls.backward_weight, reads=(RESULT, "data"), gives=("kernel",), sized_by={"kernel_size": "kernel"}
        ),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
    is_linear=True,
    other_functions=calls.transposed,
    other_pairs=calls.of_old_topi,
)
