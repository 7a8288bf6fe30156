"""Multi-scale deformable attention in a workload file."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime.workload import Workload, accumulator
from .. import arguments
from ..operator import BACKWARD, FORWARD, Layer, Variant
from ..positions import spread_of
from .by_levels import by_levels
from .workload import NAME, AttentionWorkload, level_sizes

_REQUIRED = ("batch", "levels", "heads", "head_channels", "points")
_DEFAULTS = {"queries": None, "spread": None, "locations_dtype": None, "weights_dtype": None, "deterministic": False}
_PASSES = {FORWARD: (), BACKWARD: ("value", "locations", "weights")}


def _counts(layer: Mapping[str, Any]) -> tuple[int, ...] | None:
    return arguments.integers("points", layer["points"], 1) if arguments.is_sequence(layer["points"]) else None


def _workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    batch, heads, channels = (arguments.integer(name, layer[name], 1) for name in ("batch", "heads", "head_channels"))
    levels, counts = level_sizes("levels", layer["levels"]), _counts(layer)
    pixels = sum(map(math.prod, levels))
    queries = pixels if layer["queries"] is None else arguments.integer("queries", layer["queries"], 1)
    points = (len(levels), arguments.integer("points", layer["points"], 1)) if counts is None else (sum(counts),)
    weights = (batch, queries, heads, *points)
    dtypes = [layer[name] or accumulator(variant.dtype) for name in ("locations_dtype", "weights_dtype")]
    with arguments.renamed(shapes="levels", value="levels"):
        shapes = [(batch, pixels, heads, channels), (len(levels), 2), (*weights, 2), weights]
        forward = AttentionWorkload.create(shapes, [variant.dtype, *dtypes], counts)
    forward = dataclasses.replace(forward, levels=levels, spread=spread_of(layer))
    return [forward.for_pass(variant.pass_name, layer["deterministic"])]


def _caller(functions: Any, layer: Mapping[str, Any]) -> Callable[..., Any]:
    """PyTorch has no such function, so its peer is the loop that models use."""
    levels, counts = layer["levels"], _counts(layer)

    def attend(value: Any, shapes: Any, locations: Any, weights: Any) -> Any:
        if hasattr(functions, NAME):
            return getattr(functions, NAME)(value, levels, locations, weights, points=counts)
        sample = functools.partial(functions.grid_sample, align_corners=False)
        return by_levels(sample, (value, locations, weights), levels, counts)

    return attend


def entry(w: AttentionWorkload) -> tuple[str, dict[str, Any]]:
    fields = {"op": NAME, "batch": w.batch, "levels": w.usual_levels, "heads": w.heads, "head_channels": w.channels}
    fields["points"] = w.points if w.joins_levels else w.points[0]
    fields |= {name: getattr(w, name) for name, default in _DEFAULTS.items() if getattr(w, name) != default}
    return w.direction, fields


LAYERS = {NAME: Layer(_REQUIRED, _DEFAULTS, _PASSES, _workloads, caller=_caller)}
