"""ROIAlign over one map or a feature pyramid, with the signatures of `torchvision.ops`."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import arguments
from ...ops.operator import FORWARD, RESULT
from ...ops.roi_align import OPERATOR, RoiAlignWorkload
from ...ops.roi_align.workload import MODES, map_shapes
from ...runtime.workload import CHANNELS_FIRST
from .. import autograd, tape
from ..call import Call, Site, Slot
from ..library import register, traceable
from ..reroute import vision
from ..reroute.overrides import Overrides, needs_deterministic_stock
from ..tensors import Ints, Shape, check_tensors, constant, dtype_name, layout_of

Boxes = Tensor | Sequence[Tensor]
_FORWARD, _BACKWARD = "torchvision::roi_align", "torchvision::_roi_align_backward"
_TORCHVISION = "torchvision.ops.roi_align"  # The module. The function of that name hides it.


@register
@dataclasses.dataclass(frozen=True, eq=False)
class RoiAlign(Call):
    operator = OPERATOR
    stock_is_taped = True
    when_empty = math.nan  # With no image, every batch index is out of range.
    output_size: Any
    spatial_scale: Any
    sampling_ratio: Any
    aligned: Any
    mode: Any = "avg"
    canonical_scale: Any = 224
    canonical_level: Any = 4

    def workload(self, site: Site) -> RoiAlignWorkload:
        # A rerouted call's results are contiguous, as torchvision's are, but forward reads its input in place.
        layout = layout_of(site.first) if self.rerouted and site.pass_name == FORWARD else self.slot("data").layout
        workload = RoiAlignWorkload.create(
            map_shapes("x" if len(site.shapes["data"]) > 1 else "input", site.shapes["data"]),
            *(self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned, self.mode),
            dtype=self.slot("data").dtype,
            boxes_dtype=self.slot("rois").dtype,
            direction=site.pass_name,
            layout=layout,
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
        )
        boxes = site.shape("rois")[:1] if self.rerouted else ()  # For `record()` to write.
        return workload.timed_on(boxes[0], workload.box_pixels) if any(boxes) else workload

    def result_shape(self, site: Site) -> Shape:
        return site.shape("rois")[0], site.first.shape[1], *arguments.per_axis("output_size", self.output_size, 2)

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        (image, rois), shape = map(vision.widened, tensors), site.shape("data")
        pooling, sampling = (self.spatial_scale, *self.output_size), (self.sampling_ratio, self.aligned)
        if site.pass_name == FORWARD:
            return [vision.run_stock(_FORWARD, image, rois, *pooling, *sampling)]
        if needs_deterministic_stock(image):
            tape.abandon()
            pool = importlib.import_module(_TORCHVISION)._roi_align
            return [autograd.transposed(lambda data: pool(data, rois, *pooling, *sampling), shape, image)]
        return [vision.run_stock(_BACKWARD, image, rois, *pooling, *shape, *sampling)]


@functools.lru_cache(4096, typed=True)
def _call(dtypes: tuple[torch.dtype, ...], layout: str, levels: int, rerouted: bool, *attributes: Any) -> RoiAlign:
    dtype, boxes_dtype = map(dtype_name, dtypes)
    slots = [
        *[Slot("data", dtype, layout)] * levels,
        Slot("rois", boxes_dtype, CHANNELS_FIRST),
        Slot(RESULT, dtype, layout),
    ]
    if attributes[4:] and arguments.one_of("mode", attributes[4], MODES) != "avg":
        slots.append(Slot("index", "int32", layout))
    return RoiAlign(tuple(slots), None, rerouted, *attributes)


def _rois(name: str, features: Tensor, boxes: Boxes) -> Tensor:
    """[K, 5], in a dtype that the kernels take beside these features."""
    wide = torch.promote_types(features.dtype, torch.float32)
    listed = isinstance(boxes, list | tuple)
    parts: Any = boxes if listed else [boxes]
    for part in parts:
        if not isinstance(part, Tensor):
            raise TypeError(f"boxes must be a tensor or a list of tensors, got {type(part).__name__}")
        check_tensors(**{name: features}, boxes=part)
        if part.ndim != 2 or part.shape[1] != 5 - listed:
            raise ValueError(f"boxes must be one [K, 5] tensor or a list of [L, 4] ones, got shape {tuple(part.shape)}")
    if not listed:
        return parts[0].detach() if parts[0].dtype == features.dtype else parts[0].detach().to(wide)
    # In 16 bits, a large batch index would be rounded.
    rows = [torch.nn.functional.pad(part.detach().to(wide), (1, 0), value=image) for image, part in enumerate(parts)]
    return torch.cat(rows) if rows else features.new_empty((0, 5), dtype=wide)


def _pool(name: str, maps: Sequence[Tensor], boxes: Boxes, *attributes: Any) -> Tensor:
    rois = _rois(name, maps[0], boxes)
    call = _call((maps[0].dtype, rois.dtype), layout_of(maps[0]), len(maps), False, *constant(attributes))
    return autograd.run(call.passes[FORWARD], [*maps, rois])[0]


@traceable
def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: Ints = -1,
    aligned: bool = False,
    mode: str = "avg",
) -> Tensor:
    """As in `torchvision.ops`; `mode` "max" takes the largest sample. The result has the input's memory format."""
    check_tensors(input=input)
    return _pool("input", [input], boxes, output_size, spatial_scale, sampling_ratio, aligned, mode)


