"""A layer of a workload file as a PyTorch call, which `bench` makes on PyTorch's operators and on ours."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision

from .. import torch as ours
from ..ops.deform_conv import DeformWorkload
from .kinds import CONV_DEFAULTS, INTERPOLATE_DEFAULTS, ROI_OPTIONS, roi_workload

Random = Callable[..., torch.Tensor]  # (shape, scale=1) in the row's dtype and layout.


class Call(NamedTuple):
    """`ours` and `peer` take the differentiable `inputs`: the image first, and a convolution's weight last."""

    inputs: list[torch.Tensor]
    ours: Callable[..., torch.Tensor]
    peer: Callable[..., torch.Tensor]
    peer_widens: bool  # Autocast would run the peer in float32, so that route is timed too.


def _both(layer: Mapping[str, Any], peers: Any, fields: Iterable[str], **constants: torch.Tensor) -> tuple[Any, Any]:
    options = {field: layer[field] for field in fields if field in layer}

    def peer(*tensors: torch.Tensor) -> torch.Tensor:
        # It also runs in float32, and the tensors that get no gradient must follow.
        widened = {name: value.to(tensors[0].dtype) for name, value in constants.items()}
        return getattr(peers, layer["op"])(*tensors, **options, **widened)

    return partial(getattr(ours, layer["op"]), **options, **constants), peer


def _conv(layer: Mapping[str, Any], random: Random) -> Call:
    weight = layer["weight"]
    inputs = [random(layer["input"]), random(weight, math.prod(weight[1:]) ** -0.5)]
    channels = weight[1] * layer["groups"] if "output_padding" in layer else weight[0]
    bias = {"bias": random([1, channels, 1]).flatten()} if layer["bias"] else {}
    return Call(inputs, *_both(layer, torch.nn.functional, [*CONV_DEFAULTS, "output_padding"], **bias), False)


def _deform(layer: Mapping[str, Any], random: Random) -> Call:
    if layer["op"] != "deform_conv2d":
        raise ValueError(f"op {layer['op']} has no peer in torchvision to time against")
    shape, weight = layer["input"], layer["weight"]
    options = {field: layer[field] for field in ("stride", "padding", "dilation")}
    size = DeformWorkload.create(shape, weight, **options, groups=layer["groups"], dtype="float32").out_size
    samples = layer["offset_groups"] * math.prod(weight[2:])
    offset = (random([shape[0], 2 * samples, *size], 2.0) * 64).floor() / 64 + 1 / 128  # Off the gradient's jumps.
    masks = [random([shape[0], samples, *size]).sigmoid()] if layer["mask"] else []
    inputs = [random(shape), offset, random(weight, math.prod(weight[1:]) ** -0.5), *masks]

    def calling(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda data, moves, kernel, mask=None: function(data, moves, kernel, mask=mask, **options)

    return Call(inputs, calling(ours.deform_conv2d), calling(torchvision.ops.deform_conv2d), True)


def _interpolate(layer: Mapping[str, Any], random: Random) -> Call:
    return Call([random(layer["input"])], *_both(layer, torch.nn.functional, INTERPOLATE_DEFAULTS), True)


def _roi_align(layer: Mapping[str, Any], random: Random) -> Call:
    image = random(layer["input"])
    rois = torch.from_numpy(roi_workload(layer, dtype="float32").sample_boxes(np.random.default_rng(0))).to(image)
    mine, theirs = _both(layer, torchvision.ops, ROI_OPTIONS)
    return Call([image], lambda x: mine(x, rois), lambda x: theirs(x, rois.to(x.dtype)), True)


CALLS: dict[str, Callable[[Mapping[str, Any], Random], Call]] = {
    **{f"conv{form}{rank}d": _conv for form in ("", "_transpose") for rank in (1, 2, 3)},
    **{f"deform_conv{rank}d": _deform for rank in (2, 3)},
    "interpolate": _interpolate,
    "roi_align": _roi_align,
}
