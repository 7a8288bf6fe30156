"""Deformable convolution in a workload file."""

from collections.abc import Mapping
from typing import Any

from ...runtime.workload import Workload
from .. import arguments
from ..filter_layers import GEOMETRY, SETTINGS, filter_arguments, filter_fields
from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, Layer, Variant
from .workload import DeformWorkload

_DEFAULTS = {**GEOMETRY, "offset_groups": 1, "mask": False, **SETTINGS, "offset_dtype": None, "only": None}
_PASSES = {"forward": (), "backward": ("input", "weight", "offset", "mask")}


def _layer(rank: int) -> Layer:
    def workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
        plain = DeformWorkload.create(**filter_arguments(layer, variant, rank, GEOMETRY))
        forward = plain.deformed(layer["offset_groups"], layer["mask"], layer["offset_dtype"])
        deterministic = arguments.flag("deterministic", layer["deterministic"])
        backward = (forward.for_pass(name, deterministic, layer["only"]) for name in (BACKWARD_WEIGHT, BACKWARD_DATA))
        return [forward] if variant.pass_name == "forward" else [*backward]

    return Layer(("input", "weight"), _DEFAULTS, _PASSES, workloads)


def entry(w: DeformWorkload) -> tuple[str, dict[str, Any]]:
    fields = {"op": f"deform_conv{len(w.size)}d", **filter_fields(w), "offset_groups": w.offset_groups}
    fields |= {"mask": w.masked} | ({"offset_dtype": w.offset_dtype} if w.offset_dtype else {})
    fields |= {"only": w.only} if w.only else {}
    return "forward" if w.direction == FORWARD else "backward", fields


LAYERS = {f"deform_conv{rank}d": _layer(rank) for rank in (2, 3)}
