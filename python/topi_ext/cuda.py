"""Compute and schedule pairs, as in old TOPI. Each gives the implementation that the logs in force choose."""

from typing import Any

from .ops.conv import calls as _conv
from .ops.deform_conv import calls as _deform
from .ops.operator import Operator
from .ops.resize import calls as _resize
from .ops.roi_align import calls as _roi


def _pair(operator: Operator) -> tuple[Any, Any]:
    return operator.compute, operator.schedule


conv1d, schedule_conv1d = _pair(_conv.conv1d)
conv1d_backward_data, schedule_conv1d_backward_data = _pair(_conv.conv1d_backward_data)
conv1d_backward_weight, schedule_conv1d_backward_weight = _pair(_conv.conv1d_backward_weight)
conv2d, schedule_conv2d = _pair(_conv.conv2d)
conv2d_backward_data, schedule_conv2d_backward_data = _pair(_conv.conv2d_backward_data)
conv2d_backward_weight, schedule_conv2d_backward_weight = _pair(_conv.conv2d_backward_weight)
conv3d, schedule_conv3d = _pair(_conv.conv3d)
conv3d_backward_data, schedule_conv3d_backward_data = _pair(_conv.conv3d_backward_data)
conv3d_backward_weight, schedule_conv3d_backward_weight = _pair(_conv.conv3d_backward_weight)
conv2d_nchw, schedule_conv2d_nchw = _pair(_conv.conv2d_nchw)
conv2d_nhwc, schedule_conv2d_nhwc = _pair(_conv.conv2d_nhwc)
conv1d_transpose, schedule_conv1d_transpose = _pair(_conv.conv1d_transpose)
conv2d_transpose, schedule_conv2d_transpose = _pair(_conv.conv2d_transpose)
conv3d_transpose, schedule_conv3d_transpose = _pair(_conv.conv3d_transpose)
conv2d_cudnn, schedule_conv2d_cudnn = _pair(_conv.conv2d_cudnn)
deformable_conv2d, schedule_deformable_conv2d = _pair(_deform.deformable_conv2d)
deformable_conv2d_backward_data, schedule_deformable_conv2d_backward_data = _pair(
    _deform.deformable_conv2d_backward_data
)
deformable_conv2d_backward_weight, schedule_deformable_conv2d_backward_weight = _pair(
    _deform.deformable_conv2d_backward_weight
)
deformable_conv3d, schedule_deformable_conv3d = _pair(_deform.deformable_conv3d)
deformable_conv3d_backward_data, schedule_deformable_conv3d_backward_data = _pair(
    _deform.deformable_conv3d_backward_data
)
deformable_conv3d_backward_weight, schedule_deformable_conv3d_backward_weight = _pair(
    _deform.deformable_conv3d_backward_weight
)
resize, schedule_resize = _pair(_resize.resize)
resize_backward, schedule_resize_backward = _pair(_resize.resize_backward)
roi_align, schedule_roi_align = _pair(_roi.roi_align)
roi_align_backward, schedule_roi_align_backward = _pair(_roi.roi_align_backward)
