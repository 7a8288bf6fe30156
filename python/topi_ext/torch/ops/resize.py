"""`interpolate`. The operators behind PyTorch's are rerouted below autograd, and kept whole for `torch.compile`."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.operator import BACKWARD, FORWARD, RESULT
from ...ops.resize import OPERATOR, ResizeWorkload
from ...ops.resize.pytorch_rules import ATEN_OPERATORS, AtenOperator, pooled_size
from ...ops.resize.workload import LABEL_DTYPES
from ...runtime.workload import CHANNELS_FIRST
from .. import autograd, private, tape
from ..batches import with_batch
from ..call import Call, Site, Slot
from ..library import register, traceable
from ..reroute.overrides import Overrides, is_compiling, is_exporting, needs_deterministic_stock, stock
from ..routes import Route
from ..tensors import Ints, Shape, autocast_dtype, check_tensors, constant, dtype_name, layout_in, layout_of

_POOLS = dict.fromkeys(("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"), AtenOperator("area"))
_STOCK = ATEN_OPERATORS | _POOLS
# Their gradients have the memory format of the incoming one, or a pooling's of its input. The rest are contiguous.
_KEEP_FORMAT = {name for name in _STOCK if re.search("nearest(_exact)?2d|[bt]r?ilinear|pool2d", name)}


@register
@dataclasses.dataclass(frozen=True, eq=False)
class Resize(Call):
    """With no `scale_factor`, the forward pass is told the result's size."""

    operator = OPERATOR
    stock_name: str
    scale_factor: Any
    mode: Any
    align_corners: Any
    recompute_scale_factor: Any
    antialias: Any

    def workload(self, site: Site) -> ResizeWorkload:
        shape, (_, dtype, layout) = site.shape("data"), self.slot("data")
        if self.stock_name and f"{len(shape) - 2}d" not in self.stock_name:
            raise ValueError(f"an input of {len(shape)} axes")
        if self.stock_name:  # The gradient is read in place, as it is mostly the larger tensor. Labels stay with stock.
            layout = self.slot(RESULT).layout if site.pass_name == FORWARD else _stock_layout(site.first)
            arguments.float_dtype("dtype", dtype)
        size = site.shape(RESULT)[2 - len(shape) :] if self.scale_factor is None else None
        options = size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor, self.antialias
        out_dtype = None if self.slot(RESULT).dtype == dtype else self.slot(RESULT).dtype
        kinds: dict[str, Any] = dict(on_gpu=site.first.is_cuda, dtype=dtype, out_dtype=out_dtype, layout=layout)
        return ResizeWorkload.from_interpolate(shape, *options, **kinds).for_pass(site.pass_name)

    def result_shape(self, site: Site) -> Shape:
        batch, channels, *size = site.first.shape
        if RESULT in site.shapes:
            return batch, channels, *site.shape(RESULT)
        factors = arguments.repeated("scale_factor", self.scale_factor, len(size))
        return batch, channels, *(n * int(f) if f == int(f) else math.floor(n * f) for n, f in zip(size, factors))

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        (image,), shape, is_forward = tensors, site.shape("data"), site.pass_name == FORWARD
        size = site.shape(RESULT)[2 - len(shape) :]
        if self.mode == "lanczos" and image.is_cuda and Route.enabled:  # There is none, so the call waits for ours.
            return (
                dataclasses.replace(self, rerouted=False)
                .passes[site.pass_name]
                .compute(tensors, [size if is_forward else shape])
            )
        if (
            not is_forward
            and self.mode in ("bilinear", "trilinear")
            and not self.antialias
            and needs_deterministic_stock(image)
        ):
            options = None if self.scale_factor else size, self.align_corners, self.scale_factor
            return [autograd.transposed(lambda data: _slow_linear()(data, *options), shape, image)]
        kernel = stock(f"aten::{self.stock_name}{'' if is_forward else '_backward'}", image.device.type)
        if self.mode == "area":
            return [kernel(image, size if is_forward else image.new_empty(shape))]
        options = *[self.align_corners] * (self.align_corners is not None), *(self.scale_factor or ())
        return [kernel(image, size, *options) if is_forward else kernel(image, size, shape, *options)]

    def stock_reason(self, workload: Any) -> str | None:
        return "area pooling, with no record" if self.mode == "area" else None


@functools.lru_cache(4096, typed=True)
def _call(dtypes: tuple[torch.dtype, ...], layouts: tuple[str, ...], stock_name: str, *attributes: Any) -> Resize:
    slots = tuple(map(Slot, ("data", RESULT), map(dtype_name, dtypes), layouts))
    return Resize(slots, None, bool(stock_name), stock_name, *attributes)


@traceable
def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """As in `torch.nn.functional`. The result has the input's memory format."""
    check_tensors(LABEL_DTYPES, input=input)
    options, rank = (scale_factor, mode, align_corners, recompute_scale_factor, antialias), input.ndim - 2
    if not 1 <= rank <= 3:
        arguments.image_shape("input", input.shape)
    if (size is None) == (scale_factor is None):
        raise ValueError("size or scale_factor must be given, and not both")
    shapes = [] if size is None else [_lengths(size, rank)]
    if shapes and type(shapes[0][0]) is Tensor:  # TorchScript follows a traced size only into a stock operator.
        return torch.nn.functional.interpolate(input, size, *options)
    wide = torch.float32 if autocast_dtype(input) and _autocast_widens(input, mode) else input.dtype
    call = _call((input.dtype, wide), (layout_of(input),) * 2, "", *constant(options))
    return autograd.run(call.passes[FORWARD], [input], shapes)[0]


