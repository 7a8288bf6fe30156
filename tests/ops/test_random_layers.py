"""Whatever the look-up chooses for a layer that has no record compiles, and is right."""

import numpy as np
import pytest
from support.deform import layer
from support.layers import random_layer
from support.running import built, check, task_at

from topi_ext import strategy
from topi_ext.ops.conv.workload import DIRECTIONS, ConvWorkload
from topi_ext.runtime import nvrtc, schedule
from topi_ext.runtime.build import compile_function, cuda_source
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


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("create", [layer, ConvWorkload.create])
def test_one_image_of_over_2_to_the_31_elements_compiles(create, direction):
    workload = create([1, 60, 6000, 7000], [60, 60, 1, 3], dtype="float64", direction=direction)
    assert_compiles(workload, strategy.select_implementation)
    on_cpu = strategy.create_task(workload, "llvm")
    assert compile_function(on_cpu.program(on_cpu.defaults()[0]).func, on_cpu.target)


def test_a_deformable_gradient_over_2_to_the_31_pixels_is_refused():
    workload = layer([1, 1, 50_000, 60_000], [1, 1, 1, 1], dtype="float16", direction="backward_data")
    with pytest.raises(ValueError, match=r"under 2\^31 pixels"):
        assert_compiles(workload, strategy.select_implementation)


@pytest.mark.parametrize(
    ("site", "create", "direction"),
    [("cpu", ConvWorkload.create, "backward_data"), ("emulated", layer, "forward"), ("cpu", layer, "backward_weight")],
)
def test_loops_too_long_to_fuse_are_right(site, create, direction, monkeypatch):
    monkeypatch.setattr(schedule, "_INT32_ELEMENTS", 50)
    task = task_at(site, create([2, 3, 7, 6], [5, 3, 2, 2], dtype="float64", direction=direction))
    check(site, task, task.defaults()[-1])
