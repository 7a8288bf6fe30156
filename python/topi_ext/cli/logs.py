"""The logs command: show, best, merge, verify and plot."""

import argparse
import functools
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvm.target import Target

from .. import strategy
from ..autotvm import record
from ..autotvm.dispatch import user_log
from ..autotvm.record import MeasureInput, Record
from ..autotvm.shipped import shipped_devices
from ..autotvm.space import InstantiationError
from ..autotvm.task import Task
from ..runtime.target import cuda_target, device_model, has_gpu, is_cuda, local_target, resolve_target
from ..runtime.workload import Workload, freeze
from .output import Table, printable, workload_label


def _classes(base: type[Workload]) -> Iterator[type[Workload]]:
    for derived in base.__subclasses__():
        yield from (derived, *_classes(derived))


def workload_of(logged: Mapping[str, Any]) -> Workload:
    """Raises ValueError unless one of the workload classes reads these fields as this operator."""
    fields = {name: freeze(value) for name, value in logged.items() if name != "op"}
    for kind in _classes(Workload):
        try:
            if (workload := kind(**fields)).to_json() == logged:
                return workload
        except (TypeError, ValueError, LookupError, NotImplementedError):
            continue
    raise ValueError(f"{logged['op']} has no such workload")


def target_of(device: str, given: str | None = None) -> Target | None:
    """The target for a device that a log names. `given` serves for a GPU that is neither shipped nor here."""
    if device.startswith("CPU "):
        return local_target("llvm")
    if device in shipped_devices():
        return cuda_target(shipped_devices()[device], device)
    if has_gpu() and device == device_model(local_target("cuda")):
        return local_target("cuda")
    named = device if re.fullmatch(r"sm_\d+", device) else given
    return resolve_target(named) if named else None


@functools.cache
def task_of(key: tuple[str, str], given: str | None = None) -> Task | None:
    """The task behind a record's key. None if it is a user's template, or the device is unknown."""
    target, logged = target_of(key[0], given), json.loads(key[1])
    if target is None or logged.get("name") == logged["op"]:
        return None
    try:
        return strategy.create_task(workload_of(logged), target)
    except (TypeError, ArithmeticError, LookupError, AttributeError, RuntimeError) as error:  # Any field may be odd.
        raise ValueError(f"{logged['op']} has no such workload") from error


def label(inp: MeasureInput) -> str:
    try:
        return workload_label(workload_of(inp.workload))
    except (ValueError, TypeError, ArithmeticError, LookupError, NotImplementedError):
        fields = (json.dumps(value) for name, value in inp.workload.items() if name not in ("op", "name"))
        return " ".join([inp.workload["op"], *fields])


def default_seconds(trials: Sequence[Record], given: str | None = None) -> float:
    """The time of the default config among one workload's trials, or NaN."""
    try:
        task = task_of(trials[0].input.key, given)
        defaults = task.defaults() if task else []
    except ValueError:
        return math.nan
    times = {inp.config: result.seconds for inp, result in reversed(record.ranked(trials))}
    # A library that is absent here was the default there, if the search began with it.
    first = trials[0].input.config
    absent = task is not None and first.implementation in task.declined
    return times.get(first if absent else defaults[0], math.nan) if defaults else math.nan


def _load(args: argparse.Namespace) -> list[Record]:
    paths = args.logs or [user_log()]
    groups = record.by_workload(one for path in paths for one in record.load_from_file(path)).values()
    chosen = [one for trials in groups if args.only.search(label(trials[0].input)) for one in trials]
    if not chosen:
        wanted = f" that matches --only {args.only.pattern!r}" * bool(args.only.pattern)
        raise ValueError(f"{', '.join(map(str, paths))}: no record{wanted}")
    return chosen


def show(args: argparse.Namespace) -> int:
    groups = record.by_workload(_load(args))
    for device in sorted({device for device, _ in groups}):
        mine = [trials for key, trials in sorted(groups.items()) if key[0] == device]
        labels = [label(trials[0].input) for trials in mine]
        print(f"{printable(device)}: {len(mine)} workloads")
        table = Table(labels, ("trials", 6), ("failed", 6), ("best us", 10), ("config", -1))
        for name, trials in zip(labels, mine):
            tried, failed = ({inp.config for inp, result in trials if result.error_no >= least} for least in (0, 1))
            best = [cell for inp, result in record.best_records(trials) for cell in (result.seconds * 1e6, inp.config)]
            table.add(name, len(tried), len(failed), *best)
    return 0


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    return any(
        path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()
        for other in others
    )


