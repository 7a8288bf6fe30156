"""Sizes and memory, which only a GPU can show. `scripts/measure_deform_extremes.py` has the bounds on speed."""

import math

import pytest
import torch
from support.deform import REAL_LAYERS
from support.deform_tensors import both, case, deterministic, operands
from support.tensors import assert_close, output_and_gradients, random

from topi_ext import autotvm

pytestmark = pytest.mark.gpu


def layer(name, dtype, last):
    shape, weight, offset_groups, masked = REAL_LAYERS[name]
    return operands(shape, weight, "cuda", dtype, last, offset_groups, masked, padding=1)


def backward_of(function, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    grad = random(out.shape, "cuda", out.dtype, last=inputs[0].stride(1) == 1)
    return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)


def peak_bytes(function):
    # Libraries keep the workspaces of their first call. Its results are held, or autograd's thread might free them
    # only after the baseline is read.
    _results = function()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    function()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def assert_matches_torchvision(ours, peer, inputs):
    want = output_and_gradients(peer, [tensor.double() for tensor in inputs])
    for a, b in zip(output_and_gradients(ours, inputs), want, strict=True):
        assert_close(a, b)


@pytest.mark.usefixtures("much_gpu_memory")
def test_columns_past_2_to_the_31():
    inputs, ours, _ = case("dcn_columns_over_int32", "cuda")
    grad = random([16, 8, 512, 512], "cuda")
    alone = [tensor if i == 2 else tensor[-1:] for i, tensor in enumerate(inputs)]
    whole, last = output_and_gradients(ours, inputs, grad), output_and_gradients(ours, alone, grad[-1:])
    for i in (0, 1, 2, 4):
        assert_close(whole[i][-1:], last[i], 1e-5)


def test_more_columns_than_a_grid_axis_holds():
    inputs, ours, peer = case("dcn_grid_limit", "cuda")
    assert_matches_torchvision(ours, peer, inputs)


def test_batch_past_65535():
    inputs = operands([66_000, 8, 2, 2], [8, 8, 1, 1], "cuda")
    ours, peer = both()
    assert_matches_torchvision(ours, peer, inputs)


def test_a_large_depthwise_layer():
    inputs, ours, peer = case("dcn_depthwise_speed", "cuda")
    assert_matches_torchvision(ours, peer, inputs)


def test_runs_on_the_callers_stream_and_in_a_graph():
    inputs, ours, _ = case("dcn_side_stream", "cuda")
    grad = torch.ones_like(inputs[0])
    with deterministic():
        want = output_and_gradients(ours, inputs, grad)
        late = [torch.full_like(tensor, math.nan) for tensor in inputs]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            got = output_and_gradients(ours, [to.copy_(tensor) for to, tensor in zip(late, inputs)], grad)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = output_and_gradients(ours, inputs, grad)
    graph.replay()
    assert all(map(torch.equal, got, want))
    assert all(map(torch.equal, replayed, want))


@pytest.mark.parametrize("name", ["dcnv2-c3", "basicvsr-align"])
def test_deterministic_backward_gives_the_same_bits_in_ten_runs(name):
    backward = backward_of(both(padding=1)[0], layer(name, torch.float16, last=True))
    with deterministic():
        first = backward()
        for _ in range(9):
            assert all(map(torch.equal, first, backward()))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("name", REAL_LAYERS)
def test_peak_memory_is_below_torchvisions(name, is_alone, dtype, last):
    inputs, (ours, peer) = layer(name, dtype, last), both(padding=1)
    inputs = [tensor[:1] if is_alone and i != 2 else tensor for i, tensor in enumerate(inputs)]
    with autotvm.apply_history_best([]):  # As the layer's first shape, it gets kernels of its own.
        assert peak_bytes(lambda: ours(*inputs)) < peak_bytes(lambda: peer(*inputs)) + is_alone  # Its columns may tie.
        assert peak_bytes(backward_of(ours, inputs)) < peak_bytes(backward_of(peer, inputs))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", REAL_LAYERS)
def test_float32_without_tf32_matches_torchvision(name, last, monkeypatch):
    """No record serves these, since the logs' float32 rows allow TF32."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    assert_matches_torchvision(*both(padding=1), layer(name, torch.float32, last))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", REAL_LAYERS)
def test_the_recorded_kernels_match_torchvision_in_16_bits(name, last):
    """The emulator cannot show what the assembler does to them."""
    assert_matches_torchvision(*both(padding=1), layer(name, torch.float16, last))


def test_tf32_is_used_only_when_allowed(monkeypatch):
    inputs, (ours, peer) = operands([2, 32, 9, 9], [32, 32, 3, 3], "cuda"), both()
    want, errors = peer(*(tensor.double() for tensor in inputs)), []
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        errors.append(((ours(*inputs) - want).norm() / want.norm()).item())
    assert errors[0] < 2e-6 < errors[1] < 1e-3
