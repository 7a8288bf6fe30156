"""Runs a workload's chosen kernel on PyTorch tensors, in their memory and on the current stream."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import strategy
from ..autotvm.dispatch import DispatchContext
from ..runtime.target import local_target
from ..runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, FLOAT_DTYPES, Workload

_ALIGNMENT = 64  # TVM's kernels assume it, unchecked.
_DTYPE_NAMES = {getattr(torch, name): name for name in FLOAT_DTYPES}


class _Kernel:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        target = local_target("cuda", device.index) if device.type == "cuda" else local_target("llvm")
        task, choice = strategy.select_implementation(workload, target)
        library = task.library(choice.config)
        self.function = library.load()
        self.scratch = [(spec, getattr(torch, spec.dtype)) for spec in library.scratch]


def launch(workload: Workload, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], **sizes: int) -> None:
    """The tensors have the shapes of the workload's, and none is empty. Inputs are copied only if they must be.

    `sizes` are the values of the workload's run-time sizes in this call.
    """
    device, kernels = outputs[0].device, DispatchContext.current.kernels
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(workload, inputs, outputs, **sizes)
    kernel = kernels.get((workload, device))
    if kernel is None:
        kernel = kernels[workload, device] = _Kernel(workload, device)
    scratch = [
        torch.empty(spec.sized(sizes).shape if sizes else spec.shape, dtype=dtype, device=device)
        for spec, dtype in kernel.scratch
    ]
    kernel.function(*map(_dense, inputs), *outputs, *scratch)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def layout_of(image: torch.Tensor) -> str:
    """The layout that needs no copy, or else the cheaper copy."""
    return CHANNELS_FIRST if image.is_contiguous() or image.stride(1) != 1 else CHANNELS_LAST


def kernel_layout_of(weight: torch.Tensor) -> str:
    return "OIK" if weight.ndim < 3 or layout_of(weight) == CHANNELS_FIRST else "OKI"


def role_layout(workload: Any, role: str) -> str:
    """The layout of one of a convolution's tensors: "kernel", or any other, which is an image."""
    if role != "kernel":
        return workload.layout
    return CHANNELS_FIRST if workload.kernel_layout == "OIK" else CHANNELS_LAST


def in_memory(image: torch.Tensor, layout: str) -> torch.Tensor:
    """A view with the axes in the order of `layout`."""
    return image if layout == CHANNELS_FIRST else image.movedim(1, -1)


def empty(shape: Sequence[int], layout: str, dtype: str, device: torch.device) -> torch.Tensor:
    """A tensor whose `in_memory` view has this shape."""
    if layout == CHANNELS_FIRST:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    order = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted((shape[0], shape[-1], *shape[1:-1]), order, dtype=getattr(torch, dtype), device=device)


def check_tensors(**tensors: Any) -> None:
    """All that are not None must be float tensors on the first one's device."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor is None and name != first_name:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor of {', '.join(FLOAT_DTYPES)}; got {tensor.dtype}")
        if not (tensor.is_cuda or tensor.is_cpu):
            raise ValueError(f"{name} must be on a CUDA device or the CPU, got {tensor.device}")
        if tensor.device != first.device:
            raise ValueError(f"{name} must be on {first.device}, as {first_name} is, got {tensor.device}")


def dtype_name(tensor: torch.Tensor) -> str:
    return _DTYPE_NAMES[tensor.dtype]


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The low precision in force for this tensor, if autocast is on and touches it."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64 else None


def allows_tf32(tensor: torch.Tensor) -> bool:
    # Reading `cudnn.allow_tf32` raises once a program has used the newer setting. This one follows both.
    return tensor.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def wants_determinism() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def hashable(value: Any) -> Any:
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value
