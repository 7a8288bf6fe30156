"""Fast, repeatable gradient and vision operators for TVM, as tensor expressions in the style of TOPI."""

from . import _cudart, autotvm, cuda, strategy  # noqa: F401  The first must come before TVM.
from ._version import VERSION as __version__
from .ops.conv.calls import (
    conv1d,
    conv1d_backward_data,
    conv1d_backward_weight,
    conv1d_transpose,
    conv2d,
    conv2d_backward_data,
    conv2d_backward_weight,
    conv2d_transpose,
    conv3d,
    conv3d_backward_data,
    conv3d_backward_weight,
    conv3d_transpose,
)
from .ops.deform_conv.calls import (
    deformable_conv2d,
    deformable_conv2d_backward_data,
    deformable_conv2d_backward_weight,
    deformable_conv3d,
    deformable_conv3d_backward_data,
    deformable_conv3d_backward_weight,
)
from .ops.resize.calls import resize, resize_backward
from .ops.roi_align.calls import roi_align, roi_align_backward

__all__ = [
    "__version__",
    "autotvm",
    "conv1d",
    "conv1d_backward_data",
    "conv1d_backward_weight",
    "conv1d_transpose",
    "conv2d",
    "conv2d_backward_data",
    "conv2d_backward_weight",
    "conv2d_transpose",
    "conv3d",
    "conv3d_backward_data",
    "conv3d_backward_weight",
    "conv3d_transpose",
    "cuda",
    "deformable_conv2d",
    "deformable_conv2d_backward_data",
    "deformable_conv2d_backward_weight",
    "deformable_conv3d",
    "deformable_conv3d_backward_data",
    "deformable_conv3d_backward_weight",
    "resize",
    "resize_backward",
    "roi_align",
    "roi_align_backward",
    "strategy",
]
