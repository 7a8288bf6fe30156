"""PyTorch tensors and comparisons for the front end's tests."""

import json
from pathlib import Path

import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CASES = {case["id"]: case for case in json.loads(Path(__file__).parents[1].joinpath("cases.json").read_bytes())}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def random(shape, device, dtype=torch.float32, last=False, seed=0):
    tensor = torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device, dtype=dtype)
    return channels_last(tensor) if last else tensor


def case_tensor(case, field, device, seed=0):
    last = case["memory_format"] == "channels_last"
    return random(case["args"][field], device, getattr(torch, case["dtype"]), last, seed)


def output_and_gradients(function, inputs, grad=None):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    if grad is None:
        grad = random(out.shape, "cpu", torch.bfloat16, seed=9)  # The same on every device and in every dtype.
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out))]


def assert_close(got, want, tolerance=None):
    """Relative to the largest value."""
    assert got.shape == want.shape
    if got.numel():
        error = (got.double() - want.to(got.device)).abs().max() / want.abs().max().clamp(min=1e-30)
        assert error <= (tolerance or TOLERANCES[got.dtype])


def assert_matches_peer(ours, peer, inputs, peer_dtype=torch.float64):
    """The output and every gradient, against the peer on the CPU."""
    got = output_and_gradients(ours, inputs)
    want = output_and_gradients(peer, [tensor.to("cpu", peer_dtype) for tensor in inputs])
    for mine, theirs in zip(got, want, strict=True):
        assert_close(mine, theirs)
    return got
