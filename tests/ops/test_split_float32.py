"""float32 without TF32 runs on the tensor cores, with the errors and the special values of plain multiply-adds."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.deform import REAL_LAYERS, layer
from support.running import CUDA_SITES, built, check, default_config, run, task_at

from topi_ext.kernels.hopper import is_hopper
from topi_ext.ops.conv import ConvWorkload
from topi_ext.runtime import nvrtc
from topi_ext.runtime.build import cuda_source
from topi_ext.runtime.workload import LAYOUTS, relative_error

each_site = pytest.mark.parametrize("site", CUDA_SITES)
TOLERANCE = 1e-5
# A template, and changes to its default config.
KERNELS = [
    ("deform_fused", {}),
    ("deform_fused_wgmma", {"overlapped": 0}),
    ("deform_fused_wgmma", {"overlapped": 1, "pixels": 128}),
    ("deform_columns", {}),
    ("deform_columns_wgmma", {}),
    ("deform_fused_weight", {}),
    ("deform_columns_weight", {"tile": (64, 64, 2, 2)}),
    ("deform_columns_weight", {"tile": (128, 144)}),
    ("conv_mma", {}),
    ("conv_wgmma", {}),
    ("conv_mma_weight", {}),
]
each_kernel = pytest.mark.parametrize(("name", "change"), KERNELS)


def workload_of(name, shape, weight, padding=0, **options):
    direction = "backward_weight" if "weight" in name else "forward"
    groups = shape[1] // weight[1]
    if name.startswith("conv"):
        return ConvWorkload.create(
            shape, weight, 1, padding, 1, groups, direction=direction, dtype="float32", **options
        )
    return layer(shape, weight, 1, padding, 1, groups, direction=direction, dtype="float32", **options)


def task_and_config(site, workload, name, change):
    task = task_at(site, workload)
    if not is_hopper(task.target) and ("wgmma" in name or len(change.get("tile", ())) == 2):
        pytest.skip("needs a Hopper GPU")
    config = default_config(task, f"{'split.' * (not name.startswith('deform'))}{name}.cuda")
    config.values.update(change)
    return task, config


@each_site
@each_kernel
def test_a_long_sum_of_positive_terms_loses_nothing_to_truncation(site, name, change):
    """Tensor cores round each sum towards zero, so that one accumulator would be off by over 5e-5 here."""
    shapes = ([2, 32, 36, 40], [32, 32, 1, 1]) if "weight" in name else ([1, 320, 6, 7], [24, 320, 3, 3])
    workload = workload_of(name, *shapes, layout=LAYOUTS[len(change) % 2])
    one_sum = {"deform_fused_weight": {"most_splits": 1}, "deform_columns_weight": {"splits": 1}}.get(name, {})
    inputs = [np.abs(array) for array in workload.sample_inputs(np.random.default_rng(0))]
    got = run(site, *task_and_config(site, workload, name, change | one_sum), inputs)
    assert relative_error(got, workload.reference(*inputs)) < TOLERANCE


@each_site
@each_kernel
def test_huge_tiny_and_non_finite_values(site, name, change):
    """Each is one filter's: in its weights for forward, and in its gradient for backward-weight."""
    workload = workload_of(name, [2, 40, 11, 10], [24, 40, 2, 2])
    inputs, is_weight = workload.sample_inputs(np.random.default_rng(0)), "weight" in name
    image, by_filter = (inputs[1], inputs[0].swapaxes(0, 1)) if is_weight else inputs[:2]
    for offsets_or_mask in inputs[2:]:
        offsets_or_mask[...] = 0.25  # No sample is outside the image, where it would be zero.
    low_nan = np.uint32(0x7F800001).view(np.float32)  # As TF32 it is an infinity.
    for number, value in enumerate([np.inf, -np.inf, np.nan, low_nan, np.finfo(np.float32).max]):
        by_filter[number, 0, 0, 0] = value
    by_filter[5] *= 1e33
    by_filter[6] *= 1e-30
    image *= 1e-3
    with built(site, *task_and_config(site, workload, name, change)) as kernel, np.errstate(invalid="ignore"):
        (got,), (want,) = kernel(workload, inputs, True), workload.reference(*inputs)
    got, want = (array if is_weight else array.swapaxes(0, 1) for array in (got, want))
    assert np.isinf(want[:2]).any()
    np.testing.assert_array_equal(got[:4], want[:4])
    assert max(relative_error([a], [b]) for a, b in zip(got[4:], want[4:])) < TOLERANCE


