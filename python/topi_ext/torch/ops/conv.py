"""Convolution and transposed convolution.

They are rerouted below autograd: autocast, derivatives of any order and compiled graphs all come down to two operators.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.conv import OPERATOR, ConvWorkload
from ...ops.filter_layers import kernel_layout
from ...ops.operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, RESULT
from ...runtime.workload import LAYOUTS
from .. import autograd, private, tape
from ..batches import with_batch
from ..call import Call, Pass, Site, Slot
from ..library import register, traceable
from ..reroute.overrides import Overrides, stock
from ..routes import SERVED_DEVICES
from ..tensors import (
    Ints,
    Shape,
    autocast_dtype,
    check_dtypes,
    check_tensors,
    constant,
    current_flags,
    dtype_name,
    empty,
    format_for,
    layout_in,
    layout_of,
    lies_in,
)

_FORWARD, _BACKWARD = "aten::convolution", "aten::convolution_backward"


@register
@dataclasses.dataclass(frozen=True, eq=False)
class Convolution(Call):
    """A transposed one starts from backward-data, and has an `output_padding`."""

    operator = OPERATOR
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    output_padding: Any

    @property
    def first(self) -> Pass:
        return self.passes[FORWARD if self.output_padding is None else BACKWARD_DATA]

    def workload(self, site: Site) -> ConvWorkload:
        (_, dtype, layout), flags, weight = self.slot("data"), site.flags, site.shape("kernel")
        is_mixed = layout != self.slot(RESULT).layout
        layout = self.slot(RESULT).layout if site.pass_name == BACKWARD_DATA else layout
        if self.rerouted and len(weight) == 3 and layout != layout_in(torch.contiguous_format):
            raise ValueError("a 1-D weight that is not contiguous")
        precision = flags.cudnn_precision if flags.uses_cudnn else flags.matmul_precision
        options: dict[str, Any] = dict(dtype=arguments.float_dtype("input", dtype), layout=layout)
        options |= dict(kernel_layout=kernel_layout(weight, self.slot("kernel").layout))
        options |= dict(tf32=site.first.is_cuda and precision == "tf32")
        options |= dict(deterministic=site.first.is_cuda and flags.deterministic)
        geometry = self.stride, self.padding, self.dilation, self.groups
        if self.output_padding is None:
            workload = ConvWorkload.create(site.shape("data"), weight, *geometry, **options)
        else:
            geometry = *geometry[:2], self.output_padding, *geometry[2:]  # type: ignore[assignment]
            workload = ConvWorkload.create_transposed(site.shape(RESULT), weight, *geometry, **options)
        if str(self.padding).lower() == "same" and max(workload.stride) > 1:
            raise ValueError(f"padding 'same' needs a stride of 1, got {workload.stride}")
        if site.first.device.type not in SERVED_DEVICES:  # Elsewhere PyTorch adds and sums faster than our schedule.
            return workload.for_pass(site.pass_name)
        fused = dict(epilogue=("bias",) * site.adds_bias, mixed_layouts=is_mixed, bias_gradient=site.summed)
        return dataclasses.replace(workload, direction=site.pass_name, **fused)  # type: ignore[arg-type]

    def result_shape(self, site: Site) -> Shape:
        (batch, _, *size), (outer, inner, *taps) = site.first.shape, site.shape("kernel")
        stride, dilation = (arguments.per_axis(name, getattr(self, name), len(size)) for name in ("stride", "dilation"))
        spans = [(count - 1) * gap + 1 for count, gap in zip(taps, dilation)]
        axes = list(zip(size, stride, spans, map(sum, arguments.padding_pairs(self.padding, spans))))
        if self.output_padding is None:
            return batch, outer, *((n + padding - span) // step + 1 for n, step, span, padding in axes)
        extra = arguments.per_axis("output_padding", self.output_padding, len(size), 0)
        lengths = ((n - 1) * step + span - padding + more for (n, step, span, padding), more in zip(axes, extra))
        return batch, inner * self.groups, *lengths

    def stock_stands_in(self, workload: Any) -> bool:
        """PyTorch's call of cuDNN does for ours."""
        has_format = format_for(workload.layout, len(workload.size) + 2) is not None
        return has_format and all(0 <= before == after for before, after in workload.padding)

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        (first, second), (_, dtype, layout), device = tensors, self.slots[0], site.first.device
        attributes = _stock_attributes(self, site.shape("kernel")[2:])
        if site.pass_name == FORWARD:
            return [_stock_forward(first, second, None, *attributes)]
        # Of the tensor whose gradient it gives, the stock kernel reads only the shape and the layout.
        to_data = site.pass_name == BACKWARD_DATA
        shape = site.shapes.get("data" if to_data else "kernel") or [self.result_shape(site)]
        like = empty(shape[0], layout, dtype, device)
        operands = (like, second) if to_data else (second, like)
        found = stock(_BACKWARD, device.type)(first, *operands, None, *attributes, [to_data, not to_data, False])
        return [found[not to_data]]


