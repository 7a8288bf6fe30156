"""The attention as models run it without a kernel of its own: a sampling of a grid for each level.

It uses only the methods of PyTorch's tensors, so that this layer need not import PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any


def by_levels(
    sample: Callable[[Any, Any], Any],
    tensors: Sequence[Any],
    sizes: Sequence[Sequence[int]],
    points: Sequence[int] | None,
) -> Any:
    """`sample(image, grid)` is bilinear, with zeros outside. `tensors` are the value, the locations and the weights."""
    value, locations, weights = tensors
    if points is None:
        points, locations, weights = [weights.shape[-1]] * len(sizes), locations.flatten(3, 4), weights.flatten(3, 4)
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in sizes], -1)
    grids, shares = (one.transpose(1, 2).flatten(0, 1).split(list(points), 2) for one in (locations * 2 - 1, weights))
    sums: Any = sum(
        (sample(image.unflatten(-1, tuple(size)).to(grid.dtype), grid) * share[:, None]).sum(-1)
        for image, size, grid, share in zip(maps, sizes, grids, shares)
    )
    return sums.unflatten(0, (len(value), -1)).flatten(1, 2).transpose(1, 2).contiguous().to(value.dtype)
