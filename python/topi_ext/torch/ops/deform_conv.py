"""Deformable convolution, with torchvision's signatures."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.deform_conv import OPERATOR, DeformWorkload
from ...ops.filter_layers import kernel_layout
from ...ops.operator import BACKWARD_DATA, FORWARD, RESULT
from ...runtime.workload import CHANNELS_FIRST
from .. import autograd, private, tape
from ..call import Call, Site, Slot
from ..library import register, traceable
from ..reroute import vision
from ..reroute.overrides import Overrides
from ..routes import SERVED_DEVICES
from ..tensors import (
    Ints,
    Shape,
    autocast_dtype,
    check_dtypes,
    check_tensors,
    constant,
    dtype_name,
    layout_of,
)
from . import sampling_formulas as formulas

_FORWARD, _BACKWARD = "torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward"


@register
@dataclasses.dataclass(frozen=True, eq=False)
class DeformableConvolution(Call):
    operator = OPERATOR
    stride: Any
    padding: Any
    dilation: Any
    stated_groups: tuple[int, ...]  # Of the weights and of the offsets, where the call states them. Shapes imply both.
    only: str | None = None  # As the workload has it.

    def gives(self, pass_name: str) -> Sequence[str]:
        if pass_name != BACKWARD_DATA or self.only is None:
            return super().gives(pass_name)
        return ("data",) if self.only == "data" else ("offset", "mask")

    def wanting(self, operands: Collection[str]) -> Self:
        of_data, of_offsets = "data" in operands, "offset" in operands or "mask" in operands
        return self if of_data == of_offsets else _giving_only(self, "data" if of_data else "offset")

    def workload(self, site: Site) -> DeformWorkload:
        (_, dtype, layout), input, weight = self.slot("data"), site.shape("data"), site.shape("kernel")
        if len(weight) == len(input) and (not weight[1] or input[1] % weight[1]):
            raise ValueError(f"weight must have input channels that divide the input's {input[1]}, got {weight[1]}")
        groups = max(1, input[1] // weight[1]) if len(weight) == len(input) else 1
        if weight and weight[0] % groups:
            raise ValueError(f"weight must have output channels that its {groups} groups divide, got {weight[0]}")
        plain = DeformWorkload.create(
            *(input, weight, self.stride, self.padding, self.dilation, groups),
            dtype=dtype,
            layout=layout,
            kernel_layout=kernel_layout(weight, self.slot("kernel").layout),
            tf32=site.first.is_cuda and site.flags.matmul_precision == "tf32",  # Torchvision's is a matrix product.
        )
        mask = site.shape("mask") if "mask" in site.shapes else None
        workload = plain.fitted(site.shape("offset"), mask, self.slot("offset").dtype)
        if self.stated_groups not in ((), (groups, workload.offset_groups)):
            raise ValueError("groups that do not fit the tensors")
        if site.pass_name != FORWARD or site.first.device.type not in SERVED_DEVICES:
            return workload.for_pass(site.pass_name, site.flags.deterministic, self.only)
        epilogue = ("bias",) * (site.adds_bias and self.bias == dtype)
        return dataclasses.replace(workload, epilogue=epilogue, mixed_layouts=layout != self.slot(RESULT).layout)

    def result_shape(self, site: Site) -> Shape:
        return site.first.shape[0], site.shape("kernel")[0], *site.shape("offset")[2:]

    def differentiable_pass(self, site: Site, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        grad, w = tensors[RESULT], self.workload(site)
        known = {"kernel": grad.new_zeros(site.shape("kernel")), **tensors}  # Its own gradient does not depend on it.
        names = [slot.operand for slot in self.slots if slot.operand != RESULT]
        geometry = [(stride, before, gap) for stride, (before, _), gap in zip(w.stride, w.padding, w.dilation)]
        formula = functools.partial(formulas.filtered_at_offsets, geometry)
        return dict(zip(names, formulas.gradients(formula, grad, *(known[name] for name in names))))

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        known = dict(zip(OPERATOR.passes[site.pass_name].reads, tensors))
        zeros, shape, masked = known["data"].new_zeros, site.shape("kernel"), "mask" in known
        kernel = known["kernel"] if "kernel" in known else zeros(shape)
        operands = known["data"], kernel, known["offset"], known["mask"] if masked else zeros(len(tensors[0]), 1)
        stock_arguments = *operands, zeros(shape[0]), *self.stride, *self.padding, *self.dilation, *self.stated_groups
        if site.pass_name == FORWARD:
            return [vision.run_stock(_FORWARD, *stock_arguments, masked)]
        of_data, of_kernel, *of_others = vision.run_stock(_BACKWARD, known[RESULT], *stock_arguments, masked)
        found = {"data": of_data, "kernel": of_kernel, **dict(zip(("offset", "mask"), of_others[: 1 + masked]))}
        return [found[operand] for operand in self.gives(site.pass_name) if operand in found]


@functools.lru_cache(4096)
def _giving_only(call: DeformableConvolution, only: str) -> Any:
    return dataclasses.replace(call, only=only)


@functools.lru_cache(4096, typed=True)
def _call(dtypes: tuple[Any, ...], masked: bool, layouts: tuple[str, str], *geometry: Any) -> DeformableConvolution:
    """`dtypes` are the input's, the offsets' and any bias's. `layouts` are the images' and the weights'."""
    (dtype, offset_dtype, bias), (layout, weight_layout), rerouted = (
        map(dtype_name, dtypes),
        layouts,
        bool(geometry[-1]),
    )
    slots = [Slot("data", dtype, layout), Slot("kernel", dtype, weight_layout)]
    slots += [Slot(name, offset_dtype, layout) for name in ("offset", "mask")[: 1 + masked]]
    # Torchvision's result is contiguous, and a model may `view` it.
    result = Slot(RESULT, dtype, CHANNELS_FIRST if rerouted else layout)
    return DeformableConvolution((*slots, result), bias, rerouted, *geometry)


