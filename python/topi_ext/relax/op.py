"""topi_ext's operators as Relax ops. Each takes the arguments of the TE function of its name."""

from ..ops.conv import calls as _conv
from ..ops.deform_conv import calls as _deform
from ..ops.operator import Operator as _Operator
from ..ops.resize import calls as _resize
from ..ops.roi_align import calls as _roi
from .layer import Axis as _Axis
from .layer import RelaxOp as _RelaxOp

_BATCH, _BOXES, _WEIGHTS = _Axis.BATCH, _Axis.BOXES, _Axis.WEIGHTS


def _passes(calls: object, name: str) -> list[_Operator]:
    return [getattr(calls, name + suffix) for suffix in ("", "_backward_data", "_backward_weight")]


def _plain(name: str) -> tuple[_RelaxOp, _RelaxOp, _RelaxOp]:
    forward, data, weight = _passes(_conv, name)
    return (
        _RelaxOp(forward, _BATCH, data=_BATCH, kernel=_WEIGHTS),
        _RelaxOp(data, _BATCH, grad=_BATCH, kernel=_WEIGHTS, input_shape=_BATCH),
        _RelaxOp(weight, _WEIGHTS, grad=_BATCH, data=_BATCH),
    )


def _deformable(name: str) -> tuple[_RelaxOp, _RelaxOp, _RelaxOp]:
    forward, data, weight = _passes(_deform, name)
    return (
        _RelaxOp(forward, _BATCH, data=_BATCH, offset=_BATCH, kernel=_WEIGHTS, mask=_BATCH),
        _RelaxOp(data, _BATCH, grad=_BATCH, data=_BATCH, offset=_BATCH, kernel=_WEIGHTS, mask=_BATCH),
        _RelaxOp(weight, _WEIGHTS, grad=_BATCH, data=_BATCH, offset=_BATCH, mask=_BATCH),
    )


conv1d, conv1d_backward_data, conv1d_backward_weight = _plain("conv1d")
conv2d, conv2d_backward_data, conv2d_backward_weight = _plain("conv2d")
conv3d, conv3d_backward_data, conv3d_backward_weight = _plain("conv3d")
deformable_conv2d, deformable_conv2d_backward_data, deformable_conv2d_backward_weight = _deformable("deformable_conv2d")
deformable_conv3d, deformable_conv3d_backward_data, deformable_conv3d_backward_weight = _deformable("deformable_conv3d")
resize = _RelaxOp(_resize.resize, _BATCH, data=_BATCH)
resize_backward = _RelaxOp(_resize.resize_backward, _BATCH, grad=_BATCH)
roi_align = _RelaxOp(_roi.roi_align, _BOXES, data=_BATCH, rois=_BOXES)
roi_align_backward = _RelaxOp(
    _roi.roi_align_backward, _BATCH, grad=_BOXES, rois=_BOXES, input_shape=_BATCH, index=_BOXES
)
