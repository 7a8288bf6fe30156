"""Convolution. Each pass's gradients are two other passes, so derivatives of any order work."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..ops.conv.workload import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, ConvWorkload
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
# The three tensors of a convolution: which two a pass reads, and which one it writes.
_READS = {FORWARD: ("data", "kernel"), BACKWARD_DATA: ("grad", "kernel"), BACKWARD_WEIGHT: ("grad", "data")}
_WRITES = {FORWARD: "grad", BACKWARD_DATA: "data", BACKWARD_WEIGHT: "kernel"}
_WRITER = {role: direction for direction, role in _WRITES.items()}

_turned = functools.lru_cache(4096)(ConvWorkload.for_pass)
_create = functools.lru_cache(4096, typed=True)(ConvWorkload.create)
_create_transposed = functools.lru_cache(4096, typed=True)(ConvWorkload.create_transposed)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, workload: ConvWorkload, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        _, wants_first, wants_second = ctx.needs_input_grad
        ctx.save_for_backward(first if wants_second else None, second if wants_first else None)
        ctx.workload = workload
        (spec,), layout = workload.outputs, role_layout(workload, _WRITES[workload.direction])
        out = empty(spec.shape, layout, spec.dtype, first.device)
        if workload.batch == 0:
            return out.zero_()
        inputs = [
            in_memory(t, role_layout(workload, role)) for t, role in zip((first, second), _READS[workload.direction])
        ]
        launch(workload, inputs, [in_memory(out, layout)])
        return out

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        reads = _READS[ctx.workload.direction]
        tensors = {**dict(zip(reads, ctx.saved_tensors)), _WRITES[ctx.workload.direction]: incoming}

        def gradient(direction: str) -> torch.Tensor:
            return _Pass.apply(_turned(ctx.workload, direction), *(tensors[role] for role in _READS[direction]))

        return None, *(
            gradient(_WRITER[role]) if wanted else None for role, wanted in zip(reads, ctx.needs_input_grad[1:])
        )


def _convolve(
    create: Any, rank: int, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *attributes: Any
) -> torch.Tensor:
    check_tensors(input=input, weight=weight, bias=bias)
    if weight is None:
        raise TypeError("weight must be a tensor, got None")
    if input.ndim == rank + 1:
        return _convolve(create, rank, input.unsqueeze(0), weight, bias, *attributes).squeeze(0)
    if input.ndim != rank + 2:
        raise ValueError(f"input must have {rank + 2} axes, or {rank + 1} unbatched, got shape {tuple(input.shape)}")
    if low := autocast_dtype(input):
        input, weight, bias = input.to(low), weight.to(low), None if bias is None else bias.to(low)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != input.dtype:
            raise TypeError(f"{name} must be {input.dtype}, as input is, got {tensor.dtype}")
    workload = create(
        tuple(input.shape),
        tuple(weight.shape),
        *hashable(attributes),
        dtype=dtype_name(input),
        layout=layout_of(input),
        kernel_layout=kernel_layout_of(weight),
        tf32=allows_tf32(input),
        deterministic=input.is_cuda and wants_determinism(),
    )
    if isinstance(attributes[1], str) and attributes[1].lower() == "same" and max(workload.stride) > 1:
        raise ValueError(f"padding 'same' needs a stride of 1, got {workload.stride}")
    channels = workload.groups * (workload.out_channels if workload.direction == FORWARD else workload.in_channels)
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape {(channels,)}, got {tuple(bias.shape)}")
    out = _Pass.apply(workload, input, weight)
    return out if bias is None else out.add_(bias.view(-1, *[1] * rank))


def _for_rank(rank: int) -> Any:
    def conv(
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> torch.Tensor:
        """As in `torch.nn.functional`. The result has the input's memory format."""
        return _convolve(_create, rank, input, weight, bias, stride, padding, dilation, groups)

    def conv_transpose(
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> torch.Tensor:
        """As in `torch.nn.functional`. The result has the input's memory format."""
        return _convolve(
            _create_transposed, rank, input, weight, bias, stride, padding, output_padding, dilation, groups
        )

    for function in (conv, conv_transpose):
        function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
    return conv, conv_transpose


conv1d, conv_transpose1d = _for_rank(1)
conv2d, conv_transpose2d = _for_rank(2)
conv3d, conv_transpose3d = _for_rank(3)
