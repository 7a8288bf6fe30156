"""An operator that is not linear takes its first derivative from a kernel, and further ones from a formula."""

import pytest
import torch
import torch.nn.functional as F
from support.deform_tensors import both, operands
from support.tensors import assert_close, random

import topi_ext.torch as ours

SHAPES = [(3, 3), (2, 1)]


def double(*shapes):
    return [random(shape, "cpu", torch.float64, seed=seed) for seed, shape in enumerate(shapes)]


CASES = {
    "deform": (both(padding=1)[0], lambda: operands([1, 2, 3, 3], [2, 2, 2, 2], "cpu", torch.float64, padding=1)),
    "group_norm": (lambda x, w, b: ours.group_norm(x, 2, w, b), lambda: double((2, 4, 3), (4,), (4,))),
    "grid_sample": (lambda x, at: ours.grid_sample(x, at.tanh()), lambda: double((1, 2, 4, 3), (1, 2, 2, 2))),
    "attention": (
        lambda value, at, weights: ours.multi_scale_deformable_attention(value, SHAPES, at.sigmoid(), weights),
        lambda: double((1, 11, 2, 2), (1, 2, 2, 2, 2, 2), (1, 2, 2, 2, 2)),
    ),
}
each_case = pytest.mark.parametrize("name", CASES)


def case(name):
    function, make = CASES[name]
    return function, [tensor.requires_grad_() for tensor in make()]


def slopes(function, inputs):
    return torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)


def penalty_gradients(function, inputs):
    return torch.autograd.grad(sum(slope.square().sum() for slope in slopes(function, inputs)), inputs)


@each_case
def test_a_first_derivative_that_keeps_its_graph_is_the_kernels(name):
    function, inputs = case(name)
    plain = torch.autograd.grad(function(*inputs).sin().sum(), inputs)
    ours.report(clear=True)
    everything = tuple(range(len(inputs)))
    transformed = torch.func.grad(lambda *given: function(*given).sin().sum(), everything)(*inputs)
    for found in (slopes(function, inputs), transformed):
        assert all(map(torch.equal, found, plain))
    assert {row.our_calls for row in ours.report()} == {2}


@each_case
def test_second_and_third_derivatives(name):
    function, inputs = case(name)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda *given: slopes(function, given), inputs, fast_mode=True)


@each_case
def test_each_argument_alone(name):
    function, inputs = case(name)
    for at, tensor in enumerate(inputs):
        others = [one.detach() for one in inputs]
        assert torch.autograd.gradgradcheck(
            lambda moving: function(*others[:at], moving, *others[at + 1 :]),  # noqa: B023
            tensor,
            fast_mode=True,
        )


@each_case
def test_transforms_and_hooks_on_saved_tensors_give_the_same(name):
    function, inputs = case(name)
    want, everything = penalty_gradients(function, inputs), tuple(range(len(inputs)))

    def penalty(*given):
        found = torch.func.grad(lambda *given: function(*given).sin().sum(), everything)(*given)
        return sum(slope.square().sum() for slope in found)

    with torch.autograd.graph.save_on_cpu():
        hooked = penalty_gradients(function, inputs)
    value, transposed = torch.func.vjp(penalty, *inputs)
    for found in (hooked, torch.func.grad(penalty, everything)(*inputs), transposed(torch.ones_like(value))):
        for got, right in zip(found, want):
            assert_close(got, right, 1e-9)


@each_case
def test_a_hessian_by_rows(name):
    function, (first, *others) = case(name)

    def loss(x):
        return function(x, *others).sin().sum()

    assert_close(
        torch.func.jacrev(torch.func.jacrev(loss))(first), torch.autograd.functional.hessian(loss, first), 1e-9
    )


@pytest.mark.parametrize(
    ("shape", "weight", "offset_groups", "masked", "attributes"),
    [
        ([2, 6, 5, 4], [4, 3, 3, 2], 3, True, dict(stride=(2, 1), padding=(1, 0), dilation=(1, 2))),
        ([1, 2, 3, 4, 3], [2, 1, 2, 1, 2], 2, False, dict(stride=(1, 2, 1), padding=(1, 0, 1))),
    ],
)
def test_deformable_convolution_with_every_attribute(shape, weight, offset_groups, masked, attributes):
    inputs = operands(shape, weight, "cpu", torch.float64, True, offset_groups, masked, **attributes)
    function, inputs = both(**attributes)[0], [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("batch", [0, 2])
def test_under_autocast_zero_offsets_have_a_convolutions_second_derivatives(batch):
    x, offset, weight = operands([batch, 4, 5, 5], [4, 4, 3, 3], "cpu", masked=False, padding=1)
    x, weight, bias = (one.requires_grad_() for one in (x.bfloat16(), weight, random([4], "cpu")))
    with torch.autocast("cpu", torch.bfloat16):
        found = penalty_gradients(lambda x, *own: ours.deform_conv2d(x, offset * 0, *own, padding=1), [x, weight, bias])
    exact = [one.detach().double().requires_grad_() for one in (x, weight, bias)]
    for got, like, right in zip(found, (x, weight, bias), penalty_gradients(lambda *t: F.conv2d(*t, padding=1), exact)):
        assert got.dtype == like.dtype
        assert (got - right).norm() <= 0.05 * right.norm()
