"""Seeded random workloads: small, ragged, and with every option."""

import math
import random

from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.ops.resize.workload import METHODS, PLAIN_COORDINATES, ROUNDINGS
from topi_ext.runtime.workload import FLOAT_DTYPES, LAYOUTS

ANY_GROUPS = [(1, 1), (1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (4, 4), (3, 5), (8, 8)]
WIDE_GROUPS = [(2, 2), (4, 4), (4, 8), (8, 8), (16, 16), (3, 16), (12, 12), (24, 24), (40, 20), (16, 72)]


def random_conv(seed, direction, widths=ANY_GROUPS, dtypes=FLOAT_DTYPES, tf32=False):
    rng = random.Random(f"{seed} {direction}")
    rank = rng.choice([1, 2, 2, 2, 3])
    inputs, outputs = rng.choice(widths)
    groups = rng.choice([1, 2, 3] if inputs * outputs > 64 else [1, 3, 4, 6, 8, 20])
    kernel = [rng.choice([1, 2, 3, 3] + [5] * (rank < 3)) for _ in range(rank)]
    dilation = [rng.choice([1, 1, 1, 2, 3]) for _ in range(rank)]
    stride = [rng.choice([1, 1, 2] + [3] * (rank < 3)) for _ in range(rank)]
    padding = [(rng.randrange(4), rng.randrange(4)) for _ in range(rank)]
    size = [rng.randrange(1, [0, 60, 14, 7][rank]) for _ in range(rank - 1)] + [rng.choice([5, 8, 12, 16, 19, 24])]
    size = [max(n, (taps - 1) * gap + 1 - sum(pair)) for n, taps, gap, pair in zip(size, kernel, dilation, padding)]
    dtype = rng.choice(dtypes)
    return ConvWorkload.create(
        [rng.choice([1, 2, 3]), groups * inputs, *size],
        [groups * outputs, inputs, *kernel],
        stride,
        padding,
        dilation,
        groups,
        dtype=dtype,
        direction=direction,
        layout=LAYOUTS[seed % 2],
        kernel_layout=rng.choice(["OIK", "OKI", "KIO"]),
        out_dtype=rng.choice([None, None, "float32"]),
        flip=rng.random() < 0.3,
        tf32=tf32,
    )


def random_resize(seed, direction, dtypes=FLOAT_DTYPES):
    rng = random.Random(f"{seed} {direction}")
    rank = rng.choice([1, 2, 2, 2, 3])
    size = [rng.randrange(1, [0, 90, 24, 9][rank]) for _ in range(rank)]
    factors = [rng.choice([0.3, 0.5, 0.77, 1, 1.1, 1.7, 2, 2, 4]) for _ in range(rank)]
    factors = [max(factor, 1 / n + 1e-9) for n, factor in zip(size, factors)]
    method = METHODS[seed // 2 % len(METHODS)]
    return ResizeWorkload.create(
        [rng.choice([1, 2, 5]), rng.choice([1, 3, 6, 8, 21, 32]), *size],
        [math.floor(n * factor) for n, factor in zip(size, factors)],
        method,
        dtype=rng.choice(dtypes),
        direction=direction,
        layout=LAYOUTS[seed % 2],
        coordinates=rng.choice(PLAIN_COORDINATES),
        rounding=rng.choice(ROUNDINGS),
        steps=rng.choice([None, [1 / factor for factor in factors]]),
        antialias=method == "lanczos" or (method in ("linear", "cubic") and rng.random() < 0.3),
        cubic_alpha=rng.choice([None, -0.6]),
        cubic_exclude=rng.random() < 0.3,
        out_dtype=rng.choice([None, None, "float32"]),
    )
