"""Kernels with run-time sizes: which shapes share one, and that one build is right for all that it serves."""

import dataclasses
import itertools

import numpy as np
import pytest
from support.deform import layer
from support.running import CUDA_SITES, built, check, default_config, task_at
from support.workloads import random_resize

from topi_ext import autotvm, strategy
from topi_ext.kernels.builder import ceil_div, minimum
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.cuda_direct import Direct
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.ops.resize.filters import filters
from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.runtime.lengths import Length, evaluate, known_factor
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import relative_error

FIRST, LAST = "channels_first", "channels_last"
TARGET = cuda_target(90, "NVIDIA H100 80GB HBM3")


def conv(shape, weight, stride=1, padding=1, **options):
    return ConvWorkload.create(
        shape, weight, stride, padding, 1, shape[1] // weight[1], **{"dtype": "float16", **options}
    )


def depthwise(batch, height, width, **options):
    return conv([batch, 48, height, width], [48, 1, 3, 3], **options)


def resize(shape, size=None, factor=None, mode="bilinear", **options):
    return ResizeWorkload.from_interpolate(shape, size, factor, mode, **{"dtype": "float16", **options})


def deform(direction="forward", channels=16, groups=1, filters=16, **options):
    shapes = [2, channels, 5, 6], [filters, channels // groups, 2, 2]
    return layer(*shapes, 1, 1, 1, groups, direction=direction, **{"dtype": "float16", **options})


def pyramid(batch, height, width, boxes=9, **options):
    shapes = [(batch, 8, -(-height // n), -(-width // n)) for n in (1, 2)]
    workload = RoiAlignWorkload.create(shapes, (2, 3), [0.25, 0.125], dtype="float16", canonical_scale=40, **options)
    return workload.timed_on(boxes, (2, 60))


def resized(workload, batch, *size):
    return dataclasses.replace(workload, batch=batch, size=size)


RESIZES = [(1, (1, 1), (7, 9)), (3, (20, 37), (33, 70)), (1, (9, 9), (4, 1)), (1, (2, 8), (3, 1500))]
DEFORMED = [(1, 2, 2), (3, 7, 14)]
# An implementation, the workload whose stand-in is built, and others to run: workloads, or a batch and a size.
CASES = [
    ("conv_direct", conv([2, 3, 13, 12], [3, 1, 3, 3]), [(1, 1, 4), (9, 3, 8), (1, 50, 52)]),
    (
        "conv_direct",
        conv([2, 4, 5, 6, 7], [4, 1, 3, 3, 3], 2, layout=LAST, direction="backward_data"),
        [(1, 1, 1, 1), (3, 2, 13, 26)],
    ),
    (
        "conv_direct_weight",
        conv([2, 6, 13, 14], [6, 1, 3, 3], layout=LAST, direction="backward_weight"),
        [(1, 1, 1), (9, 3, 5), (2, 50, 53)],
    ),
    ("conv_mma", conv([2, 16, 5, 6], [16, 8, 3, 3], direction="backward_data"), [(1, 1, 2), (3, 14, 20)]),
    ("conv_mma_weight", conv([2, 16, 5, 8], [16, 8, 3, 3], direction="backward_weight"), [(1, 1, 8), (3, 9, 24)]),
    ("conv_wgmma", conv([2, 24, 5, 6], [40, 24, 3, 3], layout=LAST), [(1, 1, 1), (3, 9, 19)]),
    (
        "conv_wgmma_weight",
        conv([2, 24, 4, 6], [24, 24, 3, 3], layout=LAST, direction="backward_weight"),
        [(1, 1, 1), (3, 5, 19)],
    ),
    ("by_phase.conv_mma", conv([2, 3, 13, 17], [16, 3, 4, 4], 2, layout=LAST), [(1, 2, 2), (3, 6, 35)]),
    ("conv_general", conv([2, 4, 5, 7], [6, 2, 3, 3], 2, dtype="float64"), [(1, 1, 1), (3, 8, 13)]),
    (
        "resize_fused",
        resize([2, 3, 9, 11], factor=1.7),
        [resize([1, 3, 1, 2], factor=1.7), resize([3, 3, 30, 41], factor=(0.45, 2.3))],
    ),
    (
        "resize_fused",
        resize([2, 8, 5, 6], (11, 12), layout=LAST, direction="backward"),
        [resize([n, 8, *size], out, layout=LAST, direction="backward") for n, size, out in RESIZES],
    ),
    ("roi_align_columns", pyramid(2, 7, 9), [pyramid(1, 1, 1), pyramid(3, 30, 44, boxes=17)]),
    (
        "roi_align_backward_tiles",
        pyramid(2, 7, 8, direction="backward"),
        [pyramid(34, 1, 8, boxes=40, direction="backward"), pyramid(1, 13, 24, direction="backward")],
    ),
    ("deform_fused", deform(layout=LAST), DEFORMED),
    ("deform_fused_wgmma", deform(channels=64), DEFORMED),
    ("deform_columns_wgmma", deform(channels=64, layout=LAST), DEFORMED),
    ("deform_direct", deform(groups=16), DEFORMED),
    ("deform_fused_weight", deform("backward_weight"), DEFORMED),
    ("deform_direct_weight", deform("backward_weight", groups=16, layout=LAST), DEFORMED),
    ("deform_fused_weight_wgmma", deform("backward_weight", channels=64, filters=40), DEFORMED),
    ("deform_windows", deform("backward_data").for_pass("backward_data", deterministic=True), DEFORMED),
    ("deform_atomic", deform("backward_data", offset_groups=2), DEFORMED),
]
# The emulator takes seconds over each build.
ONLY_ON_GPU = {"conv_wgmma", "by_phase.conv_mma", "conv_general"}
ONLY_ON_GPU |= {f"deform_{name}" for name in ("fused", "columns_wgmma", "direct", "direct_weight", "atomic")}


def case_parameters():
    first_of = {name: workload for name, workload, _ in reversed(CASES)}
    for (name, workload, others), site in itertools.product(CASES, ["emulated", "gpu"]):
        if site == "emulated" and name in ONLY_ON_GPU:
            continue
        marks = [pytest.mark.gpu, *[pytest.mark.sanitize] * (first_of[name] is workload)] if site == "gpu" else []
        label = f"{name}-{workload.direction}-{workload.layout}-{site}"
        yield pytest.param(site, f"{name}.cuda", workload, others, marks=marks, id=label)


@pytest.mark.parametrize(("site", "name", "workload", "others"), list(case_parameters()))
def test_one_build_runs_every_size_of_its_alignment(site, name, workload, others):
    task = task_at(site, workload.stand_in())
    if task.declined.get(name) == "needs sm_90a":
        pytest.skip("needs Hopper")
    config = default_config(task, name)
    workloads = [workload, *(resized(workload, *one) if isinstance(one, tuple) else one for one in others)]
    assert all(task.templates[name].resizes(config, task.workload, one) for one in workloads)
    check(site, task, config, repeatable=name != "deform_atomic.cuda", workloads=workloads)


@pytest.mark.parametrize("site", CUDA_SITES)
def test_a_run_time_batch_goes_in_chunks_with_a_ragged_last_one(site):
    workload = deform("backward_weight", layout=LAST)
    task = task_at(site, workload.stand_in())
    config = default_config(task, "deform_columns_weight.cuda")
    config.values["chunk"] = 1
    workloads = [resized(workload, batch, 9, 4) for batch in (1, 5, 6)]
    one, five, six = (task.workspace(config, each) for each in workloads)
    assert one < five == six
    check(site, task, config, workloads=workloads)


@pytest.mark.parametrize("site", CUDA_SITES)
def test_samples_piled_into_one_cell_of_a_run_time_image(site):
    workload = resized(deform("backward_data", channels=4, dtype="float32"), 3, 9, 8)
    workload = workload.for_pass("backward_data", deterministic=True)
    *dense, offset, mask = workload.sample_inputs(rng := np.random.default_rng(0))
    starts = np.indices((2, 2)).reshape(2, 4, 1, 1) + np.indices((10, 9))[:, None] - 1
    offset[2] = (rng.uniform(3.1, 3.9, starts.shape) - starts).swapaxes(0, 1).reshape(8, 10, 9)
    task, inputs = task_at(site, workload.stand_in()), [*dense, offset, mask]
    config = default_config(task, "deform_windows.cuda")
    config.values["chunk"] = 1
    with built(site, task, config) as kernel:
        assert relative_error(kernel(workload, inputs, True), workload.reference(*inputs)) < 1e-5


def test_a_length_knows_only_what_holds_for_all_of_its_values():
    width = Length("width", 48, 16)
    out = (width + 2 - 3) // 2 + 1
    assert (out.typical, known_factor(out), out % 8) == (24, 8, 0)
    assert width % 3 != 0 and known_factor(minimum(width, 24)) == 1
    for length in (out, ceil_div(width, 7), width * out - 5, (width - 1) % 32):
        assert {evaluate(length, {"width": 16 * n}) % length.modulus for n in range(1, 40)} == {length.remainder}


@pytest.mark.parametrize("use", [int, bool, range, lambda length: min(length, 3), lambda length: length / 2])
def test_python_cannot_take_a_length_for_a_number(use):
    with pytest.raises((TypeError, ValueError)):
        use(Length("width", 48))


def test_a_resize_has_room_for_every_window():
    for seed, tile in itertools.product(range(100), (1, 4, 19)):
        workload = random_resize(seed, "forward", ["float32"])
        for exact, shared in zip(filters(workload), filters(workload.stand_in())):
            pixels, outs, sources = exact.on_host()[0], np.arange(exact.m), np.arange(exact.n)
            low, high = pixels.min(1), pixels.max(1)
            read = high[np.minimum(outs + tile, exact.m) - 1] + 1 - low
            readers = np.searchsorted(low, sources + tile) - np.searchsorted(high, sources)
            for transposed, needed in enumerate((read, readers)):
                assert needed.max() <= evaluate(shared.most_sources(tile, transposed), workload.runtime_sizes)


def kernel_of(workload):
    task, choice = strategy.select_kernel(workload, TARGET)
    assert task.workload.serves(workload)
    return task.workload.code_key, choice.config


def test_the_shapes_of_a_bucket_share_a_kernel_whichever_comes_first():
    shapes = [(8, 50, 61), (64, 190, 48), (11, 77, 100)]
    found = {kernel_of(depthwise(*shape, layout=LAST)) for shape in shapes}
    with autotvm.apply_history_best([]):
        found |= {kernel_of(depthwise(*shape, layout=LAST)) for shape in reversed(shapes)}
    assert len(found) == 1
    assert kernel_of(depthwise(8, 7, 7, layout=LAST)) not in found


def test_a_resize_shares_a_kernel_among_sizes_and_factors_of_one_octave():
    found = {kernel_of(resize([8, 16, n, n + 9], factor=f, layout=LAST)) for n, f in [(51, 1.7), (99, 2.3), (60, 1.51)]}
    assert len(found) == 1
    assert kernel_of(resize([8, 16, 151, 160], factor=0.7, layout=LAST)) not in found


def test_a_pyramid_shares_a_kernel_whatever_its_boxes_and_coarser_maps():
    assert len({kernel_of(pyramid(*sizes)) for sizes in [(1, 50, 61, 3), (2, 190, 48, 512), (7, 96, 99, 9000)]}) == 1


def test_a_stand_in_serves_other_buckets_but_not_other_alignments_or_layers():
    stand_in = depthwise(2, 20, 20).stand_in()
    assert all(stand_in.serves(depthwise(*shape)) for shape in [(1, 1, 4), (64, 300, 8)])
    others = [depthwise(2, 20, 22), depthwise(2, 20, 20, stride=2), depthwise(0, 20, 20), depthwise(99, 512, 512)]
    assert not any(map(stand_in.serves, [*others, conv([2, 48, 20], [48, 1, 3])]))


def test_a_deformable_layer_is_exact_only_on_a_single_row_or_with_huge_scratch():
    workload = deform("backward_data", groups=16)
    assert kernel_of(resized(workload, 2, 50, 62)) == kernel_of(resized(workload, 7, 131, 98))
    for exact in (resized(workload, 2, 1, 6), resized(workload, 1, 2000, 2000)):
        assert exact.stand_in() is exact


def test_a_logged_empty_or_huge_shape_gets_its_own_kernel():
    logged = conv([64, 144, 56, 56], [144, 1, 3, 3])
    for workload in (logged, depthwise(0, 20, 20), depthwise(99, 512, 512)):
        task, choice = strategy.select_kernel(workload, TARGET)
        assert (task.workload, choice) == (workload, strategy.select_implementation(workload, TARGET)[1])
    assert kernel_of(resized(logged, 63, 56, 56)) == kernel_of(resized(logged, 32, 64, 64))


def test_a_logged_map_gets_its_own_kernel_whatever_its_boxes():
    def box_head(batch):
        options = dict(dtype="float16", boxes_dtype="float16")
        return RoiAlignWorkload.create([(batch, 256, 200, 336)], 7, 0.25, 2, True, **options).timed_on(77, (3, 40))

    assert strategy.select_kernel(box_head(2), TARGET)[0].workload == box_head(2)
    assert strategy.select_kernel(box_head(3), TARGET)[0].workload == box_head(3).stand_in() != box_head(3)


def test_a_template_that_is_not_resizable_gets_exact_shapes(monkeypatch):
    monkeypatch.setattr(Direct, "resizable", False)
    assert strategy.select_kernel(depthwise(2, 20, 20), TARGET)[0].workload == depthwise(2, 20, 20)


def test_the_workspace_limit_holds_for_the_real_sizes():
    small, large = (depthwise(batch, 48, 48, layout=LAST, direction="backward_weight") for batch in (1, 7))
    task, choice = strategy.select_kernel(small, TARGET)
    limit = task.workspace(choice.config, small)
    assert task.workspace(choice.config, large) > limit
    old = strategy.set_workspace_limit(limit)
    try:
        assert kernel_of(small) == (task.workload.code_key, choice.config)
        task, choice = strategy.select_kernel(large, TARGET)
        assert task.workspace(choice.config, large) <= limit
    finally:
        strategy.set_workspace_limit(old)
