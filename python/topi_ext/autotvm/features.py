"""Configs as named numbers, for the pretrained model and for a search's own cost model."""

from ..runtime.workload import leaves
from .space import ConfigEntity, InstantiationError
from .task import Task

Features = dict[str, float]


class FeatureExtractor:
    """Turns a task's configs into named numbers. It remembers them, since most of a search's own time goes here."""

    def __init__(self, task: Task) -> None:
        self.task, workload = task, task.workload
        self._own: dict[ConfigEntity, Features | None] = {}
        self._common = (
            {"bytes": workload.nbytes, "intensity": workload.flops / workload.nbytes} if workload.flops else {}
        )
        for name, value in workload.features().items():
            if "=" in name:
                self._common[name] = value
            else:  # As a product and the innermost value, so that one rank teaches another.
                field = name.rpartition(".")[0]
                self._common |= {field: self._common.get(field, 1.0) * value, f"{field}.last": value}

    def config_features(self, config: ConfigEntity) -> Features | None:
        """The template's features and the knobs. None for an illegal config."""
        if config not in self._own:
            try:
                self._own[config] = {**self.task.features(config), **_knobs(config)}
            except InstantiationError:
                self._own[config] = None
        return self._own[config]

    def all_features(self, config: ConfigEntity) -> Features:
        """All that is known of a legal config. Ratios to the default carry over between shapes better than values."""
        default = self.task.config_space.spaces[config.implementation].default
        own, usual = self.config_features(config) or {}, self.config_features(default) or {}
        ratios = {f"ratio.{name}": (abs(own[name]) + 1e-3) / (abs(usual.get(name, 0)) + 1e-3) for name in own}
        changed = sum(value != default.values.get(name) for name, value in config.values.items())
        return {**self._common, **own, **ratios, "changed_knobs": changed, config.implementation: 1.0}


def _knobs(config: ConfigEntity) -> Features:
    found = {}
    for name, value in config.values.items():
        for position, leaf in enumerate(leaves(value)):
            numeric = isinstance(leaf, int | float)
            found[f"knob.{name}.{position if numeric else leaf}"] = leaf if numeric else 1.0
    return found
