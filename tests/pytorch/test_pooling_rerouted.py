"""PyTorch's own pooling and padding under `enable()`."""

import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from support.rerouting import assert_same, at_once, deterministic_algorithms, ran_ours
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.choosing import guess
from topi_ext.cli.calls import call_of
from topi_ext.cli.workload_file import Selection, read_rows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
PASSES = {f"{op}{end}" for op in ("max_pool", "avg_pool", "pad") for end in ("", "_backward")}
# The number of spatial axes, and the call.
LAYERS = {
    "max 1": (1, lambda x: F.max_pool1d(x, 3, 2, 1)),
    "max 2": (2, lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "max 3": (3, lambda x: F.max_pool3d(x, 2)),
    "indices 1": (1, lambda x: sum(F.max_pool1d(x, 2, return_indices=True))),
    "indices 2": (2, lambda x: sum(F.max_pool2d(x, 2, dilation=2, return_indices=True))),
    "indices 3": (3, lambda x: sum(F.max_pool3d(x, 3, 1, 1, return_indices=True))),
    "avg 1": (1, lambda x: F.avg_pool1d(x, 2)),
    "avg 2": (2, lambda x: F.avg_pool2d(x, 3, 1, ceil_mode=True)),
    "avg 3": (3, lambda x: F.avg_pool3d(x, 3, 2, 1)),
    **{
        f"{mode} {rank}": (rank, lambda x, mode=mode, rank=rank: F.pad(x, (2, 1) * rank, mode))
        for mode in ("reflect", "replicate", "circular")
        for rank in (1, 2, 3)
    },
}


def net(x):
    return F.avg_pool2d(F.max_pool2d(F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (1, 1, 1, 1), "circular"), 3, 2, 1), 2)


def image(device, shape=(2, 4, 6, 7)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()


def step(function, x):
    out = function(x)
    return [out.detach(), *torch.autograd.grad(out.float().sin().sum(), x)]


ON_THE_CPU_TOO = ("max 1", "indices 3", "avg 3", "replicate 1")


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in ON_THE_CPU_TOO),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in LAYERS),
    ],
    indirect=["device"],
)
def test_results_have_stocks_values_and_strides(device, name):
    """The CPU's stock kernels have other rules for channels last."""
    rank, function = LAYERS[name]
    x = image(device, (2, 4, *(5, 6, 8)[-rank:]))
    for x in [x] if device == "cpu" else [x, x.movedim(1, -1).contiguous().movedim(-1, 1)]:  # noqa: B020
        want = step(function, x)
        with at_once():
            assert_same(step(function, x), want, 1e-6)
        assert len(ran_ours()) == 2


def test_a_padded_channels_last_average_has_the_right_gradient_whichever_kernel_runs(device):
    """PyTorch 2.11's own on CUDA is wrong. The first call runs before ours is built."""
    x, function = image(device).contiguous(memory_format=torch.channels_last), nn.AvgPool2d(3, 1, 1)
    want = [one.to(device) for one in step(function, x.cpu())]
    with ours.enable():
        assert_same(step(function, x), want, 1e-6)
    with at_once():
        assert_same(step(function, x), want, 1e-6)


def test_a_repeated_step_needs_no_python_and_keeps_one_byte_for_each_winner(device):
    x, entered = image(device), []
    want = step(net, x)
    with at_once(), torch.autograd.set_multithreading_enabled(False):
        for _ in range(3):
            assert_same(step(net, x), want, 1e-6)
            ours.wait()
        ours.report(clear=True)
        sys.setprofile(lambda frame, *_: "topi_ext/torch/" in frame.f_code.co_filename and entered.append(frame))
        try:
            got = step(net, x)
        finally:
            sys.setprofile(None)
        assert not entered and ran_ours() == PASSES
        assert_same(got, want, 1e-6)
        pooled = F.max_pool2d(x, 3, 2, 1)
        assert [one.dtype for one in pooled.grad_fn.saved_tensors if one is not None] == [torch.uint8]
        with torch.inference_mode():
            assert_same([net(x), net(x)], want[:1] * 2, 1e-6)


