"""The implementations of grid sampling, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from ..operator import BACKWARD, FORWARD
from .cuda_atomic import Atomic
from .cuda_gather import Gather
from .cuda_planes import Planes, planes_pay
from .cuda_sorted import Sorted
from .scheduled import Cpu, General
from .workload import GridSampleWorkload

_OPS = ["grid_sample", "grid_sample_backward", "grid_sample_backward_grid"]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, w: GridSampleWorkload, target: Target) -> None:
    if w.direction == BACKWARD:
        # Sorting costs the same for each sample and pixel, however few channels they have.
        strategy.add_template(Atomic(), plevel=12 if w.channels <= 8 else 8)
        strategy.add_template(Sorted(), plevel=10)
    else:
        strategy.add_template(Gather(), plevel=10)
    if w.direction == FORWARD:
        strategy.add_template(Planes(), plevel=12 if planes_pay(w) else 8)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: GridSampleWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
