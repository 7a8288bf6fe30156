"""The backward templates: their own limits, single gradients, and a batch of one."""

import dataclasses

import numpy as np
import pytest
from support.deform import WIDE_CHANNELS, layer, random_deform
from support.running import CUDA_SITES, check, default_config, random_config, run, task_at

from topi_ext import strategy
from topi_ext.ops.deform_conv import slabs, tap_parts
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import LAYOUTS, relative_error

each_site = pytest.mark.parametrize("site", CUDA_SITES)
FIRST, LAST = LAYOUTS


def backward(shape, weight, *attributes, only=None, deterministic=False, **options):
    return layer(shape, weight, *attributes, **options).for_pass("backward_data", deterministic, only)


def default_of(task, name):
    return default_config(task, f"deform_{name}.cuda")


def on_both(emulated, on_gpu):
    """The emulator is slow, so it takes only some of the cases."""
    yield from (("emulated", *case) for case in emulated)
    yield from (pytest.param("gpu", *case, marks=pytest.mark.gpu) for case in (*emulated, *on_gpu))


@pytest.mark.parametrize(
    ("site", "seed"), list(on_both([[0], [2], [5], [6], [11]], [[seed] for seed in (1, 4, 7, 9, 10, 12, 14, 15)]))
)
def test_planes(site, seed):
    workload = random_deform(seed, "backward_data", WIDE_CHANNELS, ["float16", "float32", "bfloat16", "float32"])
    only = "offset" if workload.groups > 1 and workload.in_channels % 8 else None  # It declines the input's gradient.
    task = task_at(site, workload.for_pass("backward_data", True, only))
    check(site, task, random_config(task, "deform_planes.cuda", seed))


@pytest.mark.parametrize(
    ("site", "size", "filters", "dtype", "layout"),
    list(
        on_both(
            [((8, 8), 32, "float16", FIRST), ((6, 6), 72, "float32", LAST)],
            [((64, 64), 64, dtype, layout) for dtype in ("float16", "bfloat16", "float32") for layout in LAYOUTS],
        )
    ),
)
def test_planes_with_aligned_vectors_and_many_filters(site, size, filters, dtype, layout, monkeypatch):
    monkeypatch.setattr(slabs, "FEW_PIXELS", 64 * 64)
    options = dict(dtype=dtype, layout=layout, offset_groups=2, tf32=True)
    task = task_at(site, backward([1, 16, *size], [filters, 16, 3, 3], 1, 1, **options))
    check(site, task, default_of(task, "planes"))


@pytest.mark.parametrize(
    ("site", "shape", "weight", "offset_groups", "dtype", "layout", "masked"),
    list(
        on_both(
            [
                ([2, 16, 16, 18], [64, 16, 3, 3], 2, "float16", FIRST, True),
                ([1, 32, 5, 7], [32, 16, 3, 3], 1, "bfloat16", LAST, False),
                ([2, 12, 7, 9], [15, 4, 1, 9], 2, "float32", FIRST, True),
                ([1, 8, 4, 8], [40, 8, 3, 3], 1, "float32", LAST, True),
            ],
            [
                ([3, 16, 64, 64], [64, 16, 3, 3], 2, dtype, layout, True)
                for dtype in ("float16", "bfloat16", "float32")
                for layout in LAYOUTS
            ],
        )
    ),
)
def test_planes_weight(site, shape, weight, offset_groups, dtype, layout, masked, monkeypatch):
    monkeypatch.setattr(slabs, "FEW_PIXELS", 64 * 64)
    options = dict(dtype=dtype, layout=layout, kernel_layout="OKI" if layout == LAST else "OIK", tf32=True)
    attributes = 1, 1, 1, shape[1] // weight[1]
    workload = layer(shape, weight, *attributes, offset_groups=offset_groups, masked=masked, **options)
    task = task_at(site, workload.for_pass("backward_weight"))
    check(site, task, default_of(task, "planes_weight"))


