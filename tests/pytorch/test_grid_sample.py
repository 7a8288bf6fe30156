"""`grid_sample`, called directly and under `enable()`."""

import functools
import json
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.opinfo import opinfo
from support.rerouting import assert_same, at_once, deterministic_algorithms, ran_ours, with_python_calls
from support.tensors import DEVICES, assert_close, assert_matches_peer, channels_last, output_and_gradients
from support.tensors import random as random_tensor

import topi_ext.cli
import topi_ext.torch as ours
from topi_ext.ops.grid_sample import GridSampleWorkload
from topi_ext.torch.ops import sampling_formulas

PASSES = {"grid_sample", "grid_sample_backward", "grid_sample_backward_grid"}


def tensors(device, dtype=torch.float32, last=False, shape=(2, 3, 5, 6), size=(4, 7), align_corners=False):
    """The grid is at least float32, and keeps off the jumps of its gradient."""
    w = GridSampleWorkload.create(shape, (shape[0], *size, len(size)), align_corners=align_corners, dtype="float32")
    grid = torch.from_numpy(w.sample_inputs(np.random.default_rng(0))[1])
    return random_tensor(shape, device, dtype, last), grid.to(device, torch.promote_types(dtype, torch.float32))


def all_samples(device, dtype):
    return list(opinfo("grid_sample").sample_inputs(device, dtype, requires_grad=True))


def test_the_reference_and_the_formula_on_all_of_pytorchs_samples():
    """Neither needs a build. The kernels are held to the reference."""
    for sample in all_samples("cpu", torch.float64):
        inputs, options = [sample.input, *sample.args], [sample.kwargs[name] for name in ("mode", "padding_mode")]
        options.append(sample.kwargs["align_corners"])
        want = output_and_gradients(lambda *both, options=options: F.grid_sample(*both, *options), inputs)
        by_formula = output_and_gradients(
            lambda *both, options=options: sampling_formulas.at_grid(*both, *options), inputs
        )
        w = GridSampleWorkload.create(*(one.shape for one in inputs), *options, dtype="float64")
        data, grid = (one.detach().numpy() for one in inputs)
        grad = random_tensor(want[0].shape, "cpu", torch.bfloat16, seed=9).double().numpy()
        by_numpy = [
            *w.reference(data, grid),
            *w.for_pass("backward").reference(grad, grid),
            *w.for_pass("backward_grid").reference(grad, data, grid),
        ]
        torch.testing.assert_close(by_formula, want, msg=sample.summary())
        torch.testing.assert_close(list(map(torch.from_numpy, by_numpy)), want, msg=sample.summary())


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", "bicubic"),
        *(pytest.param("cuda", one, marks=pytest.mark.gpu) for one in ("bilinear", "nearest", "bicubic")),
    ],
)
def test_pytorchs_samples(device, mode):
    """Each needs three builds, so only some run."""
    samples = [one for one in all_samples(device, torch.float32) if one.kwargs["mode"] == mode]
    for sample in random.Random(0).sample(samples, 1 if device == "cpu" else 2):
        functions = (functools.partial(one, **sample.kwargs) for one in (ours.grid_sample, F.grid_sample))
        assert_matches_peer(*functions, [sample.input, *sample.args], torch.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_a_float32_grid_samples_half_features_in_their_own_layout(device):
    inputs = tensors(device, torch.float16, last=True, shape=(2, 8, 5, 6))
    out, to_input, to_grid = assert_matches_peer(
        ours.grid_sample, functools.partial(F.grid_sample, align_corners=False), inputs
    )
    assert (out.dtype, to_input.dtype, to_grid.dtype) == (torch.float16, torch.float16, torch.float32)
    assert all(one.is_contiguous(memory_format=torch.channels_last) for one in (out, to_input))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_gives_pytorchs_dtype(device):
    x, grid = tensors(device)
    with torch.autocast(device, torch.bfloat16):
        got, want = (one(x.bfloat16(), grid, align_corners=False) for one in (ours.grid_sample, F.grid_sample))
    assert got.dtype == want.dtype == torch.float32
    assert_close(got, want, 1e-5)


def test_derivatives_of_both_orders_and_transforms():
    x, grid = (one.requires_grad_() for one in tensors("cpu", torch.float64))
    function = functools.partial(ours.grid_sample, padding_mode="border")
    assert torch.autograd.gradcheck(function, (x, grid), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, grid), fast_mode=True)
    want = torch.autograd.grad(function(x, grid).sin().sum(), (x, grid))
    torch.testing.assert_close(torch.func.grad(lambda *both: function(*both).sin().sum(), (0, 1))(x, grid), want)
    torch.testing.assert_close(torch.vmap(function)(x[:, None], grid[:, None])[:, 0], function(x, grid))
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x, grid).sin().sum(), (x, grid)), want)


