"""Loads TVM's CUDA part without starting the driver. It must be imported before TVM."""

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path

from .runtime import cuda_libraries

# TVM looks for the CUDA runtime only on the system's path, and goes on without CUDA.
if cuda_libraries.load("cudart") and (tvm := sys.modules.get("tvm")):  # It has tried already.
    with contextlib.suppress(OSError):  # There is no driver.
        ctypes.CDLL(Path(tvm.__path__[0], "lib", "libtvm_runtime_cuda.so").as_posix())

# tvm_ffi patches old PyTorch releases, and asks `torch.cuda.is_available()` to do so. That starts the driver, which
# a forked child then cannot use. The releases that we support need no patch.
_NO_PATCHES = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
if _NO_PATCHES not in os.environ:
    os.environ[_NO_PATCHES] = "1"
    try:
        importlib.import_module("tvm_ffi")
    finally:
        del os.environ[_NO_PATCHES]
