"""Tuning logs: JSON Lines, one measured trial a line."""

import contextlib
import enum
import fcntl
import functools
import gc
import itertools
import json
import math
import os
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tvm

from .._version import VERSION
from ..runtime import nvrtc
from ..runtime.faults import names_machine_fault
from ..runtime.workload import workload_key
from .json_faults import json_fault
from .space import ConfigEntity

__all__ = ["decode", "encode", "load_from_file", "pick_best"]

FORMAT = 1
_MOST_WARNINGS = 20
_RECORD_LIKE = re.compile(rb'{\s*"format"\s*:|"implementation_version"\s*:')
# A right trial as `encode` writes it, in the parts that repeat from line to line and those that do not.
_WRITTEN = re.compile(r'(.*),"time_us":(\d{1,15}\.\d+),"timestamp":(\d{1,15}),(.*)')

# How older logs word a missing g++, a failed link, and a worker that was perhaps killed.
_LOGGED_MACHINE_FAULT = re.compile(r"os\.PathLike object, not NoneType|^Command line: |^Subprocess terminated")


class MeasureErrorNo(enum.IntEnum):
    """How a trial ended. A log holds the name of a failure in lower case, as its `error`."""

    NO_ERROR = 0
    COMPILE_ERROR = 1
    BUILD_TIMEOUT = 2
    RUNTIME_ERROR = 3
    RUN_TIMEOUT = 4
    WRONG_ANSWER = 5


class _LoggedWorkload(dict[str, Any]):
    @functools.cached_property
    def key(self) -> str:
        return workload_key(self)


class MeasureInput(NamedTuple):
    """What a trial ran: the `device` model's name, the `workload` as a dict, and the `config`."""

    device: str
    workload: dict[str, Any]
    config: ConfigEntity

    @property
    def key(self) -> tuple[str, str]:
        """Trials with the same key compete."""
        workload = self.workload
        return self.device, workload.key if isinstance(workload, _LoggedWorkload) else workload_key(workload)


class MeasureResult(NamedTuple):
    """What came of a trial: its `costs` in seconds, or an `error_no` other than `NO_ERROR` and a `message`."""

    costs: tuple[float, ...]  # Seconds, one for each repeat.
    error_no: MeasureErrorNo
    message: str
    timestamp: float
    versions: dict[str, str]
    finalist: bool = False  # It was timed again, in turns with its closest rivals.

    @classmethod
    def now(
        cls, costs: Iterable[float] = (), error_no: MeasureErrorNo = MeasureErrorNo.NO_ERROR, message: str = ""
    ) -> "MeasureResult":
        return cls(tuple(costs), error_no, message, time.time(), _versions())

    @property
    def seconds(self) -> float:
        """The least repeat, since a busy host only ever adds time. Infinite for a failed trial."""
        return math.inf if self.error_no else min(self.costs)

    @property
    def is_machine_fault(self) -> bool:
        """Such a failure says nothing about the config, so it counts as no trial."""
        return bool(self.error_no and (names_machine_fault(self.message) or _LOGGED_MACHINE_FAULT.search(self.message)))


class Record(NamedTuple):
    input: MeasureInput
    result: MeasureResult


class NewerFormatError(ValueError):
    pass


@functools.cache
def _versions() -> dict[str, str]:
    return {"topi_ext": VERSION, "tvm": tvm.__version__, "nvrtc": nvrtc.version()}


def encode(inp: MeasureInput, result: MeasureResult) -> str:
    """A trial as one line of a log, without the newline."""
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
        **({"finalist": True} if result.finalist else {}),
        "versions": result.versions,
    }
    return json.dumps(fields, separators=(",", ":"))


def _field(source: Any, name: str, kind: Any) -> Any:
    value = source.get(name) if isinstance(source, dict) else None
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ValueError(f"field {name!r} is missing or of the wrong type")
    return value


def _subject(fields: Any) -> tuple[str, dict[str, Any]]:
    if _field(fields, "format", int) > FORMAT:
        raise NewerFormatError(f"is in log format {fields['format']}, and topi_ext {VERSION} reads up to {FORMAT}")
    _field(_field(fields, "workload", dict), "op", str)
    return _field(fields, "device", str), _LoggedWorkload(fields["workload"])


def _config(fields: Any) -> ConfigEntity:
    name, version = _field(fields, "implementation", str), _field(fields, "implementation_version", int)
    return ConfigEntity(_field(fields, "config", dict), name, version)


def _stamps(fields: Any) -> tuple[dict[str, str], bool]:
    return _field(fields, "versions", dict), fields.get("finalist") is True


def decode(line: str | bytes) -> Record:
    """The (input, result) pair in one line of a log. Raises ValueError if the line is no record."""
    fields = json.loads(line)
    inp = MeasureInput(*_subject(fields), _config(fields))
    costs: tuple[float, ...] = ()
    error_no = MeasureErrorNo.NO_ERROR
    if "error" in fields:
        error_no = MeasureErrorNo.__members__.get(str(fields["error"]).upper()) or MeasureErrorNo.RUNTIME_ERROR
    elif 0 < _field(fields, "time_us", int | float) < 1e15:
        costs = (fields["time_us"] / 1e6,)
    else:
        raise ValueError("field 'time_us' must be a positive number")
    message, timestamp = str(fields.get("message", "")), _field(fields, "timestamp", int | float)
    return Record(inp, MeasureResult(costs, error_no, message, timestamp, *_stamps(fields)))


