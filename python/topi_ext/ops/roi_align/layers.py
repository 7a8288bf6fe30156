"""ROIAlign in a workload file."""

from collections.abc import Mapping
from typing import Any

from ...runtime.workload import Workload
from .. import arguments
from ..operator import Layer, Variant
from .workload import RoiAlignWorkload

_OPTIONS = {"spatial_scale": 1.0, "sampling_ratio": -1, "aligned": False}
_BOXES = {field: getattr(RoiAlignWorkload, field) for field in RoiAlignWorkload.RUNTIME_FIELDS}


def _workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    workload = RoiAlignWorkload.create(
        [arguments.layer_input(layer, 2)],
        *(layer[field] for field in ("output_size", *_OPTIONS)),
        dtype=variant.dtype,
        boxes_dtype=layer["boxes_dtype"] or variant.dtype,
        direction=variant.pass_name,
        layout=variant.layout,
    )
    return [workload.timed_on(*(layer[field] for field in _BOXES))]


def entry(w: RoiAlignWorkload) -> tuple[str, dict[str, Any]]:
    return w.direction, {
        "op": "roi_align",
        "input": [w.batch, w.channels, *w.sizes[0]],
        "output_size": w.out_size,
        "spatial_scale": w.scales[0],
        "sampling_ratio": w.samples[0],
        "aligned": bool(w.offset),
        "rois": w.rois,
        "boxes_dtype": w.inputs[-1].dtype,
    }


_DEFAULTS = {**_OPTIONS, "boxes_dtype": None, **_BOXES}
LAYERS = {"roi_align": Layer(("input", "output_size"), _DEFAULTS, {"forward": (), "backward": ("input",)}, _workloads)}
