"""A small model with every rerouted operator, and ways to compare its steps."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision.ops import roi_align

import topi_ext.torch as ours

REROUTING = [
    pytest.mark.usefixtures("serving_the_cpu"),
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Conv2d(8, 27, 1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.deform = torchvision.ops.DeformConv2d(8, 8, 3, padding=1)
        self.register_buffer("boxes", torch.tensor([[0, 1.3, 0.7, 9.1, 7.2], [1, 2.2, 3.1, 6.4, 9.3]]))

    def forward(self, x):
        offset, mask = self.dense(x).split([18, 9], 1)
        x = self.deform(self.depthwise(x), offset, mask.sigmoid())
        return roi_align(F.interpolate(x, scale_factor=2.0, mode="bilinear"), self.boxes, 3, sampling_ratio=2)


PASSES = {
    *(f"{op}{end}" for op in ("conv2d", "deformable_conv2d") for end in ("", "_backward_data", "_backward_weight")),
    *(f"{op}{end}" for op in ("resize", "roi_align") for end in ("", "_backward")),
}


def net_and_input(device):
    torch.manual_seed(0)
    x = torch.randn(2, 8, 5, 6).to(device, memory_format=torch.channels_last).requires_grad_()
    return Net().to(device, memory_format=torch.channels_last), x


def step(net, x, call=None):
    """The output, then the gradients of the input and of every parameter."""
    out = (net if call is None else call)(x)
    return [out.detach(), *torch.autograd.grad(out.float().square().sum(), [x, *net.parameters()])]


def assert_same(got, want, tolerance=1e-4):
    for mine, theirs in zip(got, want, strict=True):
        assert (mine.dtype, mine.stride()) == (theirs.dtype, theirs.stride())
        assert (mine - theirs).float().norm() <= tolerance * theirs.float().norm()


def ran_ours():
    """The operators that our kernels ran since this was last called."""
    return {row.op for row in ours.report(clear=True) if row.our_calls}


@contextlib.contextmanager
def at_once():
    """`enable()` in deterministic mode, where no call runs the stock kernel for want of a build."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False), ours.enable():
        yield
