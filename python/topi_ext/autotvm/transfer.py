"""Ranks a few configs with a shipped model, for a workload that has no record."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping

from .features import FeatureExtractor
from .pretrained import PretrainedModel
from .space import ConfigEntity, ConfigSpace
from .task import Task

_RECORDS, _ROUNDS, _PARENTS = 24, 4, 3  # Few, since a user's first call waits for them.
# Among many guesses the highest is too high, so each change to a record or a default must gain this much.
_MARGIN = 1.015


class Beam:
    """A beam search that starts from the defaults and the `recorded` configs, nearest first."""

    def __init__(self, task: Task, model: PretrainedModel, recorded: Iterable[ConfigEntity]) -> None:
        self.scores: dict[ConfigEntity, float] = {}
        self._model, self._extractor, self._spaces = model, FeatureExtractor(task), task.config_space.spaces
        self._unexplored: dict[ConfigEntity, int] = {}  # With the number of changes that led to each.
        usable = dict.fromkeys(itertools.islice(filter(model.knows, recorded), _RECORDS))
        snapped = [self._spaces[config.implementation].snap(config) for config in usable]
        self._score(dict.fromkeys([*(space.default for space in self._spaces.values()), *snapped], 0))
        for _ in range(_ROUNDS):
            self.explore(_PARENTS)
        self.best = max(self.scores, key=self.scores.__getitem__, default=None)

    def _score(self, changes: Mapping[ConfigEntity, int]) -> None:
        new = (config for config in changes if config not in self.scores and self._model.knows(config))
        if legal := [config for config in new if self._extractor.config_features(config) is not None]:
            for config, speed in zip(legal, self._model.speeds(list(map(self._extractor.all_features, legal)))):
                self.scores[config], self._unexplored[config] = speed / _MARGIN ** changes[config], changes[config]

    def explore(self, parents: int, implementation: str | None = None) -> None:
        """Scores the neighbours of the best configs that have not had their turn."""
        waiting = [config for config in self._unexplored if implementation in (None, config.implementation)]
        children: dict[ConfigEntity, int] = {}
        # The best parent comes last, so its count stands for a child that two share.
        for parent in reversed(heapq.nlargest(parents, waiting, self.scores.__getitem__)):
            changes = self._unexplored.pop(parent) + 1
            children |= dict.fromkeys(_adjacent(self._spaces[parent.implementation], parent), changes)
        self._score(children)


def _adjacent(space: ConfigSpace, config: ConfigEntity) -> Iterator[ConfigEntity]:
    """The configs in which one knob takes the next larger or smaller value."""
    for name, candidates in space.knobs.items():
        value = config.values[name]
        numeric = all(isinstance(candidate, int | float) for candidate in candidates)
        order = sorted({*candidates, value}) if numeric else list(dict.fromkeys([*candidates, value]))
        at = order.index(value)
        for other in order[max(0, at - 1) : at] + order[at + 1 : at + 2]:
            yield ConfigEntity(config.values | {name: other}, config.implementation, config.version)
