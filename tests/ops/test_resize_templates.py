import numpy as np
import pytest
from support.running import CUDA_SITES, check, default_config, random_config, run, task_at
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
