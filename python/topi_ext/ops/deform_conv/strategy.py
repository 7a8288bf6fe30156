"""The implementations of deformable convolution, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from ..conv.workload import BACKWARD_DATA, FORWARD
from .cuda_columns import Columns, ColumnsWeight
from .cuda_columns_data import Atomic, Sorted
from .cuda_direct import Direct, DirectWeight
from .cuda_fused import Fused, fusing_pays
from .cuda_fused_weight import FusedWeight
from .scheduled import Cpu, General
from .workload import DeformWorkload

_OPS = [f"deformable_conv{rank}d{suffix}" for rank in (2, 3) for suffix in ("", "_backward_data", "_backward_weight")]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, workload: DeformWorkload, target: Target) -> None:
    if workload.direction == BACKWARD_DATA:
        # Sorting costs the same for each sample, however few channels share it.
        few_share = workload.channels // workload.offset_groups <= 32
        strategy.add_template(Atomic(), plevel=8 if few_share else 6)
        strategy.add_template(Sorted(), plevel=7)
    else:
        forward = workload.direction == FORWARD
        few_products = workload.in_channels * workload.out_channels <= 4 or (
            workload.dtype == "float32" and not workload.tf32
        )
        strategy.add_template(Direct() if forward else DirectWeight(), plevel=9 if few_products else 5)
        strategy.add_template(Fused() if forward else FusedWeight(), plevel=8 if fusing_pays(workload) else 6)
        strategy.add_template(Columns() if forward else ColumnsWeight(), plevel=7)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: DeformWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
