"""Deformable convolution, with torchvision's signatures."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..ops import arguments
from ..ops.conv.workload import BACKWARD_DATA, BACKWARD_WEIGHT
from ..ops.deform_conv import DeformWorkload
from .launch import (
    allows_tf32,
    autocast_dtype,
    check_tensors,
    dtype_name,
    empty,
    hashable,
    in_memory,
    kernel_layout_of,
    launch,
    layout_of,
    role_layout,
    wants_determinism,
)

Ints = int | Sequence[int]
Shape = tuple[int, ...]

_turned = functools.lru_cache(4096)(DeformWorkload.for_pass)


@functools.lru_cache(4096, typed=True)
def _create(
    input: Shape, weight: Shape, offset: Shape, mask: Shape | None, offset_dtype: str, *attributes: Any, **options: Any
) -> DeformWorkload:
    if len(weight) == len(input) and (not weight[1] or input[1] % weight[1]):
        raise ValueError(f"weight must have input channels that divide the input's {input[1]}, got {weight[1]}")
    groups = max(1, input[1] // weight[1]) if len(weight) == len(input) else 1
    if weight and weight[0] % groups:
        raise ValueError(f"weight must have output channels that its {groups} groups divide, got {weight[0]}")
    stride, padding, dilation = attributes
    plain = DeformWorkload.create(input, weight, stride, padding, dilation, groups, **options)
    return plain.fitted(offset, mask, offset_dtype)


def _run(workload: DeformWorkload, *inputs: torch.Tensor) -> list[torch.Tensor]:
    written = role_layout(workload, "kernel" if workload.direction == BACKWARD_WEIGHT else "data")
    outs = [empty(spec.shape, written, spec.dtype, inputs[0].device) for spec in workload.outputs]
    if workload.batch == 0:
        return [out.zero_() for out in outs]
    views = [in_memory(tensor, role_layout(workload, spec.name)) for tensor, spec in zip(inputs, workload.inputs)]
    launch(workload, views, [in_memory(out, written) for out in outs])
    return outs


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, workload: DeformWorkload, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.workload = workload
        ctx.save_for_backward(*tensors)
        return _run(workload, *tensors)[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        data, kernel, *motion = ctx.saved_tensors
        _, wants_data, wants_kernel, *wants_motion = ctx.needs_input_grad
        kernel_grad, data_grad, motion_grads = None, None, [None] * len(motion)
        if wants_kernel:  # First, while the larger gradients take no memory.
            (kernel_grad,) = _Backward.apply(_turned(ctx.workload, BACKWARD_WEIGHT), grad, data, *motion)
        if wants_data or any(wants_motion):
            workload = _turned(ctx.workload, BACKWARD_DATA, wants_determinism())
            data_grad, *motion_grads = _Backward.apply(workload, grad, data, kernel, *motion)
        return None, data_grad, kernel_grad, *motion_grads


class _Backward(torch.autograd.Function):
    """A node of the graph, so that differentiating a gradient raises instead of giving zeros."""

    @staticmethod
    def forward(ctx: Any, workload: DeformWorkload, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_run(workload, *tensors))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> None:
        raise NotImplementedError("second derivatives of deformable convolution are not supported")


def _deform(
    rank: int,
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    mask: torch.Tensor | None,
    *attributes: Any,
) -> torch.Tensor:
    check_tensors(input=input, offset=offset, weight=weight, bias=bias, mask=mask)
    for name, required in (("offset", offset), ("weight", weight)):
        if required is None:
            raise TypeError(f"{name} must be a tensor, got None")
    if input.ndim != rank + 2:
        raise ValueError(f"input must have {rank + 2} axes, got shape {tuple(input.shape)}")
    motion = [offset] if mask is None else [offset, mask]
    if autocast_dtype(input):  # As in torchvision, any dtypes may meet, and the result has the input's.
        weight, bias = weight.to(input.dtype), None if bias is None else bias.to(input.dtype)
        motion = [tensor if tensor.dtype == input.dtype else tensor.float() for tensor in motion]
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != input.dtype:
            raise TypeError(f"{name} must be {input.dtype}, as input is, got {tensor.dtype}")
    allowed = {input.dtype, torch.promote_types(input.dtype, torch.float32)}
    for name, tensor in zip(("offset", "mask"), motion):
        if tensor.dtype not in allowed:
            raise TypeError(
                f"{name} must be {' or '.join(sorted(map(str, allowed)))}, to go with input, got {tensor.dtype}"
            )
    if motion[0].dtype != motion[-1].dtype:
        motion = [tensor.float() for tensor in motion]
    workload = _create(
        *(None if tensor is None else tuple(tensor.shape) for tensor in (input, weight, offset, mask)),
        dtype_name(motion[0]),
        *hashable(attributes),
        dtype=dtype_name(input),
        layout=layout_of(input),
        kernel_layout=kernel_layout_of(weight),
        tf32=allows_tf32(input),
    )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {tuple(weight.shape[:1])}, got {tuple(bias.shape)}")
    out = _Forward.apply(workload, input, weight, *motion)
    return out if bias is None else out.add_(bias.view(-1, *[1] * rank))


def deform_conv2d(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """As in `torchvision.ops`. The result has the input's memory format."""
    return _deform(2, input, offset, weight, bias, mask, stride, padding, dilation)


def deform_conv3d(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Ints = (1, 1, 1),
    padding: Ints = (0, 0, 0),
    dilation: Ints = (1, 1, 1),
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `deform_conv2d`, with three offsets for each sample: along depth, height and width."""
    return _deform(3, input, offset, weight, bias, mask, stride, padding, dilation)


class DeformConv2d(torch.nn.Module):
    """As in `torchvision.ops`, with the same parameters and the same initial values."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = arguments.integer("in_channels", in_channels, 1)
        self.out_channels = arguments.integer("out_channels", out_channels, 1)
        self.groups = arguments.integer("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide the {in_channels} input and {out_channels} output channels, got {groups}"
            )
        self.kernel_size = arguments.per_axis("kernel_size", kernel_size, 2)
        self.stride = arguments.per_axis("stride", stride, 2)
        self.padding = arguments.per_axis("padding", padding, 2, 0)
        self.dilation = arguments.per_axis("dilation", dilation, 2)
        self.weight = torch.nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.weight[0].numel())
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        shown = ", ".join(
            f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", "padding", "dilation", "groups")
        )
        return f"{self.in_channels}, {self.out_channels}, {shown}, bias={self.bias is not None}"
