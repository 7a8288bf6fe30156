"""Under `enable()`, PyTorch's normalisations give what they gave before."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.rerouting import assert_same, at_once, ran_ours, step, with_python_calls
from support.tensors import random
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.choosing import guess

PASSES = {f"{kind}_norm{end}" for kind in ("batch", "instance", "group", "layer") for end in ("", "_backward")}
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


class Norms(nn.Module):
    """Each layer reads the input, and the result also tells their dtypes and strides."""

    def __init__(self):
        super().__init__()
        self.images = nn.ModuleList([nn.BatchNorm2d(8), nn.InstanceNorm2d(8, affine=True), nn.GroupNorm(2, 8)])
        self.layer = nn.LayerNorm(8)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = random(8, "cpu", seed=seed)

    def forward(self, x):
        results = [*(layer(x) for layer in self.images), self.layer(x.movedim(1, -1))]
        self.forms = [(one.dtype, one.stride()) for one in results]
        return torch.cat([one.float().flatten() for one in results]).relu_() + 1


def twins(device, last=True, dtype=torch.float32):
    net = Norms().to(device)
    return net, copy.deepcopy(net), random((3, 8, 4, 6), device, dtype, last).requires_grad_()


def stepped(net, x, call=None):
    return [*step(net, x, call), *(buffer.float() + 1 for buffer in net.buffers())]


def assert_like_stock(device, last, dtype=torch.float32, tolerance=1e-4, prepare=lambda net: net):
    """For three steps. It gives how often the last entered our Python code."""
    mine, theirs, x = twins(device, last, dtype)
    for net in (mine, theirs):
        prepare(net)

    def one_step(net):
        def forward(x):
            with torch.autocast(device, dtype, enabled=x.dtype != net.layer.weight.dtype):
                return net(x)

        return stepped(net, x, forward)

    want = [one_step(theirs) for _ in range(3)][-1]
    with at_once():
        got, entered = [with_python_calls(lambda: one_step(mine)) for _ in range(3)][-1]
    assert_same(got, want, tolerance, strides=False)
    assert mine.forms == theirs.forms
    return entered


def test_a_step_matches_stock_and_repeats_without_python_on_either_sides_kernels(device, monkeypatch):
    with at_once():  # Builds the native code.
        F.layer_norm(torch.ones(0, 1, device=device), [1])
        ours.wait()
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, 1e-2)
    assert assert_like_stock(device, True, dtype, tolerance) == 0
    assert assert_like_stock(device, True, dtype, tolerance, nn.Module.eval) == 0
    assert ran_ours() == PASSES
    monkeypatch.setattr(guess, "objection", lambda *_: "for the test")
    for last in (False, True):
        with autotvm.apply_history_best([]):
            assert assert_like_stock(device, last, dtype, tolerance) == 0
            assert assert_like_stock(device, last, torch.bfloat16, 2e-2, lambda net: net.bfloat16()) == 0
    assert not ran_ours()


@on_gpu
def test_so_does_one_in_bfloat16_which_cudnn_does_not_take(device):
    assert_like_stock(device, False, torch.bfloat16, 1e-2)
    assert ran_ours() == PASSES


def test_either_side_may_run_either_pass_of_a_batch_norm(device):
    layer, _, x = twins(device)
    want = step(layer := layer.images[0], x, lambda x: layer(x).relu())[1:]
    for forward, backward in ((at_once, torch.enable_grad), (torch.enable_grad, at_once)):
        with forward():
            loss = layer(x).relu().square().sum()
        with backward():
            assert_same(torch.autograd.grad(loss, [x, *layer.parameters()]), want)
        assert ran_ours() == {"batch_norm" if forward is at_once else "batch_norm_backward"}


@on_cpu
def test_our_node_outlasts_disable(device):
    mine, theirs, x = twins(device)
    with at_once():
        loss = mine(x).square().sum()
    assert_same(torch.autograd.grad(loss, [x, *mine.parameters()]), step(theirs, x)[1:], strides=False)


@on_cpu
def test_second_and_forward_mode_derivatives_and_checkpoints_work(device):
    def derivatives(net, x):
        net.images[0].track_running_stats = False  # Function transforms refuse their update.
        first = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)[0]
        second = torch.autograd.grad(first.square().sum(), [x, *net.parameters()])
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x.contiguous(), x.detach().contiguous().sin())
            tangent = torch.autograd.forward_ad.unpack_dual(net(dual)).tangent
        transformed = torch.func.grad(lambda x: net(x).square().sum())(x)
        return [first, *second, tangent, transformed, *step(net, x, lambda x: checkpoint(net, x, use_reentrant=False))]

    mine, theirs, x = twins(device)
    want = derivatives(theirs, x)
    with at_once():
        for _ in range(2):
            assert_same(derivatives(mine, x), want, 1e-3, strides=False)


@on_cpu
def test_a_cumulative_average_and_misaligned_statistics_are_updated(device):
    x, found = random((3, 8, 4, 6), device, last=True), []
    for context in (at_once, torch.enable_grad):
        memory, layer = torch.ones(40, device=device), nn.BatchNorm2d(8, momentum=None, device=device)
        with context():
            for start in (0, 1, 0, 3):
                F.batch_norm(
                    x + start, memory[start : start + 8], memory[start + 16 : start + 24], *layer.parameters(), True
                )
                layer(x + start)
        found.append([memory, layer.running_mean, layer.running_var])
    assert_same(*found)
    assert ran_ours() == {"batch_norm"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiled_and_exported_graphs_keep_pytorchs_operators(device):
    net, _, x = twins(device, last=False)
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)
    for context in (torch.enable_grad, at_once):
        torch.compiler.reset()
        with context(), torch.no_grad():
            torch.compile(net, backend=backend)(x)
            graphs.append(torch.export.export(net.images[2], (x,)).run_decompositions({}).graph_module.code)
    assert graphs[:2] == graphs[2:]


def test_what_stock_refuses_it_still_refuses(device):
    x = torch.ones(2, 6, 3, device=device)
    for call in (
        lambda: torch.group_norm(x, 4),
        lambda: F.layer_norm(x, [6]),
        lambda: F.layer_norm(x, [3], x[0, 0, :2]),
    ):
        with pytest.raises(RuntimeError) as stock:
            call()
        with at_once(), pytest.raises(RuntimeError) as mine:
            call()
        assert str(mine.value) == str(stock.value)


@on_gpu
def test_trials_leave_the_running_statistics_alone(device, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_MEASURE", "1")
    x = random((32, 24, 56, 56), device, torch.bfloat16) + 1
    mine, direct, theirs = ([torch.zeros(24, device=device), torch.ones(24, device=device)] for _ in range(3))
    for _ in range(8):
        F.batch_norm(x, *theirs, training=True)
        ours.batch_norm(x, *direct, training=True)
        with ours.enable():
            F.batch_norm(x, *mine, training=True)
        ours.wait()
    assert_same([*mine, *direct], theirs * 2)
    assert all(row.our_us for row in ours.report())
