import dataclasses

import numpy as np
import pytest
from support.roi import awkward_inputs, check_on, random_roi_align
from support.running import CUDA_SITES, check, default_config, random_config, run, task_at

from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.ops.roi_align.workload import DIRECTIONS
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import LAYOUTS

each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
each_site = pytest.mark.parametrize("site", CUDA_SITES)
FAST = {"forward": "roi_align_columns.cuda", "backward": "roi_align_backward_tiles.cuda"}
STREAMED = "roi_align_streamed.cuda"
NARROW_DTYPES = ["float32", "float16", "bfloat16"]


def check_random(site, implementation, workload, seed):
    task = task_at(site, workload)
    check_on(site, task, random_config(task, implementation, seed), awkward_inputs(workload))


@each_direction
@pytest.mark.parametrize("seed", [0, 3, 4, 7])
def test_cpu(direction, seed):
    check_random("cpu", "roi_align.cpu", random_roi_align(seed, direction), seed)


@each_site
@each_direction
@pytest.mark.parametrize("seed", [1, 6])
def test_general(site, direction, seed):
    check_random(site, "roi_align_general.cuda", random_roi_align(seed, direction), seed)


@each_direction
@pytest.mark.parametrize(
    ("site", "seed"), [("cpu", 4), ("cpu", 7), ("emulated", 5), pytest.param("gpu", 6, marks=pytest.mark.gpu)]
)
def test_weighted_corners(site, direction, seed):
    workload = dataclasses.replace(random_roi_align(seed, direction), weighted_corners=True)
    task = task_at(site, workload)
    (only,) = task.defaults()
    check_on(site, task, only, awkward_inputs(workload))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(8))
def test_fast(site, direction, seed):
    check_random(site, FAST[direction], random_roi_align(seed, direction, NARROW_DTYPES), seed)


@pytest.mark.parametrize(
    ("site", "seed"),
    [
        *(("emulated", seed) for seed in (0, 1, 2, 3, 9, 10)),
        *(pytest.param("gpu", 8 * turn + low, marks=pytest.mark.gpu) for turn in range(3) for low in range(4)),
    ],
)
def test_streamed(site, seed):
    check_random(site, STREAMED, random_roi_align(seed, "forward", NARROW_DTYPES), seed)


@each_site
@pytest.mark.parametrize(("ratio", "in_flight", "layout"), [(2, 2, LAYOUTS[1]), (0, 1, LAYOUTS[1]), (0, 2, LAYOUTS[0])])
def test_streamed_boxes_from_a_speck_to_past_the_map(site, ratio, in_flight, layout):
    """Their samples are dense or skip rows, their bins have few or many pixels, and a column's parts are uneven."""
    workload = RoiAlignWorkload.create([(2, 8, 70, 40)], (13, 3), 1, ratio, True, dtype="float32", layout=layout)
    task = task_at(site, workload.timed_on(40, (0.5, 40)))
    data, rois = awkward_inputs(task.workload)
    rois[:3] = [[0, 1, 0, 39, 70], [1, 3, 33.499996, 9, 33.500004], [1, 2, -20, 30, 80]]
    config = default_config(task, STREAMED)
    config.values.update(in_flight=in_flight, parts=4)
    check_on(site, task, config, [data, rois])


