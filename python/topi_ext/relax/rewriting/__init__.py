"""What a whole graph allows before its ops are lowered: one layout, fused kernels and fewer stored tensors."""

from tvm import ir, relax
from tvm.target import Target

from ...runtime.target import is_cuda
from .. import ops, settings, targets
from ..layer import OPS, calls_in
from .constants import fold_constants
from .epilogues import fuse_epilogues
from .graph import rewritten
from .layout import to_channels_last, to_faster_layout
from .long_sums import split_long_sums
from .norm_epilogues import fuse_into_norms
from .recompute import recompute_cheap_values
from .simplify import simplify
from .statistics import fuse_statistics
from .stock_calls import as_our_calls, frozen_norms_in_pieces


def with_final_workloads(mod: ir.IRModule, stock_too: bool = True) -> ir.IRModule:
    """After the rewrites that change what there is to tune. With `stock_too`, Relax's own ops count as ours."""
    layout = {None: [to_faster_layout], True: [to_channels_last], False: []}[settings.current().channels_last]
    return rewritten(mod, *[as_our_calls] * stock_too, simplify, fuse_into_norms, *layout)


def before_lowering(mod: ir.IRModule, target: Target, stock_too: bool) -> ir.IRModule:
    """A module with none of our operators is left to TVM, but for its kernels' speed on CUDA."""
    if target.kind.name in targets.KINDS and _calls_any(mod, {*OPS, *(ops.STOCK if stock_too else ())}):
        mod = with_final_workloads(rewritten(mod, frozen_norms_in_pieces), stock_too)
        mod = rewritten(mod, fuse_epilogues, *[fuse_statistics] * is_cuda(target), fold_constants)
    return rewritten(mod, simplify, recompute_cheap_values, split_long_sums) if is_cuda(target) else mod


def _calls_any(mod: ir.IRModule, names: set[str]) -> bool:
    return any(calls_in(one, names) for one in mod.functions.values() if isinstance(one, relax.Function))
