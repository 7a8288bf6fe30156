import dataclasses

import pytest
from support.running import CUDA_SITES, check, default_config, random_config, task_at
from support.workloads import WIDE_GROUPS, random_conv

from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.workload import LAYOUTS

each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
each_site = pytest.mark.parametrize("site", CUDA_SITES)
# dtype, input, weight, stride, padding and dilation. The layouts take turns.
WGMMA_WEIGHT_LAYERS = [
    ("float16", [3, 20, 4, 18], [24, 20, 3, 3], 1, 1, 1),
    ("bfloat16", [2, 18, 5, 9], [72, 18, 3, 2], (2, 1), (1, 2), (1, 3)),
    ("float32", [1, 17, 3, 7, 5], [19, 17, 2, 3, 1], 1, (1, 3, 0), (1, 2, 1)),
    ("float32", [3, 9, 4, 11], [33, 9, 2, 3], (1, 2), ((0, 2), (1, 0)), 1),
    ("float16", [2, 5, 3, 24], [17, 5, 1, 4], (2, 3), (0, 1), 1),
    ("float16", [2, 40, 3, 2, 3], [24, 40, 3, 1, 1], 1, (1, 0, 0), 1),
]


def name(family, direction):
    return f"conv_{family}{'_weight' * (direction == 'backward_weight')}.cuda"


@each_direction
@pytest.mark.parametrize("seed", range(8))
def test_cpu(direction, seed):
    task = task_at("cpu", random_conv(seed, direction))
    check("cpu", task, random_config(task, "conv.cpu", seed))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(3))
def test_general(site, direction, seed):
    task = task_at(site, random_conv(seed, direction))
    check(site, task, random_config(task, "conv_general.cuda", seed))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(8))
def test_direct(site, direction, seed):
    task = task_at(site, random_conv(seed, direction))
    check(site, task, random_config(task, name("direct", direction), seed))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(8))
def test_tensor_cores(site, direction, seed):
    dtype = ["float16", "float32", "bfloat16", "float32"][seed // 2 % 4]
    task = task_at(site, random_conv(seed, direction, WIDE_GROUPS, [dtype], tf32=True))
    check(site, task, random_config(task, name("mma", direction), seed))


@each_site
@each_direction
@pytest.mark.parametrize(("layout", "taps", "dilation"), [(LAYOUTS[0], 128, 1), (LAYOUTS[1], 19, 3)])
def test_tensor_cores_take_a_long_row_of_taps_in_pieces(site, direction, layout, taps, dilation):
    options = dict(dtype="float16", direction=direction, layout=layout, flip=dilation > 1)
    task = task_at(site, ConvWorkload.create([2, 48, 72], [40, 24, taps], 1, 64, dilation, 2, **options))
    check(site, task, default_config(task, name("mma", direction)))


@each_site
@each_direction
@pytest.mark.parametrize("layout", LAYOUTS)
def test_depthwise_31x31_runs_on_the_direct_template(site, direction, layout):
    workload = ConvWorkload.create(
        [1, 4, 9, 20], [4, 1, 31, 31], 1, 15, 1, 4, dtype="float16", direction=direction, layout=layout
    )
    task = task_at(site, workload)
    check(site, task, default_config(task, name("direct", direction)))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(2))
def test_tensor_cores_without_tf32(site, direction, seed):
    task = task_at(site, random_conv(seed, direction, WIDE_GROUPS, ["float32"], tf32=False))
    check(site, task, random_config(task, f"split.{name('mma', direction)}", seed))


def test_a_template_that_cannot_split_float32_needs_tf32():
    workload = ConvWorkload.create([1, 32, 8, 8], [32, 32, 3, 3], dtype="float32", direction="backward_weight")
    assert "TF32" in task_at("emulated", workload).declined["split.conv_wgmma_weight.cuda"]


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(2))
def test_group_by_group(site, direction, seed):
    workload = dataclasses.replace(random_conv(seed, direction, [(32, 40)], ["float16"]), groups=3, batch=1)
    task = task_at(site, workload)
    check(site, task, default_config(task, f"by_group.{name('mma', direction)}"))


@each_site
@pytest.mark.parametrize("direction", ["forward", "backward_weight"])
@pytest.mark.parametrize(("layout", "kernel_layout", "flip"), [(LAYOUTS[0], "OIK", False), (LAYOUTS[1], "KIO", True)])
def test_a_stride_folds_into_few_channels(site, direction, layout, kernel_layout, flip):
    options = dict(direction=direction, layout=layout, kernel_layout=kernel_layout, flip=flip)
    task = task_at(site, ConvWorkload.create([2, 3, 13, 17], [20, 3, 7, 4], (2, 3), (3, 1), dtype="float16", **options))
    check(site, task, default_config(task, f"by_phase.{name('mma', direction)}"))


@each_site
@pytest.mark.parametrize(("dtype", "channels"), [("float16", 24), ("float32", 19)])
def test_ragged_channels_first_rows_are_copied(site, dtype, channels):
    options = dict(direction="backward_weight", dtype=dtype, tf32=True)
    task = task_at(site, ConvWorkload.create([3, channels, 7, 9], [40, channels, 3, 3], 1, 2, 2, **options))
    if task.declined.get("by_rows.conv_wgmma_weight.cuda") == "needs sm_90a":
        pytest.skip("needs Hopper")
    check(site, task, default_config(task, "by_rows.conv_wgmma_weight.cuda"))


@each_site
@pytest.mark.parametrize("direction", ["forward", "backward_data"])
@pytest.mark.parametrize("seed", range(4))
def test_wgmma(site, direction, seed):
    workload = random_conv(
        seed, direction, [(24, 40), (72, 32), (35, 21)], [["float16", "float32"][seed // 2]], tf32=True
    )
    task = task_at(site, dataclasses.replace(workload, groups=1, dilation=(1,) * len(workload.size), batch=5))
    if task.declined.get("conv_wgmma.cuda") == "needs sm_90a":
        pytest.skip("needs Hopper")
    check(site, task, random_config(task, "conv_wgmma.cuda", seed))


@each_site
@pytest.mark.parametrize("seed", range(len(WGMMA_WEIGHT_LAYERS)))
def test_wgmma_weight(site, seed):
    dtype, *layer = WGMMA_WEIGHT_LAYERS[seed]
    options = dict(direction="backward_weight", layout=LAYOUTS[seed % 2], tf32=True, flip=seed % 3 == 0)
    task = task_at(site, ConvWorkload.create(*layer, dtype=dtype, **options))
    if task.declined.get("conv_wgmma_weight.cuda") == "needs sm_90a":
        pytest.skip("needs Hopper")
    check(site, task, random_config(task, "conv_wgmma_weight.cuda", seed))
