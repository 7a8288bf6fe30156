"""The target and the CUDA compiler for topi_ext's kernels in a module that TVM compiles."""

import functools
import json

import tvm_ffi
from tvm.target import Target

from ..runtime import nvrtc
from ..runtime.target import capability, cuda_target, device_model, is_cuda, local_target

KINDS = ("cuda", "llvm")  # Those with templates.
PREFIX = "topi_ext_"  # Of every kernel's name.
_CUDA_COMPILER = "tvm_callback_cuda_compile"


def kernel_target(target: Target) -> Target:
    """What TVM's own descriptions leave out: all of a GPU's instructions, and the name that logs know a CPU by."""
    described = json.loads(str(target))
    described.pop("host", None)
    if is_cuda(target):
        described["arch"] = max(described["arch"], str(cuda_target(capability(target)).attrs["arch"]))
    elif target.kind.name == "llvm" and "model" not in described:
        here = local_target("llvm")
        if all(described.get(name) in (None, here.attrs[name]) for name in ("mtriple", "mcpu")):
            described["model"] = device_model(here)
    return Target(described)


def set_apart(target: Target) -> Target:
    """TVM gives the functions of each distinct target a source file of their own."""
    described = json.loads(str(target))
    return Target({**described, "keys": [*described["keys"], "topi_ext"]})


@functools.cache
def install_compiler() -> None:
    """Compiles that file as the tuner does. TVM's compiler turns on fast math, which would move coordinates."""
    stock = tvm_ffi.get_global_func(_CUDA_COMPILER)

    def compile_source(source: str) -> bytearray:
        if f" {PREFIX}" not in source:
            return stock(source)
        target = Target.current(allow_none=True)
        target = kernel_target(target) if target is not None and is_cuda(target) else local_target("cuda")
        return nvrtc.compile_cubin(str(source), str(target.attrs["arch"]))

    tvm_ffi.register_global_func(_CUDA_COMPILER, compile_source, override=True)
