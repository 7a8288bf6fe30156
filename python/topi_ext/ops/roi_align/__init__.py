"""ROIAlign over one map or a feature pyramid, and its gradient."""

from ..operator import BACKWARD, FORWARD, RESULT, Axis, Image, Operator, Pass, Plain
from . import calls, layers, strategy  # noqa: F401  The last registers the implementations.
from .workload import RoiAlignWorkload

__all__ = ["OPERATOR", "RoiAlignWorkload"]

OPERATOR = Operator(
    "roi_align",
    "ROIAlign",
    RoiAlignWorkload,
    operands={
        "data": Image("input"),  # A pyramid has one for each level.
        "rois": Plain("boxes", Axis.BOXES, differentiable=False),
        RESULT: Image(first_axis=Axis.BOXES),
        "index": Image(first_axis=Axis.BOXES, differentiable=False, optional=True),  # In max mode.
    },
    passes={
        FORWARD: Pass(
            [calls.roi_align], reads=("data", "rois"), gives=(RESULT, "index"), sized_by={"output_size": "out_size"}
        ),
        BACKWARD: Pass([calls.roi_align_backward], reads=(RESULT, "index", "rois"), gives=("data",)),
    },
    layers=layers.LAYERS,
    entry=layers.entry,
    is_linear=True,
)
