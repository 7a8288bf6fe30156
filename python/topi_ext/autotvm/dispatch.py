"""Chooses a task's config: the user's log, the shipped log, a near record, the model, then the default."""

import functools
import itertools
import math
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from tvm.target import Target

from ..runtime.target import capability, device_model, resolve_target
from ..runtime.workload import Workload
from .record import Record, by_workload, load_from_file, ranked
from .shipped import nearest_devices, shipped_devices, shipped_folder, shipped_model
from .space import ConfigEntity
from .task import Task
from .transfer import best_guess

# Past this distance a layer is of another kind, and the default suits it better than the record.
NEAREST_LIMIT = 12.0
_SAME_LAYER = 1.5  # Within this one only the batch or the like differs, and a record knows better than the model.
_OTHER_GPU = 0.5  # What another GPU's record adds to its distance.
_workspace_limit: int | None = None
_contexts: "weakref.WeakSet[DispatchContext]" = weakref.WeakSet()
on_new_choices: list[Callable[[], None]] = []  # For what a front end keeps outside a context's `cache`.
_Kept = TypeVar("_Kept")


class Choice(NamedTuple):
    config: ConfigEntity
    reason: str


class _Neighbour(NamedTuple):
    distance: float
    config: ConfigEntity
    origin: str


class _FirstChoices(weakref.WeakKeyDictionary[Task, Choice]):
    """The best choice for each stand-in's task."""


class History:
    """The right trials of some logs, best first."""

    def __init__(self, records: Iterable[Record], label: str) -> None:
        self.label = label
        self._trials: dict[tuple[str, str], dict[str, list[Record]]] = defaultdict(dict)
        for (device, key), trials in by_workload(records).items():
            self._trials[device, trials[0].input.workload["op"]][key] = ranked(trials)

    def exact(self, device: str, workload: Workload) -> list[Record]:
        return self._trials.get((device, workload.op), {}).get(workload.key, [])

    def winners(self, device: str, op: str) -> Iterator[Record]:
        """The best trial of each of an operator's workloads."""
        return (trials[0] for trials in self._trials.get((device, op), {}).values() if trials)

    def neighbours(self, task: Task, device: str) -> Iterator[_Neighbour]:
        """For each like workload on `device`, the best trial among the implementations that the task has."""
        borrowed = device != task.device
        source = f"{self.label} of {device}, the nearest architecture to {task.device}" if borrowed else self.label
        for key, trials in self._trials.get((device, task.name), {}).items():
            for inp, _ in itertools.islice((t for t in trials if t.input.config.implementation in task.templates), 1):
                if (distance := task.workload.distance(inp.workload)) < math.inf:
                    yield _Neighbour(distance + _OTHER_GPU * borrowed, inp.config, f"in {source}: {key}")


class DispatchContext:
    """The logs in force. It is the same for all threads, since PyTorch runs backward on one of its own."""

    current: "DispatchContext"

    def __init__(self, history: History | None = None) -> None:
        self._history = history
        self._outer: list[DispatchContext] = []
        self.kernels: dict[Any, Any] = {}  # Front ends keep what they loaded here: other logs mean other choices.
        self._caches: dict[type, Any] = {}
        _contexts.add(self)

    def __enter__(self) -> Self:
        self._outer.append(DispatchContext.current)
        DispatchContext.current = self
        _announce_new_choices()
        return self

    def __exit__(self, *exception: object) -> None:
        DispatchContext.current = self._outer.pop()
        _announce_new_choices()

    def cache(self, kind: type[_Kept]) -> _Kept:
        """This context's one instance of `kind`, for what depends on its choices. `forget_kernels` drops it."""
        try:
            return self._caches[kind]
        except KeyError:
            return self._caches.setdefault(kind, kind())

    def _own(self) -> History:
        if self._history is None:
            path = user_log()
            self._history = History(load_from_file(path) if path.exists() else (), str(path))
        return self._history

    def _histories(self, device: str) -> list[History]:
        return [self._own(), *(self._outer[0]._histories(device) if self._outer else [_shipped(device)])]

    def query(self, target: Target | str | dict, workload: Workload) -> ConfigEntity:
        """The best config in this context's own records, or an empty one whose `is_fallback` is true."""
        trials = self._own().exact(device_model(resolve_target(target)), workload)
        return trials[0].input.config if trials else ConfigEntity()

    def is_logged(self, target: Target, workload: Workload) -> bool:
        """Whether a log has a record of the same code, perhaps timed on other data."""
        if workload.RUNTIME_FIELDS:
            timed_on = {name: getattr(workload, name) for name in workload.RUNTIME_FIELDS}
            return any(not workload.distance(inp.workload | timed_on) for inp, _ in self.winners(target, workload.op))
        device = device_model(target)
        return any(history.exact(device, workload) for history in self._histories(device))

    def winners(self, target: Target, op: str) -> Iterator[Record]:
        """The best trial of each of an operator's workloads, in each log in force."""
        device = device_model(target)
        return (one for history in self._histories(device) for one in history.winners(device, op))

    def choose(self, task: Task) -> Choice:
        return next(self.choices(task))

    def choices(self, task: Task) -> Iterator[Choice]:
        """Distinct choices within the workspace limit, best first. Raises ValueError if there is none at all."""
        limit, given = workspace_limit(), set()
        for choice in self._candidates(task):
            if (fitting := _within(task, choice, limit)) and fitting.config not in given:
                given.add(fitting.config)
                yield fitting
        if given:
            return
        least = min(map(task.workspace, task.defaults()))
        raise ValueError(
            f"the workspace limit of {limit:,} bytes is too low for {task.workload.key}; {least:,} would be enough"
        )

    def choose_resizable(self, task: Task, exact: Workload) -> Choice | None:
        """The choice for a stand-in's task, if the best that keeps `exact` within the limit is resizable."""
        for config, reason in self._bucket_choices(task):
            if not task.templates[config.implementation].resizes(config, task.workload, exact):
                break
            choice = Choice(config, f"with run-time sizes; for the bucket's typical shape, {reason}")
            if fitting := _within(task, choice, workspace_limit(), exact):
                return fitting
        return None

    def _bucket_choices(self, task: Task) -> Iterator[Choice]:
        """Ranking takes long, so the first is kept for the bucket's other shapes."""
        first = self.cache(_FirstChoices)
        if task in first:
            yield first[task]
        for choice in self._candidates(Task(task.workload.typical, task.target, list(task.templates.values()))):
            first.setdefault(task, choice)
            yield choice

    def _candidates(self, task: Task) -> Iterator[Choice]:
        histories = self._histories(task.device)
        for history in histories:
            for inp, result in history.exact(task.device, task.workload):
                if task.is_legal(inp.config):
                    yield Choice(inp.config, f"recorded in {history.label}, at {result.seconds * 1e6:.1f} us")
        yield from _guesses(task, histories)
        for config in task.defaults():
            yield Choice(config, f"the default: no log has a usable record like this for {task.device}")


