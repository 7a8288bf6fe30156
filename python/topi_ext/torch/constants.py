"""Small tensors that follow from a call's attributes and sizes, and so need making only once."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from . import private
from .tensors import is_capturing


def kept_beside(like: Tensor, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    """make(*arguments, device), for the device of `like`. A graph gets its own, since it may outlive ours."""
    if not private.is_plain([like]) or is_capturing(like):
        return make(*arguments, like.device)
    return _kept(like.is_cuda and torch.cuda.current_stream(like.device).cuda_stream, make, *arguments, like.device)


@functools.lru_cache(32)
def _kept(stream: int, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    """Each stream has its own, so that none reads one before it is filled."""
    with torch.inference_mode(False):
        return make(*arguments)
