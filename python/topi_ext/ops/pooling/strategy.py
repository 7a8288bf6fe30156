"""The implementations of pooling, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from .cuda_tiles import Tiles
from .scheduled import Cpu, General
from .workload import MODES, PoolWorkload

_OPS = [f"{mode}_pool{end}" for mode in MODES for end in ("", "_backward")]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, workload: PoolWorkload, target: Target) -> None:
    strategy.add_template(Tiles(), plevel=6)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: PoolWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
