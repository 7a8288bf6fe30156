"""The implementations of convolution, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from .cpu import Cpu
from .cuda_direct import Direct
from .cuda_direct_weight import DirectWeight
from .cuda_general import General
from .cuda_mma import Mma
from .cuda_mma_weight import MmaWeight
from .workload import BACKWARD_WEIGHT, ConvWorkload

_OPS = [f"conv{rank}d{suffix}" for rank in (1, 2, 3) for suffix in ("", "_backward_data", "_backward_weight")]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, workload: ConvWorkload, target: Target) -> None:
    for_weight = workload.direction == BACKWARD_WEIGHT
    strategy.add_template(MmaWeight() if for_weight else Mma(), plevel=8)
    strategy.add_template(DirectWeight() if for_weight else Direct(), plevel=6)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: ConvWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
