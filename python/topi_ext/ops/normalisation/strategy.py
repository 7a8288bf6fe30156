"""The implementations of normalisation, and which comes first where no log says."""

from tvm.target import Target

from ...strategy import OpStrategy, register
from .cuda_pixels import PerPixel
from .cuda_slices import Split, Whole, whole_slices_pay
from .scheduled import Cpu, General
from .workload import KINDS, LAYER, NormWorkload

_OPS = [f"{kind}_norm{suffix}" for kind in KINDS for suffix in ("", "_backward")]


@register(_OPS, "cuda")
def _on_cuda(strategy: OpStrategy, w: NormWorkload, target: Target) -> None:
    if w.kind == LAYER:
        strategy.add_template(PerPixel(), plevel=10)
    else:
        strategy.add_template(Whole(), plevel=12 if whole_slices_pay(w) else 8)
        strategy.add_template(Split(), plevel=10)
    strategy.add_template(General(), plevel=1)


@register(_OPS, "llvm")
def _on_cpu(strategy: OpStrategy, workload: NormWorkload, target: Target) -> None:
    strategy.add_template(Cpu(), plevel=1)
