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


def best_guess(task: Task, model: PretrainedModel, recorded: Iterable[ConfigEntity]) -> ConfigEntity | None:
    """A beam search that starts from the defaults and the `recorded` configs, nearest first."""
    extractor, spaces = FeatureExtractor(task), task.config_space.spaces
    scores: dict[ConfigEntity, float] = {}
    unexplored: dict[ConfigEntity, int] = {}

    def score(changes: Mapping[ConfigEntity, int]) -> None:
        new = (config for config in changes if config not in scores and model.knows(config))
        if legal := [config for config in new if extractor.config_features(config) is not None]:
            for config, speed in zip(legal, model.speeds([extractor.all_features(config) for config in legal])):
                scores[config], unexplored[config] = speed / _MARGIN ** changes[config], changes[config]

    usable = itertools.islice(filter(model.knows, recorded), _RECORDS)
    snapped = [spaces[config.implementation].snap(config) for config in usable]
    score(dict.fromkeys([*(space.default for space in spaces.values()), *snapped], 0))
    for _ in range(_ROUNDS):
        children: dict[ConfigEntity, int] = {}
        # The best parent comes last, so its count stands for a child that two share.
        for parent in reversed(heapq.nlargest(_PARENTS, unexplored, scores.__getitem__)):
            children |= dict.fromkeys(_adjacent(spaces[parent.implementation], parent), unexplored.pop(parent) + 1)
        score(children)
    return max(scores, key=scores.__getitem__, default=None)


def _adjacent(space: ConfigSpace, config: ConfigEntity) -> Iterator[ConfigEntity]:
    """The configs in which one knob takes the next larger or smaller value."""
    for name, candidates in space.knobs.items():
        value = config.values[name]
        numeric = all(isinstance(candidate, int | float) for candidate in candidates)
        order = sorted({*candidates, value}) if numeric else list(dict.fromkeys([*candidates, value]))
        at = order.index(value)
        for other in order[max(0, at - 1) : at] + order[at + 1 : at + 2]:
            yield ConfigEntity(config.values | {name: other}, config.implementation, config.version)
