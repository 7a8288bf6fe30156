"""The definitions, spread over a GPU or a CPU's cores. They take every workload."""

from collections.abc import Iterator

from tvm import s_tir, te
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.target import Target
from tvm.tirx.script import builder as T

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels.builder import Expr
from ...runtime.build import Program
from ...runtime.schedule import bind_elements, spread_over_cores, sum_in_registers
from ...runtime.target import is_cuda
from ..operator import FORWARD
from .compute import scatter
from .workload import RoiAlignWorkload

_PLANES_PER_BLOCK = 32


class RoiTemplate(Template):
    def oracle(self, workload: RoiAlignWorkload, target: Target) -> Program:
        """The scatter's plain form is one serial loop, which a GPU cannot run."""
        general = General() if is_cuda(target) else Cpu()
        cfg = ConfigEntity()
        general.define_knobs(cfg, workload, target)
        return general.program(cfg, workload, target)


class _Definition(RoiTemplate):
    def spread(self, planes: int) -> Iterator[Expr]:
        """Opens the gradient's loop over planes."""
        raise NotImplementedError

    def compute(
        self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        if workload.direction == FORWARD:
            return workload.define(*inputs)
        return scatter(workload, inputs, self.spread)


def _samples(s: s_tir.Schedule, workload: RoiAlignWorkload) -> SBlockRV:
    """A reduction whose extents are data lies inside a block of its spatial axes."""
    return s.get_sblock("roi_samples_l1" if workload.adaptive else "roi_samples")


def _reduce_in_registers(s: s_tir.Schedule, workload: RoiAlignWorkload, loop: LoopRV) -> None:
    """Max mode has two outputs, so its reduction stays a stage of its own."""
    if workload.mode == "avg":
        sum_in_registers(s, _samples(s, workload), loop)


class General(_Definition):
    name = "roi_align_general.cuda"
    former_knobs = ("threads",)

    def spread(self, planes: int) -> Iterator[Expr]:
        with k.launch(max(1, k.ceil_div(planes, _PLANES_PER_BLOCK)), _PLANES_PER_BLOCK) as (block, thread):
            plane = k.let(k.cast(block, "int64") * _PLANES_PER_BLOCK + thread)
            with k.when(plane < planes):
                yield plane

    def schedule(self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target, s: s_tir.Schedule) -> None:
        if workload.direction == FORWARD:
            _reduce_in_registers(s, workload, bind_elements(s, s.get_sblock(workload.op)))
            if workload.mode == "max":
                bind_elements(s, _samples(s, workload))


class Cpu(_Definition):
    name = "roi_align.cpu"

    def spread(self, planes: int) -> Iterator[Expr]:
        with T.parallel(planes) as plane:
            yield plane

    def schedule(self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target, s: s_tir.Schedule) -> None:
        if workload.direction == FORWARD:
            result = s.get_sblock(workload.op)
            *outer, _, last = s.get_loops(result)
            spread_over_cores(s, result, outer)
            _reduce_in_registers(s, workload, last)
