"""Batch, instance, group and layer norm as one operator, and its gradient."""

from ..operator import BACKWARD, FORWARD, RESULT, Axis, Image, LikeResult, Operator, Pass, Plain
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import NormWorkload

__all__ = ["OPERATOR", "NormWorkload"]


def _statistic(keyword: str = "") -> Plain:
    return Plain(keyword, Axis.WEIGHTS, differentiable=False, optional=True)


OPERATOR = Operator(
    "normalisation",
    "normalisation",
    NormWorkload,
    operands={
        "data": Image("input"),
        "weight": Plain("weight", Axis.WEIGHTS, optional=True),
        "bias": Plain("bias", Axis.WEIGHTS, optional=True),
        "running_mean": _statistic("running_mean"),
        "running_var": _statistic("running_var"),
        "residual": LikeResult("residual", optional=True),
        RESULT: LikeResult(),
        **{name: _statistic() for name in ("mean", "rstd", "new_mean", "new_var")},
    },
    passes={
        FORWARD: Pass(
            calls.forward,
            reads=("data", "weight", "bias", "running_mean", "running_var", "residual"),
            gives=(RESULT, "mean", "rstd", "new_mean", "new_var"),
        ),
        BACKWARD: Pass(
            calls.backward,
            reads=(RESULT, "data", "mean", "rstd", "weight", "bias", "residual"),
            gives=("data", "weight", "bias", "residual"),
        ),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
)
