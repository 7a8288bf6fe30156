"""What records of other shapes or GPUs suggest for a workload, and the model if none of them is close."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..runtime.target import capability
from .history import DeviceRecords, shipped_records
from .record import Record
from .shipped import nearest_devices, shipped_devices, shipped_model
from .space import ConfigEntity
from .task import Task
from .transfer import Beam

_SAME_LAYER = 1.5  # Within this one only the batch or the like differs, and a record knows better than the model.
_OTHER_GPU = 0.5  # What another GPU's record adds to its distance.


class Choice(NamedTuple):
    config: ConfigEntity
    reason: str


class Guesses:
    """Iterates over choices, best first. `sources` are the records in force for the task's GPU."""

    def __init__(self, task: Task, sources: list[DeviceRecords]) -> None:
        self._task, self._sources = task, sources

    @functools.cached_property
    def _neighbours(self) -> list[tuple[float, DeviceRecords, Record]]:
        """The records of like workloads, here and on the nearest other GPU, nearest first."""
        task, penalties = self._task, [(0.0, source) for source in self._sources]
        preferred = next(iter(task.templates.values()), None)
        for other in [device for device in nearest_devices(task.target) if device != task.device][:1]:
            # That ours beat the library on one architecture says little about another.
            if shipped_devices()[other] == capability(task.target) or not (preferred and preferred.is_extern):
                label = f"the shipped logs of {other}, the nearest architecture to {task.device}"
                penalties.append((_OTHER_GPU, shipped_records(other)._replace(label=label)))
        found = [
            (far + penalty, source, trial) for penalty, source in penalties for far, trial in source.neighbours(task)
        ]
        return sorted(found, key=lambda neighbour: neighbour[0])

    @property
    def nearest(self) -> Record | None:
        """The best trial of the nearest workload, the task's own included, unless that is of another kind."""
        limit = self._task.workload.FARTHEST_RECORD
        return next((trial for distance, _, trial in self._neighbours if distance <= limit), None)

    @functools.cached_property
    def search(self) -> Beam | None:
        """The configs that the shipped model has scored. None if the target has no model."""
        if not (shipped := shipped_model(self._task.target)):
            return None
        return Beam(self._task, shipped[0], (trial.input.config for _, _, trial in self._neighbours))

    def adapted(self) -> Iterator[tuple[float, Choice]]:
        """The near records' configs, made legal here, each with its distance."""
        for distance, source, trial in self._neighbours:
            if distance <= self._task.workload.FARTHEST_RECORD and (config := self._task.adapt(trial.input.config)):
                key = source.use(trial).input.key[1]
                yield distance, Choice(config, f"adapted from the nearest record, in {source.label}: {key}")

    def __iter__(self) -> Iterator[Choice]:
        task, others = self._task, self.adapted()
        distance, nearest = next(others, (math.inf, None))
        if distance > _SAME_LAYER and (shipped := shipped_model(task.target)):
            # It knows no library's times, nor a user's implementation, so it never overrules those.
            model, device = shipped
            if model.knows(nearest.config if nearest else task.defaults()[0]) and self.search and self.search.best:
                whose = device + f", the nearest architecture to {task.device}" * (device != task.device)
                yield Choice(self.search.best, f"ranked first by the model of {whose}")
        yield from [nearest] if nearest else ()
        yield from (choice for _, choice in others)
