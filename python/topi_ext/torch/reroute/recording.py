"""Writes the workloads that a model ran as a file for `topi-ext tune`."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...autotvm.record import holds_records
from ...ops.catalog import operator_of
from ..routes import SERVED_DEVICES, Route, ledger
from .switch import enable, override


@contextlib.contextmanager
def record(path: str | os.PathLike) -> Iterator[None]:
    """Runs the block under `enable()`, then writes its workloads and their counts. CPU tensors count too."""
    path = Path(path)
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, got {str(path)!r}")
    if holds_records(path):
        raise ValueError(f"path must not name a tuning log, which would be overwritten; got {str(path)!r}")
    before = _calls()
    with enable(), override("cpu") if Route.enabled and "cpu" not in SERVED_DEVICES else contextlib.nullcontext():
        yield
    path.write_text("[\n" + ",\n".join(map(json.dumps, _entries(_calls() - before))) + "\n]\n")


def _calls() -> Counter[Any]:
    counts: Counter[Any] = Counter()
    for route in list(ledger):
        if route.call.rerouted and route.signature and route.signature.workload.batch:
            counts[route.signature.workload.plain] += sum(route.calls)
    return counts


def _entries(counts: Counter[Any]) -> Iterator[dict[str, Any]]:
    """A layer's passes share an entry if they ran equally often."""
    layers: dict[str, list[str]] = {}
    for workload, count in counts.items():
        name, fields = operator_of(workload).entry(workload)
        passes = layers.setdefault(
            json.dumps({**fields, "dtype": workload.dtype, "layout": workload.layout, "count": count}), []
        )
        passes += [name] * (name not in passes)
    for number, (text, passes) in enumerate(layers.items(), 1):
        layer = json.loads(text)
        yield {"name": f"{number}-{layer['op']}", **layer, "passes": passes}
