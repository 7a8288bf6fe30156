"""Seeded random workloads of grid sampling and deformable attention, and inputs that are hard on them."""

import dataclasses
import random

import numpy as np
import torch

from topi_ext.ops.deformable_attention import AttentionWorkload
from topi_ext.ops.grid_sample import GridSampleWorkload
from topi_ext.ops.grid_sample.geometry import PADDINGS
from topi_ext.runtime.workload import LAYOUTS, accumulator

KERNEL_DTYPES = ("float32", "float16", "bfloat16")


def random_grid_sample(seed, direction, deterministic=False, dtypes=KERNEL_DTYPES):
    """Twelve seeds in a row have every mode with every padding."""
    rng, mode = random.Random(f"{seed} {direction}"), ("bilinear", "bicubic", "bilinear", "nearest")[seed % 4]
    rank = 2 if mode == "bicubic" or seed % 8 in (0, 3) else rng.choice([2, 3])
    batch, channels, dtype = rng.randint(1, 3), rng.choice([1, 2, 3, 4, 8, 12, 21, 32, 40]), rng.choice(dtypes)
    size = [rng.choice([1, 2, 5, 6, 9]) if axis < rank - 1 else rng.randint(2, 12) for axis in range(rank)]
    out_size = [rng.randint(1, 5 if rank == 3 else 13) for _ in range(rank)]
    w = GridSampleWorkload.create(
        *([batch, channels, *size], [batch, *out_size, rank], mode, PADDINGS[seed % 3], rng.random() < 0.5),
        dtype=dtype,
        grid_dtype=rng.choice([dtype, accumulator(dtype)]),
        layout=rng.choice(LAYOUTS),
        result_layout=rng.choice(LAYOUTS),
    )
    return w.for_pass(direction, deterministic)


def attention(levels, queries, heads, channels, points, dtypes, batch=2, in_pixels=False):
    """`points` is one count for all levels, or a list of them."""
    is_joined = isinstance(points, list)
    weights = (batch, queries, heads, *([sum(points)] if is_joined else [len(levels), points]))
    value = batch, sum(height * width for height, width in levels), heads, channels
    shapes = value, (len(levels), 2), (*weights, 2), weights
    w = AttentionWorkload.create(shapes, dtypes, points if is_joined else None, in_pixels)
    return dataclasses.replace(w, levels=tuple(map(tuple, levels)))


def random_attention(seed, direction, deterministic=False, dtypes=KERNEL_DTYPES):
    """The last level is small enough to be crowded."""
    rng = random.Random(f"{seed} {direction}")
    levels = [(rng.randint(1, side), rng.randint(2, side)) for side in (12, 7, 5, 3)[-rng.randint(1, 4) :]]
    points = [rng.randint(1, 6) for _ in levels] if seed % 2 else rng.choice([2, 4, 9])
    dtype, channels = rng.choice(dtypes), (32, 24, 16, 6, 64, 1, 8, 5)[seed % 8]
    all_dtypes = [dtype, *(rng.choice([dtype, accumulator(dtype)]) for _ in range(2))]
    w = attention(levels, rng.randint(1, 70), rng.randint(1, 3), channels, points, all_dtypes, 2, seed % 5 == 4)
    return w.for_pass(direction, deterministic)


def with_wild_values(positions):
    """A copy in which some of the first image's are not finite, or far outside any image."""
    wild, rng = positions.copy(), np.random.default_rng(1)
    values = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**33]
    first = wild[0].reshape(-1)
    first[rng.choice(first.size, 2 * len(values), replace=False)] = values * 2
    return wild


def attention_by_pytorch(value, levels, locations, weights, points=None):
    """A `grid_sample` for each head and level."""
    points = points or [weights.shape[-1]] * len(levels)
    maps = value.split([height * width for height, width in levels], 1)
    grids, shares = (locations.flatten(3, -2) * 2 - 1).split(points, 3), weights.flatten(3).split(points, 3)
    heads = []
    for head in range(value.shape[2]):
        total = 0
        for size, image, grid, share in zip(levels, maps, grids, shares):
            image = image[:, :, head].transpose(1, 2).unflatten(2, size)
            samples = torch.nn.functional.grid_sample(image, grid[:, :, head], align_corners=False)
            total = total + torch.einsum("ncqp,nqp->nqc", samples, share[:, :, head])
        heads.append(total)
    return torch.cat(heads, -1)


def attention_tensors(w, device):
    """The value, locations and weights of a forward workload."""
    value, _, *others = w.sample_inputs(np.random.default_rng(0))
    return [
        torch.from_numpy(array.astype(np.float64)).to(device, getattr(torch, array.dtype.name))
        for array in (value, *others)
    ]
