"""Resize in a workload file."""

import functools
from collections.abc import Mapping
from typing import Any

from ...runtime.workload import Workload
from .. import arguments
from ..operator import Layer, Variant
from .pytorch_rules import pooled_size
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


def _adaptive_pools(rank: int, layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    shape = arguments.layer_input(layer, rank)
    size = arguments.integers("output_size", pooled_size(shape[2:], layer["output_size"]), 1)
    return _workloads({**_DEFAULTS, "input": shape, "size": size, "mode": "area"}, variant)


def entry(w: ResizeWorkload) -> tuple[str, dict[str, Any]]:
    nearest = "nearest" if w.coordinates == "asymmetric" else "nearest-exact"
    mode = {"nearest": nearest, "linear": _LINEAR_MODES[len(w.size)], "cubic": "bicubic"}.get(w.method, w.method)
    fields: dict[str, Any] = {"op": "interpolate", "input": [w.batch, w.channels, *w.size], "mode": mode}
    fields |= {"scale_factor": w.scale_factors} if w.steps else {"size": w.out_size}
    fields |= {"align_corners": True} if w.coordinates == "align_corners" else {}
    return w.direction, fields | ({"antialias": True} if w.antialias else {})


_PASSES = {"forward": (), "backward": ("input",)}
LAYERS = {
    "interpolate": Layer(("input",), _DEFAULTS, _PASSES, _workloads),
    **{
        f"adaptive_avg_pool{rank}d": Layer(
            ("input", "output_size"), {}, _PASSES, functools.partial(_adaptive_pools, rank), autocast_widens=False
        )
        for rank in (1, 2, 3)
    },
}
