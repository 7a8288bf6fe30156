"""Whole models with random weights and data, written with no knowledge of topi_ext."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision import models


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]


class ModulatedDeformable(nn.Module):
    """DCNv2: a plain convolution predicts nine offsets and nine weights for each pixel."""

    def __init__(self, channels: int, stride: Any) -> None:
        super().__init__()
        self.offsets_and_mask = nn.Conv2d(channels, 3 * 9, 3, stride, padding=1)
        self.deform = torchvision.ops.DeformConv2d(channels, channels, 3, stride, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        offsets, logits = self.offsets_and_mask(x).split(18, dim=1)
        return self.deform(x, offsets, torch.sigmoid(logits))


def deformable_resnet50() -> nn.Module:
    net = models.resnet50()
    for stage in (net.layer2, net.layer3, net.layer4):
        for block in stage:
            block.conv2 = ModulatedDeformable(block.conv2.in_channels, block.conv2.stride)
    return net


def inverted_block(channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(channels, channels, 5, stride, padding=2, groups=channels),
        nn.Conv3d(channels, 2 * channels, 1),
        nn.GELU(),
        nn.Conv3d(2 * channels, out_channels, 1),
    )


class UNetLevel(nn.Module):
    """Halves the volume and doubles the channels, for `inner`, and comes back."""

    def __init__(self, channels: int, inner: nn.Module) -> None:
        super().__init__()
        down = inverted_block(channels, channels), inverted_block(channels, 2 * channels, stride=2)
        self.path = nn.Sequential(*down, inner, inverted_block(2 * channels, channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.interpolate(self.path(x), scale_factor=2, mode="trilinear") + x


def depthwise_unet3d() -> nn.Module:
    return nn.Sequential(nn.Conv3d(1, 32, 1), UNetLevel(32, UNetLevel(64, nn.Identity())), nn.Conv3d(32, 8, 1))


class MaskRCNN(nn.Module):
    """Gives the sum of its losses on a dozen fixed objects."""

    def __init__(self) -> None:
        super().__init__()
        self.detector = models.detection.maskrcnn_resnet50_fpn(weights_backbone=None)
        starts, sides = 500 * torch.rand(12, 2), 30 + 250 * torch.rand(12, 2)
        self.register_buffer("boxes", torch.hstack([starts, starts + sides]))
        self.register_buffer("labels", torch.ones(12, dtype=torch.int64))
        self.register_buffer("masks", torch.ones(12, 800, 1200, dtype=torch.uint8))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        targets = [dict(self.named_buffers(recurse=False)) for _ in images]
        return sum(self.detector(list(images.contiguous()), targets).values())


CASES = {
    "resnet50": Case(models.resnet50, (128, 3, 224, 224)),
    "convnext-tiny": Case(models.convnext_tiny, (128, 3, 224, 224)),
    "efficientnet-b3": Case(models.efficientnet_b3, (64, 3, 300, 300)),
    "deeplabv3-mobilenet": Case(
        lambda: models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None), (32, 3, 512, 512)
    ),
    "resnet50-dcnv2": Case(deformable_resnet50, (4, 3, 800, 1344)),
    "mask-rcnn": Case(MaskRCNN, (4, 3, 800, 1200)),
    "depthwise-unet3d": Case(depthwise_unet3d, (2, 1, 96, 96, 96)),
}
