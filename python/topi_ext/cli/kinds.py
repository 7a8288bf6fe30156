"""The operators that a workload file can name: their fields, their passes and their workloads."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..ops import arguments
from ..ops.conv import ConvWorkload
from ..ops.deform_conv import DeformWorkload
from ..ops.resize import ResizeWorkload
from ..ops.roi_align import RoiAlignWorkload
from ..runtime.workload import CHANNELS_LAST, Workload


class Variant(NamedTuple):
    """What a layer is run as."""

    pass_name: str
    dtype: str
    layout: str
    on_gpu: bool


class Kind(NamedTuple):
    required: tuple[str, ...]
    defaults: Mapping[str, Any]
    passes: tuple[str, ...]
    # The workloads that PyTorch's call runs for one pass, from all the fields.
    workloads: Callable[[Mapping[str, Any], Variant], list[Workload]]


def kernel_layout(weight: tuple[int, ...], layout: str) -> str:
    """That of a PyTorch weight in this memory format. Where the two formats are alike, it counts as contiguous."""
    return "OKI" if layout == CHANNELS_LAST and weight[1:2] != (1,) and math.prod(weight[2:]) > 1 else "OIK"


CONV_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def image_shape(layer: Mapping[str, Any], rank: int) -> tuple[int, ...]:
    shape = arguments.integers("input", layer["input"], 1)
    if len(shape) != rank + 2:
        raise ValueError(f"input must have {rank + 2} axes for {layer['op']}, got {layer['input']}")
    return shape


def _conv_arguments(layer: Mapping[str, Any], variant: Variant, rank: int, fields: Iterable[str]) -> dict[str, Any]:
    return dict(
        input_shape=image_shape(layer, rank),
        weight_shape=(weight := arguments.integers("weight", layer["weight"], 1)),
        **{field: layer[field] for field in fields},
        dtype=variant.dtype,
        layout=variant.layout,
        kernel_layout=kernel_layout(weight, variant.layout),
        tf32=arguments.flag("allow_tf32", layer["allow_tf32"]) and variant.on_gpu,
    )


def _conv(rank: int, transposed: bool) -> Kind:
    forward, backward = ("backward_data", "forward") if transposed else ("forward", "backward_data")
    directions = {"forward": forward, "data": backward, "weight": "backward_weight"}
    attributes = CONV_DEFAULTS | ({"output_padding": 0} if transposed else {})
    create: Callable[..., ConvWorkload] = ConvWorkload.create_transposed if transposed else ConvWorkload.create

    def workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
        arguments.flag("bias", layer["bias"])
        deterministic = arguments.flag("deterministic", layer["deterministic"]) and variant.on_gpu
        workload = create(**_conv_arguments(layer, variant, rank, attributes), deterministic=deterministic)
        return [workload.turned(directions[variant.pass_name])]

    defaults = {**attributes, "bias": False, "allow_tf32": True, "deterministic": False}
    return Kind(("input", "weight"), defaults, tuple(directions), workloads)


def _deform(rank: int) -> Kind:
    def workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
        plain = DeformWorkload.create(**_conv_arguments(layer, variant, rank, CONV_DEFAULTS))
        forward = plain.deformed(layer["offset_groups"], layer["mask"], layer["offset_dtype"])
        deterministic = arguments.flag("deterministic", layer["deterministic"])
        backward = (forward.turned(direction, deterministic) for direction in ("backward_weight", "backward_data"))
        return [forward] if variant.pass_name == "forward" else [*backward]

    defaults = {**CONV_DEFAULTS, "offset_groups": 1, "mask": False, "allow_tf32": True, "deterministic": False}
    return Kind(("input", "weight"), defaults | {"offset_dtype": None}, ("forward", "backward"), workloads)


INTERPOLATE_DEFAULTS = {
    "size": None,
    "scale_factor": None,
    "mode": "nearest",
    "align_corners": None,
    "recompute_scale_factor": None,
    "antialias": False,
}


def _resize(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    workload = ResizeWorkload.from_interpolate(
        arguments.integers("input", layer["input"], 1),
        **{field: layer[field] for field in INTERPOLATE_DEFAULTS},
        on_gpu=variant.on_gpu,
        dtype=variant.dtype,
        direction=variant.pass_name,
        layout=variant.layout,
    )
    return [workload]


ROI_OPTIONS = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
_ROI_DEFAULTS = {"spatial_scale": 1.0, "sampling_ratio": -1, "aligned": False, "boxes_dtype": None}
_ROI_BOXES = {field: getattr(RoiAlignWorkload, field) for field in RoiAlignWorkload.RUNTIME_FIELDS}


def roi_workload(layer: Mapping[str, Any], **options: Any) -> RoiAlignWorkload:
    workload = RoiAlignWorkload.create([image_shape(layer, 2)], *(layer[field] for field in ROI_OPTIONS), **options)
    return workload.timed_on(*(layer[field] for field in _ROI_BOXES))


def _roi_align(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    name, dtype, layout, _ = variant
    return [roi_workload(layer, dtype=dtype, boxes_dtype=layer["boxes_dtype"] or dtype, direction=name, layout=layout)]


KINDS = {
    **{f"conv{rank}d": _conv(rank, False) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _conv(rank, True) for rank in (1, 2, 3)},
    **{f"deform_conv{rank}d": _deform(rank) for rank in (2, 3)},
    "interpolate": Kind(("input",), INTERPOLATE_DEFAULTS, ("forward", "backward"), _resize),
    "roi_align": Kind(("input", "output_size"), _ROI_DEFAULTS | _ROI_BOXES, ("forward", "backward"), _roi_align),
}
