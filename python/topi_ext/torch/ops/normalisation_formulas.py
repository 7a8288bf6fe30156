"""Normalisation by PyTorch's own operators: while our kernel is being built, and for derivatives that it lacks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.normalisation.workload import BATCH, GROUP, INSTANCE, LAYER
from ...ops.operator import RESULT
from ...runtime.workload import CHANNELS_FIRST
from .. import private, tape

aten = torch.ops.aten


def by_stock_functions(given: Any, out_dtype: torch.dtype) -> Tensor:
    """The result for some `Arguments`, with all of PyTorch's derivatives."""
    wide = torch.promote_types(given.input.dtype, torch.float32)
    x, tensors = given.input.to(wide), (given.weight, given.bias, given.running_mean, given.running_var)
    weight, bias, *running = (None if one is None else one.to(wide) for one in tensors)
    if given.kind == LAYER:
        out = F.layer_norm(x.movedim(1, -1), x.shape[1:2], weight, bias, given.eps).movedim(-1, 1)
    elif given.kind == GROUP:
        out = F.group_norm(x.contiguous(), given.groups, weight, bias, given.eps)
    else:
        function: Any = F.batch_norm if given.kind == BATCH else F.instance_norm
        out = function(x, *running, weight, bias, given.training, given.momentum, given.eps)
        for own, widened in zip(tensors[2:], running):
            if own is not widened and given.training:
                own.copy_(widened)
    out = out if given.residual is None else out + given.residual
    return (getattr(F, given.activation.strip().lower())(out) if given.activation else out).to(out_dtype)


def gradients(call: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of every operand, in a form that autograd can differentiate. So the statistics are found anew."""
    data, wide = tensors["data"], tensors["mean"].dtype
    batch, channels, *size = data.shape
    groups = {GROUP: call.groups, LAYER: 1}.get(call.kind, channels)
    shape, axes = (
        (batch, groups, channels // groups, math.prod(size)),
        {BATCH: (0, 3), LAYER: (2,)}.get(call.kind, (2, 3)),
    )

    def read(name: str, missing: float = 0.0) -> Any:
        if (tensor := tensors.get(name)) is None:
            return missing
        return tensor.to(wide).reshape(shape if tensor.ndim > 1 else (*shape[1:3], 1))

    x, grad, weight = read("data"), read(RESULT), read("weight", 1.0)
    mean = x.mean(axes, keepdim=True) if call.training else read("mean")
    rstd = ((x - mean).square().mean(axes, keepdim=True) + call.eps).rsqrt() if call.training else read("rstd")
    standardised = (x - mean) * rstd
    if call.activation:
        grad = grad * _slope(call.activation.strip().lower(), standardised * weight + read("bias") + read("residual"))
    inner = grad * weight
    if call.training:
        inner = inner - inner.mean(axes, keepdim=True) - standardised * (inner * standardised).mean(axes, keepdim=True)
    found = {"data": (inner * rstd).reshape(data.shape), "residual": grad.reshape(data.shape)}
    found |= {"weight": (grad * standardised).sum((0, 3)).reshape(-1), "bias": grad.sum((0, 3)).reshape(-1)}
    return {name: value.to(getattr(torch, call.dtypes[name])) for name, value in found.items() if name in call.dtypes}


def _slope(activation: str, x: Tensor) -> Tensor:
    if activation == "silu":
        return x.sigmoid() * (1 + x * (1 - x.sigmoid()))
    if activation == "hardswish":
        return (x / 3 + 0.5).where(x < 3, 1).where(x > -3, 0)
    if activation == "relu6":
        return ((x > 0) & (x < 6)).to(x.dtype)
    return getattr(F, activation)(x.new_full((), -1)).abs().where(x <= 0, 1)


def by_stock_kernels(call: Any, tensors: Mapping[str, Tensor]) -> Sequence[Tensor]:
    """A pass of a rerouted group, instance or layer norm, on the tape. Instance norm is a group for each channel."""
    data, wide, dtypes = tensors["data"], call.dtypes["mean"], call.dtypes
    own = {dtypes[name] for name in ("data", RESULT, "weight", "bias") if name in dtypes}
    dtype = getattr(torch, own.pop() if len(own) == 1 and call.kind != INSTANCE else wide)
    is_image = call.kind == LAYER and data.ndim > 2

    def read(name: str, dtype: torch.dtype = dtype) -> Any:
        if (tensor := tensors.get(name)) is None:
            return None
        if is_image and name in ("data", RESULT):
            tensor = tape.call(aten.movedim.int, tensor, 1, -1)
        return tape.laid_out(tape.converted(tensor, dtype), CHANNELS_FIRST)

    batch, channels, *size = data.shape
    x, weight, bias = read("data"), read("weight"), read("bias")
    sizes = batch, channels, math.prod(size), call.groups or channels
    if RESULT not in tensors and call.kind == LAYER:
        first, *others = tape.call(aten.native_layer_norm.default, x, [channels], weight, bias, call.eps)
        others = [tape.call(private.unsafe_view, one, [batch, *size]) for one in others]
    elif RESULT not in tensors:
        first, *others = tape.call(aten.native_group_norm.default, x, weight, bias, *sizes, call.eps)
    else:
        wanted = [True, "weight" in dtypes, "bias" in dtypes]
        kept_as = getattr(torch, wide) if call.kind == LAYER and data.is_cuda else dtype
        grad, statistics = read(RESULT), (read("mean", kept_as), read("rstd", kept_as))
        if call.kind == LAYER:  # Of the bias, it reads only the shape and the dtype.
            bias = tape.call(aten.new_empty.default, x, [channels]) if wanted[2] else None
            found = tape.call(
                aten.native_layer_norm_backward.default, grad, x, [channels], *statistics, weight, bias, wanted
            )
        else:
            weight = tape.call(aten.new_ones.default, x, [channels]) if weight is None else weight
            found = tape.call(aten.native_group_norm_backward.default, grad, x, *statistics, weight, *sizes, wanted)
        first, *others = (one for one, is_wanted in zip(found, wanted) if is_wanted)
    if is_image:
        first = tape.call(aten.movedim.int, first, -1, 1)
    return [first, *others]
