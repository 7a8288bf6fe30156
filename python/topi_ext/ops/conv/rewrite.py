"""The base of templates that turn a convolution into another one."""

from collections.abc import Iterator
from typing import Any

from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from .workload import ConvWorkload


class Rewrite(Template):
    """Its knobs are those of `inner` for the other problem, so the tuner chooses and tunes that one in turn."""

    prefix: str

    def __init__(self, inner: Template) -> None:
        self.inner, self.name = inner, f"{self.prefix}.{inner.name}"
        self.version, self.cacheable, self.is_extern = inner.version, inner.cacheable, inner.is_extern

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        """The other problem. Raises `InstantiationError` if there is none."""
        raise NotImplementedError

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        self.inner.define_knobs(cfg, self.inner_workload(workload), target)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        return self.inner.features(cfg, self.inner_workload(workload), target)

    def names_its_engine(self, cfg: ConfigEntity, workload: ConvWorkload) -> bool:
        return self.inner.names_its_engine(cfg, self.inner_workload(workload))

    def fastest_engine(self, cfg: ConfigEntity, workload: ConvWorkload, limit: int | None) -> dict[str, Any] | None:
        return self.inner.fastest_engine(cfg, self.inner_workload(workload), limit)

    def workspace_reductions(
        self, cfg: ConfigEntity, workload: ConvWorkload, target: Target
    ) -> Iterator[dict[str, Any]]:
        return self.inner.workspace_reductions(cfg, self.inner_workload(workload), target)
