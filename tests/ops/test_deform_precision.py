"""The input's gradient keeps its accuracy in each channel, and across parts of the taps."""

import numpy as np
import pytest
from support.deform import layer
from support.running import CUDA_SITES, built, default_config, run, task_at

from topi_ext.ops.deform_conv import cuda_columns_data
from topi_ext.runtime.workload import LAYOUTS, relative_error

each_site = pytest.mark.parametrize("site", CUDA_SITES)
FIRST, LAST = LAYOUTS


def backward(shape, weight, *attributes, only=None, **options):
    return layer(shape, weight, *attributes, **options).for_pass("backward_data", False, only)


def by_channel(workload, image):
    return np.moveaxis(image, 1 if workload.layout == FIRST else -1, 0)


@each_site
@pytest.mark.parametrize(
    ("dtype", "tf32", "layout", "decades", "bound"),
    [
        ("float32", False, FIRST, (-15, 15), 1e-5),
        ("float32", True, LAST, (-8, 0), 2e-3),
        ("bfloat16", False, FIRST, (-12, 3), 8e-3),
        ("float16", False, LAST, (-3.5, 2), 1e-3),
    ],
)
def test_each_channel_keeps_its_precision_whatever_its_weights(site, dtype, tf32, layout, decades, bound):
    """The input is as large as the weights are small, so every channel counts in the offsets' gradient."""
    options = dict(dtype=dtype, tf32=tf32, layout=layout, offset_groups=2)
    workload = backward([2, 20, 6, 7], [12, 20, 3, 3], 1, 1, **options)
    inputs, task = workload.sample_inputs(rng := np.random.default_rng(0)), task_at(site, workload)
    grad, data, kernel, offset, _ = inputs
    sizes = rng.permutation(np.logspace(*decades, 20))[:, None, None]
    grad[0], kernel[...] = np.abs(grad[0]), np.abs(kernel.astype("float64")) * sizes  # The pile below must not cancel.
    kernel[:, 3] = 0
    by_channel(workload, data)[...] = by_channel(workload, data).astype("float64") / sizes[:, None]
    starts = np.indices((3, 3)).reshape(2, 9, 1, 1) + np.indices((6, 7))[:, None] - 1
    by_channel(workload, offset)[:18, 0] = (2.25 - starts).swapaxes(0, 1).reshape(18, 6, 7)  # One overfull cell.
    got, want = run(site, task, default_config(task, "deform_planes.cuda"), inputs, False), workload.reference(*inputs)
    assert not by_channel(workload, got[0])[3].any()
    for ours, exact in zip(by_channel(workload, got[0]), by_channel(workload, want[0])):
        for image in range(2):
            assert np.abs(ours[image].astype("float64") - exact[image]).max() <= bound * np.abs(exact[image]).max()
    assert relative_error(got[1:], want[1:]) <= workload.tolerance


@each_site
@pytest.mark.parametrize(
    ("dtype", "tf32", "layout", "ratios", "bound"),
    [
        ("float32", False, FIRST, (10, 1e3, 1e6, 1e12), 1e-5),
        ("float32", True, LAST, (1e6, 1e12), 2e-3),
        ("bfloat16", False, FIRST, (1e6, 1e12), 8e-3),
        ("float16", False, LAST, (50, 1e6), 1e-3),
    ],
)
def test_each_channel_keeps_its_precision_whatever_its_filters_gradients(site, dtype, tf32, layout, ratios, bound):
    """Each channel feeds one of three blocks of filters, whose gradients are large, small and zero.

    The first channel also feeds the last block, with weights that must not set its scale.
    """
    workload = backward([2, 12, 5, 6], [12, 12, 3, 3], 1, 1, dtype=dtype, tf32=tf32, layout=layout)
    task, blocks = task_at(site, workload), np.arange(12) // 4
    with built(site, task, default_config(task, "deform_planes.cuda")) as kernel:
        for ratio in ratios:
            grad, data, weight, *_ = inputs = workload.sample_inputs(np.random.default_rng(0))
            sizes = np.array([ratio**-0.5, ratio**0.5, 0])[blocks, None, None, None]
            by_channel(workload, grad)[...] = by_channel(workload, grad).astype("float64") * sizes
            by_channel(workload, data)[1::3] *= by_channel(workload, data).dtype.type(1 / ratio)
            weight[blocks[:, None] != np.arange(12) % 3] = 0
            weight[blocks == 2, 0] = 1 if dtype == "float16" else ratio
            got, want = kernel(workload, inputs, True), workload.reference(*inputs)
            for ours, exact in zip(by_channel(workload, got[0]), by_channel(workload, want[0])):
                assert np.abs(ours.astype("float64") - exact).max() <= bound * np.abs(exact).max(), ratio
            assert relative_error(got[1:], want[1:]) <= workload.tolerance


