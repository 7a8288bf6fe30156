"""The dtypes and layouts of PyTorch's tensors, and the flags that bear on a call."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, FLOAT_DTYPES
from . import private

Shape = Sequence[Any]
Ints = int | Sequence[int]
_FLOATS = {getattr(torch, name) for name in FLOAT_DTYPES}
_DENSE = torch.strided
_CONSTANTS = {int, float, bool, str, type(None)}


class Flags(NamedTuple):
    """`shortcuts.cpp` reads the same ones."""

    deterministic: bool
    uses_cudnn: bool
    benchmarks_cudnn: bool
    cudnn_precision: str
    matmul_precision: str


def current_flags() -> tuple[Any, ...]:
    """The fields of `Flags`, which takes as long again to make."""
    deterministic, precision = private.deterministic_algorithms(), private.float32_precision
    cudnn = private.cudnn_enabled(), private.cudnn_benchmark(), precision("cuda", "conv")
    return deterministic or private.cudnn_deterministic(), *cudnn, precision("cuda", "matmul")


def layout_of(image: Tensor) -> str:
    """The layout that needs no copy, or else the cheaper copy."""
    return CHANNELS_FIRST if image.ndim < 3 or image.is_contiguous() or image.stride(1) != 1 else CHANNELS_LAST


def layout_in(memory_format: torch.memory_format) -> str:
    return CHANNELS_FIRST if memory_format == torch.contiguous_format else CHANNELS_LAST


def format_for(layout: str, axes: int) -> torch.memory_format | None:
    """None for channels last in 1-D, which PyTorch has no name for."""
    if layout == CHANNELS_FIRST:
        return torch.contiguous_format
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(axes)


def lies_in(image: Tensor, layout: str) -> bool:
    wanted = format_for(layout, image.ndim)
    return wanted is not None and image.is_contiguous(memory_format=wanted)


def memory_order(layout: str, axes: int) -> tuple[int, ...]:
    """PyTorch's axes, from the outermost in memory to the innermost."""
    return tuple(range(axes)) if layout == CHANNELS_FIRST else (0, *range(2, axes), 1)


def empty(shape: Shape, layout: str, dtype: str, device: torch.device | str) -> Tensor:
    return torch.empty_permuted(shape, memory_order(layout, len(shape)), dtype=getattr(torch, dtype), device=device)


def check_tensors(other_dtypes: Collection[str] = (), /, **tensors: Any) -> None:
    """All that are not None must be tensors of floats or `other_dtypes`, on the first one's device."""
    first = None
    for name, tensor in tensors.items():
        if tensor is None and first is not None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if (tensor.dtype not in _FLOATS and dtype_name(tensor.dtype) not in other_dtypes) or tensor.layout != _DENSE:
            raise TypeError(f"{name} must be a dense tensor of {', '.join(FLOAT_DTYPES)}; got {tensor.dtype}")
        if first is None:
            first = tensor
            if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
                raise ValueError(f"{name} must be on a CUDA device or the CPU, got {tensor.device}")
        elif tensor.device != first.device:
            raise ValueError(f"{name} must be on {first.device}, as {next(iter(tensors))} is, got {tensor.device}")


def require_tensors(**tensors: Any) -> None:
    """As `check_tensors`, where none is optional."""
    for name, tensor in tensors.items():
        if tensor is None:
            raise TypeError(f"{name} must be a tensor, got None")
    check_tensors(**tensors)


def check_dtypes(input: Tensor, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype != input.dtype:
            raise TypeError(f"{name} must be {input.dtype}, as input is, got {tensor.dtype}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The low precision in force for this tensor, if autocast is on and touches it."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    is_on = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64 and not tensor.is_meta
    return torch.get_autocast_dtype(kind) if is_on else None


def is_capturing(tensor: Tensor) -> bool:
    """Whether a call on it would go into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def constant(value: Any) -> Any:
    """An attribute as plain data that can be hashed. A compiler that has made it symbolic learns to hold it fixed."""
    if type(value) in _CONSTANTS:
        return value
    if isinstance(value, (tuple, list)):
        return tuple(value if _CONSTANTS.issuperset(map(type, value)) else map(constant, value))
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return constant(value.tolist()) if isinstance(value, np.generic | np.ndarray | Tensor) else value
