"""Seeded random poolings and paddings."""

import random

from topi_ext.ops.border_pad import PadWorkload
from topi_ext.ops.border_pad.geometry import MODES
from topi_ext.ops.pooling import PoolWorkload
from topi_ext.runtime.workload import LAYOUTS

NARROW_DTYPES = ("float16", "bfloat16", "float32")


def _shape(rng, rank):
    sides = [rng.choice([1, 3, 4, 5, 7] if rank == 3 else [2, 5, 6, 9, 12]) for _ in range(rank - 1)]
    return [rng.randint(1, 3), rng.choice([1, 2, 3, 4, 8, 12]), *sides, rng.choice([3, 7, 8, 10, 12, 16])]


def _valid(create):
    while True:
        try:
            return create()
        except ValueError:
            continue


def random_pooling(seed, direction, dtypes=NARROW_DTYPES):
    """Two in three are max poolings. The padding may be more than PyTorch allows, as ONNX's may."""
    rng, rank = random.Random(seed), (2, 1, 3, 2)[seed % 4]

    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    def create():
        window = each(1, 2, 3, 3, 4), each(1, 1, 2, 2, 3), [*zip(each(0, 1, 1, 2), each(0, 1, 2))], each(1, 1, 1, 2)
        options = dict(ceil_mode=rng.random() < 0.3, dtype=rng.choice(dtypes), layout=rng.choice(LAYOUTS))
        if seed % 3:
            options["index"] = rng.choice([None, "place", "place", "pixel"])
        else:
            options |= dict(count_include_pad=rng.random() < 0.5, divisor_override=rng.choice([None, None, None, -3]))
        mode = "max" if seed % 3 else "avg"
        return PoolWorkload.create(mode, _shape(rng, rank), *window, direction=direction, **options)

    return _valid(create)


def random_padding(seed, direction, dtypes=(*NARROW_DTYPES, "float64")):
    rng, rank = random.Random(seed), (2, 1, 3, 2)[seed % 4]

    def create():
        pad = [rng.choice([-3, -1, 0, 1, 1, 2, 3, 6]) for _ in range(2 * rank)]
        options = dict(dtype=rng.choice(dtypes), layout=rng.choice(LAYOUTS), direction=direction)
        return PadWorkload.create(_shape(rng, rank), pad, MODES[seed % 3], **options)

    return _valid(create)
