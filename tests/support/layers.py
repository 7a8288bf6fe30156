"""Seeded random layers of every family, with the channels and sizes of real networks and many that are odd."""

import math
import random

from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.runtime.workload import LAYOUTS

from .deform import layer

DTYPES = ["float16", "bfloat16", "float32"] * 3 + ["float64"]
WIDTHS = [1, 1, 2, 3, 4, 5, 8, 9, 12, 16, 20, 24, 32, 36, 48, 64, 72, 96, 128, 160]


def _sides(rng, rank):
    return [rng.randrange(2, [0, 700, 90, 20][rank]) for _ in range(rank)]


def _common(rng):
    return dict(dtype=rng.choice(DTYPES), layout=rng.choice(LAYOUTS))


def _convolution(rng, rank):
    """The arguments of `ConvWorkload.create`."""
    inputs = rng.choice(WIDTHS)
    outputs = rng.choice([inputs, rng.choice(WIDTHS)])
    groups = rng.choice([1, 1, 1, 2, 3, 8] if inputs > 12 else [1, 3, 8, 20, 32, 72])
    taps = rng.choice([1, 2, 3, 3, 3] + [4, 5, 7] * (rank < 3))
    kernel = [rng.choice([taps, taps, taps, 1]) for _ in range(rank)]
    stride, dilation = rng.choice([1, 1, 1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3])
    padding = [rng.choice([0, n // 2 * dilation, n // 2 * dilation]) for n in kernel]
    size = [max(side, (n - 1) * dilation + 1) for side, n in zip(_sides(rng, rank), kernel)]
    shapes = [rng.choice([1, 2, 2, 3, 8, 17]), groups * inputs, *size], [groups * outputs, inputs, *kernel]
    options = dict(direction=rng.choice(DIRECTIONS), kernel_layout=rng.choice(["OIK", "OKI"]), tf32=rng.random() < 0.5)
    return (*shapes, stride, padding, dilation, groups), options | _common(rng)


def _conv(rng):
    arguments, options = _convolution(rng, rng.choice([1, 2, 2, 2, 3]))
    return ConvWorkload.create(*arguments, **options)


def _deform(rng):
    arguments, options = _convolution(rng, rng.choice([2, 2, 2, 2, 3]))
    channels = arguments[0][1]
    return layer(
        *arguments,
        offset_groups=rng.choice([1, *(n for n in (1, 2, 3, 4, 8, 16) if channels % n == 0)]),
        masked=rng.random() < 0.7,
        offset_dtype=rng.choice([None, None, "float32"]) if options["dtype"] != "float64" else None,
        deterministic=options["direction"] == "backward_data" and rng.random() < 0.3,
        **options,
    )


def _resize(rng):
    size = _sides(rng, rng.choice([1, 2, 2, 2, 3]))
    factor, method = rng.choice([0.25, 0.5, 0.77, 1.3, 2, 2, 3, 4]), rng.choice(["nearest", "linear", "cubic"])
    return ResizeWorkload.create(
        [rng.choice([1, 2, 5, 16]), rng.choice(WIDTHS), *size],
        [max(1, math.floor(side * factor)) for side in size],
        method,
        direction=rng.choice(["forward", "backward"]),
        coordinates=rng.choice(["half_pixel", "align_corners", "asymmetric"]),
        antialias=method != "nearest" and rng.random() < 0.3,
        **_common(rng),
    )


def _roi_align(rng):
    batch, channels, levels = rng.choice([1, 2, 4]), rng.choice(WIDTHS), rng.choice([1, 1, 2, 4])
    height, width = (side + 16 for side in _sides(rng, 2))
    workload = RoiAlignWorkload.create(
        [(batch, channels, height >> level, width >> level) for level in range(levels)],
        rng.choice([7, 7, 14, (3, 5), (6, 11)]),
        [0.25 / 2**level for level in range(levels)],
        rng.choice([0, 1, 2, 2, 3]),
        rng.random() < 0.5,
        rng.choice(["avg", "avg", "max"]),
        direction=rng.choice(["forward", "backward"]),
        **_common(rng),
    )
    return workload.timed_on(rng.randrange(1, 60), (8, 200))


FAMILIES = {"conv": _conv, "deform": _deform, "resize": _resize, "roi_align": _roi_align}


def random_layer(family, seed, most_flops=math.inf, most_bytes=math.inf):
    rng = random.Random(f"{family} {seed}")
    while True:
        workload = FAMILIES[family](rng)
        if workload.flops <= most_flops and workload.nbytes <= most_bytes:
            return workload
