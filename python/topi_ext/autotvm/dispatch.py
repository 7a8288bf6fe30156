"""Chooses a task's config: the user's log, the shipped log, a near record, the model, then the default."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from tvm.target import Target

from ..runtime.faults import as_machine_error
from ..runtime.measuring import measuring_is_on
from ..runtime.target import capability, device_model, resolve_target
from ..runtime.workload import Workload
from .guesses import Choice, Guesses
from .history import DeviceRecords, History, shipped_records
from .record import Record, load_from_file
from .shipped import nearest_devices, shipped_devices
from .space import ConfigEntity
from .task import Task

_workspace_limit: int | None = None
_contexts: "weakref.WeakSet[DispatchContext]" = weakref.WeakSet()
on_new_choices: list[Callable[[], None]] = []  # For what a front end keeps outside a context's `cache`.
_Kept = TypeVar("_Kept")


class _FirstChoices(weakref.WeakKeyDictionary[Task, Choice]):
    """The best choice for each stand-in's task."""


class DispatchContext:
    """The logs in force. It is the same for all threads, since PyTorch runs backward on one of its own."""

    current: "DispatchContext"

    def __init__(self, history: History | None = None) -> None:
        self._history = history
        self._outer: list[DispatchContext] = []
        self._caches: dict[type, Any] = {}
        _contexts.add(self)

    def __enter__(self) -> Self:
        self._outer.append(DispatchContext.current)
        DispatchContext.current = self
        _announce_new_choices()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        DispatchContext.current = self._outer.pop()
        _announce_new_choices()
        if self._history and error_type is None:
            self._history.warn_of_unused_logs()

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

    def _users_histories(self) -> list[History]:
        return [self._own(), *(self._outer[0]._users_histories() if self._outer else ())]

    def _sources(self, target: Target) -> list[DeviceRecords]:
        """The records in force that suit a target, in order of precedence."""
        users = [records for history in self._users_histories() for records in history.suiting(target)]
        return [*users, shipped_records(device_model(target))]

    def query(self, target: Target | str | dict, workload: Workload) -> ConfigEntity:
        """The best config in this context's own records, or an empty one whose `is_fallback` is true."""
        for source, trial in _recorded(self._own().suiting(resolve_target(target)), workload):
            return source.use(trial).input.config
        return ConfigEntity()

    def is_logged(self, target: Target, workload: Workload) -> bool:
        """Whether a log has a record of the same code, perhaps timed on other data or in the other mode."""
        sources = self._sources(target)
        if workload.RUNTIME_FIELDS:
            timed_on = {name: getattr(workload, name) for name in workload.RUNTIME_FIELDS}
            winners = (trial for source in sources for trial in source.winners(workload.op))
            return any(not workload.distance(inp.workload | timed_on) for inp, _ in winners)
        return any(_recorded(sources, workload))

    def best_record(self, target: Target, workload: Workload) -> ConfigEntity | None:
        """The winner in this GPU's records of this very workload, whether or not it can run here."""
        found = (source.use(trial).input.config for source, trial in _recorded(self._sources(target), workload))
        return next(found, None)

    def has_run(self, task: Task, config: ConfigEntity) -> bool:
        """Whether a log has a right trial of this config on this very workload."""
        trials = (trial for source in self._sources(task.target) for trial in source.exact(task.workload))
        return any(inp.config == config for inp, _ in trials)

    def winners(self, target: Target, op: str) -> Iterator[Record]:
        """The best trial of each of an operator's workloads, in each log in force."""
        return (source.use(trial) for source in self._sources(target) for trial in source.winners(op))

    def choose(self, task: Task, *, timed: bool = True) -> Choice:
        return next(self.choices(task, timed=timed))

    def choices(self, task: Task, guesses: Guesses | None = None, *, timed: bool = True) -> Iterator[Choice]:
        """Distinct choices within the workspace limit, best first. Raises ValueError if there is none at all.

        Where one would leave an extern's engine to a guess, the engines are `timed` on this machine's GPU.
        """
        limit, given = workspace_limit(), set()
        for choice in self._candidates(task, guesses):
            if timed and task.templates[choice.config.implementation].is_extern:
                choice = self._with_timed_engine(task, choice, limit)
            if (fitting := within(task, choice, limit)) and fitting.config not in given:
                given.add(fitting.config)
                yield fitting
        if given:
            return
        least = min(map(task.workspace, task.defaults()))
        raise ValueError(
            f"the workspace limit of {limit:,} bytes is too low for {task.workload.key}; {least:,} would be enough"
        )

    def _with_timed_engine(self, task: Task, choice: Choice, limit: int | None) -> Choice:
        config, template = choice.config, task.templates[choice.config.implementation]
        workload = task.workload_of(config)
        if getattr(workload, "deterministic", False) or not measuring_is_on():  # Every run must choose alike.
            return choice
        is_recorded = self.has_run(task, config) and template.names_its_engine(config, workload)
        if (is_recorded and within(task, choice, limit) == choice) or not (
            values := template.fastest_engine(config, workload, limit)
        ):
            return choice
        timed = ConfigEntity(config.values | values, config.implementation, config.version)
        return Choice(timed, f"{choice.reason}; its engine was the fastest when timed here")

    def choose_resizable(self, task: Task, exact: Workload) -> Choice | None:
        """The choice for a stand-in's task, if the best that keeps `exact` within the limit is resizable."""
        for config, reason in self._bucket_choices(task):
            if (template := task.templates[config.implementation]).defers_to_shared:
                continue
            if not template.resizes(config, task.workload, exact):
                break
            choice = Choice(config, f"with run-time sizes; for the bucket's typical shape, {reason}")
            if fitting := within(task, choice, workspace_limit(), exact):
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

    def _candidates(self, task: Task, guesses: Guesses | None = None) -> Iterator[Choice]:
        yield from self.recorded(task)
        yield from self.recorded_on_like_gpus(task)
        yield from guesses or self.guesses(task)
        for config in task.defaults():
            yield Choice(config, f"the default: no log has a usable record like this for {task.device}")

    def recorded(self, task: Task) -> Iterator[Choice]:
        """The legal configs that were timed on this workload and this GPU, best first."""
        for source, trial in _recorded(self._sources(task.target), task.workload):
            if task.is_legal(trial.input.config):
                inp, result = source.use(trial)
                mode = ", in the other mode of determinism" * (inp.key[1] != task.workload.plain.key)
                yield Choice(inp.config, f"recorded in {source.label}, at {result.seconds * 1e6:.1f} us{mode}")

    def recorded_on_like_gpus(self, task: Task) -> Iterator[Choice]:
        """This workload's winner on each other GPU of the same architecture, nearest first."""
        for device in nearest_devices(task.target):
            if device != task.device and shipped_devices()[device] == capability(task.target):
                configs = (trial.input.config for _, trial in _recorded([shipped_records(device)], task.workload))
                if config := next(filter(task.is_legal, configs), None):
                    yield Choice(
                        config, f"recorded in the shipped logs of {device}, the nearest architecture to {task.device}"
                    )

    def guesses(self, task: Task) -> Guesses:
        return Guesses(task, self._sources(task.target))