@pytest.mark.parametrize(("shape", "size"), [((0, 3, 4, 4), (2, 2)), ((2, 0, 4, 4), (2, 2)), ((2, 3, 4, 4), (0, 2))])
def test_empty_tensors(shape, size):
    inputs = torch.randn(shape), torch.randn(shape[0], *size, 2)
    out, *grads = output_and_gradients(ours.grid_sample, inputs)
    assert out.shape == (*shape[:2], *size)
    torch.testing.assert_close(grads, list(map(torch.zeros_like, inputs)))


@pytest.mark.parametrize(
    ("shape", "grid", "options", "message"),
    [
        ((2, 3, 4, 4), torch.zeros(1, 2, 2, 2), {}, r"grid must have shape \(2, height, width, 2\)"),
        ((2, 3, 4, 4, 4), torch.zeros(2, 2, 2, 2, 2), {}, r"grid must have shape \(2, depth, height, width, 3\)"),
        ((2, 3, 4), torch.zeros(2, 2, 1), {}, "input must have a batch, channels and 2 or 3"),
        ((2, 3, 0, 4), torch.zeros(2, 2, 2, 2), {}, "none empty"),
        ((2, 3, 4, 4), torch.zeros(2, 2, 2, 2).half(), {}, "grid must be float32"),
        ((2, 3, 4, 4), None, {}, "grid must be a tensor"),
        ((2, 3, 4, 4, 4), torch.zeros(2, 2, 2, 2, 3), {"mode": "bicubic"}, "mode 'bicubic' takes only 2-D"),
        ((2, 3, 4, 4), torch.zeros(2, 2, 2, 2), {"padding_mode": "wrap"}, "padding_mode must be one of"),
    ],
)
def test_bad_arguments_are_named(shape, grid, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours.grid_sample(torch.zeros(shape), grid, **options)


@pytest.mark.parametrize(
    ("device", "align_corners", "last"),
    [
        ("cpu", False, False),
        *(pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in ((False, True), (True, False))),
    ],
    indirect=["device"],
)
def test_rerouted_calls_have_stocks_values_and_strides(device, align_corners, last):
    """With `align_corners`, PyTorch calls cuDNN."""
    inputs = tensors(device, last=last, align_corners=align_corners)
    function = functools.partial(F.grid_sample, align_corners=align_corners)
    grad = random_tensor((2, 3, 4, 7), device, last=last)
    want = output_and_gradients(function, inputs, grad)
    with at_once():
        for _ in range(3):
            assert_same(output_and_gradients(function, inputs, grad), want, 1e-5)
            ours.wait()
        ours.report(clear=True)
        got, entered = with_python_calls(lambda: output_and_gradients(function, inputs, grad))
        assert not entered and ran_ours() == PASSES
        assert_same(got, want, 1e-5)
        for at, name in () if align_corners else enumerate(["grid_sample_backward", "grid_sample_backward_grid"]):
            leaves = [one.detach().requires_grad_(place == at) for place, one in enumerate(inputs)]
            for _ in range(2):
                assert_same(torch.autograd.grad(function(*leaves), leaves[at], grad), [want[1 + at]], 1e-5)
            assert ran_ours() == {"grid_sample", name}


@pytest.mark.parametrize(
    ("mode", "padding", "align_corners", "want"),
    [
        ("bilinear", "zeros", False, [0, 0, 0, 0, 6.5]),
        ("nearest", "zeros", True, [0, 0, 0, 0, 7]),
        ("bilinear", "border", True, [5, 8, 5, 8, 6.5]),
        ("bilinear", "reflection", False, [5, 5, 5, 5, 6.5]),
    ],
)
def test_rerouted_positions_that_are_not_finite_read_as_on_cuda(device, mode, padding, align_corners, want):
    x = torch.arange(1.0, 13, device=device).view(1, 1, 3, 4)
    grid = torch.tensor([[[[at, 0] for at in (math.nan, math.inf, -math.inf, 3e38, 0)]]], device=device)
    function = functools.partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align_corners)
    if device == "cuda":
        assert function(x, grid).flatten().tolist() == want
    with at_once():
        for _ in range(4):  # Native code makes the last call.
            (out, *grads), entered = with_python_calls(lambda: output_and_gradients(function, [x, grid]))
            assert out.flatten().tolist() == want
            assert all(grad.isfinite().all() for grad in grads) and grid[0, 0, 0, 0].isnan()
            ours.wait()
        assert not entered and ran_ours() == PASSES


