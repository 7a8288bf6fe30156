"""PyTorch's normalisations under `enable()`.

Batch norm is rerouted below autograd, so PyTorch's own node and derivatives stay. The other three are rerouted above
it, before PyTorch copies their input to channels first or, under autocast, to float32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.normalisation import OPERATOR
from ...ops.normalisation.workload import BATCH, GROUP, INSTANCE, LAYER
from ...ops.operator import BACKWARD
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, FLOAT_DTYPES
from .. import autograd, private, tape
from ..ops.normalisation import Arguments, flat, layer_views
from ..routes import Route
from ..tensors import dtype_name, empty, layout_in, layout_of
from .overrides import Overrides, is_exporting, stock, stock_kernel

aten = torch.ops.aten
_NATIVE, _CUDNN = "aten::native_batch_norm", "aten::cudnn_batch_norm"
_LONGEST_ROW = 8192  # A longer one may not fit a block's registers, and our general schedule is slower than stock.


def install(overrides: Overrides) -> None:
    overrides.kernel(_NATIVE, lambda *arguments: _batch_norm(_NATIVE, *arguments))
    overrides.kernel(f"{_NATIVE}_backward", _native_backward)
    if overrides.device == "cuda":
        overrides.kernel(_CUDNN, lambda *arguments: _batch_norm(_CUDNN, *arguments))
        overrides.kernel(f"{_CUDNN}_backward", _cudnn_backward)
    for name, ours in (("instance", _instance_norm), ("group", _group_norm), ("layer", _layer_norm)):
        _override_above_autograd(overrides, f"aten::{name}_norm", ours)
    overrides.gradients(OPERATOR.name)


def _has_our_dtypes(*tensors: Tensor | None) -> bool:
    return all(tensor is None or dtype_name(tensor.dtype) in FLOAT_DTYPES for tensor in tensors)


@functools.lru_cache(4096)
def _dense_strides(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    return empty(shape, layout, "float32", "meta").stride()


def _exact_layout(image: Tensor) -> str | None:
    """None unless the stock kernels' results would have just the strides of ours."""
    layout = layout_in(private.suggest_memory_format(image))
    return layout if image.ndim > 1 and image.stride() == _dense_strides(image.shape, layout) else None


