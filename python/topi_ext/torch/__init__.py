"""Differentiable operators on PyTorch tensors, with the signatures of `torch.nn.functional` and `torchvision.ops`.

`enable` gives their kernels to models that call PyTorch's own.
"""

from . import compat
from .ops.border_pad import pad
from .ops.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .ops.dcn import dcnv3, dcnv4
from .ops.deform_conv import DeformConv2d, deform_conv2d, deform_conv3d
from .ops.deformable_attention import multi_scale_deformable_attention
from .ops.grid_sample import grid_sample
from .ops.normalisation import batch_norm, group_norm, instance_norm, layer_norm
from .ops.pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from .ops.resize import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, interpolate
from .ops.roi_align import MultiScaleRoIAlign, RoIAlign, roi_align
from .reporting import report
from .reroute.recording import record
from .reroute.switch import disable, enable, wait

__all__ = [
    "DeformConv2d",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "compat",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "deform_conv3d",
    "disable",
    "enable",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "multi_scale_deformable_attention",
    "pad",
    "record",
    "report",
    "roi_align",
    "wait",
]
