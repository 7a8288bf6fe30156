"""Multi-scale deformable attention, and the gradients of its values, locations and weights."""

from ..operator import BACKWARD, FORWARD, RESULT, Axis, Operator, Pass, Plain
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import AttentionWorkload

__all__ = ["OPERATOR", "AttentionWorkload"]

OPERATOR = Operator(
    "deformable_attention",
    "deformable attention",
    AttentionWorkload,
    operands={
        "value": Plain("value"),
        "shapes": Plain("shapes", Axis.WEIGHTS, differentiable=False),
        "locations": Plain("locations"),
        "weights": Plain("weights"),
        RESULT: Plain(),
    },
    passes={
        FORWARD: Pass([calls.forward], reads=("value", "shapes", "locations", "weights"), gives=(RESULT,)),
        BACKWARD: Pass(
            [calls.backward],
            reads=(RESULT, "value", "shapes", "locations", "weights"),
            gives=("value", "locations", "weights"),
            own_arguments=("deterministic",),
        ),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
)
