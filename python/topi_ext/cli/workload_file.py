"""Reads a workload file: a JSON list of layers."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..ops import arguments
from ..ops.catalog import LAYERS
from ..ops.operator import Variant
from ..relax.files import workloads_in_file
from ..runtime.workload import LAYOUTS, Workload

BUILT_IN = Path(__file__).with_name("layers.json")
_LABELS = ("name", "family", "op", "passes", "count", "dtype", "layout")


class Selection(NamedTuple):
    """Which rows of a file are wanted. `passes` overrides the file's own; `dtypes` and `layouts` yield to it."""

    only: re.Pattern[str]
    dtypes: Sequence[str]
    layouts: Sequence[str]
    passes: Sequence[str] | None
    on_gpu: bool


class LayerPass(NamedTuple):
    """One pass of one layer, in one dtype and layout."""

    layer: dict[str, Any]  # With every field.
    variant: Variant
    workloads: list[Workload]

    @property
    def label(self) -> str:
        return " ".join([self.layer["name"], *self.variant[:3]])


def read_rows(path: Path, selection: Selection) -> list[LayerPass]:
    """Raises ValueError with one line that names the file, the entry and the field."""
    try:
        entries = json.loads(path.read_bytes(), object_pairs_hook=_Entry)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(entries, list) or not entries:
        raise ValueError(f"{path}: must hold a JSON list of one or more layers")
    rows: list[LayerPass] = []
    for number, entry in enumerate(entries, 1):
        try:
            rows += _rows(entry, number, selection)
        except (TypeError, ValueError) as error:
            name = f" ({entry['name']!r})" if isinstance(entry, dict) and "name" in entry else ""
            raise ValueError(f"{path}: entry {number}{name}: {error}") from None
    if not rows:
        raise ValueError(f"{path}: no layer matches --only {selection.only.pattern!r} and has one of the passes")
    return rows


def read_model(path: Path, selection: Selection) -> list[LayerPass]:
    """The workloads of an ONNX file or a saved Relax module, gradients included, in its own dtypes and layouts."""
    rows = []
    counts: dict[Any, int] = workloads_in_file(path)
    for number, (w, count) in enumerate(counts.items(), 1):
        layer: dict[str, Any] = {"name": f"{number}-{w.op}", "family": "", "op": w.op, "count": count}
        if selection.only.search(layer["name"]):
            rows.append(LayerPass(layer, Variant(w.direction, w.dtype, w.layout, selection.on_gpu), [w]))
    if not rows:
        raise ValueError(f"{path}: no layer matches --only {selection.only.pattern!r}")
    return rows


class _Entry(dict[str, Any]):
    """A JSON object with its keys in lower case."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        keys = [key.strip().lower() for key, _ in pairs]
        super().__init__(zip(keys, (value for _, value in pairs)))
        self.repeated = [key for key in self if keys.count(key) > 1]


def _rows(entry: Any, number: int, selection: Selection) -> Iterator[LayerPass]:
    if not isinstance(entry, _Entry):
        raise TypeError(f"must be an object with an op and its fields, got {entry!r}")
    if entry.repeated:
        raise ValueError(f"{entry.repeated[0]} is given twice")
    labels = {"name": f"entry-{number}", "family": ""} | {f: entry[f] for f in ("name", "family") if f in entry}
    for field, text in labels.items():
        if not isinstance(text, str):
            raise TypeError(f"{field} must be a string, got {text!r}")
    if not selection.only.search(f"{labels['family']} {labels['name']}".strip()):
        return
    op = arguments.one_of("op", entry.get("op"), LAYERS)
    kind = LAYERS[op]
    known = [*_LABELS, *kind.required, *kind.defaults]
    if unknown := [field for field in entry if field not in known]:
        raise ValueError(f"{unknown[0]!r} is no field of {op}; it has {', '.join(known)}")
    if missing := [field for field in kind.required if field not in entry]:
        raise ValueError(f"{missing[0]} is missing")
    count = arguments.integer("count", entry.get("count", 1), 1)
    listed = entry.get("passes", list(kind.passes))
    if not arguments.is_sequence(listed) or not listed:
        raise TypeError(f"passes must be a list of some of {', '.join(kind.passes)}; got {listed!r}")
    own = [arguments.one_of("passes", name, kind.passes) for name in listed]
    passes = [name for name in kind.passes if name in (selection.passes or own)]
    fields = {field: value.strip().lower() if isinstance(value, str) else value for field, value in entry.items()}
    layer = {**kind.defaults, **fields, **labels, "op": op, "count": count}
    dtypes = [arguments.float_dtype("dtype", layer["dtype"])] if "dtype" in layer else selection.dtypes
    layouts = [arguments.one_of("layout", layer["layout"], LAYOUTS)] if "layout" in layer else selection.layouts
    for dtype, layout, pass_name in itertools.product(dtypes, layouts, passes):
        variant = Variant(pass_name, dtype, layout, selection.on_gpu)
        yield LayerPass(layer, variant, kind.workloads(layer, variant))


def distinct_workloads(rows: Sequence[LayerPass]) -> dict[Workload, str]:
    """Each workload once, with a label."""
    found: dict[Workload, str] = {}
    for row in rows:
        for workload in row.workloads:
            found.setdefault(workload, row.label + f" {workload.op}" * (len(row.workloads) > 1))
    return found


def workload_counts(rows: Sequence[LayerPass]) -> Counter[Workload]:
    """How often each workload runs."""
    counts: Counter[Workload] = Counter()
    for row in rows:
        counts.update(dict.fromkeys(row.workloads, row.layer["count"]))
    return counts