@each_site
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("tf32", [False, True])
def test_a_non_finite_weight_stays_in_its_channel_and_tap(site, tf32):
    workload = backward([1, 8, 5, 6], [8, 8, 1, 3], 1, (0, 1), dtype="float32", tf32=tf32)
    inputs, task = workload.sample_inputs(np.random.default_rng(0)), task_at(site, workload)
    inputs[3][...] = 0.25  # No sample misses the image.
    want = workload.reference(*inputs)
    inputs[2][3, 1, 0, 0], inputs[2][5, 6, 0, 0] = np.nan, np.inf
    got = run(site, task, default_config(task, "deform_planes.cuda"), inputs, False)
    for ours, exact, spoilt, reached in zip(got, want, ([1, 6], [0, 1], [0]), workload.reference(*inputs)):
        assert relative_error(*([np.delete(one, spoilt, 1)] for one in (ours, exact))) <= workload.tolerance
        assert not np.isfinite(ours[~np.isfinite(reached)]).any()


def test_groups_that_would_share_a_scale_are_declined():
    def declined(width, only=None):
        workload = backward(
            [2, 16, 5, 6], [8, width, 3, 3], 1, 1, 1, 16 // width, only=only, dtype="float32", tf32=True
        )
        return {name for name, why in task_at("emulated", workload).declined.items() if "weight groups" in why}

    assert declined(4) == {"deform_planes.cuda"}
    assert not declined(8)
    assert not declined(4, "offset")
    assert not declined(16)


@each_site
def test_planes_keep_each_groups_precision(site):
    workload = backward([1, 16, 5, 6], [8, 8, 1, 3], 1, (0, 1), 1, 2, dtype="float32", tf32=False)
    inputs, task = workload.sample_inputs(np.random.default_rng(0)), task_at(site, workload)
    inputs[0][:, :4] *= np.float32(1e-12)
    got, want = run(site, task, default_config(task, "deform_planes.cuda"), inputs), workload.reference(*inputs)
    for ours, exact in zip(got[0][0], want[0][0]):
        assert np.abs(ours - exact).max() <= 1e-5 * np.abs(exact).max()


@each_site
@pytest.mark.parametrize(
    ("name", "dtype", "layout", "taps"),
    [
        ("windows", "float16", FIRST, 2),
        ("windows", "float16", LAST, 5),
        ("windows", "bfloat16", LAST, 3),
        ("atomic", "float16", FIRST, 5),
        ("atomic", "bfloat16", LAST, 3),
    ],
)
def test_parts_of_the_taps_are_summed_in_float32(site, name, dtype, layout, taps, monkeypatch):
    """The first tap and the last cancel, and 16 bits would lose the others.

    Each tap samples its own output pixel, but in the second offset group all sample one, whose cell is overfull.
    """
    monkeypatch.setattr(cuda_columns_data, "taps_at_once", lambda *_: taps)
    workload = backward([1, 24, 12, 12], [8, 24, 3, 3], 1, 1, dtype=dtype, layout=layout, masked=False, offset_groups=2)
    task = task_at(site, workload)
    config = default_config(task, f"deform_{name}.cuda")
    task.templates[config.implementation].cacheable = False  # The build cache does not see the patch.
    grad, _, kernel, offset = inputs = workload.sample_inputs(np.random.default_rng(0))
    grad[...], kernel[...] = 1, 0
    kernel[0] = np.reshape([8192, *[1] * 7, -8192], (3, 3))
    moves = by_channel(workload, offset)[:, 0]
    moves[...] = np.tile((1 - np.indices((3, 3))).reshape(2, 9).T.ravel(), 2)[:, None, None]
    moves[18:] += np.tile(5 - np.indices((12, 12)), (9, 1, 1)).astype(dtype)
    got, want = run(site, task, config, inputs, False)[0], workload.reference(*inputs)[0]
    assert set(np.unique(want)) == {0, 7, 7 * 144}
    np.testing.assert_array_equal(got.astype("float64"), want)
