"""Tuners: each proposes batches of legal, untried configs for a task."""

import itertools
import logging
import math
import random
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from .cost_model import XGBoostCostModel
from .dispatch import DispatchContext
from .features import FeatureExtractor
from .measure import FINALISTS, MeasureOption
from .record import MeasureInput, MeasureResult, Record, ranked
from .space import ConfigEntity
from .task import Task

__all__ = ["GATuner", "GridSearchTuner", "RandomTuner", "Tuner", "XGBTuner"]

Callback = Callable[["Tuner", Sequence[MeasureInput], Sequence[MeasureResult]], None]
_NOISE = 1.05  # A trial this close to the best may be the faster one.
_GAIN = 1.01
_logger = logging.getLogger("autotvm")


class Tuner:
    """The base of all tuners. After `tune`, `best_config` and `best_seconds` hold the winner."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.best_config: ConfigEntity | None = None
        self.best_seconds = math.inf
        self.measured: dict[ConfigEntity, float] = {}
        self.trials_since_gain = 0
        self.extractor = FeatureExtractor(task)
        self._records: list[Record] = []
        self._starts: list[ConfigEntity] = []

    @property
    def best_flops(self) -> float:
        return self.task.flop / self.best_seconds

    def candidates(self, count: int) -> Iterable[ConfigEntity]:
        """Configs to try next, best first. `next_batch` drops the tried and the illegal ones."""
        raise NotImplementedError

    def start_from_untuned(self) -> None:
        """Tries the defaults and the logs' choice first, so that the winner is no slower than what runs now."""
        default, *others = self.task.defaults()
        self._starts = [default, DispatchContext.current.choose(self.task, timed=False).config, *others]

    def next_batch(self, batch_size: int) -> list[ConfigEntity]:
        configs = itertools.chain(self._starts, self.candidates(batch_size))
        return list(itertools.islice(self._fresh(configs), batch_size))

    def _fresh(self, configs: Iterable[ConfigEntity]) -> Iterator[ConfigEntity]:
        seen = set()
        for config in configs:
            if config not in self.measured and config not in seen and self.features(config) is not None:
                seen.add(config)
                yield config

    def features(self, config: ConfigEntity) -> dict[str, float] | None:
        """None for an illegal config."""
        return self.extractor.config_features(config)

    def update(self, config: ConfigEntity, seconds: float) -> None:
        self.trials_since_gain = 0 if seconds * _GAIN < self.best_seconds else self.trials_since_gain + 1
        self.measured[config] = min(seconds, self.measured.get(config, math.inf))
        if seconds < self.best_seconds:
            self.best_config, self.best_seconds = config, seconds

    def _learn(self, records: Sequence[Record]) -> None:
        """Afterwards the best config is the one that a look-up in a log of the same trials finds."""
        self._records += records
        for inp, result in records:
            if result.finalist:
                self.measured[inp.config] = result.seconds
            else:
                self.update(inp.config, result.seconds)
        if any(result.finalist for _, result in self._records):
            best = [(inp.config, result.seconds) for inp, result in ranked(self._records)]
            self.best_config, self.best_seconds = best[0] if best else (None, math.inf)

    def load_history(self, data_set: Iterable[Record]) -> None:
        """Takes earlier trials as its own, so that tuning goes on where they stopped."""
        own = (Record(*pair) for pair in data_set if pair[0].key == (self.task.device, self.task.workload.key))
        self._learn(
            [one for one in own if not one.result.is_machine_fault and self.features(one.input.config) is not None]
        )

    def time_finalists(self, measure_option: MeasureOption, callbacks: Sequence[Callback] = ()) -> None:
        """Times the best configs again if they are too close to tell apart, and some have had only one timing."""
        close = [one for one in ranked(self._records) if one.result.seconds <= self.best_seconds * _NOISE]
        finalists = list(dict.fromkeys(one.input.config for one in close))[:FINALISTS]
        timed_again = {inp.config for inp, result in self._records if result.finalist}
        if len(finalists) > 1 and not timed_again.issuperset(finalists):
            records = measure_option.measure_in_turns(self.task, finalists)
            self._learn(records)
            for callback in callbacks:
                callback(self, [inp for inp, _ in records], [result for _, result in records])

    def tune(
        self,
        n_trial: int,
        measure_option: MeasureOption,
        early_stopping: int | None = None,
        callbacks: Sequence[Callback] = (),
        deadline: float = math.inf,
    ) -> None:
        """Measures `n_trial` configs, unless `early_stopping` in a row bring no gain or the monotonic `deadline` comes.

        Callbacks hear of each trial as it ends, so an interruption loses only the one in progress.
        A fault of the machine, such as a full disk, ends the search with a RuntimeError, and is no trial.
        """
        measure_option.check(self.task)
        done = since_gain = 0
        while batch := self.next_batch(min(self.batch_size(measure_option), n_trial - done)):
            for inp, result in measure_option.measure(self.task, batch):
                done += 1
                since_gain = 0 if result.seconds < self.best_seconds else since_gain + 1
                self._learn([Record(inp, result)])
                _logger.debug("Trial %d: %s | %s", done, self._outcome(result), inp.config)
                for callback in callbacks:
                    callback(self, [inp], [result])
                if done >= n_trial or (early_stopping and since_gain >= early_stopping) or time.monotonic() >= deadline:
                    return

    def _outcome(self, result: MeasureResult) -> str:
        if result.error_no:
            return f"{result.error_no.name.lower()}: {result.message}"
        rate = self.task.flop / result.seconds / 1e9
        return f"{result.seconds * 1e6:.1f} us, {rate:.2f} GFLOP/s; the best is {self.best_seconds * 1e6:.1f} us"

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


