"""Seeded ROIAlign workloads, and boxes of every awkward kind."""

import random

import numpy as np

from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.runtime.workload import FLOAT_DTYPES, LAYOUTS

from .running import run


def random_roi_align(seed, direction, dtypes=FLOAT_DTYPES):
    """The seed's low bits take layouts, sampling and modes through all their combinations."""
    rng = random.Random(f"{seed} {direction}")
    batch, channels = rng.choice([1, 2, 3]), rng.choice([1, 3, 8, 12, 40, 72])
    height, width, levels = rng.randrange(5, 14), rng.choice([7, 8, 10, 12]), rng.choice([1, 1, 3])
    dtype = rng.choice(dtypes)
    workload = RoiAlignWorkload.create(
        [(batch, channels, height >> level, width >> level) for level in range(levels)],
        (rng.choice([1, 2, 3, 7]), rng.choice([1, 2, 4, 5])),
        [0.25 / 2**level for level in range(levels)],
        0 if seed & 2 else rng.choice([1, 2, 2, (3, 2), (1, 4)]),
        rng.random() < 0.6,
        "max" if seed & 4 else "avg",
        dtype=dtype,
        boxes_dtype=rng.choice([dtype, None]),
        direction=direction,
        layout=LAYOUTS[seed & 1],
        canonical_scale=40,
        **rng.choice([{}, {}, dict(border="zero", offset=0.3, least_extent=0)]),
    )
    return workload.timed_on(rng.choice([19, 37]), (2, 60))


def awkward_boxes(workload, rng):
    """Ordinary boxes, with the first rows replaced. The huge ones are still small enough for the reference."""
    rois = workload.sample_boxes(rng)
    height, width = np.array(workload.sizes[0]) / workload.scales[0]
    special = [
        [0, 5.3, 6.1, 5.31, 6.12],  # Tiny.
        [0, 9.1, 7.7, 9.1, 7.7],  # A point.
        [0, -3.1 * width, -2.2 * height, 4.3 * width, 3.4 * height],
        [0, -7.3 * width, 1.3, 0.6 * width, 9.9],
        [0, 0.9 * width, 0.8 * height, 2.2, 1.1],  # Inverted.
        [0, 1.1, 0.8 * height, 0.7 * width, 2.3],
        [0, -50.3, -40.1, -20.2, -19.7],  # Outside.
        [0, width + 30.1, 2.1, width + 51.3, 11.2],
        [-0.5, -6.1, -5.3, 7.2, 9.4],  # Truncated to image 0.
        [workload.batch, 1, 1, 9, 9],
        [-1, 1, 1, 9, 9],
        [np.nan, 1, 1, 9, 9],
        [0, np.nan, 1, 9, 9],
        [0, 1, -np.inf, 9, np.inf],
    ]
    rois[: len(special)] = special
    return rng.permutation(rois).astype(workload.inputs[-1].dtype)


def awkward_inputs(workload, seed=0):
    """For a gradient in max mode, the index is that of a forward pass."""
    rng = np.random.default_rng(seed)
    inputs = [*workload.sample_inputs(rng)[:-1], awkward_boxes(workload, rng)]
    if workload.direction == "backward" and workload.mode == "max":
        forward = workload.transposed()
        inputs[1] = forward.reference(*forward.sample_inputs(rng)[:-1], inputs[-1])[1].astype(np.int32, order="C")
    return inputs


def check_on(site, task, config, inputs):
    """Holds the outputs to the reference, NaN rows included."""
    workload = task.workload
    for got, want in zip(run(site, task, config, inputs), workload.reference(*inputs), strict=True):
        limit = 0 if got.dtype == np.int32 else workload.tolerance * np.nanmax(np.abs(want))
        np.testing.assert_allclose(got.astype(np.float64), want, 0, limit, err_msg=f"{workload.key} {config}")