@each_site
def test_one_streamed_kernel_serves_pyramids_of_other_sizes(site):
    def pyramid(batch, height, width):
        shapes = [(batch, 8, height, width), (batch, 8, height // 2, width // 2)]
        created = RoiAlignWorkload.create(shapes, 3, (0.25, 0.125), 0, dtype="float16", canonical_scale=60)
        return created.timed_on(9, (4, 60))

    task = task_at(site, pyramid(2, 16, 20).stand_in())
    check(site, task, default_config(task, STREAMED), workloads=[pyramid(2, 16, 20), pyramid(3, 23, 17)])


@each_site
@each_direction
@pytest.mark.parametrize(("layout", "bins", "ratio"), [(LAYOUTS[0], 14, 0), (LAYOUTS[1], 7, 2)])
def test_defaults_of_a_detector(site, direction, layout, bins, ratio):
    workload = RoiAlignWorkload.create(
        [(2, 256, 6, 12)], bins, 0.25, ratio, True, dtype="float16", direction=direction, layout=layout
    )
    task = task_at(site, workload.timed_on(5, (8, 24), objects=1))
    assert task.defaults()[0].implementation == (STREAMED if direction == "forward" else FAST[direction])
    for config in task.defaults()[:-1]:
        check(site, task, config)


@each_site
@each_direction
def test_several_slices_of_channels_with_a_ragged_last(site, direction):
    workload = RoiAlignWorkload.create([(2, 132, 5, 7)], (6, 3), 0.25, dtype="float32", direction=direction)
    task = task_at(site, workload.timed_on(16, (2, 30)))
    config = default_config(task, FAST[direction])
    config.values.update({"parts": 2} if direction == "forward" else {"splits": 4, "tiles": 2})
    check_on(site, task, config, awkward_inputs(task.workload))


@each_site
@pytest.mark.parametrize(("dtype", "channels", "bins"), [("float16", 72, (4, 4)), ("float32", 20, (3, 5))])
def test_a_channels_first_pyramid_read_from_channels_last_copies(site, dtype, channels, bins):
    shapes = [(2, channels, 8, 12), (2, channels, 4, 5)]
    workload = RoiAlignWorkload.create(shapes, bins, (0.25, 0.125), dtype=dtype, canonical_scale=16, canonical_level=3)
    task = task_at(site, workload.timed_on(16, (4, 40)))
    config = default_config(task, FAST["forward"])
    config.values["copied"] = 1
    assert len(task.program(config).scratch) == 2
    check_on(site, task, config, awkward_inputs(task.workload))


@each_site
@pytest.mark.parametrize(("batch", "boxes", "bins"), [(34, 80, (2, 1)), (1, 1030, (1, 1)), (1, 3, (17, 18))])
def test_tiles_with_many_images_boxes_or_bins(site, batch, boxes, bins):
    workload = RoiAlignWorkload.create([(batch, 3, 3, 5)], bins, 1, 1, dtype="float32", direction="backward")
    task = task_at(site, workload.timed_on(boxes, (1, 3)))
    check(site, task, default_config(task, FAST["backward"]))


@pytest.mark.parametrize("site", ["cpu", *CUDA_SITES])
@each_direction
def test_enormous_boxes_take_no_time_and_weigh_nothing(site, direction):
    workload = RoiAlignWorkload.create([(1, 2, 5, 6)], 2, dtype="float32", direction=direction).timed_on(5, 2)
    rois = np.float32([[0, 0, 0, 1e9, 1e9], [0, -1e9, -1e9, 1e9, 1e9], [0, -1e9, 1, 3, 2], [0, 0, -1e38, 4, 1e38]])
    rois = np.vstack([rois, np.float32([0, 3e38, 3e38, 3.1e38, 3.2e38])])
    task, ones = task_at(site, workload), np.ones(workload.inputs[0].shape, np.float32)
    (got,) = run(site, task, task.defaults()[0], [ones, rois])  # A visit to a bin's 1e17 samples would never end.
    assert np.abs(got).max() < 1e-6


@each_site
def test_a_nan_wins_the_maximum_and_too_many_samples_give_nan(site):
    workload = RoiAlignWorkload.create([(2, 1, 4, 4)], 1, mode="max", dtype="float32").timed_on(4, 2)
    data = -np.ones((2, 1, 4, 4), np.float32)
    data[1, 0, 2, 2] = np.nan
    rois = np.float32([[0, 0, 0, 3, 3], [1, 0, 0, 3, 3], [0, 0, 0, 1e9, 1e9], [0, 0, 0, 1e9, 1]])
    task = task_at(site, workload)
    out, index = run(site, task, default_config(task, FAST["forward"]), [data, rois])
    np.testing.assert_array_equal(out.ravel(), [-1, np.nan, np.nan, 0])
    assert index.ravel().tolist() == [0, 4, -1, 4]


@each_direction
def test_the_boxes_to_time_on_change_neither_code_nor_knobs(direction):
    few = random_roi_align(0, direction, NARROW_DTYPES)
    many = few.timed_on(10**6, (1, 9), objects=3)
    first, second = task_at("emulated", few), task_at("emulated", many)
    assert few.code_key == many.code_key
    assert few.distance(many.to_json()) < 0.1
    assert repr(first.config_space) == repr(second.config_space)
    assert first.defaults() == second.defaults()
    config = first.defaults()[0]
    assert first.program(config).func.script() == second.program(config).func.script()


def test_scratch_is_linear_in_the_boxes_and_far_below_a_map_for_each():
    workload = RoiAlignWorkload.create([(2, 256, 100, 168)], 14, 0.125, dtype="float32", direction="backward")
    tasks = [task_at("emulated", dataclasses.replace(workload, rois=count)) for count in (1024, 2048)]
    small, large = (task.workspace(task.defaults()[0]) for task in tasks)
    assert large == 2 * small
    assert small < 1.1 * tasks[0].workload.inputs[0].nbytes


@each_direction
def test_the_oracle_launches_on_the_gpu(direction):
    workload = random_roi_align(0, direction, NARROW_DTYPES)
    oracle = task_at("emulated", workload).templates[FAST[direction]].oracle(workload, cuda_target(90))
    assert "blockIdx.x" in oracle.func.script()