@each_site
def test_planes_weight_takes_non_finite_offsets(site):
    options = dict(direction="backward_weight", dtype="float32", tf32=True)
    workload = layer([1, 4, 5, 5], [4, 4, 3, 3], 1, 1, **options)
    inputs, task = workload.sample_inputs(np.random.default_rng(0)), task_at(site, workload)
    for i, value in enumerate([np.nan, np.inf, -np.inf, 3e9, -3e38]):
        inputs[2][0, 4 * i, i, i] = value
    (got,), (want,) = run(site, task, default_of(task, "planes_weight"), inputs, False), workload.reference(*inputs)
    assert np.isnan(want).sum() == 16
    np.testing.assert_allclose(got, want, atol=2e-2)


@pytest.mark.parametrize("direction", ["backward_data", "backward_weight"])
def test_a_large_batchs_record_of_planes_does_not_serve_one_image(direction):
    def chosen(batch):
        workload = layer([batch, 128, 64, 64], [64, 128, 3, 3], 1, 1, offset_groups=16, dtype="float16")
        target = cuda_target(90, "NVIDIA H100 80GB HBM3")
        return strategy.select_implementation(workload.for_pass(direction), target)[1].config.implementation

    assert ["planes" in chosen(batch) for batch in (8, 7, 1)] == [True, True, False]


def test_planes_leave_a_large_image_to_the_others():
    task = task_at("emulated", backward([1, 8, 128, 128], [8, 8, 3, 3], dtype="float16"))
    assert "shared memory" in task.declined["deform_planes.cuda"]


@each_site
@pytest.mark.parametrize("warpgroups", [False, True])
def test_windows_read_a_channels_first_gradient_in_place(site, warpgroups):
    task = task_at(site, backward([3, 48, 4, 6], [2 * 70, 24, 1, 3], 1, (0, 1), 1, 2, dtype="float16"))
    config, tiles = default_of(task, "windows"), task.config_space.spaces["deform_windows.cuda"].knobs["tile"]
    tile = next((tile for tile in tiles if (len(tile) == 2) == warpgroups), None)
    if tile is None:
        pytest.skip("needs a Hopper GPU")
    config.values.update(tile=tile, chunk=2)
    assert not any("grad_rows" in spec.name for spec in task.program(config).scratch)
    check(site, task, config, repeatable=False)


@each_site
@pytest.mark.parametrize("tf32", [False, True])
def test_each_pixel_keeps_its_precision_at_any_magnitude(site, tf32):
    """Lines of the gradient are far outside float16's range, and far from each other. Samples stay in their line."""
    workload = backward([1, 8, 8, 9], [24, 8, 1, 3], 1, (0, 1), dtype="float32", tf32=tf32, deterministic=True)
    grad, data, kernel, offset, mask = workload.sample_inputs(np.random.default_rng(0))
    grad *= np.float32([1e-15, 0, 1e25, 0, 1, 0, 0, 0])[:, None]
    offset[:, ::2] = 0.25
    inputs, task = [grad, data, kernel * np.float32(1e-9), offset, mask], task_at(site, workload)
    got, want = run(site, task, default_of(task, "planes"), inputs), workload.reference(*inputs)
    for line in range(8):
        assert relative_error(*([one[:, :, line] for one in outs] for outs in (got, want))) < (2e-3 if tf32 else 1e-5)


@each_site
@pytest.mark.parametrize("name", ["planes", "windows"])
def test_piled_up_and_non_finite_values(site, name):
    """The first image has one cell full of terms of one sign, the second odd offsets, and the third a NaN gradient."""
    workload = backward([3, 4, 9, 8], [4, 4, 3, 3], 1, 1, dtype="float32", tf32=False, deterministic=True)
    grad, data, kernel, offset, mask = workload.sample_inputs(rng := np.random.default_rng(0))
    starts = np.indices((3, 3)).reshape(2, 9, 1, 1) + np.indices((9, 8))[:, None] - 1
    offset[0] = (rng.uniform(3.0, 3.1, starts.shape) - starts).swapaxes(0, 1).reshape(18, 9, 8)
    grad[0], offset[1], offset[2, :, 4, 4], grad[2, 1, 4, 4] = 1, np.round(offset[1]), 0.5, np.nan
    for i, value in enumerate([np.nan, np.inf, -np.inf, 3e9, -3e38]):
        offset[1, i, i, i] = value
    inputs, task = [grad, data, np.abs(kernel), offset, mask], task_at(site, workload)
    for got, want in zip(run(site, task, default_of(task, name), inputs, False), workload.reference(*inputs)):
        for image in range(2):
            bound = np.nanmax(np.abs(want[image])) * 1e-5
            np.testing.assert_allclose(got[image], want[image], atol=bound)
        assert np.isnan(want[2]).any()
        assert np.isnan(got[2][np.isnan(want[2])]).all()


