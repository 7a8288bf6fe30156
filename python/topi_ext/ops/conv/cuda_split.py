"""A tensor-core template on float32 without TF32, where it splits its operands.

It has a name of its own, since the records and the model of the other dtypes say nothing of its speed.
"""

from tvm import s_tir, te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, InstantiationError
from .rewrite import Rewrite
from .workload import ConvWorkload


class Split(Rewrite):
    """It applies only where `direct` does, which outranks it, so that it is never the default."""

    prefix = "split"

    def __init__(self, inner: Template, direct: Template) -> None:
        super().__init__(inner)
        self.resizable, self.fuses, self.defers_to_shared = inner.resizable, inner.fuses, inner.defers_to_shared
        self._direct = direct

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        return w

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        super().define_knobs(cfg, workload, target)
        try:
            self._direct.define_knobs(ConfigEntity(), workload.plain, target)
        except InstantiationError as reason:
            raise InstantiationError(f"would run untimed, since {self._direct.name} {reason}") from None

    def resizes(self, cfg: ConfigEntity, stand_in: ConvWorkload, exact: ConvWorkload) -> bool:
        return self.inner.resizes(cfg, stand_in, exact)

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        return self.inner.compute(cfg, workload, target, *inputs)

    def schedule(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, s: s_tir.Schedule) -> None:
        self.inner.schedule(cfg, workload, target, s)
