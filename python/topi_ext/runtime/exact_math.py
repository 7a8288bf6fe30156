"""Has our kernels compiled by `nvrtc.py`, whoever calls `tvm.compile`, and whether or not there is a GPU driver.

TVM's own compiler turns on fast math, which moves coordinates and flushes denormals. With no driver TVM compiles
nothing, and exports source that the loader would compile in that way. So we sign the source of a marked function, and
compile it when TVM would, or else when it is exported. Other functions are left to TVM.
"""

import contextlib
import io
import re
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from . import nvrtc
from .target import full_arch

# This attribute, which only Relax's functions use, is one of the few that a kernel inherits from its function.
_MARK, _MARKED = "num_inputs", -1
_SIGNATURE = re.compile(rb"\n// topi_ext: (\d+) bytes for (sm_\w+), without fast math\n\Z")
_LENGTH = struct.Struct("<Q")
compiling = threading.RLock()


def marked(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_attr(_MARK, _MARKED)


def unsigned(source: str) -> str:
    return _SIGNATURE.sub(b"", source.encode()).decode()


def _build_cuda(module: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    if not any(func.attrs.get(_MARK) == _MARKED for func in module.functions.values()):
        return _stock_build_cuda(module, target)
    arch = full_arch(target)

    def sign(source: str, _: Target) -> str:
        source = users_edit(source, target) if users_edit else source
        return f"{source}\n// topi_ext: {len(source.encode())} bytes for {arch}, without fast math\n"

    with (
        compiling,
        _replaced("tvm_callback_cuda_postproc", sign) as users_edit,
        _replaced("tvm_callback_cuda_compile", lambda source: nvrtc.compile_code(str(source), arch)[1]),
    ):
        return _stock_build_cuda(module, target)


@contextlib.contextmanager
def _replaced(name: str, ours: Callable[..., Any]) -> Iterator[Any]:
    """One of TVM's callbacks on source, for this thread. Yields the one that was there, if any."""
    theirs, owner = tvm_ffi.get_global_func(name, allow_missing=True), threading.get_ident()

    def by_thread(source: str, *rest: Any) -> Any:
        function = ours if threading.get_ident() == owner else theirs
        return function(source, *rest) if function else source

    tvm_ffi.register_global_func(name, by_thread, override=True)
    try:
        yield theirs
    finally:
        if theirs:
            tvm_ffi.register_global_func(name, theirs, override=True)
        else:
            tvm_ffi.remove_global_func(name)


def _embed_modules(packed: bytes, *options: Any) -> tvm.runtime.Module:
    """`packed` is its own length, two arrays for the tree of imports, and then each module's kind and content."""
    stream = io.BytesIO(bytes(packed)[_LENGTH.size :])

    def take(item_bytes: int = 1) -> bytes:
        return stream.read(_LENGTH.unpack(stream.read(_LENGTH.size))[0] * item_bytes)

    starts, children = take(8), take(8)
    parts = [_counted(starts, 8), _counted(children, 8)]
    for _ in range(len(starts) // 8 - 1):
        parts.append(_counted(kind := take()))
        if kind != b"_lib":  # The library's own machine code has no content here.
            parts.append(_counted(_compiled(take()) if kind == b"cuda" else take()))
    return _stock_embed_modules(_counted(b"".join(parts)), *options)


def _compiled(content: bytes) -> bytes:
    """A CUDA module's content is its format, its table of kernels and its code."""
    signature = _SIGNATURE.search(content)
    if signature is None:
        return content
    start = signature.start() - int(signature[1])
    form, code = nvrtc.compile_code(content[start:].decode(), signature[2].decode())
    return _counted(form.encode()) + content[len(_counted(b"cuda")) : start - _LENGTH.size] + _counted(bytes(code))


def _counted(data: bytes, item_bytes: int = 1) -> bytes:
    return _LENGTH.pack(len(data) // item_bytes) + data


_stock_build_cuda = tvm_ffi.get_global_func("target.build.cuda")
_stock_embed_modules = tvm_ffi.get_global_func("codegen.codegen_blob")
tvm_ffi.register_global_func("target.build.cuda", _build_cuda, override=True)
tvm_ffi.register_global_func("codegen.codegen_blob", _embed_modules, override=True)