@functools.lru_cache(4096)
def _stock_attributes(call: Convolution, taps: tuple[int, ...]) -> tuple[Any, ...]:
    stride, dilation = (arguments.per_axis(name, getattr(call, name), len(taps)) for name in ("stride", "dilation"))
    pairs = arguments.padding_pairs(call.padding, [(count - 1) * gap + 1 for count, gap in zip(taps, dilation)])
    return stride, [before for before, _ in pairs], dilation, False, [0] * len(taps), call.groups


@functools.lru_cache(4096, typed=True)
def _call(dtype: torch.dtype, layout: str, weight_layout: str, rerouted: bool, *geometry: Any) -> Convolution:
    name = dtype_name(dtype)
    slots = Slot("data", name, layout), Slot("kernel", name, weight_layout), Slot(RESULT, name, layout)
    return Convolution(slots, name, rerouted, *geometry)


def _convolve(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    check_tensors(input=input, weight=weight, bias=bias)
    if weight is None:
        raise TypeError("weight must be a tensor, got None")
    if input.ndim != rank + 2:
        return with_batch(input, rank, lambda batch: _convolve(rank, batch, weight, bias, *geometry))
    if low := autocast_dtype(input):
        input, weight, bias = input.to(low), weight.to(low), None if bias is None else bias.to(low)
    check_dtypes(input, weight=weight, bias=bias)
    call = _call(input.dtype, layout_of(input), layout_of(weight), False, *constant(geometry))
    return autograd.run(call.first, [input, weight] if bias is None else [input, weight, bias])[0]


def _for_rank(rank: int) -> Any:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        """As in `torch.nn.functional`. The result has the input's memory format."""
        return _convolve(rank, input, weight, bias, stride, padding, dilation, groups, None)

    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        """As in `torch.nn.functional`. The result has the input's memory format."""
        extra = arguments.per_axis("output_padding", None, rank) if output_padding is None else output_padding
        return _convolve(rank, input, weight, bias, stride, padding, dilation, groups, extra)

    for function in (conv, conv_transpose):
        function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
    return traceable(conv), traceable(conv_transpose)


conv1d, conv_transpose1d = _for_rank(1)
conv2d, conv_transpose2d = _for_rank(2)
conv3d, conv_transpose3d = _for_rank(3)


def install(overrides: Overrides) -> None:
    overrides.kernel(_FORWARD, _forward)
    overrides.kernel(_BACKWARD, _backward)


_rerouted_calls: dict[Any, Convolution] = {}


def _rerouted(input: Tensor, weight: Tensor, attributes: Any) -> Convolution:
    """All its results have the stock kernel's memory format. If stock refuses the call, so does this."""
    stride, padding, dilation, transposed, output_padding, groups = attributes
    geometry = tuple(stride), tuple(padding), tuple(dilation), groups, tuple(output_padding) if transposed else None
    forms = input.shape, input.stride(), input.dtype, input.is_cuda, weight.shape, weight.stride(), weight.dtype
    if call := _rerouted_calls.get(key := (forms, geometry, private.cudnn_enabled())):
        return call
    backend = private.stock_filter_backend(input, weight, None, *attributes)
    if input.ndim == 3:  # It runs as a 2-D convolution, on a contiguous input.
        input, weight = input.new_empty(1, 1, 1, 1), weight.unsqueeze(2)
    layout = layout_in(private.stock_filter_format(input, weight, backend))
    if len(_rerouted_calls) > 4096:
        _rerouted_calls.clear()
    return _rerouted_calls.setdefault(key, _call(input.dtype, layout, layout, True, *geometry))


def _reading_in_place(call: Convolution, **images: Tensor) -> Convolution:
    """Stock would copy these to its layout. Depthwise kernels are fast only where both images lie alike."""
    slots = list(call.slots)
    for place, (operand, dtype, layout) in enumerate(slots):
        image = images.get(operand)
        if image is not None and call.groups == 1 and image.ndim > 3 and image.device.type in SERVED_DEVICES:
            fitting = (one for one in (layout, *LAYOUTS) if lies_in(image, one))
            slots[place] = Slot(operand, dtype, next(fitting, layout))
    return _with_slots(call, tuple(slots))


@functools.lru_cache(4096)
def _with_slots(call: Convolution, slots: tuple[Slot, ...]) -> Convolution:
    return call if slots == call.slots else dataclasses.replace(call, slots=slots)


def _stock_forward(*arguments: Any) -> Tensor:
    """All that the stock kernel does, at half the cost of calling it through the dispatcher."""
    deterministic, uses_cudnn, benchmark, precision, _ = current_flags()
    return private.stock_filter(*arguments, benchmark, deterministic, uses_cudnn, precision == "tf32")


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, *attributes: Any) -> Tensor:
    if private.is_tracing():  # TorchScript's tracer would miss our kernel.
        return _stock_forward(input, weight, bias, *attributes)
    first = _reading_in_place(
        _rerouted(input, weight, attributes), **{RESULT if attributes[3] else "data": input}
    ).first
    by_stock = functools.partial(tape.call_stock, _stock_forward, input, weight, bias, *attributes)
    tensors = [input, weight] if bias is None else [input, weight, bias]
    kernel = first.kernel(tensors, (), None, lambda: [by_stock()])
    return first.compute_with(kernel, tensors, ())[0] if kernel else by_stock()


