import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.deform_tensors import aim, both, case, deterministic, operands
from support.rerouting import at_once
from support.tensors import DEVICES, assert_close, assert_matches_peer, output_and_gradients, random

from topi_ext.torch import DeformConv2d, deform_conv2d, enable, kernel, routes

each_device = pytest.mark.parametrize("device", DEVICES)


@each_device
@pytest.mark.parametrize(
    ("shape", "weight", "dtype", "last", "offset_groups", "attributes"),
    [
        ([2, 12, 7, 9], [4, 6, 3, 2], torch.float32, False, 3, dict(stride=(2, 1), padding=(1, 0), dilation=(1, 2))),
        ([2, 16, 6, 5], [24, 16, 3, 3], torch.float16, True, 2, dict(padding=1)),
    ],
)
def test_matches_torchvision_and_keeps_the_memory_format(shape, weight, dtype, last, offset_groups, attributes, device):
    inputs = [
        *operands(shape, weight, device, dtype, last, offset_groups, **attributes),
        random(weight[:1], device, dtype),
    ]
    out, *grads = assert_matches_peer(*both(**attributes), inputs)
    assert (out.stride(1) == 1) == last
    assert [grad.stride() for grad in grads] == [tensor.stride() for tensor in inputs]


@each_device
def test_border_fades(device):
    (x, offset, weight), ours, _ = case("dcn_border_fade", device)
    offset[:, 0], offset[:, 1] = -0.5, 0.5
    assert ours(x.fill_(1), offset, weight.fill_(1))[0, 0].tolist() == [[0.5, 0.5, 0.25], [1, 1, 0.5], [1, 1, 0.5]]


@each_device
def test_zero_offsets_give_a_plain_convolution_and_forward_differences(device):
    (x, offset, weight, mask), ours, peer = case("dcn_zero_offsets", device)
    offset_grad = assert_matches_peer(ours, peer, [x, offset.zero_(), weight, mask])[2]
    assert offset_grad[0, 2, 0].ne(0).all()  # The tap above the first row, at y = -1.
    assert_close(ours(x, offset, weight, torch.ones_like(mask)), F.conv2d(x.double(), weight.double(), padding=1))


@each_device
@pytest.mark.parametrize("shift", [(2, -1), (0, 0, 0), (-1, 1, 2)])
def test_whole_offsets_give_a_shifted_convolution(shift, device):
    rank = len(shift)
    x, offset, weight = operands([1, 2, *[4] * rank], [3, 2, *[2] * rank], device, masked=False)
    offset[:] = torch.tensor(shift * 2**rank).view(-1, *[1] * rank)
    shifted = F.pad(x.double(), [side for step in reversed(shift) for side in (-step, step)])
    assert_close(both()[0](x, offset, weight), getattr(F, f"conv{rank}d")(shifted, weight.double()))


@each_device
def test_empty_batch(device):
    inputs, ours, _ = case("dcn_empty_batch", device)
    out, *grads = output_and_gradients(ours, inputs)
    assert out.shape == (0, 5, 6, 6)
    assert [grad.shape for grad in grads] == [tensor.shape for tensor in inputs]
    assert not grads[2].any()


@each_device
def test_non_finite_offsets(device):
    (x, offset, weight, mask), ours, peer = case("dcn_nonfinite_offset", device)
    outside = offset.clone()
    for i, value in enumerate([math.nan, math.inf, -math.inf, 3e9]):
        offset[0, i, i, i], outside[0, i, i, i] = value, 100
    out, x_grad, offset_grad, _, mask_grad = output_and_gradients(ours, [x, offset, weight, mask])
    want = output_and_gradients(peer, [tensor.cpu().double() for tensor in (x, outside, weight, mask)])
    assert out[0, :, 0, 0].isnan().all()
    assert_close(x_grad, want[1])
    for got, right in ((out, want[0]), (offset_grad, want[2]), (mask_grad, want[4])):
        assert_close(got.flatten(2)[..., 1:], right.flatten(2)[..., 1:])


@each_device
def test_piled_up_gradients_repeat_in_deterministic_mode(device):
    inputs, ours, peer = case("dcn_repeatable", device)
    inputs[1] = aim(inputs[1].clamp(-0.9375, 0.9375), (7.3, 7.6))
    with deterministic():
        first = assert_matches_peer(ours, peer, inputs)
        for _ in range(9):
            assert all(map(torch.equal, first, output_and_gradients(ours, inputs)))


@each_device
@pytest.mark.parametrize("rank", [2, 3])
def test_gradcheck(rank, device):
    inputs = operands([1, 2, *[3] * rank], [2, 1, 2, *[1] * (rank - 1)], device, torch.float64, stride=2, padding=1)
    assert torch.autograd.gradcheck(both(stride=2, padding=1)[0], [tensor.requires_grad_() for tensor in inputs])


@each_device
def test_second_derivatives(device):
    inputs, ours, _ = case("dcn_double_backward", device)
    inputs = [tensor.double().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True, nondet_tol=1e-9)


@each_device
def test_autocast_takes_mixed_dtypes_and_gives_the_inputs(device):
    x, offset, weight, mask = operands([1, 8, 5, 5], [8, 8, 2, 2], device)
    inputs, (ours, peer) = [x.bfloat16(), offset + 1e-3, weight, mask.bfloat16()], both()
    with torch.autocast(device, torch.bfloat16):
        got = output_and_gradients(ours, inputs)
    assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in (inputs[0], *inputs)]
    for a, b in zip(got, output_and_gradients(peer, [tensor.cpu().double() for tensor in inputs]), strict=True):
        assert_close(a, b, 2e-2)


