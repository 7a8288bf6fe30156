"""A small model with every rerouted operator, and ways to compare its steps."""

import contextlib
import sys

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
    out, leaves = (net if call is None else call)(x), [x, *net.parameters()]
    grads = torch.autograd.grad(out.float().square().sum(), leaves)
    # Torchvision's gradients are contiguous, and ours have the input's memory format.
    deformed = {module.weight for module in net.modules() if isinstance(module, torchvision.ops.DeformConv2d)}
    return [out.detach(), *(grad.contiguous() if leaf in deformed else grad for leaf, grad in zip(leaves, grads))]


def accumulated_step(net, x, call):
    """The same from `backward()`, which DDP and reentrant checkpoints need."""
    leaves = [x, *net.parameters()]
    for leaf in leaves:
        leaf.grad = None
    out = call(x)
    out.float().square().sum().backward()
    return [out.detach(), *(leaf.grad for leaf in leaves)]


def assert_same(got, want, tolerance=1e-4, strides=True):
    """A failure lists every tensor that differs, by its place in the step's results."""
    faults = []
    for place, (mine, theirs) in enumerate(zip(got, want, strict=True)):
        forms = [(one.dtype, tuple(one.shape), one.stride() if strides else None) for one in (mine, theirs)]
        error = ((mine - theirs).float().norm() / theirs.float().norm()).item()
        if forms[0] != forms[1] or not error <= tolerance:
            faults.append(f"{place}: {forms[0]} against {forms[1]}, off by {error:.1e}")
    assert not faults, "\n".join([*faults, str(ours.report())])


def assert_all_passes_were_ours():
    table = str(ours.report())
    assert ran_ours() == PASSES, table


def with_python_calls(work):
    """The result, and how often `work` entered our Python kernels."""
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(1) if "topi_ext/torch/" in frame.f_code.co_filename else None)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return work(), len(entered)
    finally:
        sys.setprofile(None)


def ran_ours():
    """The operators that our kernels ran since this was last called."""
    return {row.op for row in ours.report(clear=True) if row.our_calls}


@contextlib.contextmanager
def at_once():
    """`enable()` in deterministic mode, where no call runs the stock kernel for want of a build."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False), ours.enable():
        yield


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def process_group(backend):
    """Of this process alone, on the loopback interface."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()
