"""An XGBoost model that ranks configs by the speed of measured trials."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..runtime.workload import Workload, leaves
from .space import ConfigEntity
from .task import Task

_PARAMETERS = {"max_depth": 6, "eta": 0.2, "min_child_weight": 0.2, "nthread": 1, "max_bin": 64, "verbosity": 0}
_TREES = 40
Features = Callable[[ConfigEntity], dict[str, float] | None]


class _Trial(NamedTuple):
    config: ConfigEntity
    row: dict[int, float]
    seconds: float


class XGBoostCostModel:
    """Predicts speed as a fraction of a workload's best. Tuners that share one learn from each other."""

    def __init__(self) -> None:
        self._trials: dict[Workload, list[_Trial]] = defaultdict(list)
        self._columns: dict[str, int] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._trials.values()))

    def _rows(self, task: Task, configs: Sequence[ConfigEntity], features: Features) -> list[dict[int, float]]:
        common = task.workload.features()
        rows = []
        for config in configs:
            named = {**common, **(features(config) or {}), config.implementation: 1.0}
            for name, value in config.values.items():
                for position, leaf in enumerate(leaves(value)):
                    numeric = isinstance(leaf, int | float)
                    named[f"knob.{name}.{position if numeric else leaf}"] = leaf if numeric else 1.0
            with self._lock:
                rows.append({self._columns.setdefault(name, len(self._columns)): v for name, v in named.items()})
        return rows

    def add(self, task: Task, config: ConfigEntity, seconds: float) -> None:
        """Learns from a legal config's trial. A failed one takes infinite time."""
        (row,) = self._rows(task, [config], task.features)
        with self._lock:
            self._trials[task.workload].append(_Trial(config, row, seconds))

    def winners_near(self, workload: Workload, count: int) -> list[ConfigEntity]:
        """The best config of each of the other workloads that are most like this one."""
        with self._lock:
            best = {other: min(trials, key=lambda trial: trial.seconds) for other, trials in self._trials.items()}
        others = [other for other, trial in best.items() if other != workload and trial.seconds < math.inf]
        others.sort(key=lambda other: workload.distance(other.to_json()))
        return [best[other].config for other in others[:count]]

    def predict(self, task: Task, configs: Sequence[ConfigEntity], features: Features) -> np.ndarray:
        """Trains on every trial so far, and scores legal configs. Higher is faster."""
        import xgboost  # It is slow to import, and only tuning needs it.

        candidates = self._rows(task, configs, features)
        rows, speeds, weights = [], [], []
        with self._lock:
            width = len(self._columns)
            for workload, trials in self._trials.items():
                best = min(trial.seconds for trial in trials)
                for trial in trials:
                    speed = best / trial.seconds if trial.seconds < math.inf else 0.0
                    rows.append(trial.row)
                    speeds.append(speed)
                    # The order of the fast configs, and of this workload's, is what matters.
                    weights.append((0.2 + speed) * (4.0 if workload == task.workload else 1.0))
        data = xgboost.DMatrix(_matrix(rows, width), speeds, weight=weights, nthread=1)
        return xgboost.train(_PARAMETERS, data, _TREES).inplace_predict(_matrix(candidates, width))


def _matrix(rows: Sequence[dict[int, float]], width: int) -> np.ndarray:
    matrix = np.full((len(rows), width), np.nan, np.float32)
    for line, row in zip(matrix, rows):
        line[list(row)] = list(row.values())
    return matrix
