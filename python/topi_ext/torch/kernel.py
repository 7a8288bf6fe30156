"""Runs a built library on PyTorch tensors, in their memory and on the current stream."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tvm.target import Target

from ..autotvm.dispatch import DispatchContext
from ..autotvm.space import ConfigEntity
from ..autotvm.task import Task
from ..choosing import builds
from ..ops.arguments import channels_first
from ..runtime.target import local_target
from ..runtime.workload import CHANNELS_FIRST, TensorSpec
from . import private
from .tensors import empty, memory_order

_ALIGNMENT = 64  # TVM's kernels assume it, unchecked.


class Signature(NamedTuple):
    """How a workload's tensors lie in PyTorch's."""

    workload: Any
    device: torch.device
    layouts: tuple[str, ...]  # Of the inputs and then the outputs, as the kernel sees them.
    results: tuple[str, ...]  # The outputs' layouts for PyTorch. They may differ from those in axes of length 1.
    promised: tuple[str, ...]  # Those that the caller gets them in, after a copy if need be.
    extras: tuple[bool, str | None]  # Whether the call adds a bias, and what it sums for the gradient of one.
    per_box: tuple[bool, ...]  # Whether each has a row for each box. Calls may bring any number of boxes.
    # The inputs that the workload's last outputs overwrite. Those are not among `results`.
    updated: tuple[int, ...] = ()
    plain: "Signature | None" = None  # For a template that fuses nothing, if the workload has something to fuse.

    @property
    def target(self) -> Target:
        return local_target("cuda", self.device.index) if self.device.type == "cuda" else local_target("llvm")

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """In PyTorch's order."""
        specs = (*self.workload.inputs, *self.workload.outputs)
        pairs = zip(self.layouts, (spec.shape for spec in specs))
        return [shape if layout == CHANNELS_FIRST else channels_first(layout, shape) for layout, shape in pairs]


class _Loaded(dict[Hashable, tuple[Callable[..., None], tuple[TensorSpec, ...]]]):
    """Each library's function and scratch, which many shapes may share."""


class Kernel:
    """Called with a workload's inputs, none of them empty, it gives the outputs. It builds its library if need be."""

    def __init__(self, task: Task, config: ConfigEntity, signature: Signature) -> None:
        loaded, code = DispatchContext.current.cache(_Loaded), builds.code_of(task, config)
        if code not in loaded:
            loaded[code] = task.load(config)
        self.function, self.scratch = loaded[code]
        if signature.plain and not task.templates[config.implementation].fuses:
            signature = signature.plain
        self.signature, workload, shapes = signature, signature.workload, signature.shapes
        self._device, self.input_count = signature.device, len(workload.inputs)
        self._orders = [
            (place, memory_order(layout, len(shape)))
            for place, (layout, shape) in enumerate(zip(signature.layouts, shapes))
            if layout != CHANNELS_FIRST
        ]
        self.results = [
            empty(shape, layout, spec.dtype, "meta")
            for shape, layout, spec in zip(shapes[self.input_count :], signature.results, workload.outputs)
        ]
        self._boxes_at = signature.per_box.index(True) if any(signature.per_box) else None
        self._sizes = workload.runtime_sizes
        self._last = self._allocations(self._sizes.get("boxes"))

    @property
    def scratch_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._last[2])

    def _allocations(self, boxes: int | None) -> tuple[int | None, list[Any], list[Any]]:
        results = [
            ((boxes, *like.shape[1:]) if per_box else tuple(like.shape), like.stride(), like.dtype)
            for like, per_box in zip(self.results, self.signature.per_box[self.input_count :])
        ]
        sizes = {**self._sizes, "boxes": boxes}
        return boxes, results, [(spec.sized(sizes).shape, getattr(torch, spec.dtype)) for spec in self.scratch]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device = self._device
        if device.index is not None and device.index != private.current_device():
            with torch.cuda.device(device):
                return self(inputs)
        boxes, results, scratch = self._last
        if self._boxes_at is not None and boxes != (now := inputs[self._boxes_at].shape[0]):
            _, results, scratch = self._last = self._allocations(now)
        outputs = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in results]
        views = [*inputs, *outputs]
        for place, order in self._orders:
            views[place] = views[place].permute(*order)
        for place in range(self.input_count):
            if not views[place].is_contiguous() or views[place].data_ptr() % _ALIGNMENT:
                views[place] = views[place].clone(memory_format=torch.contiguous_format)
        views += [views[place] for place in self.signature.updated]
        for shape, dtype in scratch:
            views.append(torch.empty(size=shape, dtype=dtype, device=device))  # By keyword, it parses in half the time.
        self.function(*views)
        for place in self.signature.updated:
            if views[place] is not inputs[place]:
                inputs[place].data.copy_(views[place].data)
        return outputs
