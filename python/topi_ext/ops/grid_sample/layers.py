"""Grid sampling in a workload file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime.workload import Workload, accumulator
from .. import arguments
from ..operator import BACKWARD, FORWARD, Layer, Variant
from ..positions import spread_of
from .workload import BACKWARD_GRID, GridSampleWorkload

_OPTIONS = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": False}
_DEFAULTS = {**_OPTIONS, "spread": None, "grid_dtype": None, "mixed_layouts": False, "deterministic": False}
_PASSES = {FORWARD: (), BACKWARD: ("input", "grid")}


def _workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    shape, size = arguments.integers("input", layer["input"], 1), arguments.integers("size", layer["size"], 1)
    if len(shape) != len(size) + 2:
        raise ValueError(f"size must have a length for each spatial axis of {list(shape)}, got {list(size)}")
    forward = GridSampleWorkload.create(
        *(shape, (shape[0], *size, len(size)), *(layer[name] for name in _OPTIONS)),
        dtype=variant.dtype,
        grid_dtype=layer["grid_dtype"] or accumulator(variant.dtype),
        layout=variant.layout,
    )
    mixed = arguments.flag("mixed_layouts", layer["mixed_layouts"])
    forward = dataclasses.replace(forward, spread=spread_of(layer), mixed_layouts=mixed)
    passes = [FORWARD] if variant.pass_name == FORWARD else [BACKWARD_GRID, BACKWARD]
    return [forward.for_pass(name, layer["deterministic"]) for name in passes]


def _caller(functions: Any, layer: Mapping[str, Any]) -> Callable[..., Any]:
    options = {name: layer[name] for name in _OPTIONS}

    def widened(input: Any, grid: Any) -> Any:
        """PyTorch's takes one dtype, and autocast gives it the wider."""
        return functions.grid_sample(input.to(grid.dtype), grid, **options).to(input.dtype)

    is_pytorch = functions.__name__.startswith("torch.")
    return widened if is_pytorch else lambda input, grid: functions.grid_sample(input, grid, **options)


def entry(w: GridSampleWorkload) -> tuple[str, dict[str, Any]]:
    fields = {"op": "grid_sample", "input": [w.batch, w.channels, *w.size], "size": w.out_size}
    fields |= {name: getattr(w, name) for name, default in _DEFAULTS.items() if getattr(w, name) != default}
    return FORWARD if w.direction == FORWARD else BACKWARD, fields


LAYERS = {"grid_sample": Layer(("input", "size"), _DEFAULTS, _PASSES, _workloads, caller=_caller)}