@pytest.mark.parametrize(
    ("site", "name", "only", "layout"),
    [
        *on_both(
            [
                *[("planes", "data", LAST), ("planes", "offset", FIRST), ("windows", "data", FIRST)],
                *[("atomic", "offset", LAST), ("atomic", "data", FIRST)],
                *[("general", "offset", FIRST), ("general", "data", LAST)],
            ],
            [("atomic", "offset", FIRST), ("atomic", "data", LAST)],
        ),
    ],
)
def test_only_the_gradients_that_are_asked_for(site, name, only, layout):
    whole = backward([2, 32, 4, 5], [8, 32, 2, 3], 1, 1, dtype="float16", layout=layout, offset_groups=2)
    task = task_at(site, dataclasses.replace(whole, only=only))
    assert task.workload.outputs == (whole.outputs[:1] if only == "data" else whole.outputs[1:])
    assert task.workspace(default_of(task, name)) <= task_at(site, whole).workspace(default_of(task, name))
    check(site, task, default_of(task, name), repeatable=only == "offset" or name not in ("atomic", "windows"))


@each_site
@pytest.mark.parametrize(
    ("name", "dtype", "layout", "offset_groups", "only"),
    [
        ("windows", "float16", LAST, 1, None),
        ("windows", "bfloat16", FIRST, 1, "data"),
        ("atomic", "float32", FIRST, 4, None),
        ("atomic", "float16", FIRST, 2, "offset"),
    ],
)
def test_one_image_takes_its_taps_in_parts(site, name, dtype, layout, offset_groups, only, monkeypatch):
    options = dict(dtype=dtype, layout=layout, offset_groups=offset_groups, only=only, tf32=True)
    workload = backward([1, 32, 8, 9], [8, 32, 3, 3], 1, 1, kernel_layout="OKI" if layout == LAST else "OIK", **options)
    config = default_of(task_at(site, workload), name)
    whole = task_at(site, workload).workspace(config)
    monkeypatch.setattr(tap_parts, "SMALL_SCRATCH", 0)
    task = task_at(site, workload)
    task.templates[config.implementation].cacheable = False  # The build cache does not see the patch.
    assert task.workspace(config) < whole
    check(site, task, config, repeatable=False)


@each_site
def test_images_of_several_sizes_share_the_kernel_for_one_image(site):
    sizes = [backward([1, 64, *size], [8, 64, 3, 3], 1, 1, dtype="float16") for size in ((3, 8), (2, 16))]
    large = dataclasses.replace(sizes[0], size=(200, 200))
    task = task_at(site, large.stand_in())
    config = default_of(task, "windows")
    assert not task.workload.serves(dataclasses.replace(large, batch=2))
    assert task.workspace(config, large) < task_at(site, dataclasses.replace(large, batch=2)).workspace(config)
    check(site, task, config, repeatable=False, workloads=sizes)


@each_site
def test_windows_take_run_time_sizes_in_chunks(site):
    sizes = [
        backward([batch, 16, *size], [24, 16, 3, 3], 1, 1, dtype="float16")
        for batch, size in ((3, (4, 8)), (2, (3, 16)))
    ]
    task = task_at(site, sizes[0].stand_in())
    config = default_of(task, "windows")
    config.values["chunk"] = 1
    check(site, task, config, repeatable=False, workloads=sizes)
