"""Batch, instance, group and layer norm, with the signatures of `torch.nn.functional` and an epilogue."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.normalisation import OPERATOR, NormWorkload
from ...ops.normalisation.workload import BATCH, GROUP, INSTANCE, LAYER
from ...ops.operator import FORWARD, RESULT
from ...runtime.workload import CHANNELS_FIRST, LAYOUTS, accumulator
from .. import autograd, private, tape
from ..call import Call, Pass, Site, Slot
from ..library import register, traceable
from ..reroute.overrides import Overrides
from ..tensors import Shape, autocast_dtype, check_tensors, constant, dtype_name, layout_of, lies_in
from . import normalisation_formulas as formulas

aten = torch.ops.aten
# A kernel has its momentum built in. Any other, such as one that changes at each step, is applied after the kernel.
_USUAL_MOMENTA = {0.1, 0.05, 0.03, 0.01, 0.001, 0.0003}
_OPTIONAL = "weight", "bias", "running_mean", "running_var", "residual"


@register
@dataclasses.dataclass(frozen=True, eq=False)
class Normalisation(Call):
    """Layer norm takes its input as rows or as an image, and normalises axis 1."""

    operator = OPERATOR
    stock_is_taped = True
    kind: str
    groups: Any
    training: Any
    momentum: Any
    eps: Any
    activation: Any

    @functools.cached_property
    def dtypes(self) -> dict[str, str]:
        return {slot.operand: slot.dtype for slot in self.slots}

    def workload(self, site: Site) -> NormWorkload:
        dtypes = self.dtypes
        return NormWorkload.create(
            *(self.kind, site.shape("data"), dtypes["data"], self.slot("data").layout),
            **{name: getattr(self, name) for name in ("groups", "training", "momentum", "eps", "activation")},
            weight_dtype=dtypes.get("weight"),
            bias_dtype=dtypes.get("bias"),
            running_dtype=dtypes.get("running_mean", None if site.pass_name == FORWARD else dtypes["data"]),
            residual="residual" in dtypes,
            out_dtype=dtypes[RESULT],
            out_layout=self.slot(RESULT).layout,
        ).for_pass(site.pass_name)

    def result_shapes(self, site: Site) -> Sequence[Shape]:
        batch, channels, *size = shape = site.shape("data")
        own = {LAYER: (batch, *size), GROUP: (batch, self.groups), INSTANCE: (batch, channels)}
        statistics = own.get(self.kind, (channels,)) if self.training else (channels,)
        return [shape, statistics, statistics, (channels,), (channels,)]

    def reads(self, pass_name: str) -> Sequence[str]:
        unread = () if pass_name == FORWARD or self.activation else ("bias", "residual")
        return [name for name in super().reads(pass_name) if name not in unread]

    @property
    def updated(self) -> Sequence[str]:
        is_in_place = self.training and "running_mean" in self.dtypes and "new_mean" not in self.dtypes
        return ("running_mean", "running_var") if is_in_place else ()

    def reading(self, grad: Tensor) -> Self:
        """Kernels read the gradient in either layout, unless the residual's has to match it."""
        is_settled = "residual" in self.dtypes or lies_in(grad, self.slot(RESULT).layout)
        return self._other if not is_settled and lies_in(grad, self._other.slot(RESULT).layout) else self

    @functools.cached_property
    def _other(self) -> Self:
        """With the result in the other layout."""
        (layout,) = set(LAYOUTS) - {self.slot(RESULT).layout}
        slots = (slot._replace(layout=layout) if slot.operand == RESULT else slot for slot in self.slots)
        return dataclasses.replace(self, slots=tuple(slots))

    def differentiable_pass(self, site: Site, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return formulas.gradients(self, tensors)

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        names = (self.slots[place].operand for place in self.passes[site.pass_name].reads)
        return formulas.by_stock_kernels(self, dict(zip(names, tensors)))


@functools.lru_cache(4096, typed=True)
def _call(dtypes: tuple[Any, ...], layouts: tuple[str, str], in_place: bool, *attributes: Any) -> Normalisation:
    """`dtypes` are the input's, the result's, and those of `_OPTIONAL` or None."""
    known = {name: dtype_name(dtype) for name, dtype in zip(("data", RESULT, *_OPTIONAL), dtypes) if dtype}
    known |= dict.fromkeys(("mean", "rstd"), accumulator(known["data"]))
    if not in_place:
        known |= dict.fromkeys(("new_mean", "new_var"), known["running_mean"])
    layout = {"data": layouts[0], RESULT: layouts[1], "residual": layouts[1]}
    slots = tuple(Slot(name, dtype, layout.get(name, CHANNELS_FIRST)) for name, dtype in known.items())
    return Normalisation(slots, None, *attributes)


@dataclasses.dataclass(slots=True)
class Arguments:
    """What every form of a call comes down to."""

    kind: str
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: Any
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    training: Any = True
    momentum: Any = 0.1
    groups: Any = None
    residual: Tensor | None = None
    activation: Any = None

    def forward(self, layouts: tuple[str, str], out_dtype: torch.dtype, rerouted: bool) -> tuple[Pass, list[Tensor]]:
        """The pass, and its tensors. `update` must follow it. A tracer sees no kernel that writes to its inputs."""
        optional = [self.weight, self.bias, self.running_mean, self.running_var, self.residual]
        tensors = [self.input, *(tensor for tensor in optional if tensor is not None)]
        updates = bool(self.training) and self.running_mean is not None
        in_place = not updates or (self.momentum in _USUAL_MOMENTA and private.is_plain(tensors))
        momentum = 1.0 if not in_place else self.momentum if updates else 0.1
        dtypes = self.input.dtype, out_dtype, *(None if tensor is None else tensor.dtype for tensor in optional)
        attributes = rerouted, self.kind, self.groups, self.training, momentum, self.eps, self.activation
        return _call(dtypes, layouts, in_place, *attributes).passes[FORWARD], tensors

    def update(self, outputs: Sequence[Tensor]) -> None:
        """Moves the running statistics towards the batch's, if the kernel gave those."""
        for running, found in zip((self.running_mean, self.running_var), outputs[3:]):
            tape.call(aten.lerp_.Scalar, running, found, float(self.momentum))


def _normalise(given: Arguments) -> Tensor:
    input = given.input
    if (given.running_mean is None) != (given.running_var is None):
        raise ValueError("running_mean and running_var must be given together")
    # On CUDA, autocast runs these two in float32.
    widens = given.kind in (GROUP, LAYER) and input.is_cuda and autocast_dtype(input)
    out_dtype, layout = torch.float32 if widens else input.dtype, layout_of(input)
    if widens:
        given.weight, given.bias = (None if one is None else one.float() for one in (given.weight, given.bias))
    if given.residual is not None and autocast_dtype(input):
        given.residual = given.residual.to(out_dtype)
    if given.training and given.running_mean is not None:
        given.momentum = arguments.real("momentum", given.momentum)
    if 0 in (input.shape[1:] or input.shape):  # No workload has that shape.
        return formulas.by_stock_functions(given, out_dtype)
    forward, tensors = given.forward((layout, layout), out_dtype, rerouted=False)
    if private.has_tangents():
        forward.signature(tensors, (), forward.site(tensors, ()))
        return formulas.by_stock_functions(given, out_dtype)
    outputs = autograd.run(forward, tensors)
    if len(outputs) > 3 and input.shape[0] != 0:
        with torch.no_grad():
            given.update(outputs)
    return outputs[0]


def _with_running_statistics(kind: str, input: Tensor, *rest: Any) -> Tensor:
    mean, variance, weight, bias, training, momentum, eps, residual, activation = rest
    check_tensors(input=input, running_mean=mean, running_var=variance, weight=weight, bias=bias, residual=residual)
    training, momentum, eps, activation = constant((training, momentum, eps, activation))
    given = Arguments(kind, input, weight, bias, eps, mean, variance, training, momentum, None, residual, activation)
    with arguments.renamed(training="training" if kind == BATCH else "use_input_stats"):
        return _normalise(given)


@traceable
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """As in `torch.nn.functional`. The result has the input's memory format.

    The same kernel then adds `residual`, and applies the `activation`: "relu", "relu6", "leaky_relu", "silu" or
    "hardswish".
    """
    statistics = running_mean, running_var, weight, bias, training, momentum
    return _with_running_statistics(BATCH, input, *statistics, eps, residual, activation)


@traceable
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """As in `torch.nn.functional`, with the memory format and the keywords of `batch_norm`."""
    statistics = running_mean, running_var, weight, bias, use_input_stats, momentum
    return _with_running_statistics(INSTANCE, input, *statistics, eps, residual, activation)


@traceable
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """As in `torch.nn.functional`, with the memory format and the keywords of `batch_norm`."""
    check_tensors(input=input, weight=weight, bias=bias, residual=residual)
    groups, eps, activation = constant((num_groups, eps, activation))
    groups = arguments.integer("num_groups", groups, 1)
    return _normalise(
        Arguments(GROUP, input, weight, bias, eps, groups=groups, residual=residual, activation=activation)
    )


@traceable
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """As in `torch.nn.functional`, with the keywords of `batch_norm`.

    The result is contiguous, unless the input is a contiguous image with its channels moved last. Then it is one too.
    """
    check_tensors(input=input, weight=weight, bias=bias, residual=residual)
    shape = arguments.integers("normalized_shape", constant(normalized_shape), 0)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape must be the last axes of the input's {tuple(input.shape)}, got {shape}")
    for name, tensor, wanted in (("weight", weight, shape), ("bias", bias, shape), ("residual", residual, input.shape)):
        if tensor is not None and tensor.shape != wanted:
            raise ValueError(f"{name} must have shape {tuple(wanted)}, got {tuple(tensor.shape)}")
    to_axis_1, back = layer_views(input, len(shape))
    eps, activation = constant((eps, activation))
    given = Arguments(LAYER, to_axis_1(input), flat(weight), flat(bias), eps, activation=activation)
    given.residual = None if residual is None else to_axis_1(residual)
    return back(_normalise(given))


def flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.ndim == 1 else tape.call(aten.reshape.default, parameter, [-1])


def layer_views(input: Tensor, axes: int) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """From a tensor of the input's shape to one in which its last `axes` are axis 1, and back.

    That is an image if the input is a contiguous one with its channels moved last, and else rows.
    """
    shape, rank = list(input.shape), input.ndim
    if axes > 1 or not 3 <= rank <= 5 or input.is_contiguous() or not input.movedim(-1, 1).is_contiguous():
        rows = [math.prod(shape[:-axes]), math.prod(shape[-axes:])]
        return (
            lambda tensor: tensor if (rank, axes) == (2, 1) else tape.call(aten.reshape.default, tensor, rows),
            lambda tensor: tensor if (rank, axes) == (2, 1) else tape.call(private.unsafe_view, tensor, shape),
        )

    def as_image(tensor: Tensor) -> Tensor:  # In 1-D, PyTorch has no name for channels last.
        image = tape.call(aten.movedim.int, tensor, -1, 1)
        return tape.call(aten.unsqueeze.default, image, 2) if rank == 3 else image

    return as_image, lambda image: tape.call(private.unsafe_view, tape.call(aten.movedim.int, image, 1, -1), shape)


def install(overrides: Overrides) -> None:
    from ..reroute import normalisation  # It imports this module.

    normalisation.install(overrides)
