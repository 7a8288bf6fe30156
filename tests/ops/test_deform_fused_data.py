"""Backward-data with no columns."""

import numpy as np
import pytest
from support.deform import layer, random_deform
from support.running import CUDA_SITES, check, default_config, random_config, run, task_at

from topi_ext.kernels.hopper import is_hopper
from topi_ext.runtime.workload import relative_error

NAME = "deform_fused_data.cuda"
# Groups, a group's input and output channels, and offset groups.
CHANNELS = [
    (1, 72, 24, 1),
    (8, 16, 16, 1),
    (2, 40, 136, 1),
    (1, 96, 5, 2),
    (2, 144, 70, 1),
    (1, 37, 64, 1),
    (4, 64, 8, 2),
]
each_site = pytest.mark.parametrize("site", CUDA_SITES)


def task_of(site, workload):
    task = task_at(site, workload)
    if not is_hopper(task.target):
        pytest.skip("needs a Hopper GPU")
    return task


@pytest.mark.parametrize(
    ("site", "seed"),
    [
        *(("emulated", seed) for seed in (1, 2, 4, 10)),
        *(
            pytest.param("gpu", seed, marks=pytest.mark.gpu)
            for seed in (0, 1, 2, 4, 5, 9, 10, 11, 12, 16, 17, 19, 26, 27)
        ),
    ],
)
def test_random_layers(site, seed):
    workload = random_deform(seed, "backward_data", CHANNELS, ["float16", "float32", "bfloat16", "float16"])
    task = task_of(site, workload.for_pass("backward_data", seed % 3 != 1, "data" if seed % 5 == 4 else None))
    check(site, task, random_config(task, NAME, seed), repeatable=task.workload.deterministic)


@each_site
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("float32", 2e-3)])
def test_piled_up_and_non_finite_values(site, dtype, tolerance):
    """The first image has all its samples in one cell, the second odd offsets, and the third a NaN gradient."""
    workload = layer([3, 40, 9, 8], [8, 40, 2, 2], 1, ((0, 1), (0, 1)), dtype=dtype, tf32=True)
    workload = workload.for_pass("backward_data", deterministic=True)
    grad, data, kernel, offset, mask = workload.sample_inputs(rng := np.random.default_rng(0))
    starts = np.indices((2, 2)).reshape(2, 4, 1, 1) + np.indices((9, 8))[:, None]
    offset[0] = (rng.uniform(3.1, 3.9, starts.shape) - starts).swapaxes(0, 1).reshape(8, 9, 8)
    offset[1], offset[2, :, 4, 4], grad[2, 1, 4, 4] = np.round(offset[1]), 0.5, np.nan
    for i, value in enumerate([np.nan, np.inf, -np.inf, 6e4, -6e4]):
        offset[1, i, i, i] = value
    inputs, task = [grad, data, kernel, offset, mask], task_of(site, workload)
    for got, want in zip(run(site, task, default_config(task, NAME), inputs), workload.reference(*inputs)):
        for image in range(2):
            np.testing.assert_allclose(got[image], want[image], atol=np.nanmax(np.abs(want[image])) * tolerance)
        assert np.isnan(want[2]).any()
        assert np.isnan(got[2][np.isnan(want[2])]).all()


@each_site
def test_tf32_keeps_its_precision_at_any_magnitude(site):
    """Lines of the gradient are far outside float16's range, and far from each other. Samples stay in their line."""
    workload = layer([1, 32, 8, 9], [24, 32, 1, 3], 1, (0, 1), direction="backward_data", dtype="float32", tf32=True)
    grad, data, kernel, offset, mask = workload.sample_inputs(np.random.default_rng(0))
    grad *= np.float32([1e-15, 0, 1e25, 0, 1, 0, 0, 0])[:, None]
    offset[:, ::2] = 0.25
    inputs, task = [grad, data, kernel * np.float32(1e-9), offset, mask], task_of(site, workload)
    got, want = run(site, task, default_config(task, NAME), inputs, False), workload.reference(*inputs)
    for line in range(8):
        assert relative_error(*([one[:, :, line] for one in outs] for outs in (got, want))) < 2e-3


def test_it_takes_a_fraction_of_the_columns_memory():
    workload = layer([1, 128, 100, 168], [128, 128, 3, 3], 1, 1, direction="backward_data", dtype="float16")
    task = task_at("emulated", workload)
    assert task.workspace(default_config(task, NAME)) < 128 * 9 * 100 * 168 * 2 / 3


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ([1, 64, 4, 8, 8], {}, "2-D"),
        ([1, 64, 8, 8], {"offset_groups": 8}, "too few channels"),
        ([1, 64, 300, 300], {}, "too many samples to order"),
    ],
)
def test_it_declines(shape, options, reason):
    workload = layer(shape, [8, 64, *[1] * (len(shape) - 2)], dtype="float16", **options)
    assert reason in task_at("emulated", workload.for_pass("backward_data", deterministic=True)).declined[NAME]