def test_a_first_step_records_the_passes_that_will_run_and_they_can_be_timed(device, tmp_path):
    x, path = image(device), tmp_path / "step.json"
    want = step(net, x)
    with ours.record(path):
        assert_same(step(net, x), want, 1e-6)
    layers = json.loads(path.read_text())
    assert [layer["op"] for layer in layers] == ["pad", "pad", "max_pool2d", "avg_pool2d"]
    assert all(layer["passes"] == ["forward", "backward"] and "return_indices" not in layer for layer in layers)
    path.write_text(json.dumps([layers[2] | {"return_indices": True, "passes": ["backward"]}]))
    (row,) = read_rows(path, Selection(re.compile(""), [], [], None, device == "cuda"))
    call = call_of(row.layer, row.variant, x.device)
    assert_same([call.ours(**call.tensors)], [call.peer(**call.tensors)], 0)


def test_other_derivatives_keep_working_after_a_call_has_settled(device):
    x = image(device)

    def derivatives():
        for _ in range(2):
            step(net, x), net(x.detach()), ours.wait()
        (first,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), x, create_graph=True)
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(one, x.detach().cos()) for one in (x, x.detach())]
            tangents = [forward_ad.unpack_dual(net(dual)).tangent for dual in duals]
        each = torch.vmap(torch.func.grad(lambda one: net(one).sin().sum()))(x.detach()[None])
        return [first, second, *torch.autograd.grad(second.sum(), x), *tangents, each]

    want = derivatives()
    with at_once():
        assert_same(derivatives(), want, 1e-5)


def test_exported_and_compiled_graphs_hold_only_stock_operators(device):
    class Net(torch.nn.Module):
        forward = staticmethod(net)

    def backend(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    x, graphs = image(device), []
    with at_once():
        graphs += [torch.export.export(Net(), (x,)).run_decompositions().graph_module]
        graphs += [torch.jit.trace(net, x), make_fx(net)(x)]
        compiled = torch.compile(net, backend=aot_autograd(fw_compiler=backend))
        got = step(compiled, x)
    assert_same(got, step(net, x), 1e-6)
    assert len(graphs) == 5 and not any("topi_ext" in graph.code for graph in graphs)


def test_a_gradient_comes_from_stock_after_disable(device):
    x = image(device)
    with at_once():
        outs = [net(x), F.max_pool1d(x[0], 3, 2, 1)]
    for out, want in zip(outs, [net(x), F.max_pool1d(x[0], 3, 2, 1)]):
        assert_same(*(torch.autograd.grad(one.sin().sum(), x) for one in (out, want)), 1e-6)


def test_what_we_lack_is_left_to_stock_and_so_are_errors(device):
    x = image(device)
    labels = x.detach().long()
    calls = [lambda: net(x[0]), lambda: net(x[:0]), lambda: F.pad(labels, (1, 1, 1, 1), "circular")]
    want = [call() for call in calls]
    with at_once():
        torch.testing.assert_close([call() for call in calls], want)
        for call in (lambda: F.max_pool2d(x, 3, padding=2), lambda: F.pad(x, (7, 0, 0, 0), "reflect")):
            with pytest.raises(RuntimeError, match=r"[Pp]ad"):
                call()
    assert not ran_ours()


@pytest.mark.gpu
def test_3d_pooling_repeats_in_deterministic_mode():
    def both(x):
        return F.adaptive_avg_pool3d(F.avg_pool3d(F.max_pool3d(x, 3, 1, 1), 3, 1, 1), (2, 3, 3))

    x = image("cuda", (4, 8, 8, 14, 14))
    want = step(both, x)
    with deterministic_algorithms(), ours.enable():
        first, second = step(both, x), step(both, x)
    assert_same(first, want, 1e-5)
    assert_same(first, second, 0)


@pytest.mark.gpu
def test_autocast_keeps_the_dtype():
    x = image("cuda").bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        want = step(net, x)
        with at_once():
            assert_same(step(net, x), want, 2e-2)


def test_a_checkpoint_survives_a_verdict_between_its_two_runs(serving_the_cpu, monkeypatch):
    x = image("cpu")
    want = step(net, x)
    with at_once():
        for _ in range(2):  # Native code then knows the layer, from calls outside a checkpoint.
            step(net, x)
            ours.wait()
        out = checkpoint(net, x, use_reentrant=False)
        monkeypatch.setattr(guess, "objection", lambda *_: "stock has won meanwhile")
        with autotvm.apply_history_best([]):
            net(x)
            assert_same([out.detach(), *torch.autograd.grad(out.sin().sum(), x)], want)
