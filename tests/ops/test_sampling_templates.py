"""The templates of grid sampling and of deformable attention, against the references."""

import dataclasses

import numpy as np
import pytest
from support.running import CUDA_SITES, built, check, default_config, random_config, task_at
from support.sampling import KERNEL_DTYPES, attention, random_attention, random_grid_sample, with_wild_values

from topi_ext.ops import weighted_pixels
from topi_ext.ops.grid_sample import GridSampleWorkload
from topi_ext.ops.grid_sample.geometry import PADDINGS
from topi_ext.runtime.workload import FLOAT_DTYPES

GRID_KERNELS = [
    ("grid_sample_gather.cuda", "forward"),
    ("grid_sample_gather.cuda", "backward_grid"),
    ("grid_sample_atomic.cuda", "backward"),
    ("grid_sample_sorted.cuda", "backward"),
]
ATTENTION_KERNELS = [
    ("deformable_attention_gather.cuda", "forward"),
    ("deformable_attention_atomic.cuda", "backward"),
    ("deformable_attention_sorted.cuda", "backward"),
]
CATCH_ALL = [
    ("cpu", ".cpu"),
    ("emulated", "_general.cuda"),
    pytest.param("gpu", "_general.cuda", marks=pytest.mark.gpu),
]
each_site = pytest.mark.parametrize("site", CUDA_SITES)


def sites_and_seeds(emulated, on_gpu):
    cases = [("emulated", seed) for seed in range(emulated)]
    cases += [pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(on_gpu)]
    return pytest.mark.parametrize(("site", "seed"), cases)


def check_kernel(site, name, w, larger, seed):
    """Odd seeds take run-time sizes, and also run the `larger` workload."""
    task = task_at(site, w.stand_in() if seed % 2 else w)
    config = random_config(task, name, seed)
    check(site, task, config, w.deterministic or "gather" in name, [w, larger] if seed % 2 else [w])


@pytest.mark.parametrize(("name", "direction"), GRID_KERNELS)
@sites_and_seeds(2, 4)
def test_grid_kernels(site, seed, name, direction):
    w = random_grid_sample(seed, direction, "sorted" in name and seed % 3 < 2)
    sizes = {field: tuple(side + 3 for side in getattr(w, field)) for field in ("size", "out_size")}
    check_kernel(site, name, w, dataclasses.replace(w, batch=w.batch + 1, **sizes), seed)


@pytest.mark.parametrize("name", ["grid_sample_planes.cuda"])
@sites_and_seeds(4, 6)
def test_planes_in_bands(site, seed, name):
    options = ("bilinear", "nearest")[seed % 4 == 3], PADDINGS[seed % 3], seed % 2 == 0
    shapes = [2, 3, (13, 7, 1, 30)[seed % 4], 2 * seed + 6], [2, 2, 150 * seed + 40, 2]
    w = GridSampleWorkload.create(*shapes, *options, dtype=KERNEL_DTYPES[seed % 3], grid_dtype="float32")
    task = task_at(site, w)
    check(site, task, random_config(task, name, seed), True)


@each_site
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_nan_position_gives_nan_on_an_aligned_axis_of_one_pixel(site, mode):
    task = task_at(
        site, w := GridSampleWorkload.create([1, 1, 1, 3], [1, 1, 2, 2], mode, "zeros", True, dtype="float32")
    )
    inputs = [np.float32([[[[1, 2, 3]]]]), np.float32([[[[0, np.nan], [0, 7]]]])]
    with built(site, task, default_config(task, "grid_sample_gather.cuda")) as kernel:
        np.testing.assert_array_equal(kernel(w, inputs, True)[0].ravel(), [np.nan, 2])


@each_site
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("name", "direction"), [*GRID_KERNELS[:2], ("grid_sample_planes.cuda", "forward")])
def test_a_nan_position_can_be_dropped(site, name, direction, padding):
    w = GridSampleWorkload.create([1, 2, 9, 8], [1, 5, 6, 2], padding_mode=padding, dtype="float32")
    w = dataclasses.replace(w.for_pass(direction), drops_nan=True)
    *_, grid = inputs = w.sample_inputs(np.random.default_rng(0))
    grid.reshape(-1)[[0, 3, 8, 9, 20, 23]] = [np.nan] * 4 + [np.inf, -np.inf]
    with built(site, task := task_at(site, w), default_config(task, name)) as kernel:
        got = kernel(w, inputs, True)
    assert np.isfinite(got).all()
    assert_close_with_nans(w, got, w.reference(*inputs))


