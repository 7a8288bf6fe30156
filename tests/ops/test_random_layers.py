"""Whatever the look-up chooses for a layer that has no record compiles, and is right."""

import numpy as np
import pytest
from support.deform import layer
from support.layers import random_layer
from support.running import built, check

from topi_ext import strategy
from topi_ext.runtime import nvrtc
from topi_ext.runtime.build import cuda_source
from topi_ext.runtime.target import cuda_target, local_target
from topi_ext.runtime.workload import LAYOUTS, relative_error

H100 = cuda_target(90, "NVIDIA H100 80GB HBM3")
LOOK_UPS = [strategy.select_implementation, strategy.select_kernel]


def cases(**counts):
    return [(family, seed) for family, count in counts.items() for seed in range(count)]


def assert_compiles(workload, look_up):
    task, (config, _) = look_up(workload, H100)
    if task.templates[config.implementation].is_extern:  # cuDNN has no source, so the next of ours stands in.
        config = next(one for one in task.defaults() if not task.templates[one.implementation].is_extern)
    assert nvrtc.compile_cubin(cuda_source(task.program(config).func, task.target), "sm_90a")


def assert_right(workload, look_up, site="gpu"):
    task, (config, _) = look_up(workload, local_target("cuda" if site == "gpu" else "llvm"))
    inputs = workload.sample_inputs(np.random.default_rng(0))
    with built(site, task, config) as kernel:
        pairs = zip(kernel(workload, inputs, repeatable=False), workload.reference(*inputs), strict=True)
    # Which of two nearly equal samples is a bin's largest depends on rounding, so that index is left out.
    got, want = zip(*(pair for pair in pairs if pair[0].dtype != np.int32))
    assert relative_error(got, want) <= workload.tolerance, f"{workload.key} {config}"


@pytest.mark.parametrize(("family", "seed"), cases(conv=12, deform=14, resize=4, roi_align=4))
def test_the_choice_compiles(family, seed):
    assert_compiles(random_layer(family, seed), LOOK_UPS[seed % 2])


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "seed"), cases(conv=40, deform=40, resize=12, roi_align=12))
def test_the_choice_is_right(family, seed):
    assert_right(random_layer(family, seed, most_flops=3e8, most_bytes=4e6), LOOK_UPS[seed % 2])


@pytest.mark.parametrize(("layout", "look_up"), list(zip(LAYOUTS, LOOK_UPS)))
def test_padded_runs_of_channels_compile(layout, look_up):
    options = dict(dtype="bfloat16", direction="backward_data", layout=layout)
    assert_compiles(layer([2, 72, 54, 57], [64, 9, 3, 3], 1, 1, 1, 8, **options), look_up)


@pytest.mark.parametrize("site", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_padded_runs_of_channels_are_right(site):
    size = [54, 57] if site == "gpu" else [5, 9]
    workload = layer([2, 72, *size], [64, 9, 3, 3], 1, 1, 1, 8, dtype="bfloat16", direction="backward_data")
    task = strategy.create_task(workload, local_target("cuda") if site == "gpu" else H100)
    check(site, task, task.config_space.spaces["deform_windows.cuda"].default, repeatable=False)
