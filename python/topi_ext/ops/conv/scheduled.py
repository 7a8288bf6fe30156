"""Schedules of the definition, for the GPU and the CPU. They take every workload."""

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
from .compute import widths
from .workload import ConvWorkload


class General(Template):
    name = "conv_general.cuda"
    resizable = fuses = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        cfg.define_knob("threads", [256, 128, 64])

    def schedule(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, s: s_tir.Schedule) -> None:
        if workload.batch == 0:
            return
        for role in ("first", "second"):
            s.compute_inline(s.get_sblock(stage_name(workload, role)))
        if workload.direction == BACKWARD_WEIGHT:
            for role in ["sums", *["channel_sums"] * bool(workload.bias_gradient)]:
                bind_sums(s, s.get_sblock(stage_name(workload, role)), cfg["threads"].val)
        else:
            sums = s.get_sblock(stage_name(workload, "sums"))
            sum_in_registers(s, sums, bind_elements(s, s.get_sblock(workload.op), cfg["threads"].val))


class Cpu(Template):
    """Parallel over pixels or taps, and vectorised over channels."""

    name = "conv.cpu"
    fuses = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        source_width, result_width = widths(workload)
        channels = workload.groups * result_width
        # A vector should read one source channel, or neighbouring ones; anything else is a slow gather.
        easy = channels if source_width == result_width == 1 else result_width
        cfg.define_knob("lanes", [*divisors_among(easy, 16, 8, 32, 4, 64, 2), *divisors_among(channels, 8, 16, 1)])
        # Neighbours along the last axis of the sums, which share each load of the other operand.
        inner = {FORWARD: workload.out_size[-1], BACKWARD_DATA: workload.size[-1]}.get(workload.direction, source_width)
        cfg.define_knob("unroll", divisors_among(inner, 4, 2, 7, 8, 3, 1))

    def schedule(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, s: s_tir.Schedule) -> None:
        if workload.batch == 0:
            return
        sums = s.get_sblock(stage_name(workload, "sums"))
        (*outer, inner, channel), reduction = split_loops(s, sums)
        inner, neighbours = s.split(inner, [None, cfg["unroll"].val])
        channel, lanes = s.split(channel, [None, cfg["lanes"].val])
        # A long sum gives each thread its own channels, so that threads stream different memory.
        parallel = [channel, *outer, inner] if workload.direction == BACKWARD_WEIGHT else [*outer, inner, channel]
        s.reorder(*parallel, *reduction, neighbours, lanes)
        written = s.cache_write(sums, 0, "local")
        s.reverse_compute_at(written, parallel[-1])
        spread_over_cores(s, sums, parallel)
        s.unroll(neighbours)
        s.vectorize(lanes)
        s.decompose_reduction(sums, reduction[0])
