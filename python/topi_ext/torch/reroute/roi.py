"""Torchvision's `roi_align`, rerouted. Its results are contiguous, as torchvision's are.

`native/vision.h` repeats what the kernels here do.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from ...autotvm.dispatch import DispatchContext
from ...ops.roi_align import RoiAlignWorkload
from ...ops.roi_align.workload import BACKWARD, FORWARD
from ...runtime.workload import CHANNELS_FIRST
from ..launch import dtype_name, layout_of, wants_determinism
from . import shortcuts
from .overrides import Overrides
from .route import Route, remember
from .vision import Differentiable, override, run_stock, widened

_FORWARD, _BACKWARD = "torchvision::roi_align", "torchvision::_roi_align_backward"
_module: Any = importlib.import_module("torchvision.ops.roi_align")  # The function of that name hides it.


def install(overrides: Overrides) -> None:
    override(overrides, _FORWARD, _pool, lambda input, rois, *others: (input, widened(rois), *others))
    # In deterministic mode torchvision leaves its operator for a slow decomposition, wherever this says it can.
    can_decompose, served = _module.is_compile_supported, overrides.device
    overrides.attribute(_module, "is_compile_supported", lambda device: device != served and can_decompose(device))


def _route(direction: str, image: Tensor, shape: tuple[int, ...], rois: Tensor, *attributes: Any) -> Route:
    layout = layout_of(image) if direction == FORWARD and image.ndim == 4 else CHANNELS_FIRST
    boxes = rois.shape[1:], rois.dtype, rois.get_device()
    key = direction, shape, layout, image.dtype, image.get_device(), boxes, attributes, wants_determinism()
    if route := DispatchContext.current.kernels.get(key):
        return route
    scale, height, width, sampling_ratio, aligned = attributes

    def describe() -> RoiAlignWorkload:
        if rois.shape[1:] != (5,):
            raise ValueError(f"boxes of shape {tuple(rois.shape)}")
        workload = RoiAlignWorkload.create(
            *([tuple(shape)], (height, width), scale, sampling_ratio, aligned),
            dtype=dtype_name(image),
            boxes_dtype=dtype_name(rois),
            direction=direction,
            layout=layout,
        )
        return workload.timed_on(len(rois), workload.box_pixels)

    memory_format = torch.contiguous_format if layout == CHANNELS_FIRST else torch.channels_last
    return remember(key, Route("roi_align", (image, rois), describe, memory_format))


def _pooled(input: Tensor, rois: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool) -> Tensor:
    attributes = scale, height, width, samples, aligned
    if not rois.numel() or not (route := _route(FORWARD, input, input.shape, rois, *attributes)).is_ours():
        return run_stock(_FORWARD, input, rois, *attributes).to(input.dtype)
    boxes = rois.shape[0]
    shape = boxes, input.shape[1], height, width
    out = torch.empty(size=shape, dtype=route.dtype, device=route.device, memory_format=route.memory_format)
    route.run_into((input, rois), (out,), boxes=boxes)
    shortcuts.settle(route)
    return out.contiguous()


def _scattered(
    grad: Tensor,
    rois: Tensor,
    shape: list[int],
    scale: float,
    height: int,
    width: int,
    samples: int,
    aligned: bool,
) -> Tensor:
    if not grad.numel():
        return grad.new_zeros(shape)
    route = _route(BACKWARD, grad, tuple(shape), rois, scale, height, width, samples, aligned)
    if route.is_ours():
        (out,) = route.run(grad, rois, boxes=rois.shape[0])
        shortcuts.settle(route)
        return out
    return run_stock(_BACKWARD, grad, rois, scale, height, width, *shape, samples, aligned).to(grad.dtype)


def _save_pool(ctx: Any, inputs: tuple, output: Any) -> None:
    input, rois, *ctx.attributes = inputs
    ctx.shape = list(input.shape)
    ctx.save_for_backward(rois)


def _save_scatter(ctx: Any, inputs: tuple, output: Any) -> None:
    _, rois, _, *ctx.attributes = inputs
    ctx.save_for_backward(rois)


# Each is linear, and the other's transpose.
_pool: Differentiable = Differentiable(
    "roi_align",
    _pooled,
    lambda input, rois, scale, height, width, *_: input.new_empty(rois.shape[0], input.shape[1], height, width),
    _save_pool,
    lambda ctx, grad: (_scatter(grad, *ctx.saved_tensors, ctx.shape, *ctx.attributes), *[None] * 6),
)
_scatter: Differentiable = Differentiable(
    "roi_align_backward",
    _scattered,
    lambda grad, rois, shape, *_: grad.new_empty(shape),
    _save_scatter,
    lambda ctx, grad: (_pool(grad, *ctx.saved_tensors, *ctx.attributes), *[None] * 7),
)
