"""The records of some logs, indexed for look-ups."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tvm.target import Target

from ..runtime.target import device_names
from ..runtime.workload import Workload
from .record import Record, by_workload, load_from_file, ranked
from .shipped import shipped_devices, shipped_folder
from .task import Task


class DeviceRecords(NamedTuple):
    """One device's part of a `History`."""

    label: str
    trials: Mapping[str, Mapping[str, list[Record]]]  # The right ones, best first, by operator and workload key.
    used: set[tuple[str, str]]  # The keys of the records that have served a look-up.

    def exact(self, workload: Workload) -> list[Record]:
        return self.trials.get(workload.op, {}).get(workload.plain.key, [])

    def winners(self, op: str) -> Iterator[Record]:
        """The best trial of each of an operator's workloads."""
        return (trials[0] for trials in self.trials.get(op, {}).values() if trials)

    def neighbours(self, task: Task) -> Iterator[tuple[float, Record]]:
        """For each like workload, its distance and its best trial among the implementations that the task has."""
        for trials in self.trials.get(task.name, {}).values():
            best = next((trial for trial in trials if trial.input.config.implementation in task.templates), None)
            if best and (distance := task.workload.distance(best.input.workload)) < math.inf:
                yield distance, best

    def use(self, trial: Record) -> Record:
        self.used.add(trial.input.key)
        return trial


class History:
    """`named_logs` are those among the records that the user gave by name, and so expects to be used."""

    def __init__(
        self, records: Iterable[Record], label: str, named_logs: Mapping[str, Sequence[Record]] | None = None
    ) -> None:
        self._label = label
        self._trials: dict[str, dict[str, dict[str, list[Record]]]] = defaultdict(lambda: defaultdict(dict))
        for (device, key), trials in by_workload(records).items():
            self._trials[device][trials[0].input.workload["op"]][key] = ranked(trials)
        self._keys_by_log = {name: {inp.key for inp, _ in log} for name, log in (named_logs or {}).items()}
        self._used: set[tuple[str, str]] = set()
        self._asked_for: set[str] = set()

    def of(self, device: str) -> DeviceRecords:
        return DeviceRecords(self._label, self._trials.get(device, {}), self._used)

    def suiting(self, target: Target) -> list[DeviceRecords]:
        """A bare architecture, as when cross-compiling, also takes the records of the GPUs known to have it."""
        names = device_names(target)
        self._asked_for.add(names[0])
        names += [device for device, capability in shipped_devices().items() if names[0] == f"sm_{capability}"]
        return [self.of(name) for name in names if name in self._trials]

    def warn_of_unused_logs(self) -> None:
        """Each log is judged once."""
        logs, self._keys_by_log = self._keys_by_log, {}
        for name, keys in logs.items():
            if not keys & self._used:
                warnings.warn(f"{name} served no look-up: {self._why_unused(keys)}", stacklevel=3)

    def _why_unused(self, keys: set[tuple[str, str]]) -> str:
        if not keys:
            return "it has no records"
        if not self._asked_for:
            return "no kernel was chosen while it was in force"
        devices = sorted({device for device, _ in keys})
        return f"no usable record is of such a workload on {sorted(self._asked_for)}; its records are for {devices}"


@functools.cache
def shipped_records(device: str) -> DeviceRecords:
    logs = sorted(shipped_folder(device).glob("*.jsonl"))
    return History((record for log in logs for record in load_from_file(log)), "the shipped logs").of(device)
