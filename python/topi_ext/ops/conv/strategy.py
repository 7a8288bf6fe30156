"""The implementations of convolution, and which comes first where no log says."""

import math

from tvm.target import Target

from ...strategy import OpStrategy, register
from ..operator import BACKWARD_WEIGHT
from .cuda_banded import Banded
from .cuda_banded_weight import BandedWeight
from .cuda_by_group import ByGroup
from .cuda_by_phase import ByPhase
from .cuda_by_planes import ByPlanes
from .cuda_by_rows import ByRows
from .cuda_cudnn import Cudnn
from .cuda_direct import Direct
from .cuda_direct_weight import DirectWeight
from .cuda_mma import Mma
from .cuda_mma_weight import MmaWeight
from .cuda_regions import Regions
from .cuda_regions_weight import RegionsWeight
from .cuda_wgmma import Wgmma
from .cuda_wgmma_weight import WgmmaWeight
from .scheduled import Cpu, General
from .workload import ConvWorkload

_LONG_FILTER = 150  # Taps.
_OPS = [f"conv{rank}d{suffix}" for rank in (1, 2, 3) for suffix in ("", "_backward_data", "_backward_weight")]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, workload: ConvWorkload, target: Target) -> None:
    own = (WgmmaWeight, MmaWeight, DirectWeight) if workload.direction == BACKWARD_WEIGHT else (Wgmma, Mma, Direct)
    wgmma, mma, direct = (template() for template in own)
    if workload.moments:
        strategy.add_template(ByPhase(wgmma), plevel=7)
        strategy.add_template(wgmma, plevel=6)
        strategy.add_template(General(), plevel=1)
        return
    narrow_groups = workload.groups > 1 and workload.in_channels < 32
    asked_for = "cudnn" in target.attrs.get("libs", ())
    strategy.add_template(Cudnn(), plevel=25 if asked_for else 4 if narrow_groups else 9)
    strategy.add_template(ByPhase(mma), plevel=8)
    strategy.add_template(RegionsWeight() if workload.direction == BACKWARD_WEIGHT else Regions(), plevel=8)
    strategy.add_template(mma, plevel=7)
    strategy.add_template(wgmma, plevel=6)
    strategy.add_template(ByPhase(wgmma), plevel=6)
    strategy.add_template(direct, plevel=5)
    banded = BandedWeight() if workload.direction == BACKWARD_WEIGHT else Banded()
    for template in (banded, ByPlanes(banded)):
        strategy.add_template(template, plevel=6 if math.prod(workload.kernel) >= _LONG_FILTER else 3)
    strategy.add_template(ByRows(wgmma), plevel=4)
    if workload.groups > 1:
        strategy.add_template(ByGroup(Cudnn()), plevel=3)
        strategy.add_template(ByGroup(mma), plevel=2)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: ConvWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
