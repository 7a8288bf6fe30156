"""Torchvision's `deform_conv2d`, rerouted. Its results are contiguous, as torchvision's are."""

from typing import Any

import torch
import torchvision  # noqa: F401  Defines the operators.
from torch import Tensor

from ...autotvm.dispatch import DispatchContext
from ...ops.conv.workload import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD
from ...ops.deform_conv import DeformWorkload
from ..launch import allows_tf32, dtype_name, wants_determinism
from .overrides import Overrides
from .route import Route, remember
from .vision import Differentiable, override, run_stock, widened

_FORWARD, _BACKWARD = "torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"


def install(overrides: Overrides) -> None:
    override(overrides, _FORWARD, _convolve, _autocast)


def _autocast(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *attributes: Any) -> tuple:
    """The result has the input's dtype, so that is the one to compute in."""
    if offset.dtype != input.dtype or mask.dtype != input.dtype:
        offset, mask = widened(offset), widened(mask)
    weight = weight.to(input.dtype, memory_format=torch.contiguous_format)
    return input, weight, offset, mask, bias.to(input.dtype), *attributes


def _route(direction: str, tensors: tuple[Tensor, ...], attributes: tuple) -> Route:
    input, weight, offset, mask, bias = tensors
    deterministic, tf32 = wants_determinism(), allows_tf32(input)
    key = direction, attributes, deterministic, tf32, *[(one.shape, one.dtype, one.get_device()) for one in tensors]
    if route := DispatchContext.current.kernels.get(key):
        return route
    stride, padding, dilation = attributes[:2], attributes[2:4], attributes[4:6]
    groups, offset_groups, masked = attributes[6:]

    def describe() -> DeformWorkload:
        if {weight.dtype, bias.dtype} != {input.dtype} or (masked and mask.dtype != offset.dtype):
            raise TypeError("tensors of different dtypes")
        shapes = tuple(input.shape), tuple(weight.shape)
        plain = DeformWorkload.create(*shapes, stride, padding, dilation, groups, dtype=dtype_name(input), tf32=tf32)
        workload = plain.fitted(offset.shape, mask.shape if masked else None, dtype_name(offset))
        if workload.offset_groups != offset_groups or bias.shape != (workload.filters,):
            raise ValueError("offset groups or a bias that do not fit the other tensors")
        return workload.turned(direction, deterministic)

    return remember(key, Route("deform_conv2d", tensors, describe))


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
    route = _route(FORWARD, tensors, attributes)
    if not route.is_ours():
        return run_stock(_FORWARD, *tensors, *attributes).to(input.dtype)
    return route.run(*tensors[: 3 + masked])[0].add_(bias.view(-1, 1, 1))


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
    # Copied here if need be, and not once for each pass.
    grad, input, offset, mask = (one.contiguous() for one in (grad, input, offset, mask))
    tensors, attributes = (input, weight, offset, mask, bias), (*geometry, masked)
    motion, found = tensors[2 : 3 + masked], {}
    if wanted[1] and (route := _route(BACKWARD_WEIGHT, tensors, attributes)).is_ours():
        (found[1],) = route.run(grad, input, *motion)
    if (wanted[0] or wanted[2] or wanted[3]) and (route := _route(BACKWARD_DATA, tensors, attributes)).is_ours():
        found.update(zip((0, 2, 3), route.run(grad, input, weight, *motion)))
    if wanted[4]:
        found[4] = grad.sum((0, 2, 3), dtype=bias.dtype)
    places = [place for place in range(5) if wanted[place]]
    if any(place not in found for place in places):
        stock_grads = run_stock(_BACKWARD, grad, *tensors, *attributes)
        found = {place: stock_grads[place].to(tensors[place].dtype) for place in places} | found
    return [found[place] for place in places]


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
    lambda grad, *others: [one.new_empty(one.shape) for one, wanted in zip(others, others[-1]) if wanted],
    lambda ctx, inputs, output: None,
    _refuse,
)
