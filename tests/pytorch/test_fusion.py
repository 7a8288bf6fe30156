"""A convolution's bias, the gradient of that, and changes of layout happen inside our kernels."""

import pytest
import torch
import torch.nn.functional as F
from support.rerouting import assert_same, at_once

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.choosing import guess
from topi_ext.ops.conv.scheduled import Cpu

FIRST, LAST = torch.contiguous_format, torch.channels_last
AROUND = {"aten::add_", "aten::add", "aten::sum", "aten::copy_"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        request.getfixturevalue("serving_the_cpu")
    monkeypatch.setattr(guess, "library_reason", lambda request: None)
    with autotvm.apply_history_best([]):
        yield request.param


def layer(device, transposed, groups, formats):
    """The input, weight and bias, and the incoming gradient. `formats` are those of all but the bias."""
    torch.manual_seed(0)
    shapes = [(2, 32, 6, 8), (32, 32 // groups, 3, 3), (2, 32, 8, 10) if transposed else (2, 32, 4, 6)]
    dtype = torch.float32 if device == "cpu" else torch.float16
    x, weight, grad = (torch.randn(shape).to(device, dtype, memory_format=one) for shape, one in zip(shapes, formats))
    return [tensor.requires_grad_() for tensor in (x, weight, torch.randn(32).to(x))], grad


def results(library, transposed, groups, inputs, grad):
    out = (library.conv_transpose2d if transposed else library.conv2d)(*inputs, groups=groups)
    return [out.detach(), *torch.autograd.grad(out, [one for one in inputs if one.requires_grad], grad)]


def operators_run(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        work()
    return {event.name for event in trace.events()}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("groups", "formats"),
    [(1, (FIRST, LAST, FIRST)), (1, (FIRST, LAST, LAST)), (1, (FIRST, FIRST, LAST)), (32, (LAST, LAST, LAST))],
)
def test_a_rerouted_layer_has_stocks_results_and_nothing_around_it(device, transposed, groups, formats):
    call = transposed, groups, *layer(device, transposed, groups, formats)
    want = results(F, *call)
    with at_once():
        for _ in range(2):  # In Python, and then in native code.
            assert_same(results(F, *call), want, 2e-3)
            ours.wait()
        assert not AROUND & operators_run(lambda: results(F, *call))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("frozen", [(), (1,), (0, 2)])
def test_a_direct_call_whatever_is_frozen(device, transposed, frozen):
    inputs, grad = layer(device, transposed, 32, [FIRST] * 3)
    call = transposed, 32, [one.requires_grad_(place not in frozen) for place, one in enumerate(inputs)], grad
    assert_same(results(ours, *call), results(F, *call), 2e-3)
    assert AROUND & operators_run(lambda: results(ours, *call)) <= (
        {"aten::sum", "aten::copy_"} if 1 in frozen else set()
    )


def test_pytorch_does_the_rest_for_a_template_that_fuses_nothing(serving_the_cpu, monkeypatch):
    monkeypatch.setattr(guess, "library_reason", lambda request: None)
    monkeypatch.setattr(Cpu, "__init__", lambda self: setattr(self, "fuses", False))  # So that workers see it too.
    call = False, 1, *layer("cpu", False, 1, (FIRST, LAST, FIRST))
    want = results(F, *call)
    with at_once():
        for _ in range(3):
            assert_same(results(F, *call), want)
            ours.wait()
    assert all(line.our_calls == 3 for line in ours.report())