class GATuner(RandomTuner):
    """Draws `pop_size` configs, and from then on breeds the latest that many and the `elite_num` best of all.

    Faster configs are parents more often. A child's knob takes a random value with `mutation_prob`, else a parent's.
    """

    def __init__(
        self, task: Task, pop_size: int = 100, elite_num: int = 3, mutation_prob: float = 0.1, seed: int | None = None
    ) -> None:
        if pop_size < 1 or not 0 <= elite_num <= pop_size:
            raise ValueError(f"pop_size must be positive and at least elite_num, got {pop_size} and {elite_num}")
        if not 0 <= mutation_prob <= 1:
            raise ValueError(f"mutation_prob must be from 0 to 1, got {mutation_prob}")
        super().__init__(task, seed)
        self.pop_size, self.elite_num, self.mutation_prob = pop_size, elite_num, mutation_prob

    def candidates(self, count: int) -> Iterable[ConfigEntity]:
        if len(self.measured) >= self.pop_size and self.best_config is not None:
            elite = sorted(self.measured, key=self.measured.__getitem__)[: self.elite_num]
            population = dict.fromkeys([*elite, *list(self.measured)[-self.pop_size :]])
            right = [config for config in population if self.measured[config] < math.inf]
            yield from (self._child(right) for _ in range(50 * count if right else 0))
        yield from super().candidates(count)

    def _child(self, population: Sequence[ConfigEntity]) -> ConfigEntity:
        first = self._parent(population)
        second = self._parent([other for other in population if other.implementation == first.implementation])
        values = {
            name: self.rng.choice(
                offered if self.rng.random() < self.mutation_prob else [first.values[name], second.values[name]]
            )
            for name, offered in self.task.config_space.spaces[first.implementation].knobs.items()
        }
        return ConfigEntity(values, first.implementation, first.version)

    def _parent(self, population: Sequence[ConfigEntity]) -> ConfigEntity:
        """The fastest of a few, which favours it as much whether times differ by a little or a lot."""
        return min(self.rng.choices(population, k=3), key=self.measured.__getitem__)


