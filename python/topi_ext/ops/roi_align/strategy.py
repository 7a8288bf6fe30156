"""The implementations of ROIAlign, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from ..operator import FORWARD
from .cuda_columns import Columns
from .cuda_streamed import Streamed
from .cuda_tiles import Tiles
from .scheduled import Cpu, General
from .workload import RoiAlignWorkload

_OPS = ["roi_align", "roi_align_backward"]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, workload: RoiAlignWorkload, target: Target) -> None:
    strategy.add_template(Columns() if workload.direction == FORWARD else Tiles(), plevel=6)
    if workload.direction == FORWARD:
        strategy.add_template(Streamed(), plevel=7)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: RoiAlignWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
