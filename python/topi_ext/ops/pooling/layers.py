"""Max and average pooling in a workload file."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime.workload import Workload
from .. import arguments
from ..operator import BACKWARD, FORWARD, Layer, Variant
from .workload import AVERAGE, MAX, PIXEL, PoolWorkload, smallest_index

_WINDOW = {"stride": None, "padding": 0, "ceil_mode": False}
_OPTIONS: dict[str, dict[str, Any]] = {
    MAX: {**_WINDOW, "dilation": 1},
    AVERAGE: {**_WINDOW, "count_include_pad": True, "divisor_override": None},
}
# Which winners a max pooling names: PyTorch's, those that only its gradient reads, or none.
_INDEX_FIELDS = {"return_indices": False, "requires_grad": True}


def _workloads(mode: str, rank: int, layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
    options = {field: layer.get(field) for field in ("kernel_size", *_OPTIONS[mode])}
    if mode == MAX:
        shown, needed = (arguments.flag(field, layer[field]) for field in _INDEX_FIELDS)
        kernel = arguments.per_axis("kernel_size", layer["kernel_size"], rank)
        options["index"] = PIXEL if shown else smallest_index(kernel) if needed else None
    options |= dict(dtype=variant.dtype, direction=variant.pass_name, layout=variant.layout)
    return [PoolWorkload.from_pytorch(mode, arguments.layer_input(layer, rank), **options)]


def _values_of(mode: str, rank: int, functions: Any, layer: Mapping[str, Any]) -> Callable[..., Any]:
    """On PyTorch's tensors, and without any indices."""
    options = {field: layer[field] for field in ("kernel_size", *_OPTIONS[mode]) if layer[field] is not None}
    pool = functools.partial(getattr(functions, f"{mode}_pool{rank}d"), **options)

    def maxima(input: Any) -> Any:
        input = input if input.requires_grad else input.detach().requires_grad_(layer["requires_grad"])
        return pool(input, return_indices=True)[0] if layer["return_indices"] else pool(input)

    return maxima if mode == MAX else pool


def entry(w: PoolWorkload) -> tuple[str, dict[str, Any]]:
    fields: dict[str, Any] = {
        "op": f"{w.mode}_pool{len(w.size)}d",
        "input": [w.batch, w.channels, *w.size],
        "kernel_size": w.kernel,
        "stride": w.stride,
        "padding": [before for before, _ in w.padding],
    }
    rare = {
        "dilation": (w.dilation, max(w.dilation) > 1),
        "ceil_mode": (True, w.ceil_mode),
        "count_include_pad": (False, not w.counts_padding),
        "divisor_override": (w.divisor, w.divisor),
        "return_indices": (True, w.index == PIXEL),
        "requires_grad": (False, w.mode == MAX and not w.index),
    }
    return w.direction, fields | {field: value for field, (value, is_set) in rare.items() if is_set}


LAYERS = {
    f"{mode}_pool{rank}d": Layer(
        ("input", "kernel_size"),
        options | (_INDEX_FIELDS if mode == MAX else {}),
        {FORWARD: (), BACKWARD: ("input",)},
        functools.partial(_workloads, mode, rank),
        autocast_widens=False,
        caller=functools.partial(_values_of, mode, rank),
    )
    for mode, options in _OPTIONS.items()
    for rank in (1, 2, 3)
}
