"""Torchvision's `deform_conv2d`, rerouted.

Its result is contiguous, as torchvision's is, since a model may `view` it. Gradients have the input's memory format.
`native/vision.h` repeats what the kernels here do.
"""

from typing import Any

import torch
import torchvision  # noqa: F401  Defines the operators.
from torch import Tensor

from ...autotvm.dispatch import DispatchContext
from ...ops.conv.workload import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD
from ...ops.deform_conv import DeformWorkload
from ...runtime.workload import CHANNELS_LAST
from ..launch import allows_tf32, dtype_name, layout_of, wants_determinism
from . import shortcuts
from .overrides import Overrides
from .route import Route, layouts, remember
from .vision import Differentiable, override, run_stock, widened

_FORWARD, _BACKWARD = "torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"


def install(overrides: Overrides) -> None:
    override(overrides, _FORWARD, _convolve, _autocast)


def _autocast(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *attributes: Any) -> tuple:
    """The result has the input's dtype, so that is the one to compute in. A float32 bias is added as it is."""
    if offset.dtype != input.dtype or mask.dtype != input.dtype:
        offset, mask = widened(offset), widened(mask)
    weight = weight.to(input.dtype, memory_format=_format_of(input, weight))
    return input, weight, offset, mask, bias, *attributes


def _format_of(input: Tensor, *others: Tensor) -> torch.memory_format:
    is_last = all(one.ndim == 4 for one in (input, *others)) and layout_of(input) == CHANNELS_LAST
    return torch.channels_last if is_last else torch.contiguous_format


def _route(direction: str, tensors: tuple[Tensor, ...], attributes: tuple, memory_format: torch.memory_format) -> Route:
    input, weight, offset, mask, bias = tensors
    settings = deterministic, tf32 = wants_determinism(), allows_tf32(input)
    key = direction, attributes, settings, memory_format, *[(t.shape, t.dtype, t.get_device()) for t in tensors]
    if route := DispatchContext.current.kernels.get(key):
        return route
    stride, padding, dilation = attributes[:2], attributes[2:4], attributes[4:6]
    groups, offset_groups, masked = attributes[6:]

    def describe() -> DeformWorkload:
        if weight.dtype != input.dtype or not bias.is_floating_point() or (masked and mask.dtype != offset.dtype):
            raise TypeError("tensors of different dtypes")
        options: dict[str, Any] = dict(dtype=dtype_name(input), tf32=tf32, **layouts(weight, memory_format))
        plain = DeformWorkload.create(
            tuple(input.shape), tuple(weight.shape), stride, padding, dilation, groups, **options
        )
        workload = plain.fitted(offset.shape, mask.shape if masked else None, dtype_name(offset))
        if workload.offset_groups != offset_groups or bias.shape != (workload.filters,):
            raise ValueError("offset groups or a bias that do not fit the other tensors")
        return workload.for_pass(direction, deterministic)

    return remember(key, Route("deform_conv2d", tensors, describe, memory_format))


def _convolved(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    masked: bool,
) -> Tensor:
    tensors = input, weight, offset, mask, bias
    attributes = stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups, masked
    route = _route(FORWARD, tensors, attributes, _format_of(input, weight))
    if not route.is_ours():
        return run_stock(_FORWARD, *tensors, *attributes).to(input.dtype)
    (out,) = route.run(*tensors[: 3 + masked])
    shortcuts.settle(route)
    return torch.add(out, bias.view(-1, 1, 1), out=out if out.is_contiguous() else out.new_empty(out.shape))


def _gradients(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    geometry: list[int],
    masked: bool,
    wanted: list[bool],
) -> list[Tensor]:
    """Those of the five tensors' gradients that are wanted."""
    tensors, memory_format = (input, weight, offset, mask, bias), _format_of(input)
    layer = tensors, (*geometry, masked), memory_format
    found = {4: grad.sum((0, 2, 3), dtype=bias.dtype)} if wanted[4] else {}
    # Copied here if need be, and not once for each pass.
    grad, input, *motion = [
        t.contiguous(memory_format=memory_format) for t in (grad, input, offset, mask)[: 3 + masked]
    ]
    to_data = _route(BACKWARD_DATA, *layer) if wanted[0] or wanted[2] or wanted[3] else None
    to_weight = _route(BACKWARD_WEIGHT, *layer) if wanted[1] else None
    if to_weight and to_weight.is_ours():
        (found[1],) = to_weight.run(grad, input, *motion)
    if to_data and to_data.is_ours():
        found.update(zip((0, 2, 3), to_data.run(grad, input, weight, *motion)))
    if missing := [place for place in range(4) if wanted[place] and place not in found]:
        stock_grads = run_stock(_BACKWARD, grad, *tensors, *geometry, masked)
        found |= {place: _gradient_like(tensors[place], input).copy_(stock_grads[place]) for place in missing}
    else:
        shortcuts.settle(to_data, to_weight)
    return [found[place] for place in range(5) if wanted[place]]


def _gradient_like(tensor: Tensor, input: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=_format_of(input, tensor))


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    *ctx.geometry, ctx.masked = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad)
    wanted[3] &= ctx.masked
    grads = iter(_differentiate(grad, *ctx.saved_tensors, ctx.geometry, ctx.masked, wanted[:5]))
    return tuple(next(grads) if one else None for one in wanted)


def _refuse(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("second derivatives of deformable convolution are not supported")


_convolve = Differentiable(
    "deform_conv2d",
    _convolved,
    lambda input, weight, offset, *_: input.new_empty(input.shape[0], weight.shape[0], *offset.shape[2:]),
    _save,
    _backward,
)
_differentiate = Differentiable(
    "deform_conv2d_backward",
    _gradients,
    lambda grad, *others: [_gradient_like(one, others[0]) for one, wanted in zip(others, others[-1]) if wanted],
    lambda ctx, inputs, output: None,
    _refuse,
)
