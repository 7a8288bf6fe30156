"""Grid sampling and deformable attention in Relax: our ops, Relax's own, and exported programs."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.sampling import attention_by_pytorch
from tvm import relax

import topi_ext.torch as ours
from topi_ext.relax import op, options
from topi_ext.relax.extract import count_workloads

from .graphs import SITES, check, compare, compiled, differentiated, normal, variables, with_gradients
from .test_exported import imported

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LEVELS = [(3, 4), (2, 2)]


@pytest.mark.parametrize("site", SITES)
def test_relaxs_own_grid_sample_has_gradients(site):
    def reference(data, grid):
        return F.grid_sample(data, grid.permute(0, 2, 3, 1), "bilinear", "border", True)

    function = functools.partial(relax.op.image.grid_sample, padding_mode="border", align_corners=True)
    check(site, function, reference, normal((2, 3, 4, 5), (2, 2, 3, 6)))


@pytest.mark.parametrize("site", SITES)
def test_attention_with_a_symbolic_batch(site):
    def function(value, locations, weights):
        return op.multi_scale_deformable_attention(value, relax.const(LEVELS, "int64"), locations, weights, [1, 2])

    value, locations, weights = normal((3, 16, 2, 4), (3, 5, 2, 3, 2), (3, 5, 2, 3))
    arrays = [value, locations * 0.3 + 0.5, weights]
    run = compiled(with_gradients(function, variables(arrays, ["batch"] * 3)), site)
    compare(run, lambda value, *rest: attention_by_pytorch(value, LEVELS, *rest, points=[1, 2]), arrays)


@pytest.mark.parametrize("site", SITES)
def test_an_exported_grid_sample_follows_a_convolution_to_channels_last(site):
    def function(x, w, grid):
        return F.grid_sample(F.conv2d(x, w), grid, "bilinear", "zeros", False)

    arrays = normal((2, 8, 4, 5), (8, 8, 1, 1), (2, 3, 6, 2))
    mod = imported(function, arrays)
    with options(channels_last=True, externs=False):
        assert {w.op: w.layout for w in count_workloads(mod)} == dict.fromkeys(
            ["conv2d", "grid_sample"], "channels_last"
        )
        compare(compiled(differentiated(mod), site), function, arrays)


@pytest.mark.parametrize("function", [F.grid_sample, ours.grid_sample], ids=["stock", "direct"])
def test_an_exported_volume_is_sampled(function):
    arrays, rules = normal((1, 2, 3, 4, 3), (1, 2, 2, 3, 3)), ("nearest", "reflection", True)
    mod = imported(lambda x, grid: function(x, grid, *rules), arrays)
    assert [workload.mode for workload in count_workloads(mod)] == ["nearest"]
    np.testing.assert_array_equal(compiled(mod)(*arrays), F.grid_sample(*map(torch.tensor, arrays), *rules))


def test_an_exported_attention():
    value, locations, weights = normal((1, 16, 2, 3), (1, 5, 2, 2, 2, 2), (1, 5, 2, 2, 2))
    arrays = [value, locations * 0.3 + 0.5, weights]
    mod = imported(lambda value, *rest: ours.multi_scale_deformable_attention(value, LEVELS, *rest), arrays)
    compare(compiled(differentiated(mod)), lambda value, *rest: attention_by_pytorch(value, LEVELS, *rest), arrays)
