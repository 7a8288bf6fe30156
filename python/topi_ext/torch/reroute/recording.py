"""Writes the workloads that a model ran as a file for `topi-ext tune`."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...ops.conv.workload import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, ConvWorkload
from ...ops.deform_conv import DeformWorkload
from ...ops.resize import ResizeWorkload
from ...ops.roi_align import RoiAlignWorkload
from .route import SERVED_DEVICES, Route, ledger
from .switch import enable, override

_CONV_PASSES = {FORWARD: "forward", BACKWARD_DATA: "data", BACKWARD_WEIGHT: "weight"}
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


@contextlib.contextmanager
def record(path: str | os.PathLike) -> Iterator[None]:
    """Runs the block under `enable()`, then writes its workloads and their counts. CPU tensors count too."""
    path = Path(path)
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, got {str(path)!r}")
    before = _calls()
    with enable(), contextlib.nullcontext() if "cpu" in SERVED_DEVICES else override("cpu"):
        yield
    counts: Counter[Any] = Counter()
    for route, calls in (_calls() - before).items():
        counts[route.workload] += calls
    path.write_text("[\n" + ",\n".join(map(json.dumps, _entries(counts))) + "\n]\n")


def _calls() -> Counter[Route]:
    routes = (route for _, _, route in list(ledger) if route.workload and route.workload.batch)
    return Counter({route: sum(route.calls) for route in routes})


def _entries(counts: Counter[Any]) -> Iterator[dict[str, Any]]:
    """A layer's passes share an entry if they ran equally often."""
    layers: dict[str, list[str]] = {}
    for workload, count in counts.items():
        name, fields = _DESCRIBERS[type(workload)](workload)
        passes = layers.setdefault(
            json.dumps({**fields, "dtype": workload.dtype, "layout": workload.layout, "count": count}), []
        )
        passes += [name] * (name not in passes)
    for number, (text, passes) in enumerate(layers.items(), 1):
        layer = json.loads(text)
        yield {"name": f"{number}-{layer['op']}", **layer, "passes": passes}


def _conv(w: ConvWorkload) -> tuple[str, dict[str, Any]]:
    """A transposed convolution appears as the plain one whose data gradient it is."""
    return _CONV_PASSES[w.direction], {
        "op": f"conv{len(w.size)}d",
        "input": [w.batch, w.groups * w.in_channels, *w.size],
        "weight": [w.groups * w.out_channels, w.in_channels, *w.kernel],
        "stride": w.stride,
        "padding": [before for before, _ in w.padding],
        "dilation": w.dilation,
        "groups": w.groups,
        **({"allow_tf32": w.tf32} if w.dtype == "float32" else {}),
    }


def _deform(w: DeformWorkload) -> tuple[str, dict[str, Any]]:
    fields = _conv(w)[1] | {"op": "deform_conv2d", "offset_groups": w.offset_groups, "mask": w.masked}
    fields |= {name: value for name in ("offset_dtype", "deterministic") if (value := getattr(w, name))}
    return "forward" if w.direction == FORWARD else "backward", fields


def _resize(w: ResizeWorkload) -> tuple[str, dict[str, Any]]:
    nearest = "nearest" if w.coordinates == "asymmetric" else "nearest-exact"
    mode = {"nearest": nearest, "linear": _LINEAR_MODES[len(w.size)], "cubic": "bicubic"}.get(w.method, w.method)
    fields: dict[str, Any] = {"op": "interpolate", "input": [w.batch, w.channels, *w.size], "mode": mode}
    fields |= {"scale_factor": w.scale_factors} if w.steps else {"size": w.out_size}
    fields |= {"align_corners": True} if w.coordinates == "align_corners" else {}
    return w.direction, fields | ({"antialias": True} if w.antialias else {})


def _roi_align(w: RoiAlignWorkload) -> tuple[str, dict[str, Any]]:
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


_DESCRIBERS: dict[type, Any] = {
    ConvWorkload: _conv,
    DeformWorkload: _deform,
    ResizeWorkload: _resize,
    RoiAlignWorkload: _roi_align,
}
