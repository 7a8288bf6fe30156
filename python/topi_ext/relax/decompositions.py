"""How a training step splits the operators that would otherwise have no gradient, or another than in PyTorch.

The gradient of `where` selects and does not multiply, so it stops the NaN that arises at a singular point.
"""

from collections.abc import Callable
from typing import Any

import torch

from .importers import stock_decompositions

aten = torch.ops.aten
_STOCK = stock_decompositions([aten.binary_cross_entropy, aten.linalg_vector_norm, aten.sinc])


@torch.library.custom_op("topi_ext::without_gradient", mutates_args=())
def without_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """Marks where `detach` and `no_grad` cut the graph, since decomposing it leaves no trace of either."""
    return tensor.clone()


without_gradient.register_fake(torch.empty_like)


def _flat_at_zero(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x == 0, 0, x)


def _vector_norm(x: torch.Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **dtype: Any) -> Any:
    if order < 0:  # One zero makes the whole norm zero.
        x = torch.where((x == 0).any(dim or tuple(range(x.ndim)), keepdim=True), 0, x)
    return _STOCK[aten.linalg_vector_norm.default](_flat_at_zero(x), order, dim, keepdim, **dtype)


def _deviation(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return _flat_at_zero(wide.var(dim, correction=correction, keepdim=keepdim)).sqrt().to(x.dtype)


def _with_mean(spread: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def both(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        return spread(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)

    return both


def _safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Attention's, which gives zeros for a row that is all masked."""
    is_masked = ~(x != -torch.inf).any(dim, keepdim=True)
    return torch.where(is_masked, 0, torch.where(is_masked, 0, x).softmax(dim, dtype))


def _binary_cross_entropy(x: torch.Tensor, target: torch.Tensor, weight: Any = None, reduction: int = 1) -> Any:
    """PyTorch bounds the logarithms and the slope apart, so that a saturated sigmoid has a finite gradient."""
    fixed, wide = without_gradient(x), torch.promote_types(x.dtype, torch.float32)
    slope = without_gradient((fixed - target).to(wide) / (fixed * (1 - fixed)).to(wide).clamp(min=1e-12))
    losses = _STOCK[aten.binary_cross_entropy.default](fixed, target, None, 0) + (x - fixed) * slope
    losses = losses if weight is None else losses * weight
    return (torch.clone, torch.mean, torch.sum)[reduction](losses).to(x.dtype)


def _slice_scatter(
    x: torch.Tensor, part: torch.Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> torch.Tensor:
    """What assigning to a slice becomes."""
    places = range(x.shape[dim])[start:end:step]
    if not places:
        return x.clone()
    if places.step == 1:
        after = x.narrow(dim, places.stop, x.shape[dim] - places.stop)
        return torch.cat([x.narrow(dim, 0, places.start), part.to(x.dtype), after], dim)
    offset = torch.arange(x.shape[dim], device=x.device) - places.start
    is_assigned = (offset >= 0) & (offset % places.step == 0) & (offset < len(places) * places.step)
    spread = part.to(x.dtype).index_select(dim, (offset // places.step).clamp(0, len(places) - 1))
    return torch.where(is_assigned.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim)), spread, x)


def _diagonal(x: torch.Tensor, offset: int = 0, first: int = 0, second: int = 1) -> torch.Tensor:
    rows, columns = (matrices := x.movedim((first, second), (-2, -1))).shape[-2:]
    count = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    return matrices.flatten(-2)[..., max(offset, -offset * columns) :: columns + 1][..., :count].clone()


DECOMPOSITIONS = {
    aten.slice_scatter.default: _slice_scatter,
    aten.diagonal.default: _diagonal,
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.sinc.default: lambda x: _STOCK[aten.sinc.default](_flat_at_zero(x)),
    aten.xlogy.Tensor: lambda x, y: x * torch.where((x == 0) & (y <= 0), 1, y).log(),
    aten._safe_softmax.default: _safe_softmax,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.std.correction: _deviation,
    aten.std_mean.correction: _with_mean(_deviation),
    aten.var_mean.correction: _with_mean(torch.var),
}
