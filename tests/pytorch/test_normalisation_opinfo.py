"""PyTorch's own samples for its normalisations."""

import pytest
import torch
import torch.nn.functional as F
from support.opinfo import opinfo
from support.tensors import DEVICES

import topi_ext.torch as ours


def results(function, sample):
    """The output, the gradients, and every other tensor as the call leaves it."""

    def own(value):
        return value.detach().clone().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value

    args, keywords = [*map(own, (sample.input, *sample.args))], {name: own(one) for name, one in sample.kwargs.items()}
    out, tensors = function(*args, **keywords), list(filter(torch.is_tensor, (*args, *keywords.values())))
    grad = torch.arange(out.numel(), device=out.device, dtype=out.dtype).sin().view(out.shape)
    grads = torch.autograd.grad(out, [one for one in tensors if one.requires_grad], grad, materialize_grads=True)
    return [out, *grads, *(one for one in tensors if not one.requires_grad)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "group_norm", "layer_norm"])
def test_the_samples_give_pytorchs_results(device, name):
    samples = list(opinfo(name).sample_inputs(device, torch.float64, requires_grad=True))
    for sample in samples[:: 1 if device == "cpu" else 4]:  # Each shape needs two builds, which are slow for a GPU.
        got, want = (results(getattr(functions, name), sample) for functions in (ours, F))
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text, sample=sample: f"{sample}: {text}")
