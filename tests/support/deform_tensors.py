"""PyTorch inputs of a deformable convolution, and calls that take them in one order."""

import contextlib
import math

import torch
import torchvision

from topi_ext.torch import deform_conv2d, deform_conv3d

from .tensors import CASES, random


def operands(shape, weight, device, dtype=torch.float32, last=False, offset_groups=1, masked=True, **attributes):
    """The input, the offsets, the weight and the mask. The offsets keep off whole numbers."""
    rank, meta = len(shape) - 2, [torch.empty(size, device="meta") for size in (shape, weight)]
    out = getattr(torch.nn.functional, f"conv{rank}d")(*meta, groups=shape[1] // weight[1], **attributes).shape[2:]
    samples = offset_groups * math.prod(weight[2:])
    shapes = [shape, [shape[0], rank * samples, *out], weight, [shape[0], samples, *out]]
    x, offset, kernel, mask = (random(size, device, dtype, last, seed) for seed, size in enumerate(shapes))
    offset = (offset * 16).floor() / 8 + 1 / 16
    return [x, offset, kernel / math.prod(weight[1:]) ** 0.5, mask.sigmoid()][: 3 + masked]


def both(**attributes):
    """Our call and torchvision's."""

    def ours(x, offset, weight, mask=None, bias=None):
        return (deform_conv2d if x.ndim == 4 else deform_conv3d)(x, offset, weight, bias, mask=mask, **attributes)

    def peer(x, offset, weight, mask=None, bias=None):
        return torchvision.ops.deform_conv2d(x, offset, weight, bias, mask=mask, **attributes)

    return ours, peer


def case(name, device):
    """A case's inputs, our call and torchvision's."""
    args, dtype = CASES[name]["args"], getattr(torch, CASES[name]["dtype"])
    attributes = {field: tuple(args[field]) for field in ("stride", "padding", "dilation")}
    moved = dict(offset_groups=args["offset_groups"], masked=args["mask"])
    return operands(args["input"], args["weight"], device, dtype, **moved, **attributes), *both(**attributes)


def aim(offset, target):
    """Offsets that move every tap of a padded 3 x 3 kernel to `target` (y, x), plus these."""
    height, width = offset.shape[2:]
    grid = torch.meshgrid(*(torch.arange(n, device=offset.device) for n in (3, 3, height, width)), indexing="ij")
    starts = torch.stack([grid[0] + grid[2], grid[1] + grid[3]], 2).flatten(0, 2) - 1
    return (offset + torch.tensor(target * 9, device=offset.device)[:, None, None] - starts).to(offset.dtype)


@contextlib.contextmanager
def deterministic(wanted=True):
    before = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = wanted
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before