class XGBTuner(RandomTuner):
    """Starts from the defaults and the logs' choice, then tries what a cost model ranks highest.

    The model starts from the one that ships for the GPU. It is retrained every `plan_size` trials; by default
    that is one for each builder process. `loss_type` is "reg" or "rank", for a model of the tuner's own.
    """

    POOL = 150  # Configs ranked for each batch.
    HOPELESS = 2.5  # An implementation this many times behind gets no more trials, while others have some left.
    ENGINE_SPREAD = 1.5  # What another engine is expected to gain on the one that an extern suggests.
    PREFERRED_ENGINE_SPREAD = 4.0  # The most seen. It counts where the extern is the default, which we must not trail.

    def __init__(
        self,
        task: Task,
        plan_size: int | None = None,
        cost_model: XGBoostCostModel | None = None,
        seed: int | None = None,
        *,
        loss_type: str | None = None,
        feature_type: str = "knob",
    ) -> None:
        if feature_type in ("itervar", "curve"):
            warnings.warn(f"feature_type {feature_type!r} is read as 'knob': no feature comes from loops", stacklevel=2)
        elif feature_type != "knob":
            raise ValueError(f"feature_type must be 'knob', 'itervar' or 'curve', got {feature_type!r}")
        if cost_model is None:
            cost_model = XGBoostCostModel(loss_type=loss_type or "reg")
        elif loss_type not in (None, cost_model.loss_type):
            raise ValueError(f"loss_type is {loss_type!r}, but that of cost_model is {cost_model.loss_type!r}")
        super().__init__(task, seed)
        self.plan_size, self.cost_model = plan_size, cost_model
        self.start_from_untuned()

    def batch_size(self, measure_option: MeasureOption) -> int:
        return self.plan_size or max(4, measure_option.builder.n_parallel)

    def update(self, config: ConfigEntity, seconds: float) -> None:
        super().update(config, seconds)
        self.cost_model.add(self.extractor, config, seconds)

    def load_history(self, data_set: Iterable[Record]) -> None:
        """Also learns from this device's trials of the same operator on other shapes."""
        records, task = list(data_set), self.task
        super().load_history(records)
        others: dict[tuple[str, str], FeatureExtractor | None] = {(task.device, task.workload.key): None}
        for inp, result in records:
            if inp.device == task.device and inp.workload["op"] == task.name and not result.is_machine_fault:
                if inp.key not in others:
                    sibling = task.sibling(inp.workload)
                    others[inp.key] = FeatureExtractor(sibling) if sibling else None
                if (other := others[inp.key]) and other.config_features(inp.config) is not None:
                    self.cost_model.add(other, inp.config, result.seconds)

    def candidates(self, count: int) -> Iterable[ConfigEntity]:
        borrowed = [*filter(None, map(self.task.adapt, self.cost_model.winners_near(self.task.workload, 6)))]
        yield from borrowed[:2]
        # No feature tells an extern's engines apart, so each is tried if it has a chance.
        for name, space in self.task.config_space.spaces.items():
            spread = self.PREFERRED_ENGINE_SPREAD if name == self._starts[0].implementation else self.ENGINE_SPREAD
            if self.task.templates[name].is_extern and self._lag(name) < spread:
                yield from map(space.get, range(len(space)))
        mutants = self._mutants(self._parents(borrowed))
        drawn = super().candidates(self.POOL)
        pool = [*itertools.islice(self._fresh(mutants), self.POOL * 2 // 3), *self._fresh(borrowed)]
        # Where few draws are legal, mutants are the cheaper source. With none of those, search on.
        drawn = itertools.islice(drawn, 2 * self.POOL if pool else None)
        pool += itertools.islice(self._fresh(drawn), self.POOL // 3)
        pool = [config for config in pool if self._lag(config.implementation) < self.HOPELESS] or pool
        if pool:
            order = (-self.cost_model.predict(self.extractor, pool)).argsort(kind="stable")
            for position, config in enumerate(map(pool.__getitem__, order), 1):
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
