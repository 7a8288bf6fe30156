"""Schedules of the definition, for the GPU and the CPU. They take every workload, and are deterministic."""

from tvm import s_tir
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...runtime.schedule import (
    bind_elements,
    bind_sums,
    divisors_among,
    split_loops,
    spread_over_cores,
    sum_in_registers,
)
from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD
from ..stages import stage_name
from .workload import DeformWorkload


class DeformTemplate(Template):
    fuses = True


class General(DeformTemplate):
    name = "deform_general.cuda"
    former_knobs = ("threads",)

    def schedule(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, s: s_tir.Schedule) -> None:
        copies = {
            FORWARD: ("image", "columns", "weights"),
            BACKWARD_DATA: ("image",) * workload.gives_offsets + ("grads", "weights"),
            BACKWARD_WEIGHT: ("image", "columns", "grads"),
        }
        for role in copies[workload.direction]:
            s.compute_inline(s.get_sblock(stage_name(workload, role)))
        sums = s.get_sblock(stage_name(workload, "sums"))
        if workload.direction == BACKWARD_WEIGHT:
            bind_sums(s, sums)
        elif workload.direction == FORWARD:
            sum_in_registers(s, sums, bind_elements(s, s.get_sblock(workload.op)))


class Cpu(DeformTemplate):
    """The columns' product is vectorised over channels."""

    name = "deform.cpu"

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        width = workload.in_channels if workload.direction == BACKWARD_DATA else workload.out_channels
        cfg.define_knob("lanes", divisors_among(width, 32, 16, 64, 8, 4, 2, 1))

    def schedule(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, s: s_tir.Schedule) -> None:
        sums = s.get_sblock(stage_name(workload, "sums"))
        (*outer, channel), reduction = split_loops(s, sums)
        channel, lanes = s.split(channel, [None, cfg["lanes"].val])
        s.reorder(*outer, channel, *reduction, lanes)
        s.reverse_compute_at(s.cache_write(sums, 0, "local"), channel)
        spread_over_cores(s, sums, [*outer, channel])
        s.vectorize(lanes)
        s.decompose_reduction(sums, reduction[0])
