"""An XGBoost model that learns from a search's trials where the shipped model is wrong."""

import functools
import importlib
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..runtime.workload import Workload
from .features import FeatureExtractor, Features
from .shipped import shipped_model
from .space import ConfigEntity
from .workers import last_line

_PARAMETERS = {"max_depth": 6, "eta": 0.2, "min_child_weight": 0.2, "nthread": 1, "max_bin": 64, "verbosity": 0}
_OBJECTIVES = {"reg": "reg:squarederror", "rank": "rank:pairwise", "rank-binary": "rank:pairwise"}
_TREES = 40
_MOST_ROWS = 800  # Of the nearest workloads, so that training takes no longer as a search goes on.
_NO_PRIOR = 0.5


class _Trial(NamedTuple):
    features: tuple[np.ndarray, np.ndarray]  # Columns and their values.
    prior: float
    seconds: float


class XGBoostCostModel:
    """Predicts speed as a fraction of a workload's best. Tuners that share one learn from each other.

    It starts from the model that ships for the GPU, unless `warm_start` is false.
    Without XGBoost it ranks by that model alone. With a `loss_type` of "rank" it learns only the configs' order.
    """

    def __init__(self, warm_start: bool = True, loss_type: str = "reg") -> None:
        if loss_type not in _OBJECTIVES:
            raise ValueError(f"loss_type must be one of {', '.join(map(repr, _OBJECTIVES))}, got {loss_type!r}")
        self.warm_start, self.loss_type = warm_start, loss_type
        self._trials: dict[Workload, dict[ConfigEntity, _Trial]] = defaultdict(dict)
        self._winners: dict[Workload, ConfigEntity] = {}
        self._columns: dict[str, int] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._trials.values()))

    @functools.cached_property
    def xgboost(self) -> ModuleType | None:
        """It is slow to import, and only a search needs it."""
        try:
            return importlib.import_module("xgboost")
        except Exception as error:  # A broken install raises other errors than ImportError.
            warnings.warn(
                f"XGBoost is not available ({last_line(error)}), so the search goes by the shipped "
                "model, where there is one, and does not learn from its trials: install the `xgboost` extra",
                stacklevel=1,
            )
            return None

    def _untimed(self, extractor: FeatureExtractor, configs: Sequence[ConfigEntity]) -> list[_Trial]:
        rows, priors = [extractor.all_features(config) for config in configs], np.full(len(configs), _NO_PRIOR)
        if self.warm_start and (shipped := shipped_model(extractor.task.target)):
            model, _ = shipped
            priors = np.where([model.knows(config) for config in configs], model.speeds(rows), priors)
        with self._lock:
            return [_Trial(self._sparse(row), prior, math.inf) for row, prior in zip(rows, priors)]

    def _sparse(self, row: Features) -> tuple[np.ndarray, np.ndarray]:
        columns = [self._columns.setdefault(name, len(self._columns)) for name in row]
        return np.array(columns), np.array(list(row.values()), np.float32)

    def add(self, extractor: FeatureExtractor, config: ConfigEntity, seconds: float) -> None:
        """Learns from a legal config's trial. A failed one takes infinite time."""
        workload, (trial,) = extractor.task.workload, self._untimed(extractor, [config])
        with self._lock:
            trials = self._trials[workload]
            trials[config] = trial._replace(seconds=seconds)
            if seconds < (trials[self._winners[workload]].seconds if workload in self._winners else math.inf):
                self._winners[workload] = config

    def _nearest(self, workload: Workload) -> list[Workload]:
        with self._lock:
            known = list(self._trials)
        return sorted(known, key=lambda other: workload.distance(other.to_json()))

    def winners_near(self, workload: Workload, count: int) -> list[ConfigEntity]:
        """The best config of each of the other workloads that are most like this one."""
        others = [other for other in self._nearest(workload) if other != workload and other in self._winners]
        return [self._winners[other] for other in others[:count]]

    def predict(self, extractor: FeatureExtractor, configs: Sequence[ConfigEntity]) -> np.ndarray:
        """Trains on the trials so far, and scores legal configs. Higher is faster."""
        own, candidates = extractor.task.workload, self._untimed(extractor, configs)
        priors = np.array([candidate.prior for candidate in candidates])
        if (xgboost := self.xgboost) is None:
            return priors
        known: list[_Trial] = []
        speeds, weights, group_sizes = [], [], []
        for workload in self._nearest(own):
            if len(known) >= _MOST_ROWS:
                break
            with self._lock:
                trials = list(self._trials[workload].values())
            best = min(trial.seconds for trial in trials)
            group_sizes.append(len(trials))
            for trial in trials:
                known.append(trial)
                speeds.append(best / trial.seconds if trial.seconds < math.inf else 0.0)
                # The order of the fast configs, and of this workload's, is what matters.
                weights.append((0.2 + speeds[-1]) * (4.0 if workload == own else 1.0))
        if len(known) < 4:
            return priors
        width, margins = len(self._columns), np.array([trial.prior for trial in known])
        emphasis = {"weight": np.array(weights)} if self.loss_type == "reg" else {"group": np.array(group_sizes)}
        data = xgboost.DMatrix(_matrix(known, width), np.array(speeds), base_margin=margins, nthread=1, **emphasis)
        booster = xgboost.train(_PARAMETERS | {"objective": _OBJECTIVES[self.loss_type]}, data, _TREES)
        return booster.predict(xgboost.DMatrix(_matrix(candidates, width), base_margin=priors, nthread=1))


def _matrix(trials: Sequence[_Trial], width: int) -> np.ndarray:
    matrix = np.full((len(trials), width), np.nan, np.float32)
    for line, ((columns, values), _, _) in zip(matrix, trials):
        line[columns] = values
    return matrix
