import dataclasses

import numpy as np
import pytest
from support.running import CUDA_SITES, check, default_config, random_config, run, task_at

from topi_ext import strategy
from topi_ext.autotvm.candidates import candidates
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import LAYOUTS

each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
each_site = pytest.mark.parametrize("site", CUDA_SITES)
# The input, the taps, padding and dilation.
LAYERS = [
    ([3, 2, 9, 20], (31, 31), 15, 1),
    ([2, 3, 21, 12], (19, 3), ((9, 4), (0, 2)), 1),
    ([5, 2, 150], (17,), ((16, 0),), 2),
    ([2, 2, 7, 37], (3, 7), (4, 1), (2, 3)),
    ([1, 1, 40, 8], (9, 2), (0, 5), (3, 1)),
]


def name(direction):
    return f"conv_banded{'_weight' * (direction == 'backward_weight')}.cuda"


def layer(seed, direction, **options):
    shape, taps, padding, dilation = LAYERS[seed % len(LAYERS)]
    options |= dict(dtype=["float16", "bfloat16"][seed % 2], direction=direction, flip=seed % 3 == 0)
    return ConvWorkload.create(shape, [shape[1], 1, *taps], 1, padding, dilation, shape[1], **options)


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(7))
def test_banded(site, direction, seed):
    task = task_at(site, layer(seed, direction, kernel_layout=["OIK", "KIO"][seed // 4]))
    check(
        site, task, (default_config(task, name(direction)) if seed < 2 else random_config(task, name(direction), seed))
    )


@each_site
@each_direction
@pytest.mark.parametrize("batch", [1, 4])
def test_channels_last_by_copies_with_all_that_can_be_fused(site, direction, batch):
    fused = dict(bias_gradient="grad") if direction == "backward_weight" else dict(epilogue=("bias", "add", "relu"))
    task = task_at(
        site, dataclasses.replace(layer(1, direction, layout="channels_last"), batch=batch, size=(20, 12), **fused)
    )
    check(site, task, default_config(task, f"by_planes.{name(direction)}"))


@each_site
def test_a_nan_stays_in_its_channel_and_image(site):
    task = task_at(site, workload := layer(0, "forward"))
    data, kernel = workload.sample_inputs(np.random.default_rng(0))
    data[1, 0, -1, -1] = np.nan
    (out,) = run(site, task, default_config(task, name("forward")), [data, kernel])
    assert np.isnan(out).any((2, 3)).tolist() == [[False, False], [True, False], [False, False]]


@pytest.mark.parametrize("layout", LAYOUTS)
@each_direction
def test_a_long_filter_has_a_banded_candidate_and_a_direct_kernel_to_share(direction, layout):
    options = dict(dtype="float16", direction=direction, layout=layout)
    workload = ConvWorkload.create([8, 64, 40, 40], [64, 1, 27, 27], 1, 13, 1, 64, **options)
    target = cuda_target(90, "NVIDIA H100 80GB HBM3")
    timed = candidates(strategy.create_task(workload, target), 3)
    assert any(choice.config.implementation.endswith(name(direction)) for choice in timed)
    task, choice = strategy.select_kernel(workload, target)
    assert task.workload == workload.stand_in() != workload
    assert choice.config.implementation.startswith("conv_direct")
