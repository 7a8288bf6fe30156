"""`multi_scale_deformable_attention`. PyTorch has none, so `enable()` swaps it in for other libraries' functions."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.deformable_attention import OPERATOR, AttentionWorkload
from ...ops.deformable_attention.by_levels import by_levels
from ...ops.deformable_attention.workload import level_sizes
from ...ops.operator import FORWARD, RESULT
from ...runtime.workload import CHANNELS_FIRST
from .. import autograd, private
from ..call import Call, Site, Slot
from ..constants import kept_beside
from ..library import register, traceable
from ..reroute import attention_swaps
from ..reroute.overrides import Overrides, stock
from ..tensors import Shape, constant, dtype_name, require_tensors
from . import sampling_formulas as formulas

Sizes = Tensor | Sequence[Sequence[int]]
_OPERANDS = ("value", "shapes", "locations", "weights")
_DIFFERENTIABLE = ("value", "locations", "weights")


@register
@dataclasses.dataclass(frozen=True, eq=False)
class DeformableAttention(Call):
    operator = OPERATOR
    points: Any
    in_pixels: bool

    def workload(self, site: Site) -> AttentionWorkload:
        shapes, dtypes = list(map(site.shape, _OPERANDS)), [self.slot(name).dtype for name in _DIFFERENTIABLE]
        forward = AttentionWorkload.create(shapes, dtypes, self.points, self.in_pixels)
        return forward.for_pass(site.pass_name, site.flags.deterministic)

    def result_shapes(self, site: Site) -> Sequence[Shape]:
        if site.pass_name != FORWARD:
            return list(map(site.shape, _DIFFERENTIABLE))
        batch, _, heads, channels = site.shape("value")
        return [(batch, site.shape("locations")[1], heads * channels)]

    def differentiable_pass(self, site: Site, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        formula = functools.partial(self._formula, tensors["shapes"])
        found = formulas.gradients(formula, tensors[RESULT], *(tensors[name] for name in _DIFFERENTIABLE))
        return dict(zip(_DIFFERENTIABLE, found))

    def _formula(self, shapes: Tensor, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        (batch, _, heads, channels), volumes = value.shape, shapes.prod(1)
        levels = torch.cat([shapes, (volumes.cumsum(0) - volumes)[:, None]], 1)
        counts = self.points or [weights.shape[-1]] * len(shapes)
        *size, first_pixels = torch.cat([row.expand(count, -1) for row, count in zip(levels, counts)]).unbind(1)
        x, y = locations.flatten(3, -2).unbind(-1)
        if self.in_pixels:
            positions = [torch.where(at > -1, at, at - 1) for at in (y, x)]
        else:
            positions = [at * length - 0.5 for at, length in zip((y, x), size)]
        image, head = (torch.arange(count, device=value.device) for count in (batch, heads))

        def read(pixels: Tensor) -> Tensor:
            return value[image[:, None, None, None], first_pixels + pixels, head[:, None]]

        samples = formulas.weighted_sum(read, list(map(formulas.linear_taps, positions)), size)
        return (samples * weights.flatten(3)[..., None]).sum(3).reshape(batch, -1, heads * channels)

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The loop that the libraries run. It waits for the sizes of the levels."""
        *grad, value, shapes, locations, weights = tensors
        wide = torch.promote_types(value.dtype, torch.float32)
        with private.with_autograd(), torch.set_grad_enabled(bool(grad)):
            leaves = [one.detach().to(wide).requires_grad_(bool(grad)) for one in (value, locations, weights)]
            out = by_levels(_StockSampling.apply, leaves, shapes.tolist(), self.points)
            return torch.autograd.grad(out, leaves, grad[0].to(wide)) if grad else [out]


