"""PyTorch's OpInfo samples. Each is a layer of its own and needs two builds, so only some of them run."""

import random

import pytest
import torch
from support.opinfo import opinfo
from support.rerouting import at_once

import topi_ext.torch as ours

POOLS = [(f"{kind}_pool{rank}d", "") for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)]
PADS = [("pad", mode) for mode in ("reflect", "replicate", "replicate_negative", "circular")]


def results(function, sample):
    found = function(sample.input, *sample.args, **sample.kwargs)
    values, *indices = found if isinstance(found, tuple) else [found]
    return values, *indices, *torch.autograd.grad(values.sin().sum(), sample.input)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("functions", [POOLS[:3], POOLS[3:6], POOLS[6:], PADS], ids=["max", "avg", "adaptive", "pad"])
def test_samples(device, functions):
    for name, variant in functions:
        info = opinfo(name, variant)
        samples = list(info.sample_inputs(device, torch.float32, requires_grad=True))
        for sample in random.Random(0).sample(samples, 1 if device == "cpu" else 2):
            want = results(info.op, sample)
            with at_once():
                for function in (getattr(ours, name), info.op):
                    torch.testing.assert_close(results(function, sample), want, msg=f"{name}: {sample.summary()}")


def test_what_pytorch_refuses_is_refused():
    errors = [(name, error) for name, variant in POOLS for error in opinfo(name, variant).error_inputs("cpu")]
    assert errors
    for name, error in errors:
        with pytest.raises((TypeError, ValueError)):
            getattr(ours, name)(error.sample_input.input, *error.sample_input.args, **error.sample_input.kwargs)
