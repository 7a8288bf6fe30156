"""ROIAlign over one map or a feature pyramid, with the signatures of `torchvision.ops`."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..ops import arguments
from ..ops.roi_align import RoiAlignWorkload
from ..ops.roi_align.workload import map_shapes
from .launch import check_tensors, dtype_name, empty, hashable, in_memory, launch, layout_of

Boxes = torch.Tensor | Sequence[torch.Tensor]

_transposed = functools.lru_cache(4096)(RoiAlignWorkload.transposed)
_create = functools.lru_cache(4096, typed=True)(RoiAlignWorkload.create)


def _run(workload: RoiAlignWorkload, images: Sequence[Any], rois: torch.Tensor, outputs: Sequence[Any]) -> None:
    sources, results = ([in_memory(one, workload.layout) for one in group] for group in (images, outputs))
    launch(workload, [*sources, rois], results, boxes=len(rois))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, workload: RoiAlignWorkload, rois: torch.Tensor, *maps: torch.Tensor) -> torch.Tensor:
        specs = workload.pooled(workload.op, len(rois))
        out, *index = (empty(spec.shape, workload.layout, spec.dtype, rois.device) for spec in specs)
        ctx.workload = workload
        ctx.save_for_backward(rois, *index)
        if len(rois) and workload.batch:
            _run(workload, maps, rois, [out, *index])
        else:
            out.fill_(math.nan)  # With no image, every batch index is out of range.
        return out

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rois, *index = ctx.saved_tensors
        return None, None, *_Scatter.apply(_transposed(ctx.workload), rois, incoming, *index)


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, workload: RoiAlignWorkload, rois: torch.Tensor, *pooled: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        maps = tuple(empty(spec.shape, workload.layout, spec.dtype, rois.device) for spec in workload.outputs)
        ctx.workload = workload
        ctx.save_for_backward(rois)
        if not len(rois) or not workload.batch:
            return tuple(one.zero_() for one in maps)
        _run(workload, pooled, rois, maps)
        return maps

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        if ctx.workload.mode == "max":
            raise NotImplementedError("mode 'max' has no second derivative")
        return None, None, _Pool.apply(_transposed(ctx.workload), *ctx.saved_tensors, *incoming)


def _rois(name: str, features: torch.Tensor, boxes: Boxes) -> torch.Tensor:
    """[K, 5], in a dtype that the kernels take beside these features."""
    wide = torch.promote_types(features.dtype, torch.float32)
    listed = isinstance(boxes, list | tuple)
    parts: Any = boxes if listed else [boxes]
    for part in parts:
        if not isinstance(part, torch.Tensor):
            raise TypeError(f"boxes must be a tensor or a list of tensors, got {type(part).__name__}")
        check_tensors(**{name: features}, boxes=part)
        if part.ndim != 2 or part.shape[1] != 5 - listed:
            raise ValueError(f"boxes must be one [K, 5] tensor or a list of [L, 4] ones, got shape {tuple(part.shape)}")
    if not listed:
        return parts[0].detach() if parts[0].dtype == features.dtype else parts[0].detach().to(wide)
    # In 16 bits, a large batch index would be rounded.
    rows = [torch.nn.functional.pad(part.detach().to(wide), (1, 0), value=image) for image, part in enumerate(parts)]
    return torch.cat(rows) if rows else features.new_empty((0, 5), dtype=wide)


def _check_maps(name: str, maps: Sequence[torch.Tensor]) -> None:
    for one in maps:
        check_tensors(**{name: one})
        if one.device != maps[0].device:
            raise ValueError(f"{name} must be on one device at every level, got {one.device} and {maps[0].device}")
    _map_shapes(name, tuple(tuple(one.shape) for one in maps))


_map_shapes = functools.lru_cache(4096)(map_shapes)


def _pool(name: str, maps: Sequence[torch.Tensor], boxes: Boxes, *attributes: Any, **options: Any) -> torch.Tensor:
    rois = _rois(name, maps[0], boxes)
    workload = _create(
        tuple(tuple(one.shape) for one in maps),
        *hashable(attributes),
        dtype=dtype_name(maps[0]),
        boxes_dtype=dtype_name(rois),
        layout=layout_of(maps[0]),
        **options,
    )
    return _Pool.apply(workload, rois, *maps)


def roi_align(
    input: torch.Tensor,
    boxes: Boxes,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int | Sequence[int] = -1,
    aligned: bool = False,
    mode: str = "avg",
) -> torch.Tensor:
    """As in `torchvision.ops`; `mode` "max" takes the largest sample. The result has the input's memory format."""
    _check_maps("input", [input])
    return _pool("input", [input], boxes, output_size, spatial_scale, sampling_ratio, aligned, mode)


