"""Differentiates a function of PyTorch's operators from within a backward pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import private


def pull_back(
    function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of the function's arguments, given those of its results. They can be differentiated in turn."""
    if private.transforms_are_active() or private.has_tangents():
        outputs, transposed, *_ = torch.func.vjp(lambda *given: list(function(*given)), *tensors)
        return list(transposed([grad.to(output.dtype) for grad, output in zip(grads, outputs)]))
    # `torch.func` refuses to run under hooks on saved tensors, such as those of `save_on_cpu`.
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        views = (tensor.view_as(tensor) for tensor in tensors)  # One tensor may be several arguments.
        inputs = [view if view.requires_grad else view.detach().requires_grad_() for view in views]
        moving = [pair for pair in zip(function(*inputs), grads) if pair[0].requires_grad]
    if not moving:
        return [torch.zeros_like(tensor) for tensor in tensors]
    outputs, grads = zip(*moving)
    return list(torch.autograd.grad(outputs, inputs, grads, create_graph=keeps_graph, materialize_grads=True))
