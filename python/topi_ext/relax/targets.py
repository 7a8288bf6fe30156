"""The target for topi_ext's kernels in a module that TVM compiles."""

import json

from tvm import tirx
from tvm.target import Target

from ..runtime import exact_math
from ..runtime.target import device_model, full_arch, is_cuda, local_target

KINDS = ("cuda", "llvm")  # Those with templates.
PREFIX = "topi_ext_"  # Of every kernel's name.


def kernel_target(target: Target) -> Target:
    """What TVM's own descriptions leave out: all of a GPU's instructions, and the name that logs know a CPU by."""
    described = json.loads(str(target))
    described.pop("host", None)
    if is_cuda(target):
        described["arch"] = full_arch(target)
    elif target.kind.name == "llvm" and "model" not in described:
        here = local_target("llvm")
        if all(described.get(name) in (None, here.attrs[name]) for name in ("mtriple", "mcpu")):
            described["model"] = device_model(here)
    return Target(described)


def without_fast_math(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """TVM gives the functions of each distinct target a source file of their own, and others' keep its fast math."""
    described = json.loads(str(kernel_target(target)))
    return exact_math.marked(func).with_attr("target", Target({**described, "keys": [*described["keys"], "topi_ext"]}))
