"""A layer of a workload file as a PyTorch call, which `bench` makes on PyTorch's operators and on ours."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision

from .. import torch as ours
from ..ops.arguments import channels_first
from ..ops.catalog import LAYERS, operator_of
from ..ops.operator import FORWARD, Axis, Variant
from ..runtime.workload import CHANNELS_FIRST, TensorSpec


class Call(NamedTuple):
    """`ours` and `peer` take the `tensors` by keyword."""

    tensors: dict[str, torch.Tensor]
    ours: Callable[..., torch.Tensor]
    peer: Callable[..., torch.Tensor]


def call_of(layer: Mapping[str, Any], variant: Variant, device: torch.device) -> Call:
    """With random tensors in the variant's dtype and layout."""
    function = getattr(ours, op := layer["op"])
    peer = getattr(torch.nn.functional, op, None) or getattr(torchvision.ops, op, None)
    if peer is None and not LAYERS[op].caller:
        raise ValueError(f"op {op} has no peer in PyTorch or torchvision to time against")
    workload: Any = LAYERS[op].workloads(layer, variant._replace(pass_name=FORWARD))[0].plain
    operator, parameters = operator_of(workload), inspect.signature(function).parameters
    samples = workload.sample_inputs(np.random.default_rng(0))
    tensors = {}
    for place, (spec, values) in enumerate(zip(workload.inputs, samples)):
        operand = operator.operands[spec.name]
        tensor = _tensor(spec, values, operand.layout(workload), device)
        if place == 0:
            tensor.normal_()  # A large sample repeats itself.
        elif operand.first_axis is Axis.WEIGHTS and operand.differentiable:
            tensor.normal_(0, math.prod(tensor.shape[1:]) ** -0.5)
        tensors[operand.keyword or "input"] = tensor
    if caller := LAYERS[op].caller:
        return Call(tensors, caller(ours, layer), caller(torch.nn.functional, layer))
    assert peer is not None
    options = {field: value for field, value in layer.items() if field in parameters and field not in tensors}
    options = {field: value for field, value in options.items() if parameters[field].annotation != torch.Tensor | None}
    if layer.get("bias"):
        channels = channels_first(workload.layout, workload.outputs[0].shape)[1]
        tensors["bias"] = torch.randn(channels, dtype=getattr(torch, variant.dtype), device=device)
    return Call(tensors, partial(function, **options), partial(peer, **options))


def _tensor(spec: TensorSpec, values: np.ndarray, layout: str, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values.view(np.uint8)).view(getattr(torch, spec.dtype)).to(device)
    return tensor if layout == CHANNELS_FIRST else tensor.movedim(-1, 1)
