"""Resize in a workload file."""

from collections.abc import Mapping
from typing import Any

from ...runtime.workload import Workload
from .. import arguments
from ..operator import Layer, Variant
from .workload import ResizeWorkload

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
_DEFAULTS = {
    "size": None,
    "scale_factor": None,
    "mode": "nearest",
    "align_corners": None,
    "recompute_scale_factor": None,
    "antialias": False,
}


def _workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    workload = ResizeWorkload.from_interpolate(
        arguments.integers("input", layer["input"], 1),
        **{field: layer[field] for field in _DEFAULTS},
        on_gpu=variant.on_gpu,
        dtype=variant.dtype,
        direction=variant.pass_name,
        layout=variant.layout,
    )
    return [workload]


def entry(w: ResizeWorkload) -> tuple[str, dict[str, Any]]:
    nearest = "nearest" if w.coordinates == "asymmetric" else "nearest-exact"
    mode = {"nearest": nearest, "linear": _LINEAR_MODES[len(w.size)], "cubic": "bicubic"}.get(w.method, w.method)
    fields: dict[str, Any] = {"op": "interpolate", "input": [w.batch, w.channels, *w.size], "mode": mode}
    fields |= {"scale_factor": w.scale_factors} if w.steps else {"size": w.out_size}
    fields |= {"align_corners": True} if w.coordinates == "align_corners" else {}
    return w.direction, fields | ({"antialias": True} if w.antialias else {})


LAYERS = {"interpolate": Layer(("input",), _DEFAULTS, {"forward": (), "backward": ("input",)}, _workloads)}