class RoIAlign(torch.nn.Module):
    """See `roi_align`."""

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int | Sequence[int],
        aligned: bool = False,
        mode: str = "avg",
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale, self.sampling_ratio = output_size, spatial_scale, sampling_ratio
        self.aligned, self.mode = aligned, mode

    def forward(self, input: torch.Tensor, rois: Boxes) -> torch.Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned, self.mode
        )

    def extra_repr(self) -> str:
        return _describe(self, "output_size", "spatial_scale", "sampling_ratio", "aligned", "mode")


class MultiScaleRoIAlign(torch.nn.Module):
    """As in `torchvision.ops`, but one kernel serves all levels and routes each box to its own."""

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: int | Sequence[int],
        sampling_ratio: int | Sequence[int],
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
        aligned: bool = False,
        mode: str = "avg",
    ) -> None:
        super().__init__()
        self.featmap_names, self.sampling_ratio = featmap_names, sampling_ratio
        self.output_size = arguments.per_axis("output_size", output_size, 2)
        self.canonical_scale, self.canonical_level = canonical_scale, canonical_level
        self.aligned, self.mode = aligned, mode
        self.scales: list[float] | None = None  # Inferred at the first call, unless set.

    def forward(
        self, x: Mapping[str, torch.Tensor], boxes: Boxes, image_shapes: Sequence[Sequence[int]]
    ) -> torch.Tensor:
        """`x` goes from the finest map to the coarsest. The result has the dtype and memory format of the first."""
        if not isinstance(x, Mapping):
            raise TypeError(f"x must be a dict of feature maps, got {type(x).__name__}")
        maps = [one for name, one in x.items() if name in self.featmap_names]
        if not maps:
            raise ValueError(f"x must hold some of {list(self.featmap_names)}, got {list(x)}")
        _check_maps("x", maps)
        if self.scales is None:
            self.scales = _infer_scales(maps, image_shapes)
        return _pool(
            "x",
            [one.to(maps[0].dtype) for one in maps],
            boxes,
            *(self.output_size, self.scales, self.sampling_ratio, self.aligned, self.mode),
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
        )

    def extra_repr(self) -> str:
        return _describe(self, "featmap_names", "output_size", "sampling_ratio", "aligned", "mode")


def _infer_scales(maps: Sequence[torch.Tensor], image_shapes: Sequence[Sequence[int]]) -> list[float]:
    """The power of two nearest to each map's height over the tallest image's."""
    if not arguments.is_sequence(image_shapes) or not image_shapes:
        raise ValueError(f"image_shapes must be a list with each image's height and width, got {image_shapes!r}")
    tallest = max(arguments.per_axis("image_shapes", shape, 2)[0] for shape in image_shapes)
    scales = [2.0 ** round(math.log2(one.shape[2] / tallest)) for one in maps]
    if scales != sorted(scales, reverse=True):
        raise ValueError(f"x must go from the finest map to the coarsest, got heights {[one.shape[2] for one in maps]}")
    return scales


def _describe(module: torch.nn.Module, *names: str) -> str:
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in names)
