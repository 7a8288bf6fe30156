"""`pad`. Reflection and replication are rerouted below autograd, and circular padding, which is many copies, above."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.border_pad import OPERATOR, PadWorkload
from ...ops.border_pad.geometry import CIRCULAR, MODES, REFLECT, REPLICATE
from ...ops.border_pad.workload import sides_of
from ...ops.operator import BACKWARD, FORWARD, RESULT
from ...runtime.workload import CHANNELS_FIRST
from .. import autograd, tape
from ..batches import with_batch
from ..call import Call, Site, Slot
from ..library import register, traceable
from ..reroute.composite import override_composites
from ..reroute.overrides import Overrides, stock
from ..tensors import Shape, autocast_dtype, check_tensors, constant, dtype_name, layout_of

_STOCK_NAMES = {REFLECT: "aten::reflection_pad", REPLICATE: "aten::replication_pad"}
_CIRCULAR = "aten::_pad_circular"


@register
@dataclasses.dataclass(frozen=True, eq=False)
class BorderPad(Call):
    operator = OPERATOR
    pad: Any
    mode: str

    def workload(self, site: Site) -> PadWorkload:
        (_, dtype, layout), shape = self.slot("data"), site.shape("data")
        if 2 * (len(shape) - 2) != len(self.pad):
            raise ValueError(f"input must have a batch, channels and the padded axes, got shape {shape}")
        return PadWorkload.create(shape, self.pad, self.mode, dtype=dtype, direction=site.pass_name, layout=layout)

    def result_shape(self, site: Site) -> Shape:
        batch, channels, *size = site.first.shape
        return batch, channels, *(length + sum(sides) for length, sides in zip(size, sides_of(self.pad, len(size))))

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        (image,), shape, device = tensors, site.shape("data"), site.first.device.type
        name = _CIRCULAR if self.mode == CIRCULAR else f"{_STOCK_NAMES[self.mode]}{len(shape) - 2}d"
        if site.pass_name == FORWARD:
            return [stock(name, device)(image, self.pad)]
        if self.mode == CIRCULAR:
            return [autograd.transposed(lambda data: stock(name, device)(data, self.pad), shape, image)]
        return [stock(f"{name}_backward", device)(image, image.new_empty(shape), self.pad)]


@functools.lru_cache(4096)
def _call(dtype: torch.dtype, layout: str, rerouted: bool, pad: tuple[int, ...], mode: str) -> BorderPad:
    slots = Slot("data", dtype_name(dtype), layout), Slot(RESULT, dtype_name(dtype), layout)
    return BorderPad(slots, None, rerouted, pad, mode)


@traceable
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """As in `torch.nn.functional`. The result has the input's memory format. Constant padding is PyTorch's own."""
    if (mode := arguments.one_of("mode", mode, ("constant", *MODES))) == "constant":
        return torch.nn.functional.pad(input, pad, mode, value)
    check_tensors(input=input)
    if value:
        raise ValueError(f"value applies only to mode 'constant', got {value} in mode {mode!r}")
    sides_of(numbers := constant(pad), 3)
    rank = len(numbers) // 2
    if input.is_cpu and autocast_dtype(input) and (mode == REPLICATE or (mode == REFLECT and rank < 3)):
        input = input.float()

    def padded(x: Tensor) -> Tensor:
        return autograd.run(_call(x.dtype, layout_of(x), False, numbers, mode).passes[FORWARD], [x])[0]

    return with_batch(input, rank, padded)


def install(overrides: Overrides) -> None:
    for mode in _STOCK_NAMES:
        for rank in (1, 2, 3):
            _override_kernels(overrides, f"{_STOCK_NAMES[mode]}{rank}d", mode, rank)
    override_composites(overrides, OPERATOR, {_CIRCULAR: functools.partial(_rerouted, CIRCULAR)})


def _rerouted(mode: str, input: Tensor, pad: Sequence[int]) -> BorderPad:
    """On CUDA, stock's results are contiguous whatever the input."""
    return _call(input.dtype, CHANNELS_FIRST, True, constant(pad), mode)


def _override_kernels(overrides: Overrides, name: str, mode: str, rank: int) -> None:
    def forward(input: Tensor, pad: Sequence[int]) -> Tensor:
        one = _rerouted(mode, input, pad).passes[FORWARD]
        if len(pad) == 2 * rank and (kernel := one.kernel([input], ())):
            return tape.launch(kernel, [input])[0]
        return tape.call_stock(stock(name, overrides.device), input, pad)

    def backward(grad: Tensor, input: Tensor, pad: Sequence[int]) -> Tensor:
        one = _rerouted(mode, input, pad).passes[BACKWARD]
        if len(pad) == 2 * rank and (kernel := one.kernel([grad], [input.shape])):
            return tape.launch(kernel, [grad])[0]
        return tape.call_stock(stock(f"{name}_backward", overrides.device), grad, input, pad)

    overrides.kernel(name, forward)
    overrides.kernel(f"{name}_backward", backward)
