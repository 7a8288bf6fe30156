"""Images that come without a batch axis."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def with_batch(input: Tensor, rank: int, function: Callable[[Tensor], Any]) -> Any:
    """`function` takes a batch of images with `rank` spatial axes, and gives a tensor or a tuple of them."""
    if input.ndim == rank + 2:
        return function(input)
    if input.ndim != rank + 1:
        raise ValueError(f"input must have {rank + 2} axes, or {rank + 1} unbatched, got shape {tuple(input.shape)}")
    result = function(input.unsqueeze(0))
    return result.squeeze(0) if isinstance(result, Tensor) else tuple(one.squeeze(0) for one in result)
