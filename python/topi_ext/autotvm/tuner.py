"""Tuners: each proposes batches of legal, untried configs for a task."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from .cost_model import XGBoostCostModel
from .dispatch import DispatchContext
from .measure import MeasureOption
from .record import MeasureInput, MeasureResult, Record
from .space import ConfigEntity, InstantiationError
from .task import Task

__all__ = ["GridSearchTuner", "RandomTuner", "Tuner", "XGBTuner"]

Callback = Callable[["Tuner", Sequence[MeasureInput], Sequence[MeasureResult]], None]


class Tuner:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.best_config: ConfigEntity | None = None
        self.best_seconds = math.inf
        self.measured: dict[ConfigEntity, float] = {}
        self._features: dict[ConfigEntity, dict[str, float] | None] = {}

    @property
    def best_flops(self) -> float:
        return self.task.flop / self.best_seconds

    def candidates(self, count: int) -> Iterable[ConfigEntity]:
        """Configs to try next, best first. `next_batch` drops the tried and the illegal ones."""
        raise NotImplementedError

    def next_batch(self, batch_size: int) -> list[ConfigEntity]:
        return list(itertools.islice(self._fresh(self.candidates(batch_size)), batch_size))

    def _fresh(self, configs: Iterable[ConfigEntity]) -> Iterator[ConfigEntity]:
        seen = set()
        for config in configs:
            if config not in self.measured and config not in seen and self.features(config) is not None:
                seen.add(config)
                yield config

    def features(self, config: ConfigEntity) -> dict[str, float] | None:
        """None for an illegal config. They are remembered, since most of a search's own time goes here."""
        if config not in self._features:
            try:
                self._features[config] = self.task.features(config)
            except InstantiationError:
                self._features[config] = None
        return self._features[config]

    def update(self, config: ConfigEntity, seconds: float) -> None:
        self.measured[config] = min(seconds, self.measured.get(config, math.inf))
        if seconds < self.best_seconds:
            self.best_config, self.best_seconds = config, seconds

    def load_history(self, data_set: Iterable[Record]) -> None:
        """Takes earlier trials as its own, so that tuning goes on where they stopped."""
        for inp, result in data_set:
            if inp.key == (self.task.device, self.task.workload.key) and self.task.is_legal(inp.config):
                self.update(inp.config, result.seconds)

    def tune(
        self,
        n_trial: int,
        measure_option: MeasureOption,
        early_stopping: int | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Measures up to `n_trial` configs, or until `early_stopping` in a row bring no gain.

        Callbacks hear of each trial as it ends, so an interruption loses only the one in progress.
        """
        measure_option.runner.check_target(self.task.target)
        done = since_gain = 0
        while batch := self.next_batch(min(self.batch_size(measure_option), n_trial - done)):
            for inp, result in measure_option.measure(self.task, batch):
                done += 1
                since_gain = 0 if result.seconds < self.best_seconds else since_gain + 1
                self.update(inp.config, result.seconds)
                for callback in callbacks:
                    callback(self, [inp], [result])
                if done >= n_trial or (early_stopping and since_gain >= early_stopping):
                    return

    def batch_size(self, measure_option: MeasureOption) -> int:
        return 2 * measure_option.builder.n_parallel


class GridSearchTuner(Tuner):
    """Walks the space in order."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._walk = map(task.config_space.get, range(len(task.config_space)))

    def candidates(self, count: int) -> Iterable[ConfigEntity]:
        return self._walk


class RandomTuner(Tuner):
    """Draws an implementation, then one of its configs."""

    def __init__(self, task: Task, seed: int | None = None) -> None:
        super().__init__(task)
        self.rng = random.Random(seed)

    def candidates(self, count: int) -> Iterable[ConfigEntity]:
        spaces = list(self.task.config_space.spaces.values())
        for _ in range(50 * count):
            space = self.rng.choice(spaces)
            yield space.get(self.rng.randrange(len(space)))
        # Draws keep missing, so little is left.
        yield from GridSearchTuner(self.task).candidates(count)


class XGBTuner(RandomTuner):
    """Starts from the defaults and the logs' choice, then tries what a cost model ranks highest.

    The model is retrained every `plan_size` trials; by default that is one for each builder process.
    """

    POOL = 150  # Configs ranked for each batch.
    HOPELESS = 2.5  # An implementation this many times behind gets no more trials, while others have some left.

    def __init__(
        self,
        task: Task,
        plan_size: int | None = None,
        cost_model: XGBoostCostModel | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(task, seed)
        self.plan_size = plan_size
        self.cost_model = XGBoostCostModel() if cost_model is None else cost_model
        default, *others = task.defaults()
        self._starts = [default, DispatchContext.current.choose(task).config, *others]

    def batch_size(self, measure_option: MeasureOption) -> int:
        return self.plan_size or max(4, measure_option.builder.n_parallel)

    def update(self, config: ConfigEntity, seconds: float) -> None:
        super().update(config, seconds)
        self.cost_model.add(self.task, config, seconds)

    def load_history(self, data_set: Iterable[Record]) -> None:
        """Also learns from this device's trials of the same operator on other shapes."""
        records, task = list(data_set), self.task
        super().load_history(records)
        others: dict[tuple[str, str], Task | None] = {(task.device, task.workload.key): None}
        for inp, result in records:
            if inp.device == task.device and inp.workload["op"] == task.name:
                if inp.key not in others:
                    others[inp.key] = task.sibling(inp.workload)
                if (other := others[inp.key]) and other.is_legal(inp.config):
                    self.cost_model.add(other, inp.config, result.seconds)

    def candidates(self, count: int) -> Iterable[ConfigEntity]:
        yield from self._starts
        borrowed = [*filter(None, map(self.task.adapt, self.cost_model.winners_near(self.task.workload, 6)))]
        yield from borrowed[:2]
        # No feature tells an extern's engines apart, so each is tried if it has a chance.
        for name, space in self.task.config_space.spaces.items():
            if self.task.templates[name].is_extern and self._lag(name) < 1.2:
                yield from map(space.get, range(len(space)))
        mutants = self._mutants(self._parents(borrowed))
        drawn = super().candidates(self.POOL)
        pool = [*itertools.islice(self._fresh(mutants), self.POOL * 2 // 3), *self._fresh(borrowed)]
        # Where few draws are legal, mutants are the cheaper source. With none of those, search on.
        drawn = itertools.islice(drawn, 2 * self.POOL if pool else None)
        pool += itertools.islice(self._fresh(drawn), self.POOL // 3)
        pool = [config for config in pool if self._lag(config.implementation) < self.HOPELESS] or pool
        if pool and len(self.cost_model) >= 4:
            ranked = [
                pool[i] for i in (-self.cost_model.predict(self.task, pool, self.features)).argsort(kind="stable")
            ]
            for position, config in enumerate(ranked, 1):
                yield config
                if position % 5 == 0:  # The model knows only what it has been shown.
                    yield self.rng.choice(pool)
        yield from pool

    def _lag(self, implementation: str) -> float:
        """How many times slower its best trial is than the best of all. 1 if there is nothing to go by."""
        times = [t for config, t in self.measured.items() if config.implementation == implementation and t < math.inf]
        return min(times) / self.best_seconds if times else 1.0

    def _parents(self, borrowed: list[ConfigEntity]) -> list[ConfigEntity]:
        fastest = sorted(
            (c for c, seconds in self.measured.items() if seconds < math.inf), key=self.measured.__getitem__
        )
        if not fastest:
            return [*self._starts[:2], *borrowed[:3]]
        champions = {config.implementation: config for config in reversed(fastest)}
        rivals = [config for name, config in champions.items() if self._lag(name) < self.HOPELESS]
        return [*fastest[:1] * 2, *fastest[:4], *rivals, *borrowed[:2]]

    def _mutants(self, parents: Sequence[ConfigEntity]) -> Iterator[ConfigEntity]:
        for _ in range(2 * self.POOL):
            parent = self.rng.choice(parents)
            yield self.task.config_space.spaces[parent.implementation].mutate(parent, self.rng)
