"""Max and average pooling.

Their kernels are rerouted below autograd. A max pooling whose caller wants no indices is also rerouted above it, so
that it keeps one byte for each winner.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.operator import BACKWARD, FORWARD, RESULT
from ...ops.pooling import OPERATOR, PoolWorkload
from ...ops.pooling.geometry import WindowAxis, window_count
from ...ops.pooling.workload import AVERAGE, INDEX_DTYPES, MAX, PIXEL, PLACE, PYTORCH_OPTIONS, smallest_index
from ...runtime.workload import CHANNELS_FIRST
from .. import autograd, private, tape
from ..batches import with_batch
from ..call import Call, Pass, Site, Slot
from ..kernel import Signature
from ..library import register, traceable
from ..reroute.composite import override_composites
from ..reroute.overrides import Overrides, is_compiling, stock
from ..tensors import Ints, Shape, autocast_dtype, check_tensors, constant, dtype_name, empty, layout_in, layout_of

_STOCK_NAMES = {MAX: "aten::max_pool{}d_with_indices", AVERAGE: "aten::avg_pool{}d"}


@dataclasses.dataclass(frozen=True, eq=False)
class _Windows(Call):
    mode: str
    rank: int
    index: str | None
    options: tuple[Any, ...]

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(zip(PYTORCH_OPTIONS[self.mode], self.options))

    def workload(self, site: Site) -> PoolWorkload:
        (_, dtype, layout), shape = self.slot("data"), site.shape("data")
        if len(shape) != self.rank + 2:
            raise ValueError(f"input must have {self.rank + 2} axes, got shape {shape}")
        kinds = dict(dtype=dtype, direction=site.pass_name, layout=layout, index=self.index)
        w = PoolWorkload.from_pytorch(self.mode, shape, **self.keywords, **kinds)
        if (self.mode, self.rank) == (AVERAGE, 3) and any(n < taps for n, taps in zip(w.size, w.kernel)):
            raise ValueError(f"kernel_size {w.kernel} must fit in a 3-D input, got size {w.size}")  # PyTorch's rule.
        return w

    def axes(self, size: Shape) -> list[WindowAxis]:
        """The sizes may be symbolic."""
        given = {"dilation": 1, **self.keywords}
        given["stride"] = given["stride"] or given["kernel_size"]
        lists = (arguments.per_axis(name, given[name], self.rank, 0) for name in PYTORCH_OPTIONS[MAX][:4])
        axes = [WindowAxis(n, 0, taps, step, gap, pad, pad) for n, taps, step, pad, gap in zip(size, *lists)]
        counts = (window_count(a.length, a.reach, a.stride, (a.before, a.after), given["ceil_mode"]) for a in axes)
        return [axis._replace(windows=count) for axis, count in zip(axes, counts)]

    def result_shape(self, site: Site) -> Shape:
        batch, channels, *size = site.first.shape
        return batch, channels, *(axis.windows for axis in self.axes(size))

    def pixels(self, index: Tensor, size: Shape) -> Tensor:
        """The winners as PyTorch numbers them."""
        if self.index == PIXEL:
            return index
        places, numbers, step = index.long(), torch.zeros_like(index, dtype=torch.int64), 1
        for axis, windows in self._from_the_last_axis(index, size):
            numbers += axis.pixel(windows, places % axis.taps).clamp(0, axis.length - 1) * step
            places, step = places // axis.taps, step * axis.length
        return numbers

    def _places(self, numbers: Tensor, size: Shape) -> Tensor:
        places, step = torch.zeros_like(numbers), 1
        for axis, windows in self._from_the_last_axis(numbers, size):
            places += (numbers % axis.length - axis.pixel(windows, 0)) // axis.dilation * step
            numbers, step = numbers // axis.length, step * axis.taps
        return places

    def _from_the_last_axis(self, like: Tensor, size: Shape) -> list[tuple[WindowAxis, Tensor]]:
        """Each axis, and its windows' numbers in a shape that broadcasts."""
        axes = enumerate(reversed(self.axes(size)))
        return [(one, torch.arange(one.windows, device=like.device).view(-1, *[1] * later)) for later, one in axes]

    @property
    def stock_misplaces_gradient(self) -> bool:
        """PyTorch 2.11's CUDA kernel for the gradient of a channels-last 2-D average ignores the padding."""
        is_channels_last = self.slot("data").layout != CHANNELS_FIRST
        return (self.mode, self.rank) == (AVERAGE, 2) and is_channels_last and any(self.keywords["padding"])

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        (image, *indices), shape, options = tensors, site.shape("data"), self.options
        indices = [self.pixels(index, shape[2:]) for index in indices]
        _, dtype, layout = self.slot("data")
        layout = CHANNELS_FIRST if self.stock_misplaces_gradient else layout
        operands = [image] if site.pass_name == FORWARD else [image, empty(shape, layout, dtype, image.device)]
        if self.rank == 1:  # There are no 1-D kernels.
            operands, indices = ([one.unsqueeze(2) for one in some] for some in (operands, indices))
            rows = zip(options, (1, 1, 0, 1 if self.mode == MAX else None, None))
            options = tuple(one if first is None or not one else (first, *one) for one, first in rows)
        name = _STOCK_NAMES[self.mode].format(max(self.rank, 2)) + "_backward" * (site.pass_name == BACKWARD)
        found = stock(name, image.device.type)(*operands, *options, *indices)
        found = [one.squeeze(2) if self.rank == 1 else one for one in _as_list(found)]
        return [found[0], self._places(found[1], shape[2:])] if self.index == PLACE and found[1:] else found


