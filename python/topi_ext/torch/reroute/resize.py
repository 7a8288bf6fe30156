"""The operators behind `interpolate`, rerouted below autograd, and kept whole for `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch._prims_common import suggest_memory_format

from ...autotvm.dispatch import DispatchContext
from ...ops.arguments import float_dtype
from ...ops.resize import ResizeWorkload
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST
from ..launch import autocast_dtype, dtype_name, wants_determinism
from ..resize import _Resize
from . import shortcuts
from .overrides import Overrides, is_compiling, is_exporting, stock
from .route import Route, remember


class _Operator(NamedTuple):
    mode: str
    keeps_format: bool  # Whether its gradient has the memory format of the incoming one. Else it is contiguous.
    antialias: bool = False

    @property
    def takes_corners(self) -> bool:
        return not self.mode.startswith("nearest") and self.mode != "area"


_UPSAMPLES = {
    **{f"upsample_nearest{rank}d": _Operator("nearest", rank == 2) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _Operator("nearest-exact", rank == 2) for rank in (1, 2, 3)},
    "upsample_linear1d": _Operator("linear", False),
    "upsample_bilinear2d": _Operator("bilinear", True),
    "upsample_trilinear3d": _Operator("trilinear", True),
    "upsample_bicubic2d": _Operator("bicubic", False),
    "_upsample_bilinear2d_aa": _Operator("bilinear", True, antialias=True),
    "_upsample_bicubic2d_aa": _Operator("bicubic", False, antialias=True),
}
_LANCZOS = "_upsample_lanczos2d_aa"
if hasattr(torch.ops.aten, _LANCZOS):  # Not in PyTorch 2.11.
    _UPSAMPLES[_LANCZOS] = _Operator("lanczos", False, antialias=True)
_POOLS = {"_adaptive_avg_pool2d": _Operator("area", True), "_adaptive_avg_pool3d": _Operator("area", False)}
_OPERATORS = _UPSAMPLES | _POOLS
_DECOMPOSING_KEYS = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)


def install(overrides: Overrides) -> None:
    for name in _OPERATORS:
        _override_kernels(overrides, name)
    for name in _UPSAMPLES:
        op = getattr(torch.ops.aten, name).vec
        for key in _DECOMPOSING_KEYS:
            overrides.decomposition(op, key, functools.partial(_keep_whole, name, overrides.device, op.py_kernels[key]))
    overrides.attribute(decompositions, "_upsample_linear_vec", _linear_or(decompositions._upsample_linear_vec))


def _override_kernels(overrides: Overrides, name: str) -> None:
    stock_forward, stock_backward = (stock(f"aten::{name}{end}", overrides.device) for end in ("", "_backward"))

    def lacks_stock(route: Route) -> bool:
        """PyTorch has no lanczos for CUDA to run while ours is built, so the call waits."""
        return name == _LANCZOS and overrides.device == "cuda" and Route.enabled and route.workload is not None

    def forward(input: Tensor, out_size: Any, *options: Any) -> Tensor:
        route = _route(name, False, input, input.shape, out_size, options)
        if route.is_ours():
            return _run(route, input, route.memory_format)
        return _Resize.apply(route.workload, input) if lacks_stock(route) else stock_forward(input, out_size, *options)

    def backward(grad: Tensor, out_size: Any, input_shape: Any, *options: Any) -> Tensor:
        route = _route(name, True, grad, input_shape, out_size, options)
        if not route.is_ours():
            if lacks_stock(route):
                return _Resize.apply(route.workload, grad).contiguous()
            return stock_backward(grad, out_size, input_shape, *options)
        return _run(route, grad, route.memory_format if _OPERATORS[name].keeps_format else torch.contiguous_format)

    def pool_backward(grad: Tensor, input: Tensor) -> Tensor:
        route = _route(name, True, grad, input.shape, grad.shape[2:], ())
        if not route.is_ours():
            return stock_backward(grad, input)
        return _run(route, grad, _result_format(name, True, input))

    for end, kernel in (("", forward), ("_backward", pool_backward if name in _POOLS else backward)):
        overrides.kernel(f"aten::{name}{end}", kernel)
        shortcuts.offer(overrides, f"aten::{name}{end}", overrides.device)


def _run(route: Route, image: Tensor, memory_format: torch.memory_format) -> Tensor:
    (out,) = route.run(image)
    if not out.is_contiguous(memory_format=memory_format):
        return out.contiguous(memory_format=memory_format)
    shortcuts.settle(route)
    return out


def _result_format(name: str, backward: bool, image: Tensor) -> torch.memory_format:
    """That of the stock kernel's result."""
    keeps = _OPERATORS[name].keeps_format or not (backward or name in _POOLS)
    return suggest_memory_format(image) if keeps else torch.contiguous_format


