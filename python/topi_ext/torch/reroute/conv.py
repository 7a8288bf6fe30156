"""Convolution and transposed convolution, rerouted below autograd.

Autocast, derivatives of any order and compiled graphs all come down to these two operators.
`native/aten.h` repeats what their kernels here do.
"""

import functools
from typing import Any

import torch
from torch import _C, Tensor

from ...autotvm.dispatch import DispatchContext
from ...ops.conv.workload import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, ConvWorkload
from ..launch import allows_tf32, dtype_name, wants_determinism
from . import shortcuts
from .overrides import Overrides, stock
from .route import Route, layouts, remember

_BACKWARD = "aten::convolution_backward"


def install(overrides: Overrides) -> None:
    for name, kernel in (("aten::convolution", _forward), (_BACKWARD, _backward)):
        overrides.kernel(name, kernel)
        shortcuts.offer(overrides, name, overrides.device)


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, *attributes: Any) -> Tensor:
    settings = wants_determinism(), _C._get_cudnn_enabled(), allows_tf32(input)
    if _C._is_tracing():  # TorchScript's tracer would miss our kernel.
        return _stock_forward(input, weight, bias, attributes, settings)
    route = _routes(input, weight, attributes, settings)[0]
    if not route.is_ours():
        shortcuts.settle(route)
        return _stock_forward(input, weight, bias, attributes, settings)
    (out,) = route.run(input, weight)
    if bias is not None and (bias.shape, bias.dtype, bias.device) != (out.shape[1:2], out.dtype, out.device):
        return _stock_forward(input, weight, bias, attributes, settings)
    shortcuts.settle(route)
    return out if bias is None else out.add_(bias.view(-1, *[1] * (out.ndim - 2)))


def _stock_forward(input: Tensor, weight: Tensor, bias: Tensor | None, attributes: Any, settings: Any) -> Tensor:
    """All that the stock kernel does, at half the cost of calling it through the dispatcher."""
    arguments: Any = input, weight, bias, *attributes, _C._get_cudnn_benchmark(), *settings
    return torch._convolution(*arguments)


def _backward(grad: Tensor, input: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> tuple[Tensor | None, ...]:
    attributes, (wants_input, wants_weight, wants_bias) = rest[:-1], rest[-1]
    settings = wants_determinism(), _C._get_cudnn_enabled(), allows_tf32(input)
    _, to_input, to_weight = _routes(input, weight, attributes, settings)
    ours_to_input, ours_to_weight = wants_input and to_input.is_ours(), wants_weight and to_weight.is_ours()
    kernel = stock(_BACKWARD, "cuda" if grad.is_cuda else "cpu")
    if any_ours := ours_to_input or ours_to_weight:
        grad = grad.contiguous(memory_format=to_input.memory_format)  # Once, and not for each pass.
    input_grad = weight_grad = bias_grad = None
    if not any_ours or (wants_input, wants_weight) != (ours_to_input, ours_to_weight):
        left = wants_input and not ours_to_input, wants_weight and not ours_to_weight, wants_bias
        input_grad, weight_grad, bias_grad = kernel(grad, input, weight, bias_shape, *attributes, left)
    elif wants_bias:
        bias_grad = grad.sum([0, *range(2, grad.ndim)], dtype=grad.dtype)  # Autocast would widen it.
    if ours_to_input:
        (input_grad,) = to_input.run(grad, weight)
    if ours_to_weight:
        transposed = attributes[3]
        (weight_grad,) = to_weight.run(input, grad) if transposed else to_weight.run(grad, input)
    shortcuts.settle(to_input if wants_input else None, to_weight if wants_weight else None)
    return input_grad, weight_grad, bias_grad


def _routes(input: Tensor, weight: Tensor, attributes: Any, settings: tuple[bool, bool, bool]) -> tuple[Route, ...]:
    """Those of the result, the input's gradient and the weight's."""
    stride, padding, dilation, transposed, output_padding, groups = attributes
    key = (
        (input.shape, input.stride(), input.dtype, input.get_device()),
        (weight.shape, weight.stride(), weight.dtype, weight.get_device()),
        (*stride, None, *padding, None, *dilation, None, *output_padding, transposed, groups, *settings),
    )
    return DispatchContext.current.kernels.get(key) or remember(key, _plan(input, weight, attributes))


def _plan(input: Tensor, weight: Tensor, attributes: Any) -> tuple[Route, ...]:
    stride, padding, dilation, transposed, output_padding, groups = attributes
    memory_format = _stock_format(input, weight, attributes)
    channels_last = memory_format != torch.contiguous_format

    def describe(direction: str) -> ConvWorkload:
        if weight.dtype != input.dtype or not input.is_floating_point():
            raise TypeError(f"an input of {input.dtype} with a weight of {weight.dtype}")
        if channels_last and input.ndim == 3:
            raise ValueError("a 1-D weight that is not contiguous")
        options: dict[str, Any] = dict(
            dtype=dtype_name(input), tf32=allows_tf32(input), **layouts(weight, memory_format)
        )
        common = tuple(input.shape), tuple(weight.shape), stride, padding
        if transposed:
            return ConvWorkload.create_transposed(*common, output_padding, dilation, groups, **options).for_pass(
                direction
            )
        return ConvWorkload.create(*common, dilation, groups, direction=direction, **options)

    directions = (BACKWARD_DATA, FORWARD) if transposed else (FORWARD, BACKWARD_DATA)
    return tuple(
        Route("convolution", (input, weight), functools.partial(describe, direction), memory_format)
        for direction in (*directions, BACKWARD_WEIGHT)
    )


def _stock_format(input: Tensor, weight: Tensor, attributes: Any) -> torch.memory_format:
    """That of all the stock kernel's results. For arguments that it would refuse, this raises its error."""
    backend = _C._select_conv_backend(input, weight, None, *attributes)
    if input.ndim == 3:  # It runs as a 2-D convolution, on a contiguous input.
        input, weight = input.new_empty(1, 1, 1, 1), weight.unsqueeze(2)
    return _C._conv_determine_backend_memory_format(input, weight, backend)