def _as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


class _Selection(Pass):
    """Reads each window's winner. Only further derivatives need that, so it has no kernel of ours."""

    def signature(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], site: Site) -> Signature:
        transpose, operands = self.call.passes[BACKWARD], [*self.allocate(tensors, shapes), tensors[1]]
        return transpose.signature(operands, [tensors[0].shape], site._replace(pass_name=BACKWARD))

    def kernel(self, *arguments: Any, **keywords: Any) -> None:
        return None


@register
@dataclasses.dataclass(frozen=True, eq=False)
class KnownWinners(_Windows):
    """Given its winners, a max pooling is linear. That gives it derivatives of every order and mode."""

    _forward = OPERATOR.passes[FORWARD]._replace(reads=("data", "index"), gives=(RESULT,))
    operator = dataclasses.replace(OPERATOR, name="pooling_by_index", passes={**OPERATOR.passes, FORWARD: _forward})

    @functools.cached_property
    def passes(self) -> dict[str, Pass]:
        return {FORWARD: _Selection(self, FORWARD), BACKWARD: Pass(self, BACKWARD)}

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if site.pass_name == BACKWARD:
            return super().stock(site, tensors)
        image, index = tensors
        return [image.flatten(2).gather(2, self.pixels(index, image.shape[2:]).flatten(2)).view(index.shape)]


@register
@dataclasses.dataclass(frozen=True, eq=False)
class Pooling(_Windows):
    operator = OPERATOR

    @functools.cached_property
    def passes(self) -> dict[str, Pass]:
        fields = (getattr(self, field.name) for field in dataclasses.fields(self))
        backward = KnownWinners(*fields).passes[BACKWARD] if self.index else Pass(self, BACKWARD)
        return {FORWARD: Pass(self, FORWARD), BACKWARD: backward}


@functools.lru_cache(4096, typed=True)
def _call(dtype: torch.dtype, layout: str, rerouted: bool, mode: str, rank: int, index: Any, *options: Any) -> Pooling:
    slots = [Slot(operand, dtype_name(dtype), layout) for operand in ("data", RESULT)]
    slots += [Slot("index", INDEX_DTYPES[index], layout)] if index else []
    return Pooling(tuple(slots), None, rerouted, mode, rank, index, options)


def _direct(input: Tensor, mode: str, rank: int, index: str | None, *options: Any) -> Sequence[Tensor]:
    if rank == 3 and input.is_cpu and autocast_dtype(input):
        input = input.float()
    call = _call(input.dtype, layout_of(input), False, mode, rank, index, *constant(options))
    if not (index and private.has_tangents()):
        return autograd.run(call.passes[FORWARD], [input])
    _, winners = autograd.run(call.passes[FORWARD], [input.detach()])
    return *autograd.run(call.passes[BACKWARD].call.passes[FORWARD], [input, winners]), winners


