"""The direct normalisation functions, against PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from support.tensors import DEVICES, assert_close, assert_matches_peer, channels_last, output_and_gradients, random

import topi_ext.torch as ours

SHAPE = (3, 8, 4, 6)
FUNCTIONS = {
    "batch": lambda ns, x, *given, **more: ns.batch_norm(x, None, None, *given, training=True, **more),
    "instance": lambda ns, x, *given, **more: ns.instance_norm(x, None, None, *given, **more),
    "group": lambda ns, x, *given, **more: ns.group_norm(x, 2, *given, **more),
    "layer": lambda ns, x, *given, **more: ns.layer_norm(
        x.movedim(1, -1),
        x.shape[1:2],
        *given,
        **{k: v.movedim(1, -1) if k == "residual" else v for k, v in more.items()},
    ).movedim(-1, 1),
}
# Each builds two kernels, so the CPU takes one case of each kind.
CASES = [
    ("batch", torch.bfloat16, True, "relu"),
    ("instance", torch.float32, False, None),
    ("group", torch.float16, True, "silu"),
    ("layer", torch.float32, False, "leaky_relu"),
]


def tensors(device, dtype=torch.float32, last=False, shape=SHAPE):
    return [random(shape, device, dtype, last), *(random(shape[1:2], device, dtype, seed=seed) for seed in (1, 2))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "dtype", "last", "activation"), CASES)
def test_results_and_gradients_are_pytorchs(device, kind, dtype, last, activation):
    function, inputs = FUNCTIONS[kind], tensors(device, dtype, last)
    if activation:
        inputs.append(random(SHAPE, device, dtype, last, seed=3))

    def mine(x, weight, bias, residual=None):
        return function(
            ours, x, weight, bias, **({"residual": residual, "activation": activation} if activation else {})
        )

    def peer(x, weight, bias, residual=None):
        out = function(F, x, weight, bias)
        return getattr(F, activation)(out + residual) if activation else out

    out, of_input, *_ = assert_matches_peer(mine, peer, inputs)
    assert (out.dtype, out.stride()) == (of_input.dtype, of_input.stride()) == (dtype, inputs[0].stride())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_running_statistics_are_updated_once_a_call_and_then_used(device, name):
    x, weight, bias = tensors(device)
    memory = torch.ones(17, device=device)
    mine, theirs = (
        (memory[1:9], memory[9:]),
        (torch.ones(8, device=device), torch.ones(8, device=device)),
    )  # Misaligned.
    for momentum in (0.1, 0.1, 1 / 3, 1 / 7):
        for ns, running in ((ours, mine), (F, theirs)):
            getattr(ns, name)(x * momentum + 1, *running, weight, bias, True, momentum)
    assert_close(torch.stack(mine), torch.stack(theirs), 1e-6)

    def evaluated(ns, running):
        return output_and_gradients(lambda x, *rest: getattr(ns, name)(x, *running, *rest, False), [x, weight, bias])

    for one, other in zip(evaluated(ours, mine), evaluated(F, theirs)):
        assert_close(one, other, 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_layer_norm_takes_several_axes_and_any_strides(device):
    x, weight = random((2, 3, 4, 10), device)[..., ::2], random((4, 5), device, seed=1)
    out, *_ = assert_matches_peer(
        lambda x, w: ours.layer_norm(x, (4, 5), w), lambda x, w: F.layer_norm(x, (4, 5), w), [x, weight]
    )
    assert out.is_contiguous()


@pytest.mark.parametrize(("kind", "activation"), [("group", "silu"), ("batch", "leaky_relu")])
def test_it_has_second_and_forward_mode_derivatives(kind, activation):
    inputs = [one.requires_grad_() for one in tensors("cpu", torch.float64, shape=(2, 4, 3))]

    def function(*given):
        return FUNCTIONS[kind](ours, *given, activation=activation)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    once, twice = (
        torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=on) for on in (False, True)
    )
    torch.testing.assert_close(once, twice)


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_call_updates_the_running_statistics(device):
    def results(ns, wrap):
        running = torch.zeros(8, device=device), torch.ones(8, device=device)
        function = wrap(lambda x, weight, bias: ns.batch_norm(x, *running, weight, bias, True))
        return [*output_and_gradients(function, tensors(device)), *running]

    got = results(ours, torch.compile(backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(got, results(F, lambda function: function), rtol=1e-4, atol=1e-5)


def test_vmap_keeps_each_batchs_statistics_apart():
    x, weight, bias = tensors("cpu")
    stack = torch.stack([x, x * 2 + 5])
    got = torch.vmap(lambda one: FUNCTIONS["instance"](ours, one, weight, bias))(stack)
    assert_close(got, torch.stack([FUNCTIONS["instance"](F, one, weight, bias) for one in stack]))


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_an_empty_batch_gives_zero_gradients(kind):
    out, of_input, *others = output_and_gradients(
        lambda *given: FUNCTIONS[kind](ours, *given), tensors("cpu", shape=(0, 8, 3))
    )
    assert out.shape == of_input.shape == (0, 8, 3)
    assert torch.equal(torch.stack(others), torch.zeros(2, 8))


X, VECTOR = torch.ones(2, 6, 3), torch.ones(6)
BAD_CALLS = {
    "input must have more than 1 value per channel": lambda: ours.batch_norm(X[:1, :, :1], None, None, training=True),
    r"input must have more than 1 value .* \(2, 6, 1\)": lambda: ours.instance_norm(X[..., :1]),
    "input must have at least 3 axes": lambda: ours.instance_norm(X[0]),
    "input must be a dense tensor": lambda: ours.group_norm(X.long(), 2),
    "num_groups must divide the 6 channels": lambda: ours.group_norm(X, 4),
    "num_groups must be at least 1": lambda: ours.group_norm(X, 0),
    "running_mean and running_var must be given in evaluation": lambda: ours.batch_norm(X, None, None),
    "running_mean and running_var must be given together": lambda: ours.batch_norm(X, VECTOR, None),
    "running_var must have shape": lambda: ours.batch_norm(X, VECTOR, VECTOR[:5]),
    "weight must have shape": lambda: ours.group_norm(X, 2, VECTOR[:5]),
    "weight must be float32, to go with the input": lambda: ours.group_norm(X, 2, VECTOR.half()),
    "bias must be float32, as weight is": lambda: ours.group_norm(X.half(), 2, VECTOR, VECTOR.half()),
    "normalized_shape must be the last axes": lambda: ours.layer_norm(X, [6]),
    "residual must have shape": lambda: ours.group_norm(X, 2, residual=X[:1]),
    "activation must be one of relu": lambda: ours.group_norm(X, 2, activation="tanh"),
    "eps must be a number": lambda: ours.layer_norm(X, [3], eps="small"),
    "momentum must be a number": lambda: ours.batch_norm(X, VECTOR, VECTOR, training=True, momentum=None),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_named(message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        BAD_CALLS[message]()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_under_autocast_the_result_has_pytorchs_dtype(kind):
    x, weight, bias = tensors("cuda")
    with torch.autocast("cuda", torch.bfloat16):
        got, want = (FUNCTIONS[kind](ns, channels_last(x).bfloat16(), weight, bias) for ns in (ours, F))
    assert got.dtype == want.dtype
    assert_close(got, want)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
@pytest.mark.parametrize("kind", ["batch", "layer"])
def test_a_tensor_past_two_to_the_31_elements(kind):
    block = random((1, 64, 512, 512), "cuda", torch.float16, last=True)
    got = FUNCTIONS[kind](ours, block.expand(129, -1, -1, -1).contiguous(memory_format=torch.channels_last))
    assert_close(got[-1:], FUNCTIONS[kind](F, block.float()))
