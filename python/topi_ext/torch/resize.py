"""Resize. Its gradient is its transpose, and so on, so derivatives of any order work."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..ops.resize import ResizeWorkload
from ..ops.resize.workload import LABEL_DTYPES
from .launch import autocast_dtype, check_tensors, dtype_name, empty, hashable, in_memory, launch, layout_of

_transposed = functools.lru_cache(4096)(ResizeWorkload.transposed)
_create = functools.lru_cache(4096, typed=True)(ResizeWorkload.from_interpolate)


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, workload: ResizeWorkload, image: torch.Tensor) -> torch.Tensor:
        ctx.workload = workload
        (spec,) = workload.outputs
        out = empty(spec.shape, workload.layout, spec.dtype, image.device)
        if workload.batch:
            launch(workload, [in_memory(image, workload.layout)], [in_memory(out, workload.layout)])
        return out

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, _Resize.apply(_transposed(ctx.workload), incoming)


def interpolate(
    input: torch.Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """As in `torch.nn.functional`. The result has the input's memory format."""
    check_tensors(LABEL_DTYPES, input=input)
    workload = _create(
        tuple(input.shape),
        *hashable((size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)),
        on_gpu=input.is_cuda,
        dtype=dtype_name(input),
        layout=layout_of(input) if input.ndim > 2 else None,
        out_dtype="float32" if autocast_dtype(input) and _autocast_widens(input, mode) else None,
    )
    return _Resize.apply(workload, input)


def _autocast_widens(input: torch.Tensor, mode: str) -> bool:
    """PyTorch's area mode is a pooling, which its autocast lists treat otherwise. They lack lanczos."""
    if not input.is_floating_point() or mode == "lanczos":
        return False
    return mode != "area" if input.is_cuda else mode == "area" and input.ndim == 5