def _batch_norm(name: str, input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    (training, momentum, eps), by_stock = options, stock(name, input.device.type)
    layout = _exact_layout(input)
    if layout and (mean is None) == (variance is None) and _has_our_dtypes(input, weight, bias, mean, variance):
        given = Arguments(BATCH, input, weight, bias, eps, mean, variance, training, momentum)
        forward, tensors = given.forward((layout, layout), input.dtype, rerouted=True)
        spare: list[Tensor | None] = []  # Trials leave the running statistics alone.

        def trial() -> Any:
            spare.extend(None if one is None else one.clone() for one in (mean, variance)[len(spare) :])
            return by_stock(input, weight, bias, *spare, *options)

        if kernel := forward.kernel(tensors, (), None, trial):
            outputs = forward.compute_with(kernel, tensors, ())
            given.update(outputs)
            return _as_from_cudnn(outputs, training) if name == _CUDNN else tuple(outputs[:3])
    return tape.call_stock(by_stock, input, weight, bias, mean, variance, *options)


def _as_from_cudnn(outputs: Sequence[Tensor], training: bool) -> tuple[Tensor, ...]:
    """cuDNN saves nothing in evaluation. It reserves memory only for an activation, which PyTorch never asks for."""
    result, *saved = outputs[:3]
    if not training:
        saved = [tape.call(aten.new_empty.default, one, [0]) for one in saved]
    return result, *saved, tape.call(aten.new_empty.default, result, [0], dtype=torch.uint8)


def _native_backward(*arguments: Any) -> Any:
    grad, input, weight, running_mean, running_var, mean, rstd, training, eps, wanted = arguments
    by_stock = functools.partial(tape.call_stock, stock(f"{_NATIVE}_backward", input.device.type), *arguments)
    if not wanted[0] or (weight is None and any(wanted[1:])):
        return by_stock()
    if not training and (mean is None or not mean.numel()):  # After cuDNN's forward pass.
        if running_mean is None or running_var is None:
            return by_stock()
        mean, rstd = running_mean, tape.call(aten.rsqrt.default, tape.call(aten.add.Scalar, running_var, eps))
    grads = _batch_gradients(grad, input, mean, rstd, weight, training, by_stock)
    return tuple(one if is_wanted else None for one, is_wanted in zip([*grads, None, None], wanted))


def _cudnn_backward(*arguments: Any) -> Any:
    input, grad, weight, _, _, mean, rstd, _, _ = arguments
    by_stock = functools.partial(tape.call_stock, stock(f"{_CUDNN}_backward", "cuda"), *arguments)
    return tuple(_batch_gradients(grad, input, mean, rstd, weight, True, by_stock))


def _batch_gradients(
    grad: Tensor, input: Tensor, mean: Any, rstd: Any, weight: Any, training: bool, by_stock: Callable[[], Any]
) -> Sequence[Tensor]:
    """The input's, and then both parameters' if there is a weight."""
    layout = _exact_layout(input)
    if not layout or mean is None or rstd is None or not _has_our_dtypes(input, weight):
        return by_stock()
    forward, _ = Arguments(BATCH, input, weight, weight, 0.0, training=training).forward(
        (layout, layout), input.dtype, True
    )
    backward, parameters = forward.call.reading(grad).passes[BACKWARD], [] if weight is None else [weight]
    tensors, shapes = [grad, input, mean, rstd, *parameters], [one.shape for one in (input, *parameters * 2)]
    kernel = backward.kernel(tensors, shapes, None, by_stock)
    return backward.compute_with(kernel, tensors, shapes) if kernel else by_stock()


def _override_above_autograd(overrides: Overrides, name: str, ours: Callable[..., Tensor | None]) -> None:
    """`ours` takes whether autocast applies, and the arguments. It gives None where stock is to take the call."""

    def call(key: str, keys: Any, arguments: Sequence[Any]) -> Tensor:
        by_stock, tensors = stock_kernel(name, key), [one for one in arguments if isinstance(one, Tensor)]
        is_usual = _has_our_dtypes(*tensors) and len({one.device for one in tensors}) == 1
        if not (Route.enabled and private.is_plain(tensors)) or private.has_tangents() or is_exporting():
            tape.abandon()
        elif is_usual and tensors[0].numel() and (result := ours(key.startswith("Autocast"), *arguments)) is not None:
            return result
        return tape.call_stock(functools.partial(by_stock, keys), *arguments)

    device = overrides.device.upper()
    overrides.kernel(name, lambda keys, *arguments: call(f"Autograd{device}", keys, arguments), "Autograd")
    if private.has_kernel(name, key := f"Autocast{device}"):
        own = private.DispatchKeySet(getattr(private.DispatchKey, key))
        overrides.kernel(name, lambda *arguments: call(key, own, arguments), "Autocast")


def _run(given: Arguments, autocasts: bool, out_layout: str) -> Tensor | None:
    dtypes = {one.dtype for one in (given.input, given.weight, given.bias) if one is not None}
    if torch.float64 in dtypes if autocasts else len(dtypes) > 1 and given.kind != INSTANCE:
        return None
    if autocasts:
        given.weight, given.bias = (
            None if one is None else tape.converted(one, torch.float32) for one in (given.weight, given.bias)
        )
    # Other ranks have no memory format in which native code could read channels last.
    layouts = layout_of(given.input) if given.input.ndim in (4, 5) else CHANNELS_FIRST, out_layout
    forward, tensors = given.forward(layouts, torch.float32 if autocasts else given.input.dtype, rerouted=True)
    return autograd.run(forward, tensors)[0] if forward.route(tensors, ()).signature else None


def _instance_norm(_: bool, input: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor | None:
    """With running statistics it is left to stock, whose batch norm is rerouted in turn."""
    mean, variance, training, _, eps, _ = rest
    if mean is not None or variance is not None or not training:
        return None
    return _run(Arguments(INSTANCE, input, weight, bias, eps), False, CHANNELS_FIRST)


def _group_norm(
    autocasts: bool, input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor | None:
    layout = CHANNELS_FIRST if input.is_cuda else layout_in(private.suggest_memory_format(input))
    return _run(Arguments(GROUP, input, weight, bias, eps, groups=groups), autocasts, layout)


def _layer_norm(
    autocasts: bool,
    input: Tensor,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor | None:
    shape = tuple(shape)
    if (
        not shape
        or input.shape[-len(shape) :] != shape
        or any(one.shape != shape for one in (weight, bias) if one is not None)
    ):
        return None
    if math.prod(shape) > _LONGEST_ROW:
        return None
    to_axis_1, back = layer_views(input, len(shape))
    given = Arguments(LAYER, to_axis_1(input), flat(weight), flat(bias), eps)
    result = _run(given, autocasts, CHANNELS_LAST if given.input.ndim > 2 else CHANNELS_FIRST)
    return None if result is None else back(result)