class _Decoder:
    """`decode` for a whole log. It parses each workload, config and set of versions once, not on every line."""

    def __init__(self) -> None:
        self._subject = functools.cache(lambda text: _subject(json.loads(text + "}")))
        self._config = functools.cache(lambda text: _config(json.loads('{"implementation":' + text + "}")))
        self._stamps = functools.cache(lambda text: _stamps(json.loads("{" + text)))

    def __call__(self, line: str) -> Record:
        if written := _WRITTEN.match(line):
            start, time_us, timestamp, end = written.groups()
            subject, _, config = start.partition(',"implementation":')
            try:
                if (seconds := float(time_us) / 1e6) and '"error"' not in line:
                    result = MeasureResult((seconds,), MeasureErrorNo.NO_ERROR, "", int(timestamp), *self._stamps(end))
                    return Record(MeasureInput(*self._subject(subject), self._config(config)), result)
            except ValueError:
                pass  # The fields are in another order, or `decode` says what is wrong.
        return decode(line)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Records hold no cycles, and the collector's passes over them would double the time of a long load."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def read(filename: str | os.PathLike) -> tuple[dict[int, Record], dict[int, str]]:
    """By line number, the records and what is wrong with each damaged line."""
    records, damaged, decoder = {}, {}, _Decoder()
    with Path(filename).open(encoding="utf-8-sig", errors="replace") as lines, _no_collection():
        for number, line in enumerate(lines, 1):
            if number == 1 and "\0" in line and not line.startswith("\0\0"):  # A crash can leave a run of zeros.
                raise ValueError(f"{filename} is not UTF-8 text; save it as UTF-8")
            try:
                if not line.isspace():
                    records[number] = decoder(line)
            except NewerFormatError as error:
                raise ValueError(f"{filename}, line {number}, {error}: upgrade it") from None
            except json.JSONDecodeError as error:
                damaged[number] = f"not JSON: {json_fault(error)}, at column {error.colno}"
            except (ValueError, RecursionError) as error:
                damaged[number] = str(error)
    return records, damaged


def load_from_file(filename: str | os.PathLike) -> Iterator[Record]:
    """Yields (input, result) pairs. A damaged line is skipped with a warning."""
    records, damaged = read(filename)
    for number, reason in itertools.islice(damaged.items(), _MOST_WARNINGS):
        warnings.warn(f"{filename}, line {number}: skipped a damaged record ({reason})", stacklevel=2)
    if (more := len(damaged) - _MOST_WARNINGS) > 0:
        warnings.warn(f"{filename}: skipped {more} more, which `topi-ext logs verify` lists", stacklevel=2)
    yield from records.values()


def load_destination(filename: str | os.PathLike) -> list[Record]:
    """The records of a file that is about to be written to. It may be missing, but must not be anything else."""
    path = Path(filename)
    if not path.is_file():
        return []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(4096).lstrip()
    if not '{"format"'.startswith(start[:9]) and not read(path)[0]:
        raise ValueError(f"{path} is not a tuning log, so it is left alone: name another file")
    return list(load_from_file(path))


def append(filename: str | os.PathLike, records: Iterable[tuple[MeasureInput, MeasureResult]]) -> None:
    """Adds records in one write, after ending a line that a kill or a full disk left torn."""
    path = Path(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(encode(*record) + "\n" for record in records).encode()
    with path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Another tuner's line in progress would look torn.
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            text = text if file.read(1) == b"\n" else b"\n" + text
        try:
            while text:
                text = text[file.write(text) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None


def by_workload(records: Iterable[tuple[MeasureInput, MeasureResult]]) -> dict[tuple[str, str], list[Record]]:
    """The trials that compete, under their `key`."""
    groups = defaultdict(list)
    for pair in records:
        groups[pair[0].key].append(pair if isinstance(pair, Record) else Record(*pair))
    return dict(groups)


def ranked(trials: Sequence[Record]) -> list[Record]:
    """The right trials of one workload, best first.

    A finalist counts with its latest second timing. A trial that had lost to a finalist stays behind them all,
    since its one timing may be as lucky as theirs were.
    """
    timed_again = (one for one in trials if one.result.finalist and not one.result.is_machine_fault)
    finalists = {one.input.config: one for one in sorted(timed_again, key=lambda one: one.result.timestamp)}
    others, to_beat = [], math.inf
    for one in trials:
        if not finalists or one.input.config not in finalists:
            others.append(one)
        elif not one.result.finalist:
            to_beat = min(to_beat, one.result.seconds)
    right = (one for one in (*finalists.values(), *others) if not one.result.error_no)
    return sorted(
        right, key=lambda one: (not one.result.finalist and one.result.seconds >= to_beat, one.result.seconds)
    )


def best_records(records: Iterable[Record]) -> list[Record]:
    """The best record of each workload and device. A newer version of an implementation outdates the older."""
    best: list[Record] = []
    for _, trials in sorted(by_workload(records).items()):
        standing = ranked(trials)
        newest = dict(sorted((inp.config.implementation, inp.config.version) for inp, _ in standing))
        best += [one for one in standing if one.input.config.version == newest[one.input.config.implementation]][:1]
    return best


def add_best(filename: str | os.PathLike, records: Iterable[Record]) -> int:
    """Appends each workload's best record, unless the log has it or a better one. Returns how many it added."""
    stored = load_destination(filename)
    known = {encode(*one) for one in stored}
    better = [one for one in best_records([*stored, *records]) if encode(*one) not in known]
    append(filename, better)
    return len(better)


def pick_best(in_file: str | os.PathLike, out_file: str | os.PathLike) -> None:
    """Adds the best record of each workload to `out_file`, which keeps all that it holds."""
    add_best(out_file, load_from_file(in_file))


def holds_records(path: Path) -> bool:
    """Whether any line of a file looks like a record, even a damaged one, or one in another format or encoding."""
    if not path.is_file():
        return False
    with path.open("rb") as lines:
        return any(_RECORD_LIKE.search(line.replace(b"\0", b"")) for line in lines)
