import dataclasses

import numpy as np
import pytest
from support.running import CUDA_SITES, built, check, default_config, random_config, run, task_at
from support.workloads import random_resize

from topi_ext.ops.resize import ResizeWorkload
from topi_ext.ops.resize.workload import DIRECTIONS

each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
each_site = pytest.mark.parametrize("site", CUDA_SITES)


@each_direction
@pytest.mark.parametrize("seed", range(16))
def test_cpu(direction, seed):
    task = task_at("cpu", random_resize(seed, direction))
    check("cpu", task, random_config(task, "resize.cpu", seed))


@each_site
@each_direction
@pytest.mark.parametrize("seed", [0, 3, 4, 7])
def test_separable(site, direction, seed):
    task = task_at(site, random_resize(seed, direction))
    check(site, task, random_config(task, "resize_separable.cuda", seed))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(12))
def test_fused(site, direction, seed):
    task = task_at(site, random_resize(seed, direction, ["float32", "float16", "bfloat16"]))
    check(site, task, random_config(task, "resize_fused.cuda", seed))


CROP = dict(coordinates="tf_crop_and_resize", roi=(1.25, -0.25, 0.25, 0.5))


@each_site
@pytest.mark.parametrize(
    ("implementation", "method", "options"),
    [
        ("fused", "cubic", dict(**CROP, direction="backward")),
        (
            "fused",
            "linear",
            dict(coordinates="half_pixel_symmetric", steps=(0.8, 2.2), antialias=True, onnx_rules=True),
        ),
        ("separable", "lanczos", dict(**CROP, extrapolation_value=2.0, antialias=True, dtype="bfloat16")),
        ("separable", "nearest", dict(**CROP, extrapolation_value=255, onnx_rules=True, dtype="uint8")),
    ],
)
def test_the_options_of_onnx(site, implementation, method, options):
    task = task_at(site, ResizeWorkload.create([2, 3, 6, 9], (7, 4), method, **{"dtype": "float32", **options}))
    check(site, task, default_config(task, f"resize_{implementation}.cuda"))


@each_site
@pytest.mark.parametrize(
    ("implementation", "direction", "any_size"),
    [("fused", "forward", False), ("fused", "backward", True), ("separable", "backward", False)],
)
def test_every_template_is_accurate_on_a_long_axis(site, implementation, direction, any_size):
    """Against float64. Float32 positions would be off by a thousandth of a pixel."""
    workload = ResizeWorkload.from_interpolate(
        [1, 1, 20_001], scale_factor=1.37, mode="linear", dtype="float32", direction=direction
    )
    (image,) = workload.sample_inputs(np.random.default_rng(0))
    task = task_at(site, workload.stand_in() if any_size else workload)
    assert (task.workload != workload) == any_size
    with built(site, task, default_config(task, f"resize_{implementation}.cuda")) as kernel:
        (got,) = kernel(workload, [image], True)
    np.testing.assert_allclose(got, dataclasses.replace(workload, dtype="float64").reference(image)[0], atol=5e-6)


@each_site
@each_direction
def test_onnxs_ties_fall_alike_on_the_gpu(site, direction):
    options = dict(coordinates="asymmetric", rounding="floor", onnx_rules=True, direction=direction)
    task = task_at(site, ResizeWorkload.create([1, 1, 6, 12], (4, 14), "nearest", dtype="float64", **options))
    check(site, task, default_config(task, "resize_separable.cuda"))


@each_site
def test_lanczos_takes_run_time_sizes(site):
    workloads = [
        ResizeWorkload.from_interpolate([1, 2, *size], out_size, mode="lanczos", antialias=True, dtype="float32")
        for size, out_size in [((9, 11), (5, 13)), ((30, 7), (30, 3))]
    ]
    task = task_at(site, workloads[0].stand_in())
    check(site, task, default_config(task, "resize_fused.cuda"), workloads=workloads)


@each_site
@each_direction
def test_a_nan_reaches_only_the_results_that_depend_on_it(site, direction):
    workload = ResizeWorkload.from_interpolate(
        [2, 2, 6, 7], [15, 9], mode="bilinear", dtype="float32", direction=direction
    )
    (image,) = workload.sample_inputs(np.random.default_rng(0))
    image[0, 1, -1, -1] = np.nan
    task = task_at(site, workload)
    (got,) = run(site, task, default_config(task, "resize_fused.cuda"), [image])
    np.testing.assert_allclose(got, workload.reference(image)[0], atol=1e-5)