def refuse_to_overwrite(out: Path, inputs: Sequence[Path]) -> None:
    """For a command whose --out replaces a file."""
    if record.holds_records(out) or _is_among(out, [user_log()]):
        raise ValueError(f"--out {out} is a tuning log, and would lose its trials: name another file")
    if _is_among(out, inputs):
        raise ValueError(f"--out {out} is one of the command's inputs: name another file")


def _check_target_flag(given: str | None, devices: Iterable[str]) -> None:
    if given and not is_cuda(resolve_target(given)):
        raise ValueError(f"--target must be a GPU's architecture, such as sm_89, got {given!r}")
    if given and all(map(target_of, set(devices))):
        warnings.warn("--target changes nothing, since every device in the logs is known", stacklevel=1)


def best(args: argparse.Namespace) -> int:
    records = _load(args)
    if args.out is None:
        print(*(record.encode(*one) for one in record.best_records(records)), sep="\n")
        return 0
    if _is_among(args.out, args.logs or [user_log()]):
        raise ValueError(f"--out {args.out} is one of the logs, which keeps all its trials: name another file")
    print(f"Added {record.add_best(args.out, records)} best records to {args.out}")
    return 0


def merge(args: argparse.Namespace) -> int:
    """Appends, so that a tuner can go on writing to the same log."""
    out, records = args.out or user_log(), _load(args)
    known = {record.encode(*one) for one in record.load_destination(out)}
    fresh = [one for line, one in {record.encode(*one): one for one in records}.items() if line not in known]
    record.append(out, fresh)
    print(f"Added {len(fresh)} records to {out}")
    return 0


class _UncheckedError(Exception):
    pass


def _fault(inp: MeasureInput, given: str | None) -> str | None:
    try:
        task = task_of(inp.key, given)
    except ValueError as error:
        return f"stale: {error}"
    if task is None:
        known = target_of(inp.device, given)
        raise _UncheckedError("of users' templates" if known else f"of {inp.device}, whose --target is not given")
    name, version = inp.config.implementation, inp.config.version
    offered = strategy.get_strategy(task.workload, task.target).implementations
    template = next((one.template for one in offered if one.template.name == name), None)
    if template is None:
        return f"stale: {task.name} has no implementation {name}"
    if version != template.version:
        return f"stale: it is for version {version} of {name}, which is now at {template.version}"
    if name in task.declined and template.is_extern:
        raise _UncheckedError(f"of {name}, which {task.declined[name]}")
    if name in task.declined:
        return f"illegal: {name} {task.declined[name]}"
    try:
        task.features(inp.config)
    except InstantiationError as reason:
        return f"illegal: {inp.config}: {reason}"
    return None


def verify(args: argparse.Namespace) -> int:
    faulty, usable, unchecked = 0, 0, Counter[str]()
    logs = [(path, *record.read(path)) for path in args.logs or [user_log()]]
    _check_target_flag(args.target, (inp.device for _, records, _ in logs for inp, _ in records.values()))
    for path, records, damaged in logs:
        faults = {number: f"damaged: {reason}" for number, reason in damaged.items()}
        for number, (inp, result) in records.items():
            try:
                if not result.error_no and (fault := _fault(inp, args.target)):
                    faults[number] = fault
                else:
                    usable += not result.error_no
            except _UncheckedError as reason:
                unchecked[str(reason)] += 1
        for number in sorted(faults):
            print(f"{path}, line {number}: {printable(faults[number])}")
        faulty += len(faults)
    for kind, count in unchecked.items():
        print(f"Not checked: {count} records {printable(kind)}")
    print(f"{usable} records are usable, and {faulty} are not")
    return int(faulty > 0)


def plot(args: argparse.Namespace) -> int:
    try:
        from .plots import draw
    except ModuleNotFoundError as error:
        raise RuntimeError(f"plot needs {error.name}: install the `plot` extra") from None
    paths: list[Path] = args.logs or [user_log()]
    refuse_to_overwrite(args.out, paths)
    logs = {str(path): _load(argparse.Namespace(logs=[path], only=args.only)) for path in paths}
    groups = record.by_workload(one for records in logs.values() for one in records).values()
    _check_target_flag(args.target, (trials[0].input.device for trials in groups))
    gains = [
        (label(trials[0].input), default_seconds(trials, args.target) / standing[0].result.seconds)
        for trials in groups
        if (standing := record.ranked(trials))
    ]
    draw(logs, [(name, gain) for name, gain in gains if math.isfinite(gain)], args.out)
    print(f"Wrote {args.out}")
    return 0