def _deform(
    rank: int, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, *geometry: Any
) -> Tensor:
    check_tensors(input=input, offset=offset, weight=weight, bias=bias, mask=mask)
    for name, required in (("offset", offset), ("weight", weight)):
        if required is None:
            raise TypeError(f"{name} must be a tensor, got None")
    if input.ndim != rank + 2:
        raise ValueError(f"input must have {rank + 2} axes, got shape {tuple(input.shape)}")
    moves = [offset] if mask is None else [offset, mask]
    if autocast_dtype(input):  # As in torchvision, any dtypes may meet, and the result has the input's.
        weight, bias = weight.to(input.dtype), None if bias is None else bias.to(input.dtype)
        moves = [tensor if tensor.dtype == input.dtype else tensor.float() for tensor in moves]
    check_dtypes(input, weight=weight, bias=bias)
    allowed = {input.dtype, torch.promote_types(input.dtype, torch.float32)}
    for name, tensor in zip(("offset", "mask"), moves):
        if tensor.dtype not in allowed:
            names = " or ".join(sorted(map(str, allowed)))
            raise TypeError(f"{name} must be {names}, to go with input, got {tensor.dtype}")
    if moves[0].dtype != moves[-1].dtype:
        moves = [tensor.float() for tensor in moves]
    dtypes, layouts = (input.dtype, moves[0].dtype, input.dtype), (layout_of(input), layout_of(weight))
    call = _call(dtypes, mask is not None, layouts, *constant(geometry), ())
    return autograd.run(call.passes[FORWARD], [input, weight, *moves, *([] if bias is None else [bias])])[0]


@traceable
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """As in `torchvision.ops`. The result has the input's memory format."""
    return _deform(2, input, offset, weight, bias, mask, stride, padding, dilation)


@traceable
def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1, 1, 1),
    padding: Ints = (0, 0, 0),
    dilation: Ints = (1, 1, 1),
    mask: Tensor | None = None,
) -> Tensor:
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

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        shown = ", ".join(
            f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", "padding", "dilation", "groups")
        )
        return f"{self.in_channels}, {self.out_channels}, {shown}, bias={self.bias is not None}"


def install(overrides: Overrides) -> None:
    if importlib.util.find_spec("torchvision"):
        importlib.import_module("torchvision")  # Defines the operators.
        vision.override(overrides, _FORWARD, OPERATOR, _rerouted, _autocast)


def _layout(input: Tensor, *others: Tensor) -> str:
    return layout_of(input) if all(one.ndim == 4 for one in (input, *others)) else CHANNELS_FIRST


def _rerouted(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *numbers: Any) -> Any:
    """Gradients have the input's memory format."""
    layout, (*geometry, masked) = _layout(input, weight, offset), constant(numbers)
    pairs = (tuple(geometry[at : at + 2]) for at in range(0, 8, 2))
    call = _call((input.dtype, offset.dtype, bias.dtype), masked, (layout, layout), *pairs)
    # Offsets are often a slice. Copied here, they serve every pass.
    offset = tape.laid_out(offset, layout) if private.is_plain([offset]) else offset
    return call, [input, weight, offset, *[mask] * masked, bias]


def _autocast(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *others: Any) -> tuple:
    """The result has the input's dtype, so that is the one to compute in."""
    if offset.dtype != input.dtype or mask.dtype != input.dtype:
        offset, mask = vision.widened(offset), vision.widened(mask)
    weight, bias = tape.converted(weight, input.dtype, _layout(input, weight)), tape.converted(bias, input.dtype)
    return input, weight, offset, mask, bias, *others