def _within(task: Task, choice: Choice, limit: int | None, exact: Workload | None = None) -> Choice | None:
    fitting = task.within(choice.config, limit, exact)
    note = "; changed to fit the workspace limit" * (fitting != choice.config)
    return Choice(fitting, choice.reason + note) if fitting else None


def _guesses(task: Task, histories: list[History]) -> Iterator[Choice]:
    """What records of other shapes or GPUs suggest, and the model if none of them is close."""
    sources = [(history, task.device) for history in histories]
    preferred = next(iter(task.templates.values()), None)
    for other in [device for device in nearest_devices(task.target) if device != task.device][:1]:
        # That ours beat the library on one architecture says little about another.
        if shipped_devices()[other] == capability(task.target) or not (preferred and preferred.is_extern):
            sources.append((_shipped(other), other))
    found = (neighbour for history, device in sources for neighbour in history.neighbours(task, device))
    neighbours = sorted(found, key=lambda neighbour: neighbour.distance)
    adapted = (
        (distance, Choice(config, f"adapted from the nearest record, {origin}"))
        for distance, recorded, origin in neighbours
        if distance <= NEAREST_LIMIT and (config := task.adapt(recorded))
    )
    distance, nearest = next(adapted, (math.inf, None))
    if distance > _SAME_LAYER and (shipped := shipped_model(task.target)):
        # It knows no library's times, nor a user's implementation, so it never overrules those.
        model, device = shipped
        if model.knows(nearest.config if nearest else task.defaults()[0]):
            guess = best_guess(task, model, (neighbour.config for neighbour in neighbours))
            whose = device + f", the nearest architecture to {task.device}" * (device != task.device)
            yield from [Choice(guess, f"ranked first by the model of {whose}")] if guess else ()
    yield from [nearest] if nearest else ()
    yield from (choice for _, choice in adapted)


def _announce_new_choices() -> None:
    for forget in on_new_choices:
        forget()


DispatchContext.current = DispatchContext()


def apply_history_best(records: str | os.PathLike | Iterable[Any]) -> DispatchContext:
    """A context in which these records come first. Takes a log, several logs, or (input, result) pairs."""
    pairs: list[Record] = []
    names = []
    for item in [records] if isinstance(records, str | os.PathLike) else records:
        if isinstance(item, str | os.PathLike):
            names.append(str(item))
            pairs.extend(load_from_file(item))
        else:
            pairs.append(item)
    return DispatchContext(History(pairs, ", ".join(names) or "the given records"))


def workspace_limit() -> int | None:
    return _workspace_limit


def set_workspace_limit(limit: int | None) -> int | None:
    """From now on, chooses only kernels that take at most `limit` bytes of scratch memory. Returns the old limit."""
    global _workspace_limit
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int) or limit < 0):
        raise ValueError(f"limit must be a number of bytes or None, got {limit!r}")
    old, _workspace_limit = _workspace_limit, limit
    forget_kernels()
    return old


def forget_kernels() -> None:
    """Makes the front ends choose again, after a change to what may be chosen."""
    for context in _contexts:
        context.kernels.clear()
        context._caches.clear()
    _announce_new_choices()


def user_log() -> Path:
    """The log that `topi-ext tune` writes unless told otherwise, and that every look-up reads."""
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(os.environ.get("TOPI_EXT_LOG") or Path(data, "topi_ext", "tuning.jsonl"))


@functools.cache
def _shipped(device: str) -> History:
    logs = sorted(shipped_folder(device).glob("*.jsonl"))
    return History((record for log in logs for record in load_from_file(log)), "the shipped logs")
