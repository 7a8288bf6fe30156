"""Seeded random deformable convolutions: small, ragged, and with every option."""

import random

from topi_ext.ops.deform_conv import DeformWorkload
from topi_ext.runtime.workload import FLOAT_DTYPES, LAYOUTS

# Groups, a group's input and output channels, and offset groups.
ANY_CHANNELS = [(1, 3, 5, 1), (2, 3, 2, 3), (4, 1, 1, 2), (1, 8, 8, 2), (3, 2, 4, 1)]
WIDE_CHANNELS = [
    (1, 72, 24, 1),
    (1, 32, 40, 4),
    (6, 16, 16, 2),
    (2, 3, 5, 3),
    (2, 40, 8, 1),
    (16, 1, 1, 2),
    (1, 16, 3, 1),
]
NARROW_CHANNELS = [(16, 1, 1, 1), (8, 2, 2, 2), (24, 1, 2, 3), (4, 4, 1, 1), (5, 1, 1, 1), (6, 2, 3, 2)]
# The input, the weight, the offset groups and whether there is a mask.
REAL_LAYERS = {
    "dcnv2-c3": ([2, 128, 100, 168], [128, 128, 3, 3], 1, True),
    "dcnv1-c5": ([2, 512, 25, 42], [512, 512, 3, 3], 1, False),
    "centernet-up": ([16, 64, 128, 128], [64, 64, 3, 3], 1, True),
    "basicvsr-align": ([8, 128, 64, 64], [64, 128, 3, 3], 16, True),
    "resnext-dcn-g32": ([2, 512, 50, 84], [512, 16, 3, 3], 1, True),
}


def layer(shape, weight, *attributes, direction="forward", offset_groups=1, masked=True, offset_dtype=None, **options):
    plain = DeformWorkload.create(shape, weight, *attributes, direction=direction, **options)
    return plain.deformed(offset_groups, masked, offset_dtype)


def random_deform(seed, direction, channels=ANY_CHANNELS, dtypes=FLOAT_DTYPES):
    rng = random.Random(f"{seed} {direction}")
    rank = 3 if seed % 5 == 3 else 2
    groups, inputs, outputs, offset_groups = channels[seed % len(channels)]
    kernel = [rng.choice([1, 2] + [3, 3, 3] * (rank == 2)) for _ in range(rank)]
    dilation, stride = ([rng.choice([1, 1, 2]) for _ in range(rank)] for _ in range(2))
    padding = [(rng.randrange(3), rng.randrange(3)) for _ in range(rank)]
    size = [rng.randrange(1, 8 if rank == 2 else 4) for _ in range(rank - 1)] + [rng.choice([5, 8, 10])]
    size = [max(n, (taps - 1) * gap + 1 - sum(pair)) for n, taps, gap, pair in zip(size, kernel, dilation, padding)]
    dtype = dtypes[seed // 2 % len(dtypes)]
    return layer(
        [rng.choice([1, 2, 3]), groups * inputs, *size],
        [groups * outputs, inputs, *kernel],
        stride,
        padding,
        dilation,
        groups,
        direction=direction,
        offset_groups=offset_groups,
        masked=rng.random() < 0.7,
        offset_dtype=rng.choice([None, "float32"]) if dtype != "float64" else None,
        dtype=dtype,
        layout=LAYOUTS[seed % 2],
        kernel_layout=rng.choice(["OIK", "OKI", "KIO"]),
        out_dtype=rng.choice([None, None, "float32"]),
        tf32=seed % 8 < 4,
    )
