"""The implementations of resize, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from .cuda_fused import Fused
from .scheduled import Cpu, Separable
from .workload import ResizeWorkload

_OPS = ["resize", "resize_backward"]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, workload: ResizeWorkload, target: Target) -> None:
    strategy.add_template(Fused(), plevel=6)
    strategy.add_template(Separable(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: ResizeWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
