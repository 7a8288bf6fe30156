"""The layers of a model file, gradients included, in its own dtypes and layouts."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tvm import ir

from ..ops.catalog import LAYERS, operator_of
from ..ops.operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, Variant
from ..relax.extract import count_workloads, layer_names
from ..relax.files import load_with_layers
from ..relax.input_shapes import Shapes
from ..runtime.workload import Workload
from .output import printable, workload_label
from .workload_file import LayerPass, Selection

# A transposed convolution's forward pass is a "backward_data" workload, and its data gradient a "forward" one.
_GRADIENT_PASSES = {FORWARD: "data", BACKWARD_DATA: "data", BACKWARD_WEIGHT: "weight"}


def read_model(path: Path, selection: Selection, shapes: Shapes) -> list[LayerPass]:
    """A row for each workload, named after the first of its layers that `--only` matches."""
    mod = load_with_layers(path, shapes)
    every: dict[Any, list[str]] = layer_names(mod, backward=True)
    counts = _in_passes(mod, Counter({w: len(names) for w, names in every.items()}), selection.passes)
    rows = []
    for number, (w, names) in enumerate(every.items(), 1):
        shown, names = workload_label(w), [name or f"{number}-{w.op}" for name in names]
        wanted = [name for name in names if selection.only.search(name) or selection.only.search(f"{name} {shown}")]
        if counts[w] and wanted:
            layer = {"name": wanted[0], "family": "", "op": w.op, "count": counts[w]}
            others = f" (+{len(set(wanted)) - 1})" * (len(set(wanted)) > 1)
            variant = Variant(w.direction, w.dtype, w.layout, selection.on_gpu)
            rows.append(LayerPass(layer, variant, [w], f"{printable(wanted[0])}{others} {shown}"))
    if not rows:
        raise ValueError(f"{path}: no layer matches --only {selection.only.pattern!r} and has one of the passes")
    return rows


def as_pytorch_calls(rows: Sequence[LayerPass]) -> list[LayerPass]:
    """A model's rows as those of a workload file. PyTorch has no call for some, such as with uneven padding."""
    calls: dict[tuple[Workload, ...], LayerPass] = {}
    for row in rows:
        if call := _as_call(row):
            calls.setdefault(tuple(call.workloads), call)  # One backward call may run several workloads.
        else:
            warnings.warn(f"{row.label} is left out, since no PyTorch call runs that very workload", stacklevel=1)
    if not calls:
        raise ValueError("no layer has a PyTorch call to be timed beside")
    return list(calls.values())


def _as_call(row: LayerPass) -> LayerPass | None:
    workload: Any = row.workloads[0]
    with contextlib.suppress(TypeError, ValueError):
        pass_name, fields = operator_of(workload).entry(workload)
        layer = {**LAYERS[fields["op"]].defaults, **row.layer, **fields}
        variant = row.variant._replace(pass_name=pass_name)
        if workload in (workloads := LAYERS[fields["op"]].workloads(layer, variant)):
            return LayerPass(layer, variant, workloads, row.label + ", with the other gradients" * (len(workloads) > 1))
    return None


def _in_passes(mod: ir.IRModule, every: Counter[Any], passes: Collection[str] | None) -> Counter[Any]:
    """How often each workload runs in these passes. "backward" stands for all gradients."""
    if not passes:
        return every
    forward: Counter[Any] = Counter(count_workloads(mod))
    if forward == every:  # The module came with its gradients, so only their directions tell them apart.
        forward = Counter({w: count for w, count in every.items() if w.direction == FORWARD})
    counts = Counter(forward if "forward" in passes else ())
    for w, count in (every - forward).items():
        if "backward" in passes or _GRADIENT_PASSES.get(w.direction) in passes:
            counts[w] += count
    return counts