@each_site
@pytest.mark.parametrize(
    ("name", "direction", "shape", "weight", "stride", "dilation"),
    [
        ("conv_mma", "backward_data", [1, 20, 9, 10], [48, 20, 5, 5], 2, 1),
        ("conv_wgmma", "backward_data", [2, 24, 3, 6, 9], [40, 24, 3, 3, 3], (1, 2, 2), 1),
        ("conv_wgmma", "forward", [2, 24, 9, 9], [40, 24, 5, 3], 1, 2),
        ("conv_mma_weight", "backward_weight", [3, 20, 12, 18], [24, 20, 3, 3], 1, 2),
        ("conv_regions", "forward", [2, 72, 9, 11], [64, 72, 3, 3], 1, 4),
        ("conv_regions", "backward_data", [2, 72, 9, 11], [64, 72, 3, 3], 1, 4),
        ("conv_regions_weight", "backward_weight", [3, 64, 9, 11], [72, 64, 3, 3], 1, 4),
        ("by_phase.conv_wgmma", "forward", [2, 3, 13, 17], [24, 3, 5, 5], 2, 1),
        ("by_phase.conv_mma_weight", "backward_weight", [2, 3, 13, 17], [24, 3, 5, 5], 2, 1),
        ("by_rows.conv_wgmma", "forward", [2, 24, 7, 9], [40, 24, 3, 3], 1, 1),
    ],
)
def test_convolutions_with_strides_and_dilations(site, name, direction, shape, weight, stride, dilation):
    options = dict(dtype="float32", direction=direction, layout=LAYOUTS[shape[0] % 2])
    workload = ConvWorkload.create(shape, weight, stride, dilation, dilation, **options)
    inputs = workload.sample_inputs(np.random.default_rng(0))
    got = run(site, *task_and_config(site, workload, name, {}), inputs)
    assert relative_error(got, workload.reference(*inputs)) < TOLERANCE


@each_site
@pytest.mark.parametrize("name", ["deform_fused_wgmma", "deform_columns_weight", "conv_wgmma", "conv_mma_weight"])
def test_run_time_sizes(site, name):
    shapes = [2, 32, 13, 12], [3, 32, 9, 20]
    workloads = [workload_of(name, shape, [40, 32, 3, 3], 1, layout=LAYOUTS[1]) for shape in shapes]
    check(site, *task_and_config(site, workloads[0].stand_in(), name, {}), workloads=workloads)


@pytest.mark.parametrize("name", ["deform_fused_wgmma", "deform_columns_wgmma", "deform_columns_weight"])
def test_ptxas_waits_for_a_tiles_products_together(name, tmp_path):
    """It waits for each if it doubts that the carry leaves the sums alone, and the kernel is then right but slow."""
    cuobjdump = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    task, config = task_and_config("emulated", workload_of(name, *REAL_LAYERS["dcnv1-c5"][:2], 1), name, {})
    (tmp_path / "kernel").write_bytes(
        nvrtc.compile_cubin(cuda_source(task.program(config).func, task.target), "sm_90a")
    )
    code = subprocess.check_output([cuobjdump, "-sass", tmp_path / "kernel"], text=True)
    assert ["gsb0" in line for line in code.splitlines() if "HGMMA" in line] == [False, False, False, True] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["conv_mma", "conv_wgmma", "conv_mma_weight"])
def test_a_real_convolution(name):
    workload = workload_of(name, [16, 512, 14, 14], [512, 512, 3, 3], 1, layout=LAYOUTS[1])
    inputs = workload.sample_inputs(np.random.default_rng(0))
    got = run("gpu", *task_and_config("gpu", workload, name, {}), inputs)
    assert relative_error(got, workload.reference(*inputs)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "real"),
    [
        *((name, "dcnv1-c5") for name in ("deform_columns_wgmma", "deform_columns_weight", "deform_fused_wgmma")),
        *((name, "dcnv2-c3") for name in ("deform_fused", "deform_fused_wgmma", "deform_fused_weight")),
    ],
)
def test_real_depths(name, real):
    shape, weight, offset_groups, masked = REAL_LAYERS[real]
    workload = workload_of(name, shape, weight, 1, offset_groups=offset_groups, masked=masked)
    inputs = workload.sample_inputs(np.random.default_rng(0))
    got = run("gpu", *task_and_config("gpu", workload, name, {}), inputs)
    assert relative_error(got, workload.reference(*inputs)) < TOLERANCE
