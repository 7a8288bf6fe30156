"""Convolution and transposed convolution in a workload file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime.workload import Workload
from .. import arguments
from ..filter_layers import GEOMETRY, SETTINGS, filter_arguments, filter_fields
from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, Layer, Variant
from .workload import DIRECTIONS, ConvWorkload

_PASSES = {"forward": (), "data": ("input",), "weight": ("weight", "bias")}


def _layer(rank: int, transposed: bool) -> Layer:
    directions = dict(zip(_PASSES, (BACKWARD_DATA, FORWARD, BACKWARD_WEIGHT) if transposed else DIRECTIONS))
    geometry = GEOMETRY | ({"output_padding": 0} if transposed else {})
    create: Callable[..., ConvWorkload] = ConvWorkload.create_transposed if transposed else ConvWorkload.create
    with_bias: dict[str, Any] = {
        "forward": {"epilogue": ("bias",)},
        "data": {},
        "weight": {"bias_gradient": "data" if transposed else "grad"},
    }

    def workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
        has_bias = arguments.flag("bias", layer["bias"]) and variant.on_gpu
        deterministic = arguments.flag("deterministic", layer["deterministic"]) and variant.on_gpu
        workload = create(**filter_arguments(layer, variant, rank, geometry), deterministic=deterministic)
        fused = with_bias[variant.pass_name] if has_bias else {}
        return [dataclasses.replace(workload, direction=directions[variant.pass_name], **fused)]

    return Layer(
        ("input", "weight"), {**geometry, "bias": False, **SETTINGS}, _PASSES, workloads, autocast_widens=False
    )


def entry(w: ConvWorkload) -> tuple[str, dict[str, Any]]:
    """A transposed convolution appears as the plain one whose data gradient it is."""
    return dict(zip(DIRECTIONS, _PASSES))[w.direction], {"op": f"conv{len(w.size)}d", **filter_fields(w)}


LAYERS = {f"conv{form}{rank}d": _layer(rank, bool(form)) for form in ("", "_transpose") for rank in (1, 2, 3)}
