"""The outcomes of measurements, kept in the build cache for later processes."""

import contextlib
import json
from typing import Any, NamedTuple

from ..autotvm.dispatch import DispatchContext, workspace_limit
from ..autotvm.space import ConfigEntity
from ..runtime.cache import cached_notes
from .request import Request


class Verdict(NamedTuple):
    config: ConfigEntity | None  # None where the stock kernel won.
    our_us: float | None
    stock_us: float | None


class _Files(dict[str, dict[str, Verdict]]):
    """By card and versions, the verdicts that were on disk at first use, and those reached since."""


def find(request: Request, workload: Any) -> Verdict | None:
    """`workload` is the request's own, or the stand-in of its bucket."""
    return _known(request).get(_key(request, workload))


def keep(request: Request, workload: Any, verdict: Verdict) -> None:
    key, config = _key(request, workload), verdict.config
    _known(request)[key] = verdict
    line = json.dumps([key, config and [config.values, config.implementation, config.version], *verdict[1:]])
    # A read-only cache still serves. One write of a whole line, so that processes can share the file.
    with contextlib.suppress(OSError), cached_notes(request.versions, request.target).open("ab", buffering=0) as file:
        file.write(f"\n{line}".encode())


def _key(request: Request, workload: Any) -> str:
    """A later `topi-ext tune` gives another record, and so another measurement."""
    recorded = DispatchContext.current.best_record(request.target, workload)
    return json.dumps([workload.code_key, request.conditions, workspace_limit(), recorded and recorded.key])


def _known(request: Request) -> dict[str, Verdict]:
    files, name = DispatchContext.current.cache(_Files), f"{request.target} {request.versions}"
    if name not in files:
        path, found = cached_notes(request.versions, request.target), {}
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError, AttributeError):  # A damaged one is measured again.
                key, config, *times = json.loads(line)
                found[key] = Verdict(config and ConfigEntity(*config), *(time and float(time) for time in times))
        files[name] = found
    return files[name]
