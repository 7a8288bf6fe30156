"""The model that ships with a GPU's logs: XGBoost's trees as arrays, so that a look-up needs only NumPy."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from .features import FeatureExtractor, Features
from .space import ConfigEntity

Times = tuple[FeatureExtractor, Mapping[ConfigEntity, float]]  # A workload's legal configs and their seconds.
_MISSING = -1.0
_DEPTH, _TREES = 7, 500
_PARAMETERS = {"eta": 0.06, "subsample": 0.8, "colsample_bytree": 0.3, "min_child_weight": 8, "max_bin": 32}
_SLOWEST = 0.2  # Below this fraction of the best speed, the order does not matter.
_BORROWED = 0.5  # The weight of another GPU's trial.


def _matrix(rows: Sequence[Features], columns: Sequence[str]) -> np.ndarray:
    missing = itertools.repeat(_MISSING)
    return np.array([list(map(row.get, columns, missing)) for row in rows], np.float32)


def _lineage(config: ConfigEntity) -> str:
    return f"{config.implementation} {config.version}"


class PretrainedModel(NamedTuple):
    """Full binary trees: node `n` goes to `2n + 1` if its feature is under its threshold, and else to `2n + 2`."""

    columns: Sequence[str]
    implementations: Sequence[str]
    features: np.ndarray  # [tree, inner node]
    thresholds: np.ndarray
    values: np.ndarray  # [tree, leaf]

    def knows(self, config: ConfigEntity) -> bool:
        return _lineage(config) in self.implementations

    def speeds(self, rows: Sequence[Features]) -> np.ndarray:
        """The expected fraction of the speed of the workload's best config."""
        matrix, (trees, inner) = _matrix(rows, self.columns), self.features.shape
        tree, node = np.arange(trees), np.zeros((len(rows), trees), np.intp)
        row_starts = np.arange(len(rows))[:, None] * len(self.columns)  # Flat indices are twice as fast.
        for _ in range(inner.bit_length()):
            at = tree * inner + node
            node = 2 * node + 1 + (matrix.take(row_starts + self.features.take(at)) >= self.thresholds.take(at))
        return np.exp(self.values[tree, node - inner].sum(1, np.float64))

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **self._asdict())

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            columns, implementations, *trees = (arrays[name] for name in cls._fields)
        return cls(columns.tolist(), implementations.tolist(), *trees)

    @classmethod
    def train(cls, workloads: Iterable[Times], borrowed: Iterable[Times] = ()) -> Self:
        """Learns from a GPU's own trials, and less from the `borrowed` ones of GPUs like it."""
        import xgboost  # It is slow to import, and a look-up does not need it.

        rows, speeds, weights, implementations = [], [], [], set()
        for weight, group in ((1.0, workloads), (_BORROWED, borrowed)):
            for extractor, times in group:
                best = min(times.values())
                for config, seconds in times.items():
                    rows.append(extractor.all_features(config))
                    speeds.append(math.log(max(_SLOWEST, best / seconds if seconds < math.inf else 0.0)))
                    weights.append(weight)
                    implementations.add(_lineage(config))
        columns = sorted({name for row in rows for name in row})
        parameters = {**_PARAMETERS, "max_depth": _DEPTH, "base_score": 0.0, "nthread": 1}
        data = xgboost.DMatrix(_matrix(rows, columns), speeds, weight=weights, nthread=1)
        booster = xgboost.train(parameters, data, _TREES)
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
        return cls(columns, sorted(implementations), *map(np.stack, zip(*map(_full_tree, trees))))


def _full_tree(tree: Mapping[str, Sequence]) -> tuple[np.ndarray, ...]:
    """An XGBoost tree, with each early leaf repeated down to the full depth. A leaf's condition is its value."""
    nodes, inner = [0], 2**_DEPTH - 1
    for position in range(inner):
        node = nodes[position]
        is_leaf = tree["left_children"][node] < 0
        nodes += [node, node] if is_leaf else [tree["left_children"][node], tree["right_children"][node]]
    features, conditions = (np.array(tree[name])[nodes] for name in ("split_indices", "split_conditions"))
    return (
        features[:inner].astype(np.uint16),
        conditions[:inner].astype(np.float32),
        conditions[inner:].astype(np.float16),
    )
