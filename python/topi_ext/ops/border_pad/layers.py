"""Padding in a workload file."""

from collections.abc import Mapping
from typing import Any

from ...runtime.workload import INT32_LIMIT, Workload
from .. import arguments
from ..operator import BACKWARD, FORWARD, Layer, Variant
from .workload import PadWorkload


def _workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    shape, options = arguments.integers("input", layer["input"], 1), (layer["pad"], layer["mode"])
    if len(arguments.integers("pad", layer["pad"], -INT32_LIMIT)) != 2 * (len(shape) - 2):
        raise ValueError(f"pad must have two numbers for each spatial axis of {list(shape)}, got {layer['pad']}")
    return [
        PadWorkload.create(shape, *options, dtype=variant.dtype, direction=variant.pass_name, layout=variant.layout)
    ]


def entry(w: PadWorkload) -> tuple[str, dict[str, Any]]:
    return w.direction, {"op": "pad", "input": [w.batch, w.channels, *w.size], "pad": w.pad, "mode": w.mode}


_PASSES = {FORWARD: (), BACKWARD: ("input",)}
LAYERS = {"pad": Layer(("input", "pad", "mode"), {}, _PASSES, _workloads, autocast_widens=False)}
