"""`grid_sample`. PyTorch's kernels and cuDNN's are rerouted below autograd, so its autocast and derivatives stay."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.grid_sample import BACKWARD_GRID, OPERATOR, GridSampleWorkload
from ...ops.grid_sample.geometry import BICUBIC, BILINEAR, MODES, PADDINGS, ZEROS
from ...ops.operator import BACKWARD, FORWARD, RESULT
from ...runtime.workload import CHANNELS_FIRST
from .. import autograd, private, tape
from ..call import Call, Site, Slot
from ..library import register, traceable
from ..reroute.overrides import Overrides, stock
from ..tensors import Shape, autocast_dtype, dtype_name, layout_of, require_tensors
from . import sampling_formulas as formulas

_CUDNN = "aten::cudnn_grid_sampler"
_CUDNN_OPTIONS = MODES.index(BILINEAR), PADDINGS.index(ZEROS), True  # The only ones that it has.
Options = Sequence[Any]  # As PyTorch's kernels take them: the numbers of the mode and the padding, and align_corners.


@register
@dataclasses.dataclass(frozen=True, eq=False)
class GridSample(Call):
    operator = OPERATOR
    mode: str
    padding_mode: str
    align_corners: bool

    def workload(self, site: Site) -> GridSampleWorkload:
        data, grid = self.slot("data"), self.slot("grid")
        if self.rerouted and grid.dtype != data.dtype:
            raise TypeError(f"grid must be {data.dtype}, as input is, got {grid.dtype}")
        workload = GridSampleWorkload.create(
            *(site.shape("data"), site.shape("grid"), self.mode, self.padding_mode, self.align_corners),
            dtype=data.dtype,
            grid_dtype=grid.dtype,
            layout=data.layout,
            result_layout=self.slot(RESULT).layout,
        )
        if self.rerouted and workload.is_empty:
            raise ValueError("a tensor is empty")
        workload = workload.for_pass(site.pass_name, site.flags.deterministic)
        drops_nan = self.rerouted and self.mode != BICUBIC and site.pass_name != BACKWARD
        return dataclasses.replace(workload, drops_nan=drops_nan)

    def result_shape(self, site: Site) -> Shape:
        return *site.shape("data")[:2], *site.shape("grid")[1:-1]

    def differentiable_pass(self, site: Site, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        grad, grid, options = tensors[RESULT], tensors["grid"], (self.mode, self.padding_mode, self.align_corners)
        if site.pass_name == BACKWARD_GRID:
            (found,) = formulas.gradients(lambda at: formulas.at_grid(tensors["data"].to(at), at, *options), grad, grid)
            return {"grid": found}
        is_finite, data = grid.isfinite().all(-1, keepdim=True), grad.new_zeros(site.shape("data"))
        grad, grid = torch.where(is_finite.movedim(-1, 1), grad, 0), torch.where(is_finite, grid, 0)
        (found,) = formulas.gradients(lambda image: formulas.at_grid(image, grid.to(image), *options), grad, data)
        return {"data": found}


@functools.lru_cache(4096)
def _call(dtypes: tuple[torch.dtype, ...], layouts: tuple[str, str], rerouted: bool, *options: Any) -> GridSample:
    """`dtypes` are the input's and the grid's, and `layouts` the input's and the result's."""
    dtype, grid_dtype = map(dtype_name, dtypes)
    slots = Slot("data", dtype, layouts[0]), Slot("grid", grid_dtype, CHANNELS_FIRST), Slot(RESULT, dtype, layouts[1])
    return GridSample(slots, None, rerouted, *options)


@traceable
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """As in `torch.nn.functional`, but a float32 grid may sample 16-bit features.

    The result has the input's memory format, and outside autocast its dtype.
    """
    require_tensors(input=input, grid=grid)
    options = (
        arguments.one_of("mode", mode, MODES),
        arguments.one_of("padding_mode", padding_mode, PADDINGS),
        align_corners is not None and arguments.flag("align_corners", align_corners),
    )
    if (narrow := autocast_dtype(input)) and (input.is_cpu or not input.dtype == grid.dtype == narrow):
        input, grid = input.float(), grid if grid.dtype == torch.float64 else grid.float()
    forward = _call((input.dtype, grid.dtype), (layout_of(input),) * 2, False, *options).passes[FORWARD]
    return autograd.run_unless_empty(forward, [input, grid])


def install(overrides: Overrides) -> None:
    for rank in (2, 3):
        _override_own_kernels(overrides, f"aten::grid_sampler_{rank}d", rank)
    if private.has_kernel(_CUDNN, overrides.device.upper()):
        _override_cudnn(overrides, stock(_CUDNN, overrides.device), stock(f"{_CUDNN}_backward", overrides.device))


def _override_own_kernels(overrides: Overrides, name: str, rank: int) -> None:
    def forward(input: Tensor, grid: Tensor, *options: Any) -> Tensor:
        theirs = functools.partial(tape.call_stock, stock(name, overrides.device), input, grid, *options)
        return _forward(input, grid, options, theirs) if _is_known(input, rank, options) else theirs()

    def backward(grad: Tensor, input: Tensor, grid: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
        *options, wanted = others
        kernel = stock(f"{name}_backward", overrides.device)
        theirs = functools.partial(tape.call_stock, kernel, grad, input, grid, *options)
        if not _is_known(input, rank, options):
            return theirs(wanted)
        return _backward(grad, input, grid, options, wanted, theirs)

    overrides.kernel(name, forward)
    overrides.kernel(f"{name}_backward", backward)


def _override_cudnn(
    overrides: Overrides, stock_forward: Callable[..., Any], stock_backward: Callable[..., Any]
) -> None:
    def forward(input: Tensor, grid: Tensor) -> Tensor:
        theirs = functools.partial(tape.call_stock, stock_forward, input, grid)
        return _forward(input, grid, _CUDNN_OPTIONS, theirs) if input.ndim == 4 else theirs()

    def backward(input: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        theirs = functools.partial(tape.call_stock, stock_backward, input, grid, grad)
        return _backward(grad, input, grid, _CUDNN_OPTIONS, [True, True], lambda _: theirs())

    overrides.kernel(_CUDNN, forward)
    overrides.kernel(f"{_CUDNN}_backward", backward)


def _is_known(input: Tensor, rank: int, options: Options) -> bool:
    return input.ndim == rank + 2 and 0 <= options[0] < len(MODES) and 0 <= options[1] < len(PADDINGS)


def _kernel(
    name: str, tensors: list[Tensor], input: Tensor, options: Options, theirs: Callable[[], Any]
) -> Callable[[], Tensor] | None:
    """What runs our kernel for a pass, unless the stock one is to run. Its result is contiguous, as stock's is."""
    grid, (mode, padding, align_corners) = tensors[-1], options
    layouts = (
        CHANNELS_FIRST if name == BACKWARD else layout_of(input),
        CHANNELS_FIRST if name == FORWARD else layout_of(tensors[0]),
    )
    call = _call((input.dtype, grid.dtype), layouts, True, MODES[mode], PADDINGS[padding], align_corners)
    shapes = {FORWARD: [], BACKWARD: [input.shape], BACKWARD_GRID: [grid.shape]}[name]
    kernel = call.passes[name].kernel(tensors, shapes, None, lambda: [theirs()])
    return None if kernel is None else lambda: tape.launch(kernel, tensors)[0]


def _forward(input: Tensor, grid: Tensor, options: Options, theirs: Callable[[], Tensor]) -> Tensor:
    return (_kernel(FORWARD, [input, grid], input, options, theirs) or theirs)()


def _backward(
    grad: Tensor, input: Tensor, grid: Tensor, options: Options, wanted: Sequence[bool], theirs: Callable[..., Any]
) -> tuple[Tensor | None, ...]:
    """`theirs` takes which gradients are wanted. It always gives the grid's."""

    def their_grid_gradient() -> Tensor:
        return theirs([False, True])[1]

    for_input = wanted[0] and _kernel(BACKWARD, [grad, grid], input, options, lambda: theirs([True, False])[0])
    for_grid = wanted[1] and _kernel(BACKWARD_GRID, [grad, input, grid], input, options, their_grid_gradient)
    if not for_input and (wanted[0] or not for_grid):
        return theirs(wanted)
    to_input = for_input() if for_input else None
    if wanted[1]:
        return to_input, (for_grid or their_grid_gradient)()
    return to_input, tape.call(torch.ops.aten.zeros_like.default, grid, memory_format=torch.contiguous_format)
