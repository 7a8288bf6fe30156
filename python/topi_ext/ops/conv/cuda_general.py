"""A schedule of the definition for the GPU. It takes every workload."""

from tvm import s_tir
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...runtime.schedule import bind_elements, bind_sums, sum_in_registers
from .compute import stage_name
from .workload import BACKWARD_WEIGHT, ConvWorkload


class General(Template):
    name = "conv_general.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        cfg.define_knob("threads", [256, 128, 64])

    def schedule(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, s: s_tir.Schedule) -> None:
        if workload.batch == 0:
            return
        for role in ("first", "second"):
            s.compute_inline(s.get_sblock(stage_name(workload, role)))
        sums = s.get_sblock(stage_name(workload, "sums"))
        if workload.direction == BACKWARD_WEIGHT:
            bind_sums(s, sums, cfg["threads"].val)
        else:
            sum_in_registers(s, sums, bind_elements(s, s.get_sblock(workload.op), cfg["threads"].val))