class _StockSampling(torch.autograd.Function):
    """PyTorch's own bilinear kernels, which `enable()` would otherwise reroute and build kernels for."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(image, grid)
        return stock("aten::grid_sampler_2d", image.device.type)(image, grid, 0, 0, False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        kernel = stock("aten::grid_sampler_2d_backward", grads[0].device.type)
        return kernel(*grads, *ctx.saved_tensors, 0, 0, False, [True, True])


@functools.lru_cache(4096)
def _call(dtypes: tuple[torch.dtype, ...], rerouted: bool, *attributes: Any) -> DeformableAttention:
    names = map(dtype_name, (*dtypes, dtypes[0]))
    slots = tuple(Slot(operand, dtype, CHANNELS_FIRST) for operand, dtype in zip((*_OPERANDS, RESULT), names))
    return DeformableAttention(slots, None, rerouted, *attributes)


def _filled(sizes: Sequence[Sequence[Any]], device: torch.device) -> Tensor:
    """A copy from the host would wait for the device, and could not go into a CUDA graph."""
    sides = [torch.full((1,), side, dtype=torch.int64, device=device) for size in sizes for side in size]
    return torch.cat(sides).view(-1, 2)


def _on_device(shapes: Sizes, value: Tensor) -> Tensor:
    """The levels' sizes beside `value`. Those that the host can read are checked."""
    is_plain = private.is_plain([value])
    if isinstance(shapes, Tensor):
        if shapes.is_floating_point() or shapes.is_complex() or shapes.dtype == torch.bool:
            raise TypeError(f"shapes must be a tensor of integers, got {shapes.dtype}")
        if not (shapes.is_cpu and is_plain and private.is_plain([shapes])):
            return shapes.to(value.device, torch.int64)
    elif not is_plain and arguments.is_sequence(shapes) and _are_symbolic(shapes):
        return _filled(shapes, value.device)
    sizes = level_sizes("shapes", constant(shapes))
    if not sizes:
        raise ValueError("shapes must have a level, got none")
    if value.ndim == 4 and (pixels := sum(map(math.prod, sizes))) != value.shape[1]:
        raise ValueError(f"value must have {pixels} pixels to go with the shapes {sizes}, got {value.shape[1]}")
    return kept_beside(value, _filled, sizes)


def _are_symbolic(sizes: Sequence[Any]) -> bool:
    return any(isinstance(side, torch.SymInt) for size in sizes if arguments.is_sequence(size) for side in size)


@traceable
def attend(
    value: Tensor,
    shapes: Sizes,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int] | None = None,
    in_pixels: bool = False,
    rerouted: bool = False,
) -> Tensor:
    """Raises TypeError or ValueError for what is no attention, even if the call is `rerouted`."""
    require_tensors(value=value, locations=locations, weights=weights)
    wide = torch.promote_types(value.dtype, torch.float32)
    locations, weights = (
        one if one.dtype in (value.dtype, torch.float64) else one.to(wide) for one in (locations, weights)
    )
    tensors = [value, _on_device(shapes, value), locations, weights]
    counts = None if points is None else arguments.integers("points", constant(points), 1)
    forward = _call(tuple(one.dtype for one in tensors), rerouted, counts, in_pixels).passes[FORWARD]
    if rerouted and private.is_plain(tensors) and not forward.route(tensors, ()).signature:
        forward.signature(tensors, (), forward.site(tensors, ()))
    return autograd.run_unless_empty(forward, tensors)


def multi_scale_deformable_attention(
    value: Tensor, shapes: Sizes, locations: Tensor, weights: Tensor, *, points: Sequence[int] | None = None
) -> Tensor:
    """For each query and head, the weighted sum of bilinear samples of `value`, as (batch, queries, heads x channels).

    `value` is (batch, pixels of all levels, heads, channels), and `shapes` holds each level's height and width.
    `locations` is (batch, queries, heads, levels, points, 2), as (x, y) from 0 to 1, and `weights` lacks its last axis.
    Given `points`, a count for each level, both have one axis for the levels and their points.
    """
    return attend(value, shapes, locations, weights, points)


def _rerouted(value: Tensor, shapes: Sizes, locations: Tensor, weights: Tensor, points: Any) -> Tensor:
    return attend(value, shapes, locations, weights, points, rerouted=True)


def install(overrides: Overrides) -> None:
    attention_swaps.install(overrides, _rerouted)
