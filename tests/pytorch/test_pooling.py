"""The direct functions of pooling and padding, against PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import topi_ext.torch as ours

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
CALLS = {
    "max_pool1d": ((2, 3, 11), lambda f, x: f(x, 3, 2, 1, ceil_mode=True)),
    "max_pool2d": ((2, 4, 7, 8), lambda f, x: f(x, (3, 2), (2, 1), (1, 0), (1, 2))),
    "max_pool3d": ((2, 3, 5, 6), lambda f, x: f(x, 3, 1, 1)),
    "avg_pool1d": ((3, 10), lambda f, x: f(x, 4, 3, 2, True, False)),
    "avg_pool2d": ((2, 4, 7, 8), lambda f, x: f(x, 3, 2, 1, ceil_mode=True)),
    "avg_pool3d": ((1, 2, 4, 5, 6), lambda f, x: f(x, 2, divisor_override=3)),
    "adaptive_avg_pool1d": ((3, 10), lambda f, x: f(x, 4)),
    "adaptive_avg_pool2d": ((2, 4, 7, 8), lambda f, x: f(x, (None, 3))),
    "adaptive_avg_pool3d": ((1, 2, 4, 5, 6), lambda f, x: f(x, 1)),
    "pad reflect": ((2, 4, 7, 8), lambda f, x: f(x, (3, -2, 1, 6), "reflect")),
    "pad replicate": ((2, 3, 4, 5), lambda f, x: f(x, (0, 7, -1, 1, 2, 2), "replicate")),
    "pad circular": ((2, 4, 7, 8), lambda f, x: f(x, (2, -3, 7, 1), "circular")),
}


def function_of(module, name):
    return lambda x: CALLS[name][1](getattr(module, name.split()[0]), x)


def result_and_gradient(function, x):
    out = function(x := x.detach().requires_grad_())
    return out, *torch.autograd.grad(out, x, torch.arange(out.numel()).view(out.shape).sin().to(out))


@each_device
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_pytorchs_and_the_memory_format_is_kept(device, name):
    x = torch.randint(4, CALLS[name][0], device=device).float()  # With many ties.
    x = x.contiguous(memory_format=torch.channels_last) if "2d" in name or name == "pad reflect" else x
    got, want = result_and_gradient(function_of(ours, name), x), result_and_gradient(function_of(F, name), x.cpu())
    torch.testing.assert_close(got, want, check_device=False)
    assert x.is_contiguous() or all(one.is_contiguous(memory_format=torch.channels_last) for one in got)


@each_device
def test_indices_are_pytorchs_among_ties_nans_and_infinities(device):
    values = torch.tensor([-torch.inf, -torch.inf, -torch.inf, 0, 1, torch.nan], device=device)
    x = values[torch.randint(6, (3, 4, 9, 8), generator=torch.Generator().manual_seed(0))].half()
    got, want = (module.max_pool2d(x, (2, 3), 1, 1, return_indices=True) for module in (ours, F))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_max_pooling_keeps_one_byte_for_each_winner_and_none_without_a_gradient():
    saved, x = [], torch.randn(1, 2, 6, 6)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        results = [ours.max_pool2d(one, 2) for one in (x, x.clone().requires_grad_())]
    assert torch.equal(*results)
    assert [(one.dtype, one.shape) for one in saved] == [(torch.uint8, (1, 2, 3, 3))]
    graph = make_fx(lambda x: ours.max_pool2d(x, 2))(x)
    assert "uint8" in graph.code  # A traced graph may yet be differentiated.


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "pad circular"])
def test_derivatives_of_every_order_and_mode(name):
    x, function = torch.randn(CALLS[name][0], dtype=torch.float64, requires_grad=True), function_of(ours, name)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True, fast_mode=True)

    def by_transforms(module):
        def loss(x):
            return torch.vmap(function_of(module, name))(x[None]).sin().sum()

        return torch.func.jvp(torch.func.grad(loss), (x.detach(),), (x.detach().cos(),))

    torch.testing.assert_close(by_transforms(ours), by_transforms(F))


@pytest.mark.parametrize("name", ["max_pool2d", "pad reflect"])
def test_compiled_with_symbolic_sizes(name):
    compiled = torch.compile(function_of(ours, name), backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(CALLS[name][0]).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result_and_gradient(compiled, x), result_and_gradient(function_of(F, name), x))


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "pad reflect"])
def test_an_empty_batch(name):
    x = torch.empty(0, *CALLS[name][0][1:])
    torch.testing.assert_close(*(result_and_gradient(function_of(module, name), x) for module in (ours, F)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.max_pool2d(x, 3, padding=2), "padding must be at most half of kernel_size"),
        (lambda x: ours.max_pool2d(x, 7), "kernel_size .* more than the padded input"),
        (lambda x: ours.max_pool2d(x, 2, 0), "stride must be at least 1"),
        (lambda x: ours.max_pool2d(x, 2, dilation=(1, 1, 1)), "dilation must have one value"),
        (lambda x: ours.max_pool2d(x.long(), 2), "input must be a dense tensor"),
        (lambda x: ours.max_pool1d(x, 2), "input must have 3 axes"),
        (lambda x: ours.avg_pool2d(x, 2, divisor_override=0), "divisor_override must not be zero"),
        (lambda x: ours.adaptive_avg_pool2d(x, (1, 2, 3)), "output_size must have one value"),
        (lambda x: ours.pad(x, (6, 0, 0, 0), "reflect"), "pad must be at most 5"),
        (lambda x: ours.pad(x, (0, 7, 0, 0), "circular"), "pad must be at most 6"),
        (lambda x: ours.pad(x, (-3, -3, 0, 0), "replicate"), "pad .* must leave"),
        (lambda x: ours.pad(x, (1, 1, 1), "reflect"), "pad must have two numbers"),
        (lambda x: ours.pad(x, (1, 1, 1, 1), "reflect", 2.0), "value applies only"),
        (lambda x: ours.pad(x, (1, 1), "mirror"), "mode must be one of"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        call(torch.zeros(1, 2, 5, 6))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
@pytest.mark.parametrize("name", ["max_pool2d", "pad reflect"])
def test_past_2_to_the_31_elements(name):
    x = torch.randn(33, 64, 1024, 1024, device="cuda", dtype=torch.float16, requires_grad=True)

    def ends(module, x):
        out = function_of(module, name)(x)
        return [one[[0, -1]].detach() for one in (out, *torch.autograd.grad(out, x, out))]

    torch.testing.assert_close(ends(ours, x), ends(F, x[[0, -1]]), rtol=4e-3, atol=1e-2)
