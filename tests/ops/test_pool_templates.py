import dataclasses

import numpy as np
import pytest
from support.pooling import random_padding, random_pooling
from support.running import CUDA_SITES, built, check, default_config, random_config, task_at

from topi_ext.ops.border_pad import PadWorkload
from topi_ext.ops.pooling import PoolWorkload
from topi_ext.ops.pooling.geometry import window_count
from topi_ext.runtime.workload import FLOAT_DTYPES, LAYOUTS, relative_error

each_direction = pytest.mark.parametrize("direction", ["forward", "backward"])
each_site = pytest.mark.parametrize("site", CUDA_SITES)


def sites_and_seeds(emulated, on_gpu):
    cases = [("emulated", seed) for seed in range(emulated)]
    cases += [pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(on_gpu)]
    return pytest.mark.parametrize(("site", "seed"), cases)


def hard_inputs(workload):
    """For a maximum: many ties, some NaNs, and a first image that is mostly -inf."""
    rng = np.random.default_rng(0)
    inputs = workload.sample_inputs(rng)
    if workload.op == "max_pool":
        values = rng.choice(
            [-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], inputs[0].shape, p=[0.2] * 4 + [0.16, 0.02, 0.02]
        )
        values[0][rng.random(values[0].shape) < 0.8] = -np.inf
        return [inputs, [values.astype(workload.dtype)]]
    return [inputs]


def check_pooling(site, task, config, workloads=()):
    """Maxima and their indices must be exact."""
    with built(site, task, config) as kernel:
        for workload in workloads or [task.workload]:
            assert task.workload.serves(workload)
            for inputs in hard_inputs(workload):
                got, want = kernel(workload, inputs, True), workload.reference(*inputs)
                if workload.op != "max_pool":
                    assert relative_error(got, want) <= workload.tolerance, f"{workload.key} {config}"
                    continue
                for ours, theirs in zip(got, want, strict=True):
                    np.testing.assert_array_equal(ours.astype(np.float64), theirs, f"{workload.key} {config}")


def resized(w, growth):
    size = tuple(length + growth for length in w.size)
    w = dataclasses.replace(w, batch=w.batch + 1, size=size)
    if isinstance(w, PadWorkload):
        return w
    counts = (
        window_count(one.length, one.reach, one.stride, pads, w.ceil_mode) for one, pads in zip(w.axes, w.padding)
    )
    return dataclasses.replace(w, out_size=tuple(counts))


def others_served(stand_in, w):
    return [w, next(other for other in (resized(w, growth) for growth in range(1, 99)) if stand_in.serves(other))]


@each_direction
@pytest.mark.parametrize("seed", range(9))
def test_cpu(direction, seed):
    task = task_at("cpu", random_pooling(seed, direction, FLOAT_DTYPES))
    check_pooling("cpu", task, default_config(task, "pool.cpu"))
    task = task_at("cpu", random_padding(seed, direction))
    check("cpu", task, default_config(task, "pad.cpu"))


@each_direction
@sites_and_seeds(2, 3)
def test_the_general_templates(site, direction, seed):
    task = task_at(site, random_pooling(seed, direction, FLOAT_DTYPES))
    check_pooling(site, task, default_config(task, "pool_general.cuda"))
    task = task_at(site, random_padding(seed, direction))
    check(site, task, default_config(task, "pad_general.cuda"))


@pytest.mark.parametrize(("site", "name"), [("emulated", "pool_general.cuda"), ("cpu", "pool.cpu")])
def test_a_window_of_one_tap_has_indices(site, name):
    task = task_at(
        site, PoolWorkload.create("max", (2, 3, 5, 4), 1, 2, 0, 1, dtype="float32", layout=LAYOUTS[0], index="pixel")
    )
    check_pooling(site, task, default_config(task, name))


@each_direction
@sites_and_seeds(6, 12)
def test_tiles(site, direction, seed):
    """Odd seeds take run-time sizes."""
    w = random_pooling(seed, direction)
    task = task_at(site, w.stand_in() if seed % 2 else w)
    workloads = others_served(task.workload, w) if seed % 2 else [w]
    check_pooling(site, task, random_config(task, "pool_tiles.cuda", seed), workloads)


@each_direction
@sites_and_seeds(3, 6)
def test_gathered_padding(site, direction, seed):
    w = random_padding(seed, direction)
    task = task_at(site, w.stand_in() if seed % 2 else w)
    workloads = others_served(task.workload, w) if seed % 2 else [w]
    check(site, task, random_config(task, "pad_gather.cuda", seed), workloads=workloads)


@each_site
def test_a_gradient_with_a_whole_stride_of_padding_and_one_on_an_axis_of_one_pixel(site):
    task = task_at(site, PoolWorkload.create("avg", [1, 2, 12], 4, 2, 2, dtype="float32", direction="backward"))
    check_pooling(site, task, default_config(task, "pool_tiles.cuda"))
    task = task_at(
        site, PadWorkload.create([1, 2, 1, 4], (1, 1, 2, 1), "replicate", dtype="float32", direction="backward")
    )
    check(site, task, default_config(task, "pad_gather.cuda"))


@each_site
def test_a_gradient_that_is_not_finite_reaches_only_the_winner(site):
    w = PoolWorkload.create("max", [1, 2, 6, 8], 3, 1, 1, dtype="bfloat16", direction="backward")
    grad, index = w.sample_inputs(np.random.default_rng(0))
    grad[0, 0, 2, 3], grad[0, 1, 4, 4] = np.nan, np.inf
    task = task_at(site, w)
    with built(site, task, default_config(task, "pool_tiles.cuda")) as kernel:
        (got,) = kernel(w, [grad, index], True)
    assert (~np.isfinite(got.astype(np.float32))).sum() == 2