def _adaptive_for_rank(rank: int) -> Any:
    def adaptive_avg_pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        """As in `torch.nn.functional`. The result has the input's memory format."""
        check_tensors(input=input)
        with arguments.renamed(size="output_size"):
            return with_batch(input, rank, lambda x: interpolate(x, pooled_size(x.shape[2:], output_size), mode="area"))

    adaptive_avg_pool.__name__ = adaptive_avg_pool.__qualname__ = f"adaptive_avg_pool{rank}d"
    return traceable(adaptive_avg_pool)


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_for_rank, (1, 2, 3))


def _lengths(size: Any, rank: int) -> tuple[Any, ...]:
    lengths = (
        tuple(size) if isinstance(size, (tuple, list)) and len(size) == rank else arguments.repeated("size", size, rank)
    )
    if set(map(type, lengths)) == {int}:
        return lengths
    if private.is_tracing() and any(isinstance(length, Tensor) for length in lengths):
        return tuple(map(torch.as_tensor, lengths))
    return tuple(one if isinstance(one, torch.SymInt) else arguments.integer("size", one, 1) for one in lengths)


def _autocast_widens(input: Tensor, mode: str) -> bool:
    """PyTorch's area mode is a pooling, which its autocast lists treat otherwise. They lack lanczos."""
    if not input.is_floating_point() or mode == "lanczos":
        return False
    return mode != "area" if input.is_cuda else mode == "area" and input.ndim == 5


def install(overrides: Overrides) -> None:
    for name in filter(functools.partial(hasattr, torch.ops.aten), _STOCK):
        _override_kernels(overrides, name)
        for key in ("Autograd", "CompositeImplicitAutograd") * (_STOCK[name].mode != "area"):
            keep_whole = functools.partial(_keep_whole, name, overrides.device)
            overrides.decomposition(getattr(torch.ops.aten, name).vec, getattr(private.DispatchKey, key), keep_whole)
    _slow_linear()
    overrides.attribute(private.decompositions, "_upsample_linear_vec", _linear)


def _stock_layout(image: Tensor) -> str:
    return layout_in(private.suggest_memory_format(image))


def _rerouted(name: str, dtype: torch.dtype, layouts: tuple[str, str], options: Sequence[Any]) -> Resize:
    """`options` are align_corners, if it applies, and any factors."""
    mode, antialias = _STOCK[name]
    corners, *factors = (None, *options) if mode.startswith(("nearest", "area")) else options
    return _call(
        (dtype, dtype), layouts, name, tuple(factors) if any(factors) else None, mode, corners, None, antialias
    )


def _override_kernels(overrides: Overrides, name: str) -> None:
    known = _STOCK[name]
    stocks = {FORWARD: f"aten::{name}", BACKWARD: f"aten::{name}_backward"}

    def run(pass_name: str, layout: str, shape: Shape, options: Sequence[Any], image: Tensor, *others: Any) -> Tensor:
        one = _rerouted(name, image.dtype, (layout, layout), options).passes[pass_name]
        if kernel := one.kernel([image], [tuple(shape)]):
            return tape.laid_out(tape.launch(kernel, [image])[0], layout)
        if known.mode == "lanczos" or (pass_name == BACKWARD and needs_deterministic_stock(image)):
            return one.without_kernel([image], [tuple(shape)])[0]
        return tape.call_stock(stock(stocks[pass_name], overrides.device), image, *others, *options)

    def forward(input: Tensor, size: Any, *options: Any) -> Tensor:
        layout = _stock_layout(input) if name in _KEEP_FORMAT or known.mode != "area" else CHANNELS_FIRST
        return run(FORWARD, layout, size, options, input, size)

    def backward(grad: Tensor, size: Any, shape: Any, *options: Any) -> Tensor:
        return run(
            BACKWARD, _stock_layout(grad) if name in _KEEP_FORMAT else CHANNELS_FIRST, shape, options, grad, size, shape
        )

    def pool_backward(grad: Tensor, input: Tensor) -> Tensor:
        return run(
            BACKWARD, _stock_layout(input) if name in _KEEP_FORMAT else CHANNELS_FIRST, input.shape, (), grad, input
        )

    overrides.kernel(stocks[FORWARD], forward)
    overrides.kernel(stocks[BACKWARD], pool_backward if known.mode == "area" else backward)


@functools.cache
def _slow_linear() -> Callable[..., Tensor]:
    """What PyTorch's `interpolate` calls in deterministic mode, from before `_linear` took its place."""
    return private.deterministic_linear_resize


def _linear(input: Tensor, *arguments: Any) -> Tensor:
    if not (input.is_cuda and input.is_floating_point()) or is_exporting():
        return _slow_linear()(input, *arguments)
    op = torch.ops.aten.upsample_bilinear2d if input.ndim == 4 else torch.ops.aten.upsample_trilinear3d
    with private.without_autocast():  # The decomposition keeps the dtype.
        return op.vec(input, *arguments)


def _keep_whole(name: str, device: str, decomposition: Any, input: Tensor, size: Any, *options: Any) -> Tensor:
    """Inductor would turn the operator into indexing, and its gradient into a scatter."""
    *corners, factors = options
    if not (is_compiling() and input.device.type == device and input.is_floating_point()):
        return decomposition(input, size, *options)
    if _STOCK[name].antialias and _STOCK[name].mode != "lanczos" and input.is_cuda and autocast_dtype(input):
        input = input.float()  # Of the decompositions, only these pass through autocast.
    layout, out_size = (
        _stock_layout(input),
        private.decompositions.upsample_compute_output_size(input.shape, size, factors),
    )
    layouts = layout if name in _KEEP_FORMAT else CHANNELS_FIRST, layout
    forward = _rerouted(name, input.dtype, layouts, constant([*corners, *(factors or ())])).passes[FORWARD]
    return forward.op([input], autograd.flatten([out_size]), forward.call.text)[0]