def test_a_rerouted_nan_lies_outside_even_an_aligned_axis_of_one_pixel(device):
    x = torch.tensor([[[[1.0, 2, 3]]]], device=device)
    grid = torch.tensor([[[[0, math.nan], [0, 7]]]], device=device)
    function = functools.partial(F.grid_sample, mode="nearest", align_corners=True)
    if device == "cuda":
        assert function(x, grid).flatten().tolist() == [0, 2]
    with at_once():
        assert output_and_gradients(function, [x, grid])[0].flatten().tolist() == [0, 2]
    assert ran_ours() == PASSES


def test_stock_runs_until_ours_is_built_and_refuses_what_it_would(device):
    inputs, function = tensors(device, shape=(1, 2, 3, 3)), functools.partial(F.grid_sample, align_corners=False)
    want = output_and_gradients(function, inputs)
    with ours.enable():
        assert_same(output_and_gradients(function, inputs), want, 1e-5)
        assert function(inputs[0][:0], inputs[1][:0]).shape == (0, 2, 4, 7)
        for grid in (inputs[1].double(), inputs[1][..., :1]):
            with pytest.raises(RuntimeError):
                function(inputs[0], grid)


@pytest.mark.gpu
def test_deterministic_mode_gives_the_same_bits_where_stock_would_refuse():
    x, grid = tensors("cuda", shape=(2, 16, 20, 24), size=(96, 80))
    function = functools.partial(F.grid_sample, padding_mode="border", align_corners=False)
    want = output_and_gradients(function, [channels_last(x), grid])
    with deterministic_algorithms(), ours.enable():
        first, *others = (output_and_gradients(function, [channels_last(x), grid]) for _ in range(5))
    assert_same(first, want, 1e-4)
    for other in others:
        assert_same(other, first, 0)


def test_a_recorded_layer_is_a_workload_file(tmp_path):
    path, inputs = tmp_path / "layers.json", tensors("cpu")
    with ours.record(path):
        output_and_gradients(functools.partial(F.grid_sample, align_corners=False), inputs)
    (entry,) = json.loads(path.read_text())
    assert (entry["input"], entry["size"], entry["passes"]) == ([2, 3, 5, 6], [4, 7], ["forward", "backward"])
    assert topi_ext.cli.main(["check", str(path), "--target", "llvm"]) == 0
