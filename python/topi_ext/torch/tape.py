"""The steps that a Python kernel takes with its tensors, noted so that native code can repeat them.

A kernel that is to be repeated makes and changes tensors only through the functions here.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernel import Kernel
from .tensors import format_for


class Step(NamedTuple):
    kind: str  # "operator", "stock", "kernel" or "node".
    subject: Any  # The operator's name, what `call_stock` calls `of`, the `Kernel`, or the `Node`.
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    result: Any


class Node(NamedTuple):
    """Steps that autograd takes as one."""

    steps: list[Step]
    saved: Sequence[Tensor | None]
    constant: Sequence[Tensor]  # The outputs that have no gradient.
    gradients: dict[str, Any]  # The name of the `operator` that gives them, and its arguments but for the tensors.


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.counters: list[tuple[Any, int]] = []  # Each repeat adds 1 at these places of these arrays.
        self.is_final = True  # Whether every later call with like arguments would take the same steps.


class _Thread(threading.local):
    tape: Tape | None = None


thread = _Thread()


def abandon() -> None:
    if thread.tape:
        thread.tape.is_final = False


def _noted(kind: str, subject: Any, result: Any, *arguments: Any, **keywords: Any) -> Any:
    if thread.tape:
        thread.tape.steps.append(Step(kind, subject, arguments, keywords, result))
    return result


def call_stock(stock: Callable[..., Any], *arguments: Any, of: str | None = None) -> Any:
    """`stock` does what an overridden kernel did: that `of` an operator and a key, or else of the running one's."""
    return _noted("stock", of, stock(*arguments), *arguments)


def call(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """One overload of an operator, such as `torch.ops.aten.permute.default`. It may give only tensors."""
    return _noted("operator", operator.name(), operator(*arguments, **keywords), *arguments, **keywords)


def launch(kernel: Kernel, inputs: Sequence[Tensor]) -> list[Tensor]:
    return _noted("kernel", kernel, kernel(inputs), *inputs) if thread.tape else kernel(inputs)


def filled(like: Tensor, value: float, beside: Tensor) -> Tensor:
    """A new tensor with the shape, strides and dtype of one, on the device of another."""
    made = call(torch.ops.aten.new_empty_strided.default, beside, [*like.shape], like.stride(), dtype=like.dtype)
    return call(torch.ops.aten.fill_.Scalar, made, value)


# These call a tensor's methods, which take a third of the time of the operators that they note.
def converted(tensor: Tensor, dtype: torch.dtype, layout: str | None = None) -> Tensor:
    wanted = layout and format_for(layout, tensor.ndim)
    result = tensor.to(dtype, memory_format=wanted or torch.preserve_format)
    return _noted("operator", "aten::to.dtype", result, tensor, dtype, memory_format=wanted)


def laid_out(tensor: Tensor, layout: str) -> Tensor:
    """A copy only if it has to be. In 1-D, channels last is left for the kernel to make."""
    wanted = format_for(layout, tensor.ndim)
    if wanted is None or tensor.is_contiguous(memory_format=wanted):
        return tensor
    return _noted("operator", "aten::contiguous", tensor.contiguous(memory_format=wanted), tensor, memory_format=wanted)


def with_bias(image: Tensor, bias: Tensor, layout: str | None = None) -> Tensor:
    """In place, or as part of a copy to another `layout`."""
    shape = -1, *[1] * (image.ndim - 2)
    bias = _noted("operator", "aten::view", bias.view(*shape), bias, shape)
    if layout is None:
        return _noted("operator", "aten::add_.Tensor", image.add_(bias), image, bias)
    wanted = format_for(layout, image.ndim)
    out = _noted(
        "operator", "aten::empty_like", torch.empty_like(image, memory_format=wanted), image, memory_format=wanted
    )
    return _noted("operator", "aten::add.out", torch.add(image, bias, out=out), image, bias, out=out)


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    axes = 0, *range(2, grad.ndim)
    result = grad.sum(axes, dtype=dtype)  # Autocast would widen it.
    return _noted("operator", "aten::sum.dim_IntList", result, grad, axes, dtype=dtype)
