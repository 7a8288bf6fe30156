"""Reads a workload file: a JSON list of layers."""

import itertools
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..ops import arguments
from ..ops.catalog import LAYERS
from ..ops.operator import Variant
from ..runtime.workload import LAYOUTS, Workload
from .json_file import Entry, read_json
from .output import printable

BUILT_IN = Path(__file__).with_name("layers.json")
_LABELS = ("name", "family", "op", "passes", "count", "dtype", "layout")
_MOST_ENTRIES, _MOST_FIELDS, _MOST_ELEMENTS = 100_000, 64, 2**48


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
    label: str


def read_rows(path: Path, selection: Selection) -> list[LayerPass]:
    """Raises ValueError with one line that names the file, the entry and the field."""
    entries = read_json(path)
    if not isinstance(entries, list) or not entries:
        raise ValueError(f"{path}: must hold a JSON list of one or more layers")
    if len(entries) > _MOST_ENTRIES:
        raise ValueError(f"{path}: has {len(entries):,} entries, and the limit is {_MOST_ENTRIES:,}")
    rows: list[LayerPass] = []
    for number, entry in enumerate(entries, 1):
        try:
            rows += _rows(entry, number, selection)
        except (TypeError, ValueError) as error:
            name = f" ({arguments.shown(entry['name'])})" if isinstance(entry, dict) and "name" in entry else ""
            raise ValueError(
                f"{path}: entry {number}{name}: {textwrap.shorten(str(error), 300, placeholder=' ...')}"
            ) from None
    if not rows:
        raise ValueError(f"{path}: no layer matches --only {selection.only.pattern!r} and has one of the passes")
    return rows


def _within_limits(workload: Workload) -> Workload:
    for spec in (*workload.inputs, *workload.outputs):
        if max(spec.shape[1:], default=0) > workload.LONGEST_AXIS:
            limit = f"2^{workload.LONGEST_AXIS.bit_length() - 1} for an axis"
        elif spec.size > _MOST_ELEMENTS:
            limit = f"2^{_MOST_ELEMENTS.bit_length() - 1} elements"
        else:
            continue
        raise ValueError(f"its {spec.name} would be {'x'.join(map(str, spec.shape))}, past the limit of {limit}")
    return workload


def _rows(entry: Any, number: int, selection: Selection) -> Iterator[LayerPass]:
    if not isinstance(entry, Entry):
        raise TypeError(f"must be an object with an op and its fields, got {arguments.shown(entry)}")
    if len(entry) > _MOST_FIELDS:
        raise ValueError(f"has {len(entry):,} fields, and the limit is {_MOST_FIELDS}")
    if entry.repeated:
        raise ValueError(f"{arguments.shown(entry.repeated[0])[1:-1]} is given twice")
    labels = {"name": f"entry-{number}", "family": ""} | {f: entry[f] for f in ("name", "family") if f in entry}
    for field, text in labels.items():
        if not isinstance(text, str):
            raise TypeError(f"{field} must be a string, got {arguments.shown(text)}")
    if not selection.only.search(f"{labels['family']} {labels['name']}".strip()):
        return
    op = arguments.one_of("op", entry.get("op"), LAYERS)
    kind = LAYERS[op]
    known = [*_LABELS, *kind.required, *kind.defaults]
    if unknown := [field for field in entry if field not in known]:
        raise ValueError(f"{arguments.shown(unknown[0])} is no field of {op}; it has {', '.join(known)}")
    if missing := [field for field in kind.required if field not in entry]:
        raise ValueError(f"{missing[0]} is missing")
    count = arguments.integer("count", entry.get("count", 1), 1)
    listed = entry.get("passes", list(kind.passes))
    if not arguments.is_sequence(listed) or not listed:
        raise TypeError(f"passes must be a list of some of {', '.join(kind.passes)}; got {arguments.shown(listed)}")
    own = [arguments.one_of("passes", name, kind.passes) for name in listed]
    passes = [name for name in kind.passes if name in (selection.passes or own)]
    fields = {field: value.strip().lower() if isinstance(value, str) else value for field, value in entry.items()}
    layer = {**kind.defaults, **fields, **labels, "op": op, "count": count}
    dtypes = [arguments.float_dtype("dtype", layer["dtype"])] if "dtype" in layer else selection.dtypes
    layouts = [arguments.one_of("layout", layer["layout"], LAYOUTS)] if "layout" in layer else selection.layouts
    for dtype, layout, pass_name in itertools.product(dtypes, layouts, passes):
        variant = Variant(pass_name, dtype, layout, selection.on_gpu)
        label = " ".join([printable(labels["name"]), *variant[:3]])
        yield LayerPass(layer, variant, [*map(_within_limits, kind.workloads(layer, variant))], label)


def distinct_workloads(rows: Sequence[LayerPass], fused: bool = False) -> dict[Workload, str]:
    """Each workload once, with a label. They are plain, as in the logs, or `fused` as a PyTorch call has them."""
    found: dict[Workload, str] = {}
    for row in rows:
        for workload in row.workloads:
            found.setdefault(
                workload if fused else workload.plain, row.label + f" {workload.op}" * (len(row.workloads) > 1)
            )
    return found


def workload_counts(rows: Sequence[LayerPass]) -> Counter[Workload]:
    """How often each workload runs."""
    counts: Counter[Workload] = Counter()
    for row in rows:
        counts.update(dict.fromkeys((workload.plain for workload in row.workloads), row.layer["count"]))
    return counts