def _route(name: str, backward: bool, image: Tensor, shape: Any, out_size: Any, options: tuple) -> Route:
    """`shape` and `out_size` are the forward pass's. `options` are align_corners, if it applies, and any factors."""
    tensor = image.shape, image.stride(), image.dtype, image.get_device()
    key = name, backward, tensor, wants_determinism(), *shape, *out_size, None, *options
    if route := DispatchContext.current.kernels.get(key):
        return route
    operator = _OPERATORS[name]
    corners, factors = (options[0], options[1:]) if operator.takes_corners else (None, options)
    # A gradient is copied to the stock format afterwards, when it is mostly the smaller tensor.
    memory_format = suggest_memory_format(image) if backward else _result_format(name, False, image)
    channels_last = memory_format != torch.contiguous_format

    def describe() -> ResizeWorkload:
        if f"{len(shape) - 2}d" not in name:
            raise ValueError(f"an input of {len(shape)} axes")
        size, scale_factor = (None, factors) if any(factors) else (tuple(out_size), None)
        workload = ResizeWorkload.from_interpolate(
            *(tuple(shape), size, scale_factor, operator.mode, corners),
            antialias=operator.antialias,
            on_gpu=image.is_cuda,
            dtype=float_dtype("dtype", dtype_name(image)),  # Labels stay with the stock kernels.
            layout=CHANNELS_LAST if channels_last else CHANNELS_FIRST,
        )
        if workload.out_size != tuple(out_size) or (backward and image.shape != (*shape[:2], *out_size)):
            raise ValueError("sizes that do not follow from one another")
        return workload.transposed() if backward else workload

    return remember(key, Route(name, [image], describe, memory_format))


def _linear_or(decomposition: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In deterministic mode `interpolate` calls a slow decomposition, since the stock gradient adds atomically."""

    def upsample(input: Tensor, *arguments: Any) -> Tensor:
        if not (input.is_cuda and input.is_floating_point()) or is_exporting():
            return decomposition(input, *arguments)
        op = torch.ops.aten.upsample_bilinear2d if input.ndim == 4 else torch.ops.aten.upsample_trilinear3d
        with torch._C._DisableAutocast():  # The decomposition keeps the dtype.
            return op.vec(input, *arguments)

    return upsample


def _keep_whole(name: str, device: str, decomposition: Any, input: Tensor, size: Any, *options: Any) -> Tensor:
    """Inductor would turn the operator into indexing, and its gradient into a scatter."""
    *corners, factors = options
    if not (is_compiling() and input.device.type == device and input.is_floating_point()):
        return decomposition(input, size, *options)
    if _OPERATORS[name].antialias and name != _LANCZOS and input.is_cuda and autocast_dtype(input):
        input = input.float()  # Of the decompositions, only these pass through autocast.
    out_size = decompositions.upsample_compute_output_size(input.shape, size, factors)
    return _opaque(input, name, False, list(input.shape), out_size, any(corners), [*map(float, factors or ())])


@torch.library.custom_op("topi_ext::resize", mutates_args=())
def _opaque(
    image: Tensor,
    name: str,
    backward: bool,
    shape: Sequence[int],
    out_size: Sequence[int],
    align_corners: bool,
    factors: Sequence[float],
) -> Tensor:
    options = [align_corners] * _OPERATORS[name].takes_corners + list(factors)
    if backward:
        return getattr(torch.ops.aten, f"{name}_backward").default(image, out_size, shape, *options)
    return getattr(torch.ops.aten, name).default(image, out_size, *options)


@_opaque.register_fake
def _opaque_result(image: Tensor, name: str, backward: bool, shape: Any, out_size: Any, *options: Any) -> Tensor:
    lengths = shape if backward else [*shape[:2], *out_size]
    memory_format = _result_format(name, backward, image)
    return torch.empty(lengths, dtype=image.dtype, device=image.device, memory_format=memory_format)


def _keep_arguments(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _transpose(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    name, backward, *others = ctx.arguments
    return _opaque(incoming, name, not backward, *others), *[None] * len(ctx.arguments)


_opaque.register_autograd(_transpose, setup_context=_keep_arguments)
