"""Ranks a few configs with a shipped model, for a workload that has no record."""

import itertools
from collections.abc import Iterable, Iterator

from .model import Describer, Model
from .space import ConfigEntity, ConfigSpace
from .task import Task

_RECORDS = 6
_STEPS, _STEP_CONFIGS = 2, 18  # A config takes up to a millisecond to describe, and a user's first call waits.
# Among many guesses the highest is too high, so one that no record or default vouches for must lead by this much.
_MARGIN = 1.04


def best_guess(task: Task, model: Model, recorded: Iterable[ConfigEntity]) -> ConfigEntity | None:
    """The best of the defaults and the `recorded` configs, nearest first, after up to two changes of a knob."""
    describer = Describer(task)

    def best_of(configs: Iterable[ConfigEntity], most: int) -> tuple[float, ConfigEntity | None]:
        legal = (config for config in configs if model.knows(config) and describer.own(config) is not None)
        if not (ranked := list(itertools.islice(legal, most))):
            return 0.0, None
        speeds = model.speeds([describer.row(config) for config in ranked])
        return speeds.max(), ranked[speeds.argmax()]

    spaces = task.config_space.spaces
    usable = (config for config in recorded if model.knows(config))
    snapped = [spaces[config.implementation].snap(config) for config in itertools.islice(usable, _RECORDS)]
    starts = dict.fromkeys([*(space.default for space in spaces.values()), *snapped])
    speed, best = best_of(starts, len(starts))
    for _ in range(_STEPS):
        higher, changed = best_of(_adjacent(spaces[best.implementation], best) if best else (), _STEP_CONFIGS)
        if higher < speed * _MARGIN:
            break
        speed, best = higher, changed
    return best


def _adjacent(space: ConfigSpace, config: ConfigEntity) -> Iterator[ConfigEntity]:
    """The configs in which one knob takes the next larger or smaller value."""
    for name, candidates in space.knobs.items():
        value = config.values[name]
        numeric = all(isinstance(candidate, int | float) for candidate in candidates)
        order = sorted({*candidates, value}) if numeric else list(dict.fromkeys([*candidates, value]))
        at = order.index(value)
        for other in order[max(0, at - 1) : at] + order[at + 1 : at + 2]:
            yield ConfigEntity(config.values | {name: other}, config.implementation, config.version)
