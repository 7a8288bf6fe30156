"""Tuning logs: JSON Lines, one measured trial a line."""

import enum
import functools
import json
import math
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tvm

from .._version import VERSION
from ..runtime import nvrtc
from ..runtime.workload import workload_key
from .space import ConfigEntity

__all__ = ["decode", "encode", "load_from_file", "pick_best"]

FORMAT = 1


class MeasureErrorNo(enum.IntEnum):
    NO_ERROR = 0
    COMPILE_ERROR = 1
    BUILD_TIMEOUT = 2
    RUNTIME_ERROR = 3
    RUN_TIMEOUT = 4
    WRONG_ANSWER = 5


class MeasureInput(NamedTuple):
    device: str
    workload: dict[str, Any]
    config: ConfigEntity

    @property
    def key(self) -> tuple[str, str]:
        """Trials with the same key compete."""
        return self.device, workload_key(self.workload)


class MeasureResult(NamedTuple):
    costs: tuple[float, ...]  # Seconds, one for each repeat.
    error_no: MeasureErrorNo
    message: str
    timestamp: float
    versions: dict[str, str]

    @classmethod
    def now(
        cls, costs: Iterable[float] = (), error_no: MeasureErrorNo = MeasureErrorNo.NO_ERROR, message: str = ""
    ) -> "MeasureResult":
        return cls(tuple(costs), error_no, message, time.time(), _versions())

    @property
    def seconds(self) -> float:
        """The least repeat, since a busy host only ever adds time. Infinite for a failed trial."""
        return math.inf if self.error_no else min(self.costs)


class Record(NamedTuple):
    input: MeasureInput
    result: MeasureResult


class NewerFormatError(ValueError):
    pass


@functools.cache
def _versions() -> dict[str, str]:
    return {"topi_ext": VERSION, "tvm": tvm.__version__, "nvrtc": nvrtc.version()}


def encode(inp: MeasureInput, result: MeasureResult) -> str:
    outcome: dict[str, Any] = (
        {"error": result.error_no.name.lower(), "message": result.message}
        if result.error_no
        else {"time_us": round(result.seconds * 1e6, 3)}
    )
    fields = {
        "format": FORMAT,
        "device": inp.device,
        "workload": inp.workload,
        "implementation": inp.config.implementation,
        "implementation_version": inp.config.version,
        "config": inp.config.values,
        **outcome,
        "timestamp": int(result.timestamp),
        "versions": result.versions,
    }
    return json.dumps(fields, separators=(",", ":"))


def decode(line: str | bytes) -> Record:
    """Raises ValueError if the line is no record."""
    fields = json.loads(line)

    def field(source: Any, name: str, kind: Any) -> Any:
        if not isinstance(source, dict) or not isinstance(source.get(name), kind):
            raise ValueError(f"field {name!r} is missing or of the wrong type")
        return source[name]

    if field(fields, "format", int) > FORMAT:
        raise NewerFormatError(f"is in log format {fields['format']}, and topi_ext {VERSION} reads up to {FORMAT}")
    field(field(fields, "workload", dict), "op", str)
    config = ConfigEntity(
        field(fields, "config", dict),
        field(fields, "implementation", str),
        field(fields, "implementation_version", int),
    )
    costs: tuple[float, ...] = ()
    error_no = MeasureErrorNo.NO_ERROR
    if "error" in fields:
        error_no = MeasureErrorNo.__members__.get(str(fields["error"]).upper()) or MeasureErrorNo.RUNTIME_ERROR
    elif 0 < field(fields, "time_us", int | float) < math.inf:
        costs = (fields["time_us"] / 1e6,)
    else:
        raise ValueError("field 'time_us' must be a positive number")
    result = MeasureResult(
        costs,
        error_no,
        fields.get("message", ""),
        field(fields, "timestamp", int | float),
        field(fields, "versions", dict),
    )
    return Record(MeasureInput(field(fields, "device", str), fields["workload"], config), result)


def load_from_file(filename: str | os.PathLike) -> Iterator[Record]:
    """Yields (input, result) pairs. A damaged line is skipped with a warning."""
    with Path(filename).open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            if "\0" in line and number == 1:
                raise ValueError(f"{filename} is not UTF-8 text; save it as UTF-8")
            try:
                yield decode(line.encode())
            except NewerFormatError as error:
                raise ValueError(f"{filename}, line {number}, {error}: upgrade it") from None
            except (ValueError, RecursionError) as error:
                warnings.warn(f"{filename}, line {number}: skipped a damaged record ({error})", stacklevel=2)


def append(filename: str | os.PathLike, records: Iterable[tuple[MeasureInput, MeasureResult]]) -> None:
    """Adds records in one write, after ending a line that a kill left torn."""
    path = Path(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(encode(*record) + "\n" for record in records).encode()
    with path.open("a+b", buffering=0) as file:
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            text = text if file.read(1) == b"\n" else b"\n" + text
        while text:
            text = text[file.write(text) :]


def best_records(records: Iterable[Record]) -> list[Record]:
    """The fastest record of each workload and device. A newer version of an implementation outdates the older."""
    right = [record for record in records if not record.result.error_no]
    newest: dict[Any, int] = {}
    for inp, _ in right:
        lineage = (inp.key, inp.config.implementation)
        newest[lineage] = max(newest.get(lineage, 0), inp.config.version)
    best: dict[tuple[str, str], Record] = {}
    for record in sorted(right, key=lambda record: record.result.seconds):
        inp = record.input
        if inp.config.version == newest[inp.key, inp.config.implementation]:
            best.setdefault(inp.key, record)
    return [best[key] for key in sorted(best)]


def write(filename: str | os.PathLike, records: Iterable[Record]) -> None:
    """Replaces a log in one step, so that an interruption leaves the old one."""
    path = Path(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}.part")
    draft.write_text("".join(encode(*record) + "\n" for record in records), encoding="utf-8")
    draft.replace(path)


def pick_best(in_file: str | os.PathLike, out_file: str | os.PathLike) -> None:
    """Writes the best record of each workload to `out_file`, keeping those there that are better."""
    kept = load_from_file(out_file) if Path(out_file).exists() else ()
    write(out_file, best_records([*kept, *load_from_file(in_file)]))