class RoIAlign(torch.nn.Module):
    """See `roi_align`."""

    def __init__(
        self,
        output_size: Ints,
        spatial_scale: float,
        sampling_ratio: Ints,
        aligned: bool = False,
        mode: str = "avg",
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale, self.sampling_ratio = output_size, spatial_scale, sampling_ratio
        self.aligned, self.mode = aligned, mode

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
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
        output_size: Ints,
        sampling_ratio: Ints,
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

    def forward(self, x: Mapping[str, Tensor], boxes: Boxes, image_shapes: Sequence[Sequence[int]]) -> Tensor:
        """`x` goes from the finest map to the coarsest. The result has the dtype and memory format of the first."""
        if not isinstance(x, Mapping | torch.fx.Proxy):
            raise TypeError(f"x must be a dict of feature maps, got {type(x).__name__}")
        is_traced = torch.compiler.is_compiling() or isinstance(x, torch.fx.Proxy)
        if self.scales is None and not is_traced and not torch.overrides.has_torch_function(tuple(x.values())):
            self.scales = _infer_scales(_levels(x, self.featmap_names), image_shapes)
        attributes = self.sampling_ratio, self.aligned, self.mode, self.canonical_scale, self.canonical_level
        names, first = list(self.featmap_names), x if isinstance(x, torch.fx.Proxy) else next(iter(x.values()), None)
        return _pool_pyramid(first, x, names, boxes, image_shapes, self.output_size, self.scales, *attributes)

    def extra_repr(self) -> str:
        return _describe(self, "featmap_names", "output_size", "sampling_ratio", "aligned", "mode")


@traceable
def _pool_pyramid(
    _: Any, x: Any, names: Any, boxes: Boxes, image_shapes: Any, size: Any, scales: Any, *rest: Any
) -> Any:
    """Its first argument is for `torch.fx`, which looks for its proxies in no dict."""
    maps = _levels(x, names)
    scales = _infer_scales(maps, image_shapes) if scales is None else scales
    return _pool("x", [one.to(maps[0].dtype) for one in maps], boxes, size, scales, *rest)


def _levels(x: Mapping[str, Tensor], names: Sequence[str]) -> list[Tensor]:
    maps = [one for name, one in x.items() if name in names]
    if not maps:
        raise ValueError(f"x must hold some of {list(names)}, got {list(x)}")
    for one in maps:
        check_tensors(x=one)
        if one.ndim != 4 or one.device != maps[0].device:
            raise ValueError(f"x must have 4 axes and one device at every level, got {one.ndim} on {one.device}")
    return maps


def _infer_scales(maps: Sequence[Tensor], image_shapes: Sequence[Sequence[int]]) -> list[float]:
    """The power of two nearest to each map's height over the tallest image's."""
    if not arguments.is_sequence(image_shapes) or not image_shapes:
        raise ValueError(f"image_shapes must be a list with each image's height and width, got {image_shapes!r}")
    tallest = max(arguments.per_axis("image_shapes", shape, 2)[0] for shape in constant(image_shapes))
    scales = [2.0 ** round(math.log2(max(1, int(one.shape[2])) / tallest)) for one in maps]
    if scales != sorted(scales, reverse=True):
        raise ValueError(f"x must go from the finest map to the coarsest, got heights {[one.shape[2] for one in maps]}")
    return scales


def _describe(module: torch.nn.Module, *names: str) -> str:
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in names)


def install(overrides: Overrides) -> None:
    if not importlib.util.find_spec("torchvision"):
        return
    module: Any = importlib.import_module(_TORCHVISION)
    vision.override(overrides, _FORWARD, OPERATOR, _rerouted, _autocast, boxes_at=1)
    # In deterministic mode torchvision leaves its operator for a slow decomposition, wherever this says it can.
    can_decompose, served = module.is_compile_supported, overrides.device
    overrides.attribute(module, "is_compile_supported", lambda device: device != served and can_decompose(device))


def _rerouted(input: Tensor, rois: Tensor, *numbers: Any) -> tuple[RoiAlign, list[Tensor]]:
    scale, height, width, *sampling = constant(numbers)
    return _call((input.dtype, rois.dtype), CHANNELS_FIRST, 1, True, (height, width), scale, *sampling), [input, rois]


def _autocast(input: Tensor, rois: Tensor, *others: Any) -> tuple:
    return input, vision.widened(rois), *others
