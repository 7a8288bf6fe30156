"""A layer of a workload file as a PyTorch call, which `bench` makes on PyTorch's operators and on ours."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .. import torch as ours
from .kinds import INTERPOLATE_DEFAULTS

Random = Callable[..., torch.Tensor]  # (shape, scale=1) in the row's dtype and layout.


class Call(NamedTuple):
    """`ours` and `peer` take the differentiable `inputs`: the image first, and a convolution's weight last."""

    inputs: list[torch.Tensor]
    ours: Callable[..., torch.Tensor]
    peer: Callable[..., torch.Tensor]
    peer_widens: bool  # Autocast would run the peer in float32, so that route is timed too.


def _both(layer: Mapping[str, Any], peers: Any, fields: Any) -> tuple[Any, Any]:
    options = {field: layer[field] for field in fields}
    mine, theirs = getattr(ours, layer["op"]), getattr(peers, layer["op"])
    return (lambda *tensors: mine(*tensors, **options)), (lambda *tensors: theirs(*tensors, **options))


def _conv(layer: Mapping[str, Any], random: Random) -> Call:
    inputs = [random(layer["input"]), random(layer["weight"], math.prod(layer["weight"][1:]) ** -0.5)]
    return Call(inputs, *_both(layer, torch.nn.functional, ("stride", "padding", "dilation", "groups")), False)


def _interpolate(layer: Mapping[str, Any], random: Random) -> Call:
    return Call([random(layer["input"])], *_both(layer, torch.nn.functional, INTERPOLATE_DEFAULTS), True)


CALLS: dict[str, Callable[[Mapping[str, Any], Random], Call]] = {
    "conv1d": _conv,
    "conv2d": _conv,
    "conv3d": _conv,
    "interpolate": _interpolate,
}
