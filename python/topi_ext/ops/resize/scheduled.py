"""Schedules of the definition, one pass for each axis. They take every workload."""

from tvm import s_tir
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...runtime.schedule import bind_elements, spread_over_cores, sum_in_registers
from .compute import passes
from .workload import ResizeWorkload


class Separable(Template):
    name = "resize_separable.cuda"

    def define_knobs(self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target) -> None:
        cfg.define_knob("threads", [256, 128, 512])
        cfg.define_knob("per_thread", [2, 1, 4])

    def schedule(self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target, s: s_tir.Schedule) -> None:
        for *_, name in passes(workload):
            own = bind_elements(s, s.get_sblock(name), cfg["threads"].val, cfg["per_thread"].val)
            sum_in_registers(s, s.get_sblock(f"{name}_sums"), own)
            s.unroll(own)


class Cpu(Template):
    name = "resize.cpu"

    def define_knobs(self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target) -> None:
        cfg.define_knob("lanes", [16, 8, 32, 64, 4])

    def schedule(self, cfg: ConfigEntity, workload: ResizeWorkload, target: Target, s: s_tir.Schedule) -> None:
        for *_, name in passes(workload):
            result, sums = s.get_sblock(name), s.get_sblock(f"{name}_sums")
            *outer, last = s.get_loops(result)
            length = int(s.get(last).extent)
            lanes = max(n for n in (1, 2, 4, 8, 16, 32, 64) if n <= cfg["lanes"].val and length % n == 0)
            run, lane = s.split(last, [None, lanes])
            s.vectorize(lane)
            s.compute_at(sums, run, preserve_unit_loops=True)
            s.set_scope(sums, 0, "local")
            spread_over_cores(s, sums, outer)
            *_, summed_lane, tap = s.get_loops(sums)
            s.reorder(tap, summed_lane)
            s.vectorize(summed_lane)
            s.decompose_reduction(sums, tap)
