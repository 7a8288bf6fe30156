"""The models that measure_models.py times. Each entry takes `channels_last`, and gives a network and its loss.

Weights and data are random, and nothing is downloaded. Two of the models need transformers.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

DEVICE = "cuda"
Loss = Callable[[], Tensor]
Model = Callable[[bool], tuple[nn.Module, Loss]]


def laid_out(thing: Any, rank: int, channels_last: bool) -> Any:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return thing.to(DEVICE, memory_format=formats[rank]) if channels_last else thing.to(DEVICE)


def step_of(build: Callable[[], nn.Module], *shapes: Sequence[int], pick: Callable = lambda out: out) -> Model:
    """The loss is the mean square of each tensor that `pick` takes from the network's output."""

    def model(channels_last: bool) -> tuple[nn.Module, Loss]:
        net = laid_out(build().train(), len(shapes[0]), channels_last)
        inputs = [laid_out(torch.randn(shape, device=DEVICE), len(shape), channels_last) for shape in shapes]

        def loss() -> Any:
            out = pick(net(*inputs))
            return sum(one.float().square().mean() for one in (out if isinstance(out, list | tuple) else [out]))

        return net, loss

    return model


def segformer_b2() -> nn.Module:
    import transformers

    sizes = dict(depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 320, 512], decoder_hidden_size=768, num_labels=150)
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes))


def deformable_detr() -> nn.Module:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    return transformers.DeformableDetrForObjectDetection(transformers.DeformableDetrConfig(backbone_config=backbone))


class Deformable(nn.Module):
    """A DCNv2 layer in place of a 3x3 convolution."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.predict = nn.Conv2d(conv.in_channels, 27, 3, conv.stride, 1)
        self.conv = torchvision.ops.DeformConv2d(conv.in_channels, conv.out_channels, 3, conv.stride, 1)

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = self.predict(x).split([18, 9], 1)
        return self.conv(x, offset, mask.sigmoid())


def resnet50_dcn() -> nn.Module:
    net = torchvision.models.resnet50()
    for block in (*net.layer2, *net.layer3, *net.layer4):
        block.conv2 = Deformable(block.conv2)
    return net


class UNet3d(nn.Module):
    def __init__(self, block: Callable[..., nn.Module], widths: Sequence[int]) -> None:
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.stem, self.head = nn.Conv3d(1, widths[0], 1), nn.Conv3d(widths[0], 8, 1)
        self.encode = nn.ModuleList(nn.Sequential(block(a, a), block(a, b, 2)) for a, b in steps)
        self.decode = nn.ModuleList(block(b, a) for a, b in reversed(steps))

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for stage in self.encode:
            skips.append(x)
            x = stage(x)
        for stage in self.decode:
            x = F.interpolate(stage(x), scale_factor=2, mode="trilinear") + skips.pop()
        return self.head(x)


def mednext_block(a: int, b: int, stride: int = 1) -> nn.Module:
    depthwise = nn.Conv3d(a, a, 5, stride, 2, groups=a)
    return nn.Sequential(depthwise, nn.GroupNorm(a, a), nn.Conv3d(a, 2 * a, 1), nn.GELU(), nn.Conv3d(2 * a, b, 1))


def nnunet_block(a: int, b: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv3d(a, b, 3, stride, 1), nn.InstanceNorm3d(b, affine=True), nn.LeakyReLU(inplace=True))


class VaeBlock(nn.Module):
    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        halves = [(nn.GroupNorm(32, c, eps=1e-6), nn.SiLU(), nn.Conv2d(c, b, 3, padding=1)) for c in (a, b)]
        self.body, self.skip = nn.Sequential(*halves[0], *halves[1]), nn.Conv2d(a, b, 1) if a != b else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


def vae_decoder(widths: Sequence[int] = (512, 512, 256, 128)) -> nn.Module:
    """In the style of a latent diffusion model's."""
    layers: list[nn.Module] = [nn.Conv2d(4, widths[0], 3, padding=1)]
    for level, (a, b) in enumerate(zip((widths[0], *widths), widths)):
        layers += [VaeBlock(a, b), VaeBlock(b, b), VaeBlock(b, b)]
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(b, b, 3, padding=1)] * (level < 3)
    return nn.Sequential(*layers, nn.GroupNorm(32, widths[-1]), nn.SiLU(), nn.Conv2d(widths[-1], 3, 3, padding=1))


def mask_rcnn(channels_last: bool) -> tuple[nn.Module, Loss]:
    net = laid_out(torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None), 4, channels_last)
    images, corner = list(torch.rand(4, 3, 800, 1200, device=DEVICE)), torch.rand(12, 2, device=DEVICE) * 500
    target = {
        "boxes": torch.cat([corner, corner + 30 + torch.rand_like(corner) * 250], 1),
        "labels": torch.ones(12, dtype=torch.long, device=DEVICE),
        "masks": torch.ones(12, 800, 1200, dtype=torch.uint8, device=DEVICE),
    }
    return net, lambda: sum(net(images, [target] * 4).values())


ZOO, IMAGES = torchvision.models, (128, 3, 224, 224)
MODELS: dict[str, Model] = {
    "resnet50": step_of(ZOO.resnet50, IMAGES),
    "convnext-tiny": step_of(ZOO.convnext_tiny, IMAGES),
    "efficientnet-b3": step_of(ZOO.efficientnet_b3, (64, 3, 300, 300)),
    "deeplabv3-mobilenet": step_of(
        lambda: ZOO.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None),
        (32, 3, 512, 512),
        pick=lambda out: out["out"],
    ),
    "segformer-b2": step_of(
        segformer_b2, (16, 3, 512, 512), pick=lambda out: F.interpolate(out.logits, size=512, mode="bilinear")
    ),
    "resnet50-dcnv2": step_of(resnet50_dcn, (4, 3, 800, 1344)),
    "mask-rcnn": mask_rcnn,
    "deformable-detr": step_of(deformable_detr, (4, 3, 800, 1216), pick=lambda out: (out.pred_boxes, out.logits)),
    "raft": step_of(ZOO.optical_flow.raft_large, (10, 3, 368, 496), (10, 3, 368, 496)),
    "mednext": step_of(lambda: UNet3d(mednext_block, (32, 64, 128)), (2, 1, 96, 96, 96)),
    "nnunet": step_of(lambda: UNet3d(nnunet_block, (32, 64, 128, 256)), (2, 1, 128, 128, 128)),
    "vae-decoder": step_of(vae_decoder, (8, 4, 32, 32)),
}
