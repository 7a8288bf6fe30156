"""The implementations of deformable convolution, and which comes first where no log says."""

import math

from tvm.target import Target

from ...kernels import plane
from ...runtime.workload import itemsize
from ...strategy import OpStrategy, register
from ..operator import BACKWARD_DATA, FORWARD
from .cuda_atomic import Atomic
from .cuda_columns import Columns, ColumnsWarpgroups, ColumnsWeight
from .cuda_direct import Direct, DirectWeight
from .cuda_fused import Fused, fusing_pays
from .cuda_fused_data import FusedData
from .cuda_fused_weight import FusedWeight, FusedWeightWarpgroups
from .cuda_fused_wgmma import FusedWarpgroups
from .cuda_planes import Planes
from .cuda_planes_weight import PlanesWeight
from .cuda_windows import Windows
from .scheduled import Cpu, General
from .slabs import MANY_PLANES
from .workload import DeformWorkload

_OPS = [f"deformable_conv{rank}d{suffix}" for rank in (2, 3) for suffix in ("", "_backward_data", "_backward_weight")]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, w: DeformWorkload, target: Target) -> None:
    few_products = w.in_channels * w.out_channels <= 4 or (w.dtype == "float32" and not w.tf32 and w.in_channels <= 4)
    direct, fused, columns = 14 if few_products else 5, 12 if fusing_pays(w) else 8, 10
    group_width, many_planes = w.channels // w.offset_groups, w.batch * w.channels >= MANY_PLANES * plane.CHANNELS
    if w.direction == FORWARD:
        strategy.add_template(Direct(), plevel=direct)
        strategy.add_template(FusedWarpgroups(), plevel=fused + 1)
        strategy.add_template(Fused(), plevel=fused)
        strategy.add_template(ColumnsWarpgroups(), plevel=columns + 1)
        strategy.add_template(Columns(), plevel=columns)
    elif w.direction == BACKWARD_DATA:
        # Each further slab of channels or filters gathers the samples again.
        is_one_stage = max(w.in_channels, w.out_channels) * itemsize(w.dtype) <= 256
        # A stride leaves each window few samples, and a small layer has few windows.
        has_full_windows = max(w.stride) == 1 and w.batch * math.prod(w.size) >= 8192
        # Sorting costs the same for each sample, however few channels share it.
        strategy.add_template(Atomic(), plevel=12 if group_width <= 32 else 8)
        strategy.add_template(Windows(), plevel=11)
        strategy.add_template(FusedData(), plevel=12 if is_one_stage and has_full_windows and group_width > 32 else 9)
        strategy.add_template(Planes(), plevel=13 if many_planes and group_width <= 16 else 7)
    else:
        strategy.add_template(DirectWeight(), plevel=direct)
        strategy.add_template(FusedWeightWarpgroups(), plevel=fused + 1)
        strategy.add_template(FusedWeight(), plevel=fused)
        strategy.add_template(ColumnsWeight(), plevel=columns)
        is_narrow = 4 < min(w.in_channels, group_width) <= 16
        strategy.add_template(PlanesWeight(), plevel=15 if many_planes and is_narrow else 4)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: DeformWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
