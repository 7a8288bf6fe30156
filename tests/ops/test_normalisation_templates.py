"""Every implementation of normalisation against the reference, on seeded random layers."""

import random

import numpy as np
import pytest
from support.running import CUDA_SITES, check, default_config, random_config, run, task_at

from topi_ext.ops.normalisation import NormWorkload
from topi_ext.runtime.workload import LAYOUTS, accumulator

FIRST, LAST = LAYOUTS
WHOLE, SPLIT, PER_PIXEL, GENERAL = (f"normalisation_{name}.cuda" for name in ("whole", "split", "per_pixel", "general"))
PASSES = "forward", "backward"


def random_layer(seed, implementation):
    rng = random.Random(f"{implementation} {seed}")
    kinds = {PER_PIXEL: ["layer"], WHOLE: ["batch", "instance", "group"], SPLIT: ["batch", "group", "instance"]}
    kinds = kinds.get(implementation, ["layer", "batch", "group", "instance"])
    kind, dtype = kinds[seed // 2 % len(kinds)], rng.choice(["float16", "bfloat16", "float32", "float32", "float64"])
    groups = rng.choice([1, 2, 3, 8])
    channels = groups * rng.choice([1, 3, 4, 8, 20])
    size = rng.choice([(7, 7), (6, 10), (4, 8, 5), (136,), (3, 1), *[()] * (kind in ("batch", "layer"))])
    parameters, has_running = rng.choice([dtype, accumulator(dtype)]), kind in ("batch", "instance")
    training = not has_running or implementation == WHOLE or rng.random() < 0.7
    return NormWorkload.create(
        *(kind, (rng.choice([3, 5] if size else [9, 300]), channels, *size), dtype, rng.choice(LAYOUTS)),
        groups=groups,
        weight_dtype=parameters if rng.random() < 0.8 else None,
        bias_dtype=parameters if rng.random() < 0.8 else None,
        running_dtype=parameters if has_running and (not training or rng.random() < 0.8) else None,
        training=training,
        residual=rng.random() < 0.3,
        activation=rng.choice([None, None, None, "relu", "leaky_relu", "silu"]),
        out_dtype=rng.choice([None, None, accumulator(dtype)]),
        out_layout=rng.choice([None, *LAYOUTS]),
    ).for_pass(PASSES[seed % 2])


def sites_and_seeds(emulated, on_gpu):
    marked = [pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(emulated, emulated + on_gpu)]
    return pytest.mark.parametrize(("site", "seed"), [*(("emulated", seed) for seed in range(emulated)), *marked])


@sites_and_seeds(2, 4)
@pytest.mark.parametrize("implementation", [WHOLE, SPLIT, PER_PIXEL])
def test_a_random_config_is_right(implementation, site, seed):
    task = task_at(site, random_layer(seed, implementation))
    check(site, task, random_config(task, implementation, seed))


@sites_and_seeds(1, 1)
def test_the_general_schedule_is_right(site, seed):
    task = task_at(site, random_layer(seed + 1, GENERAL))
    check(site, task, default_config(task, GENERAL))


@pytest.mark.parametrize("seed", range(8))
def test_the_definition_is_right(seed):
    task = task_at("cpu", random_layer(seed, "cpu"))
    check("cpu", task, task.defaults()[0])


def plain(kind, shape, layout, dtype="float32", **options):
    running = dtype if kind == "batch" else None
    return NormWorkload.create(
        kind, shape, dtype, layout, groups=2, weight_dtype=dtype, bias_dtype=dtype, running_dtype=running, **options
    )


@pytest.mark.parametrize("site", CUDA_SITES)
@pytest.mark.parametrize(
    ("implementation", "kind", "layout", "direction"),
    [(SPLIT, "batch", FIRST, "forward"), (WHOLE, "group", LAST, "backward"), (PER_PIXEL, "layer", FIRST, "backward")],
)
def test_one_kernel_takes_any_size(site, implementation, kind, layout, direction):
    shapes = [(3, 8, 5, 12), (1, 8, 2, 4), (9, 8, 31, 44)]
    workloads = [plain(kind, shape, layout).for_pass(direction) for shape in shapes]
    task = task_at(site, workloads[0].stand_in())
    check(site, task, default_config(task, implementation), workloads=workloads)


@pytest.mark.parametrize("site", CUDA_SITES)
@pytest.mark.parametrize(("activation", "direction"), [("hardswish", "backward"), ("relu6", "forward")])
def test_the_activations_of_mobile_networks(site, activation, direction):
    task = task_at(site, plain("batch", (3, 8, 5, 12), LAST, activation=activation).for_pass(direction))
    check(site, task, default_config(task, SPLIT))


@pytest.mark.parametrize("site", CUDA_SITES)
@pytest.mark.parametrize(("implementation", "kind"), [(SPLIT, "group"), (PER_PIXEL, "layer")])
def test_a_large_mean_keeps_its_variance_and_a_nan_its_slice(site, implementation, kind):
    workload = plain(kind, (3, 64, 20, 20), LAST)
    inputs = workload.sample_inputs(np.random.default_rng(0))
    inputs[0] += 1e4
    inputs[0][0, 0, 0, 0] = 0  # As padding may leave a corner.
    inputs[0][1, 8, 11, 13] = np.nan
    task = task_at(site, workload)
    got, want = run(site, task, default_config(task, implementation), inputs), workload.reference(*inputs)
    np.testing.assert_allclose(got[0], want[0], atol=2e-2)  # Float32 holds the mean to 1e-3.
    np.testing.assert_allclose(got[2], want[2], rtol=1e-4)
    assert np.isnan(want[2]).sum() == 1
