"""Runs a workload's chosen kernel on PyTorch tensors, in their memory and on the current stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tvm.target import Target

from .. import strategy
from ..autotvm.dispatch import Choice, DispatchContext
from ..autotvm.space import ConfigEntity
from ..autotvm.task import Task
from ..runtime.target import local_target
from ..runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, FLOAT_DTYPES, TensorSpec, Workload
from . import builds

_ALIGNMENT = 64  # TVM's kernels assume it, unchecked.
_DTYPES = {getattr(torch, name) for name in FLOAT_DTYPES}


def target_of(device: torch.device) -> Target:
    return local_target("cuda", device.index) if device.type == "cuda" else local_target("llvm")


class Kernel:
    """A library, which many shapes may share, ready to run one workload on one device."""

    def __init__(self, task: Task, config: ConfigEntity, workload: Workload, device: torch.device) -> None:
        loaded, code = DispatchContext.current.kernels, builds.code_of(task, config)
        if code not in loaded:
            library = task.library(config)
            loaded[code] = library.load(), library.scratch
        self.function, self._specs = loaded[code]
        self._device, self._index, self._sizes = device, device.index, workload.runtime_sizes
        self._wanted = self._sized({})

    def scratch(self, workload: Workload) -> list[TensorSpec]:
        return [spec.sized(workload.runtime_sizes) for spec in self._specs]

    def _sized(self, sizes: Mapping[str, int]) -> tuple[Mapping[str, int], list[tuple[tuple[int, ...], torch.dtype]]]:
        known = {**self._sizes, **sizes}
        return sizes, [(spec.sized(known).shape, getattr(torch, spec.dtype)) for spec in self._specs]

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], **sizes: int) -> None:
        """The tensors have the shapes of the workload's, and none is empty. Inputs are copied only if they must be.

        `sizes` are the run-time sizes in which this call differs from the workload.
        """
        if self._index is not None and self._index != torch._C._cuda_getDevice():
            with torch.cuda.device(self._device):
                return self(inputs, outputs, **sizes)
        if not self._specs:
            return self.function(*map(_dense, inputs), *outputs)
        last_sizes, wanted = self._wanted
        if sizes != last_sizes:
            _, wanted = self._wanted = self._sized(sizes)
        # By keyword, a shape is parsed in half the time.
        scratch = [torch.empty(size=shape, dtype=dtype, device=self._device) for shape, dtype in wanted]
        self.function(*map(_dense, inputs), *outputs, *scratch)


def choose(workload: Workload, target: Target) -> tuple[Task, Choice]:
    """Most layers only ever see one shape, so a bucket's first gets a kernel of its own, which is faster.

    The shared one is built meanwhile. In deterministic mode the order of the calls must not matter.
    """
    shared, choice = strategy.select_kernel(workload, target)
    if shared.workload == workload or wants_determinism():
        return shared, choice
    if DispatchContext.current.kernels.setdefault(("first shape", shared.workload), workload) != workload:
        return shared, choice
    builds.submit(shared, choice.config)
    return strategy.select_implementation(workload, target)


def launch(workload: Workload, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], **sizes: int) -> None:
    """Calls the workload's `Kernel`, which is built first if it has to be."""
    device, kernels = outputs[0].device, DispatchContext.current.kernels
    kernel = kernels.get((workload, device))
    if kernel is None:
        task, choice = choose(workload, target_of(device))
        kernel = kernels[workload, device] = Kernel(task, choice.config, workload, device)
    kernel(inputs, outputs, **sizes)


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
        return torch.empty(size=shape, dtype=getattr(torch, dtype), device=device)
    order = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted((shape[0], shape[-1], *shape[1:-1]), order, dtype=getattr(torch, dtype), device=device)


def check_tensors(other_dtypes: Sequence[str] = (), /, **tensors: Any) -> None:
    """All that are not None must be tensors of floats or `other_dtypes`, on the first one's device."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor is None and name != first_name:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if (tensor.dtype not in _DTYPES and dtype_name(tensor) not in other_dtypes) or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor of {', '.join(FLOAT_DTYPES)}; got {tensor.dtype}")
        if not (tensor.is_cuda or tensor.is_cpu):
            raise ValueError(f"{name} must be on a CUDA device or the CPU, got {tensor.device}")
        if tensor.device != first.device:
            raise ValueError(f"{name} must be on {first.device}, as {first_name} is, got {tensor.device}")


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The low precision in force for this tensor, if autocast is on and touches it."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64 else None


def allows_tf32(tensor: torch.Tensor) -> bool:
    # Reading `cudnn.allow_tf32` raises once a program has used the newer setting. This one follows both.
    return tensor.is_cuda and torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def wants_determinism() -> bool:
    # The getters behind `torch.backends`, whose properties take several times as long.
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def hashable(value: Any) -> Any:
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value