@pytest.mark.parametrize(("name", "direction"), ATTENTION_KERNELS)
@sites_and_seeds(2, 4)
def test_attention_kernels(site, seed, name, direction):
    w = random_attention(seed, direction, "sorted" in name and seed % 3 < 2)
    larger = dataclasses.replace(w, batch=1, pixels=w.pixels + 40, queries=w.pixels + 40, levels=())
    check_kernel(site, name, w, larger, seed)


@pytest.mark.parametrize(("site", "name"), CATCH_ALL)
@pytest.mark.parametrize(("seed", "direction"), [(2, "forward"), (4, "backward"), (3, "backward_grid")])
def test_the_definition_of_grid_sampling(site, name, seed, direction):
    task = task_at(site, random_grid_sample(seed, direction, dtypes=FLOAT_DTYPES))
    check(site, task, default_config(task, f"grid_sample{name}"))


@pytest.mark.parametrize(("site", "name"), CATCH_ALL)
@pytest.mark.parametrize(("seed", "direction"), [(4, "forward"), (3, "backward")])
def test_the_definition_of_attention(site, name, seed, direction):
    task = task_at(site, random_attention(seed, direction, dtypes=FLOAT_DTYPES))
    check(site, task, default_config(task, f"deformable_attention{name}"))


@each_site
def test_the_definition_of_a_gradient_too_large_for_exact_atomics(site, monkeypatch):
    monkeypatch.setattr(weighted_pixels, "_MOST_IN_ANY_ORDER", 0)
    task = task_at(site, random_grid_sample(8, "backward"))
    check(site, task, default_config(task, "grid_sample_general.cuda"))


def assert_close_with_nans(w, got, want):
    for ours, theirs in zip(got, want, strict=True):
        limit = w.tolerance * np.abs(theirs[np.isfinite(theirs)]).max()
        np.testing.assert_allclose(ours.astype(np.float64), theirs, rtol=0, atol=limit, equal_nan=True)


@each_site
@pytest.mark.parametrize(
    ("name", "direction"),
    [*GRID_KERNELS, ("grid_sample_planes.cuda", "forward"), ("grid_sample_general.cuda", "backward")],
)
def test_wild_and_piled_grids(site, name, direction):
    """The second image's samples share a cell, which the sort cannot rank."""
    padding = "zeros" if direction == "backward_grid" else "border"
    w = GridSampleWorkload.create([2, 3, 40, 36], [2, 37, 40, 2], padding_mode=padding, dtype="float32")
    w, rng = w.for_pass(direction, "sorted" in name), np.random.default_rng(0)
    *images, grid = w.sample_inputs(rng)
    grid[1] = rng.uniform(0.1, 0.11, grid[1].shape)
    inputs, task = [*images, with_wild_values(grid)], task_at(site, w)
    with built(site, task, default_config(task, name)) as kernel:
        assert_close_with_nans(w, kernel(w, inputs, "atomic" not in name), w.reference(*inputs))


@each_site
@pytest.mark.parametrize(("name", "direction"), ATTENTION_KERNELS)
def test_wild_and_piled_locations_and_levels_that_do_not_fit(site, name, direction):
    w = attention([(25, 20), (3, 4)], 300, 1, 32, 4, ["float16", "float32", "float32"])
    w, rng = w.for_pass(direction, "sorted" in name), np.random.default_rng(0)
    *dense, shapes, locations, weights = w.sample_inputs(rng)
    locations[1] = rng.uniform(0.51, 0.515, locations[1].shape)
    inputs, task = [*dense, shapes, with_wild_values(locations), weights], task_at(site, w)
    with built(site, task, default_config(task, name)) as kernel:
        assert_close_with_nans(w, kernel(w, inputs, "atomic" not in name), w.reference(*inputs))
        for wrong in ([[25, 20], [4, 4]], [[-25, -20], [3, 4]], [[2**32 + 25, 20], [3, 4]], [[2**62, 2**62], [0, 0]]):
            got = kernel(w, [*dense, np.array(wrong), locations, weights], True)
            if direction == "backward":
                assert not got.pop(0).any()
            assert all(np.isnan(one).all() for one in got)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["grid_sample_gather.cuda", "grid_sample_sorted.cuda", "deformable_attention_sorted.cuda"]
)
def test_sizes_at_which_kernels_overlap(name):
    """The sort's sums take many blocks, and its levels several buckets a cell."""
    if name.startswith("grid"):
        w = GridSampleWorkload.create([3, 16, 90, 70], [3, 200, 330, 2], dtype="float16", grid_dtype="float32")
    else:
        w = attention([(40, 50), (20, 25), (5, 7)], 2535, 2, 32, 4, ["float32"] * 3)
    w = w.for_pass("forward" if "gather" in name else "backward", True)
    task = task_at("gpu", w)
    check("gpu", task, default_config(task, name))
