"""The fields of a workload file that every operator with a sliding filter has."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..runtime.workload import CHANNELS_LAST
from . import arguments
from .operator import Variant

GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
SETTINGS = {"allow_tf32": True, "deterministic": False}


def kernel_layout(weight: tuple[int, ...], layout: str) -> str:
    """That of a PyTorch weight in this memory format. Where the two formats are alike, it counts as contiguous."""
    return "OKI" if layout == CHANNELS_LAST and weight[1:2] != (1,) and math.prod(weight[2:]) > 1 else "OIK"


def filter_arguments(layer: Mapping[str, Any], variant: Variant, rank: int, fields: Iterable[str]) -> dict[str, Any]:
    """Those of the workload's `create`."""
    return dict(
        input_shape=arguments.layer_input(layer, rank),
        weight_shape=(weight := arguments.integers("weight", layer["weight"], 1)),
        **{field: layer[field] for field in fields},
        dtype=variant.dtype,
        layout=variant.layout,
        kernel_layout=kernel_layout(weight, variant.layout),
        tf32=arguments.flag("allow_tf32", layer["allow_tf32"]) and variant.on_gpu,
    )


def filter_fields(w: Any) -> dict[str, Any]:
    """The inverse of `filter_arguments`."""
    return {
        "input": [w.batch, w.groups * w.in_channels, *w.size],
        "weight": [w.groups * w.out_channels, w.in_channels, *w.kernel],
        "stride": w.stride,
        "padding": [before for before, _ in w.padding],
        "dilation": w.dilation,
        "groups": w.groups,
        **({"allow_tf32": w.tf32} if w.dtype == "float32" else {}),
        **({"deterministic": True} if w.deterministic else {}),
    }
