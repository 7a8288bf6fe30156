"""Differentiable operators on PyTorch tensors, with the signatures of `torch.nn.functional` and `torchvision.ops`."""

from .conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .deform_conv import DeformConv2d, deform_conv2d, deform_conv3d
from .resize import interpolate
from .roi import MultiScaleRoIAlign, RoIAlign, roi_align

__all__ = [
    "DeformConv2d",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deform_conv2d",
    "deform_conv3d",
    "interpolate",
    "roi_align",
]
