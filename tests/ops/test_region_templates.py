import dataclasses

import numpy as np
import pytest
from support.running import check, default_config, random_config, run, task_at

from topi_ext import strategy
from topi_ext.autotvm.candidates import candidates
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import LAYOUTS

each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
# The input, the weight, padding and dilation.
LAYERS = [
    ([2, 64, 9, 11], [72, 64, 3, 3], (4, 5), (4, 5)),
    ([3, 136, 5, 6], [64, 136, 3, 2], ((7, 7), (4, 0)), (7, 3)),  # Some taps, and some pixels, meet only padding.
    ([2, 64, 3, 4, 5], [64, 64, 3, 1, 3], (2, 0, 2), 2),
    ([5, 72, 40], [64, 72, 3], 16, 16),
]


def name(direction):
    return f"conv_regions{'_weight' * (direction == 'backward_weight')}.cuda"


def layer(seed, direction):
    shape, weight, padding, dilation = LAYERS[seed % len(LAYERS)]
    options = dict(dtype=["float16", "bfloat16", "float32"][seed % 3], layout=LAYOUTS[seed // 2 % 2], tf32=True)
    options |= dict(kernel_layout=["OKI", "OIK", "KIO"][seed // 3 % 3], flip=seed % 5 == 1, direction=direction)
    stride = 2 if seed % 7 == 4 and direction != "backward_data" else 1
    fused = dict(bias_gradient="grad") if direction == "backward_weight" else dict(epilogue=("bias", "add", "relu"))
    plain = ConvWorkload.create(shape, weight, stride, padding, dilation, **options)
    return dataclasses.replace(plain, mixed_layouts=True, **fused) if seed % 4 == 1 else plain


@each_direction
@pytest.mark.parametrize(
    ("site", "seed"),
    [
        *(("emulated", seed) for seed in (1, 2, 4)),
        *(pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(12)),
    ],
)
def test_regions(site, direction, seed):
    task = task_at(site, layer(seed, direction))
    check(site, task, random_config(task, name(direction), seed))


@pytest.mark.parametrize("site", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_nan_stays_in_its_image(site):
    task = task_at(site, workload := layer(0, "forward"))
    data, kernel = workload.sample_inputs(np.random.default_rng(0))
    data[1, 0, -1, -1] = np.nan
    (out,) = run(site, task, default_config(task, name("forward")), [data, kernel])
    assert np.isnan(out).any((1, 2, 3)).tolist() == [False, True]


@each_direction
@pytest.mark.parametrize(("dilation", "is_timed"), [(24, True), (2, False)])
def test_a_wide_dilation_has_it_as_a_candidate(direction, dilation, is_timed):
    options = dict(dtype="bfloat16", direction=direction)
    workload = ConvWorkload.create([16, 960, 32, 32], [256, 960, 3, 3], 1, dilation, dilation, **options)
    timed = candidates(strategy.create_task(workload, cuda_target(90, "NVIDIA H100 80GB HBM3")), 3)
    assert any(choice.config.implementation == name(direction) for choice in timed) == is_timed
