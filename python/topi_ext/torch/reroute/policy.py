"""Where the stock kernel is likely to be the faster one."""

import math

from tvm.target import Target

from ... import strategy
from ...autotvm.dispatch import DispatchContext
from ...autotvm.implementation import Template
from ...ops.conv import ConvWorkload
from ...ops.conv import scheduled as conv
from ...ops.deform_conv import scheduled as deform
from ...ops.resize import ResizeWorkload
from ...ops.resize import scheduled as resize
from ...ops.roi_align import scheduled as roi
from ...runtime.workload import Workload

_CLOSE = 1.5  # A record this near is of the same layer, at another batch or image size.
_DENSE_CHANNELS = 32  # From this many channels a group, cuDNN fills the tensor cores.
_CATCH_ALLS = (conv.General, deform.General, resize.Separable, roi.General)


def is_dense(workload: Workload) -> bool:
    return type(workload) is ConvWorkload and (workload.groups == 1 or workload.in_channels >= _DENSE_CHANNELS)


def objection_to_workload(workload: Workload, target: Target, deterministic: bool) -> str | None:
    """Why not even to choose a config, which takes far longer than this check."""
    if type(workload) is ConvWorkload:
        winner = _close_winner(workload, target, "in_channels", "out_channels")
        if winner and _is_extern(winner, workload, target):
            return "cuDNN won in the logs"
        if not winner and is_dense(workload):
            return "dense convolution, with no record of ours winning"
    is_area = isinstance(workload, ResizeWorkload) and workload.method == "area"
    if is_area and not deterministic and not _close_winner(workload, target, "method"):
        return "area pooling, with no record"
    return None


def objection_to_template(template: Template, workload: Workload, deterministic: bool) -> str | None:
    if template.is_extern:
        return "cuDNN is our choice too"
    # Of the stock kernels, only convolution's have deterministic forms.
    if isinstance(template, _CATCH_ALLS) and (not deterministic or type(workload) is ConvWorkload):
        return f"only the slow {template.name} takes it"
    return None


def _close_winner(workload: Workload, target: Target, *equal_fields: str) -> str | None:
    """The fastest implementation in the nearest close record, even if it is not installed here."""
    nearest, winner = math.inf, None
    for inp, _ in DispatchContext.current.winners(target, workload.op):
        alike = all(inp.workload.get(field) == getattr(workload, field) for field in equal_fields)
        if alike and (distance := workload.distance(inp.workload)) < nearest:
            nearest, winner = distance, inp.config.implementation
    return winner if nearest <= _CLOSE else None


def _is_extern(name: str, workload: Workload, target: Target) -> bool:
    implementations = strategy.get_strategy(workload, target).implementations
    return any(one.template.is_extern and one.template.name == name for one in implementations)
