"""The implementations of padding, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from .cuda_gather import Gather
from .scheduled import Cpu, General
from .workload import PadWorkload

_OPS = ["pad", "pad_backward"]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, workload: PadWorkload, target: Target) -> None:
    strategy.add_template(Gather(), plevel=6)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: PadWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