def _backward(grad: Tensor, input: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> tuple[Tensor | None, ...]:
    *attributes, (wants_input, wants_weight, wants_bias) = rest
    call, transposed = _rerouted(input, weight, attributes), attributes[3]
    of_grad, of_input = ("data", RESULT) if transposed else (RESULT, "data")
    passes = (
        _reading_in_place(call, **{of_grad: grad}).passes[FORWARD if transposed else BACKWARD_DATA],
        _reading_in_place(call, **{of_grad: grad, of_input: input}).passes[BACKWARD_WEIGHT],
    )

    def arguments_of(at: int, grad: Tensor) -> tuple[Any, Any, str | None]:
        if at:
            return [input, grad] if transposed else [grad, input], [weight.shape], of_grad if wants_bias else None
        return [grad, weight], [input.shape], None

    def by_stock(grad: Tensor, wanted: list[bool]) -> Any:
        kernel = stock(_BACKWARD, "cuda" if grad.is_cuda else "cpu")
        return tape.call_stock(kernel, grad, input, weight, bias_shape, *attributes, wanted)

    def kernel_of(at: int) -> Any:
        alone = [at == 0, at == 1, at == 1 and wants_bias]
        return passes[at].kernel(*arguments_of(at, grad), lambda: by_stock(grad, alone)[at:])

    kernels = [kernel_of(0) if wants_input else None, kernel_of(1) if wants_weight else None]
    left = [wants_input and not kernels[0], wants_weight and not kernels[1], wants_bias and not kernels[1]]
    if any(kernels):
        grad = tape.laid_out(grad, passes[0].call.slot(of_grad).layout)  # Once, and not for each pass.
    found: list[Tensor | None] = list(by_stock(grad, left)) if any(left) or not any(kernels) else [None] * 3
    for at, kernel in enumerate(kernels):
        if kernel:
            grads = passes[at].compute_with(kernel, *arguments_of(at, grad))
            found[at : at + len(grads)] = grads
    return tuple(found)