def _index_for(input: Tensor, kernel_size: Any, rank: int) -> str | None:
    """None if no derivative can be asked for. Under a transform or a tracer, that is not known."""
    is_known = is_compiling() or private.is_plain([input])
    is_constant = not (input.requires_grad and torch.is_grad_enabled()) and not private.has_tangents()
    if is_known and is_constant and not private.transforms_are_active():
        return None
    return _smallest_index(constant(kernel_size), rank)


@functools.lru_cache(256)
def _smallest_index(kernel_size: Any, rank: int) -> str:
    return smallest_index(arguments.per_axis("kernel_size", kernel_size, rank))


def _for_rank(rank: int) -> Any:
    def max_pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """As in `torch.nn.functional`. The results have the input's memory format."""
        check_tensors(input=input)
        index = PIXEL if arguments.flag("return_indices", return_indices) else _index_for(input, kernel_size, rank)
        options = kernel_size, stride, padding, dilation, ceil_mode
        found = with_batch(input, rank, lambda x: tuple(_direct(x, MAX, rank, index, *options)))
        return found if return_indices else found[0]

    def avg_pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """As in `torch.nn.functional`. The result has the input's memory format."""
        check_tensors(input=input)
        options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        return with_batch(input, rank, lambda x: _direct(x, AVERAGE, rank, None, *options)[0])

    for function in (max_pool, avg_pool):
        function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
    return traceable(max_pool), traceable(avg_pool)


max_pool1d, avg_pool1d = _for_rank(1)
max_pool2d, avg_pool2d = _for_rank(2)
max_pool3d, avg_pool3d = _for_rank(3)


def install(overrides: Overrides) -> None:
    for mode in _STOCK_NAMES:
        for rank in (2, 3):  # PyTorch pools rows as images of height 1.
            _override_kernels(overrides, mode, rank)
    calls: dict[str, Any] = {f"aten::max_pool{n}d": functools.partial(_without_indices, n) for n in (1, 2, 3)}
    override_composites(overrides, OPERATOR, calls)


def _rerouted(mode: str, rank: int, index: str | None, input: Tensor, options: Sequence[Any]) -> Pooling:
    """Stock's results have the input's memory format, but for a 3-D average's on CUDA."""
    is_contiguous = (mode, rank) == (AVERAGE, 3) or rank == 1
    layout = CHANNELS_FIRST if is_contiguous else layout_in(private.suggest_memory_format(input))
    return _call(input.dtype, layout, True, mode, rank, index, *_in_full(mode, rank, options))


def _in_full(mode: str, rank: int, options: Sequence[Any]) -> tuple[Any, ...]:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    defaults = (None, (), (0,) * rank, *([(1,) * rank, False] if mode == MAX else [False, True, None]))
    return *constant(options), *defaults[len(options) :]


def _without_indices(rank: int, input: Tensor, *options: Any) -> Pooling | None:
    if input.ndim != rank + 2 or (rank == 1 and not input.is_contiguous()):
        return None
    if len(options[0]) not in (1, rank) or min(options[0]) < 1 or math.prod(options[0]) >= 2**31:
        return None  # Stock says what is wrong.
    return _rerouted(MAX, rank, _index_for(input, options[0], rank), input, options)


def _override_kernels(overrides: Overrides, mode: str, rank: int) -> None:
    name, index = _STOCK_NAMES[mode].format(rank), PIXEL if mode == MAX else None

    def forward(input: Tensor, *options: Any) -> Any:
        one = _rerouted(mode, rank, index, input, options).passes[FORWARD]
        if kernel := one.kernel([input], ()):
            found = tape.launch(kernel, [input])
            return tuple(found) if index else found[0]
        return tape.call_stock(stock(name, overrides.device), input, *options)

    def backward(grad: Tensor, input: Tensor, *others: Any) -> Tensor:
        options, tensors = (others[:-1], [grad, others[-1]]) if index else (others, [grad])
        one = (call := _rerouted(mode, rank, index, input, options)).passes[BACKWARD]
        if kernel := one.kernel(tensors, [input.shape]):
            return tape.launch(kernel, tensors)[0]
        if call.stock_misplaces_gradient:
            return one.without_kernel(tensors, [input.shape])[0]
        return tape.call_stock(stock(f"{name}_backward", overrides.device), grad, input, *others)

    overrides.kernel(name, forward)
    overrides.kernel(f"{name}_backward", backward)
