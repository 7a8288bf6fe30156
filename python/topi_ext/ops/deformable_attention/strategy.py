"""The implementations of multi-scale deformable attention, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from ..operator import FORWARD
from .cuda_backward import Atomic, Sorted
from .cuda_forward import Gather
from .scheduled import Cpu, General
from .workload import NAME, AttentionWorkload

_OPS = [NAME, f"{NAME}_backward"]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, w: AttentionWorkload, target: Target) -> None:
    if w.direction == FORWARD:
        strategy.add_template(Gather(), plevel=10)
    else:
        # Sorting costs the same for each point, however few channels share it.
        strategy.add_template(Atomic(), plevel=12 if w.channels <= 16 else 8)
        strategy.add_template(Sorted(), plevel=10)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: AttentionWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
