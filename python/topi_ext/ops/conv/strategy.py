"""The implementations of convolution, and which comes first where no log says."""

import math

from tvm.target import Target

from ...autotvm.implementation import Template
from ...strategy import OpStrategy, register
from ..operator import BACKWARD_WEIGHT
from .cuda_banded import Banded
from .cuda_banded_weight import BandedWeight
from .cuda_by_group import ByGroup
from .cuda_by_phase import ByPhase
from .cuda_by_planes import ByPlanes
from .cuda_by_rows import ByRows
from .cuda_cublas import Cublas
from .cuda_cudnn import Cudnn
from .cuda_direct import Direct
from .cuda_direct_weight import DirectWeight
from .cuda_mma import Mma
from .cuda_mma_weight import MmaWeight
from .cuda_regions import Regions
from .cuda_regions_weight import RegionsWeight
from .cuda_split import Split
from .cuda_wgmma import Wgmma
from .cuda_wgmma_weight import WgmmaWeight
from .scheduled import Cpu, General
from .workload import ConvWorkload

_LONG_FILTER = 150  # Taps.
_OPS = [f"conv{rank}d{suffix}" for rank in (1, 2, 3) for suffix in ("", "_backward_data", "_backward_weight")]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, workload: ConvWorkload, target: Target) -> None:
    own = (WgmmaWeight, MmaWeight, DirectWeight) if workload.direction == BACKWARD_WEIGHT else (Wgmma, Mma, Direct)
    wgmma, mma, direct = (kind() for kind in own)
    template: Template
    if workload.moments:
        for template, plevel in ((ByPhase(wgmma), 7), (wgmma, 6)):
            strategy.add_template(Split(template, direct) if workload.splits else template, plevel)
        strategy.add_template(General(), plevel=1)
        return
    narrow_groups = workload.groups > 1 and workload.in_channels < 32
    asked_for = "cudnn" in target.attrs.get("libs", ())
    strategy.add_template(Cudnn(), plevel=25 if asked_for else 4 if narrow_groups else 9)
    regions = RegionsWeight() if workload.direction == BACKWARD_WEIGHT else Regions()
    by_group = [ByGroup(mma)] if workload.groups > 1 else []
    if workload.splits:
        # Only offered, so just above the catch-all. A contest with few builds times the first that apply.
        for template in (ByPhase(wgmma), ByPhase(mma), regions, wgmma, mma, ByRows(wgmma), *by_group):
            strategy.add_template(Split(template, direct), plevel=2)
    else:
        strategy.add_template(ByPhase(mma), plevel=8)
        strategy.add_template(regions, plevel=8)
        strategy.add_template(mma, plevel=7)
        strategy.add_template(wgmma, plevel=6)
        strategy.add_template(ByPhase(wgmma), plevel=6)
        strategy.add_template(ByRows(wgmma), plevel=4)
        for template in by_group:
            strategy.add_template(template, plevel=2)
    strategy.add_template(direct, plevel=5)
    strategy.add_template(Cublas(), plevel=2)
    banded = BandedWeight() if workload.direction == BACKWARD_WEIGHT else Banded()
    for template in (banded, ByPlanes(banded)):
        strategy.add_template(template, plevel=6 if math.prod(workload.kernel) >= _LONG_FILTER else 3)
    if workload.groups > 1:
        strategy.add_template(ByGroup(Cudnn()), plevel=3)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: ConvWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
