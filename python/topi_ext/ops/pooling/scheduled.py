"""Schedules of the definition, with a thread or a loop's turn for each result. They take every workload."""

from collections.abc import Iterator

from tvm import s_tir
from tvm.s_tir.schedule import SBlockRV
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...runtime.schedule import bind_elements, spread_over_cores, sum_in_registers
from ..stages import stage_name
from .compute import REDUCTIONS
from .workload import PoolWorkload


def _stages(w: PoolWorkload, s: s_tir.Schedule) -> Iterator[tuple[SBlockRV, SBlockRV]]:
    """Each output's stage, and the reduction that it finishes."""
    for name, role, spec in zip((w.op, stage_name(w, "index")), REDUCTIONS, w.outputs if w.batch else ()):
        if spec.dtype != "int64" or max(w.kernel) > 1:  # The pixel that a window of one tap picks needs no reduction.
            yield s.get_sblock(name), s.get_sblock(stage_name(w, role))


class General(Template):
    name = "pool_general.cuda"

    def define_knobs(self, cfg: ConfigEntity, workload: PoolWorkload, target: Target) -> None:
        cfg.define_knob("threads", [256, 128])

    def schedule(self, cfg: ConfigEntity, workload: PoolWorkload, target: Target, s: s_tir.Schedule) -> None:
        for result, reduction in _stages(workload, s):
            sum_in_registers(s, reduction, bind_elements(s, result, cfg["threads"].val))


class Cpu(Template):
    name = "pool.cpu"

    def schedule(self, cfg: ConfigEntity, workload: PoolWorkload, target: Target, s: s_tir.Schedule) -> None:
        for result, reduction in _stages(workload, s):
            *outer, last = s.get_loops(result)
            sum_in_registers(s, reduction, last)
            spread_over_cores(s, reduction, outer)