def _recorded(sources: list[DeviceRecords], workload: Workload) -> Iterator[tuple[DeviceRecords, Record]]:
    """The workload's own trials, and then those of its twin whose implementation serves both."""
    yield from ((source, trial) for source in sources for trial in source.exact(workload))
    if twin := workload.twin():
        trials = ((source, trial) for source in sources for trial in source.exact(twin))
        yield from (pair for pair in trials if pair[1].input.config.implementation not in workload.NONDETERMINISTIC)


def within(task: Task, choice: Choice, limit: int | None, exact: Workload | None = None) -> Choice | None:
    try:
        fitting = task.within(choice.config, limit, exact)
    except Exception as error:  # A config that fails to build has no workspace, and the next choice may.
        if as_machine_error(error):
            raise
        return None
    note = "; changed to fit the workspace limit" * (fitting != choice.config)
    return Choice(fitting, choice.reason + note) if fitting else None


def _announce_new_choices() -> None:
    for forget in on_new_choices:
        forget()


DispatchContext.current = DispatchContext()


def apply_history_best(records: str | os.PathLike | Iterable[Any] | None) -> DispatchContext:
    """A context in which these records come first. Takes a log, several logs, (input, result) pairs, or None.

    Leaving the context warns of each log that served no look-up.
    """
    pairs: list[Record] = []
    logs: dict[str, list[Record]] = {}
    for item in [records] if isinstance(records, str | os.PathLike) else records or ():
        if isinstance(item, str | os.PathLike):
            logs[str(item)] = list(load_from_file(item))
            pairs += logs[str(item)]
        else:
            pairs.append(item)
    return DispatchContext(History(pairs, ", ".join(logs) or "the given records", logs))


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
        context._caches.clear()
    _announce_new_choices()


def user_log() -> Path:
    """The log that `topi-ext tune` writes unless told otherwise, and that every look-up reads."""
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(os.environ.get("TOPI_EXT_LOG") or Path(data, "topi_ext", "tuning.jsonl"))
