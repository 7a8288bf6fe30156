"""The layers of an ONNX file or a saved Relax module, gradients included, in its own dtypes and layouts."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..ops.operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, Variant
from ..relax.files import workloads_in_file
from .workload_file import LayerPass, Selection

# A transposed convolution's forward pass is a "backward_data" workload, and its data gradient a "forward" one.
_GRADIENT_PASSES = {FORWARD: "data", BACKWARD_DATA: "data", BACKWARD_WEIGHT: "weight"}


def read_model(path: Path, selection: Selection) -> list[LayerPass]:
    every: dict[Any, int] = workloads_in_file(path)
    counts = _in_passes(path, every, selection.passes) if selection.passes else every
    rows = []
    for number, w in enumerate(every, 1):
        layer: dict[str, Any] = {"name": f"{number}-{w.op}", "family": "", "op": w.op, "count": counts[w]}
        if counts[w] and selection.only.search(layer["name"]):
            rows.append(LayerPass(layer, Variant(w.direction, w.dtype, w.layout, selection.on_gpu), [w]))
    if not rows:
        raise ValueError(f"{path}: no layer matches --only {selection.only.pattern!r} and has one of the passes")
    return rows


def _in_passes(path: Path, every: dict[Any, int], passes: Collection[str]) -> Counter[Any]:
    """How often each workload runs in these passes. "backward" stands for all gradients."""
    forward: Counter[Any] = Counter(workloads_in_file(path, backward=False))
    if forward == Counter(every):  # The module came with its gradients, so only their directions tell them apart.
        forward = Counter({w: count for w, count in every.items() if w.direction == FORWARD})
    counts = Counter(forward if "forward" in passes else ())
    for w, count in (Counter(every) - forward).items():
        if "backward" in passes or _GRADIENT_PASSES.get(w.direction) in passes:
            counts[w] += count
    return counts
