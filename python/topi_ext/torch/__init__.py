"""Differentiable operators on PyTorch tensors, with the signatures of `torch.nn.functional`."""

from .conv import conv1d, conv2d, conv3d
from .resize import interpolate

__all__ = ["conv1d", "conv2d", "conv3d", "interpolate"]