@pytest.mark.parametrize("rerouted", [False, True])
@pytest.mark.parametrize(("wanted", "computed"), [([0], 1), ([1], 2), ([2], 1), ([3], 2), ([0, 3], 3), ([1, 2, 3], 3)])
def test_computes_only_the_gradients_that_are_asked_for(wanted, computed, rerouted, device, monkeypatch):
    """Those of the offsets and the mask come together."""
    seen, launch = [], kernel.Kernel.__call__

    def spy(self, inputs):
        workload = self.signature.workload
        seen.extend(workload.outputs * (workload.direction != "forward"))
        return launch(self, inputs)

    monkeypatch.setattr(kernel.Kernel, "__call__", spy)
    inputs, (ours, peer) = operands([1, 2, 4, 4], [2, 2, 3, 3], device), both()
    want = output_and_gradients(peer, [tensor.cpu().double() for tensor in inputs], torch.ones(1, 2, 2, 2).double())[1:]
    leaves = [tensor.requires_grad_(i in wanted) for i, tensor in enumerate(inputs)]
    with at_once() if rerouted else contextlib.nullcontext():
        (peer if rerouted else ours)(*leaves).sum().backward()
    for i in wanted:
        assert_close(leaves[i].grad, want[i])
    assert len(seen) == computed


@pytest.mark.parametrize("wanted", [0, 1, 3])
def test_the_stock_kernel_stands_in_for_a_single_gradient(wanted, serving_the_cpu, monkeypatch):
    inputs, (_, peer) = operands([1, 2, 4, 4], [2, 2, 3, 3], "cpu"), both()
    leaf = inputs[wanted].requires_grad_()
    (want,) = torch.autograd.grad(peer(*inputs).sum(), leaf)
    monkeypatch.setattr(routes.Route, "take_call", lambda *_: None)
    with enable():
        assert_close(torch.autograd.grad(peer(*inputs).sum(), leaf)[0], want)


@pytest.mark.gpu
@pytest.mark.parametrize("rerouted", [False, True])
def test_float32_follows_the_matmul_flag_as_torchvisions_does(rerouted, monkeypatch):
    inputs, (ours, peer) = operands([2, 64, 12, 12], [64, 64, 3, 3], "cuda", padding=1), both(padding=1)
    want, errors = output_and_gradients(peer, [tensor.double() for tensor in inputs]), []
    assert torch.backends.cudnn.allow_tf32
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        with deterministic(), enable() if rerouted else contextlib.nullcontext():
            got = output_and_gradients(peer if rerouted else ours, inputs)
        errors.append(max(((a - b).norm() / b.norm()).item() for a, b in zip(got, want)))
    assert errors[0] < 1e-5 < errors[1] < 2e-3


@each_device
def test_module_starts_as_torchvisions_and_loads_its_state(device):
    modules = []
    for kind, seed in ((DeformConv2d, 0), (torchvision.ops.DeformConv2d, 0), (torchvision.ops.DeformConv2d, 1)):
        torch.manual_seed(seed)
        modules.append(kind(2, 3, 3, padding=1))
    ours, alike, other = modules
    assert all(map(torch.equal, ours.parameters(), alike.parameters()))
    ours.load_state_dict(other.state_dict())
    (x, offset, _, mask), _, _ = case("dcn_zero_offsets", device)
    assert_close(ours.to(device)(x, offset, mask), other(x.cpu(), offset.cpu(), mask.cpu()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(input=torch.zeros(4, 5, 5)), ValueError, "input "),
        (dict(input=torch.zeros(1, 4, 5, 5, dtype=torch.int32)), TypeError, "input "),
        (dict(offset=None), TypeError, "offset "),
        (dict(offset=torch.zeros(18)), ValueError, "offset "),
        (dict(offset=torch.zeros(1, 18, 5, 5)), ValueError, r"offset must have shape \(1, 18, 3, 3\)"),
        (dict(offset=torch.zeros(2, 18, 3, 3)), ValueError, r"offset must have shape \(1, 18, 3, 3\)"),
        (dict(offset=torch.zeros(1, 17, 3, 3)), ValueError, r"offset must have shape \(1, 18 x offset_groups, 3, 3\)"),
        (dict(offset=torch.zeros(1, 54, 3, 3)), ValueError, "offset .* divides the 4 input channels"),
        (dict(offset=torch.zeros(1, 18, 3, 3).half()), TypeError, "offset "),
        (dict(mask=torch.zeros(1, 18, 3, 3)), ValueError, r"mask must have shape \(1, 9, 3, 3\)"),
        (dict(mask=torch.zeros(1, 9, 3, 3).double()), TypeError, "mask "),
        (dict(weight=torch.zeros(6)), ValueError, "weight "),
        (dict(weight=torch.zeros(6, 3, 3, 3)), ValueError, "weight "),
        (dict(weight=torch.zeros(5, 2, 3, 3)), ValueError, "weight "),
        (dict(weight=torch.zeros(6, 4, 3, 3).half()), TypeError, "weight "),
        (dict(bias=torch.zeros(5)), ValueError, "bias "),
        (dict(stride=0), ValueError, "stride "),
        (dict(padding=-1), ValueError, "padding "),
        (dict(dilation=(1, 1, 1)), ValueError, "dilation "),
    ],
)
def test_bad_arguments_are_named_before_any_compile(change, error, message, monkeypatch):
    monkeypatch.delattr(routes, "Chooser")
    given = dict(input=torch.zeros(1, 4, 5, 5), offset=torch.zeros(1, 18, 3, 3), weight=torch.zeros(6, 4, 3, 3))
    with pytest.raises(error, match=f"^{message}"):
        deform_conv2d(**{**given, **change})
