"""Compiles TVM's CUDA source with NVRTC.

TVM's own route parses libcu++ for a few type names, which takes a second per kernel and needs a CUDA toolkit.
It also turns on fast math, which flushes denormals and approximates division. And `cuda.bindings` takes whichever
NVRTC the process has loaded, which may be PyTorch's, of another version than the headers.
"""

import ctypes
import functools
from collections.abc import Iterable

from . import cuda_libraries
from .faults import MachineError

_INTEGERS = {"8": "char", "16": "short", "32": "int", "64": "long long"}
_STAND_IN_HEADERS = {
    "cuda/std/cstdint": "namespace cuda::std {"
    + "".join(
        f"using int{bits}_t = signed {name}; using uint{bits}_t = unsigned {name};" for bits, name in _INTEGERS.items()
    )
    + "}\n#define INFINITY __int_as_float(0x7f800000)\n",
    "cuda/std/type_traits": """namespace cuda::std {
        template <class, class> constexpr bool is_same_v = false;
        template <class T> constexpr bool is_same_v<T, T> = true;
        struct is_same; struct is_integral; struct is_signed; struct is_unsigned;
        struct is_floating_point; struct enable_if; struct conditional;
    }""",
}


@functools.cache
def version() -> str:
    """NVRTC's version, or "none" if it is not installed."""
    nvrtc, major, minor = cuda_libraries.load("nvrtc"), ctypes.c_int(), ctypes.c_int()
    if nvrtc is None:
        return "none"
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compile_code(source: str, arch: str) -> tuple[str, bytearray]:
    """The format and the code. TVM names a GPU too old for NVRTC when it knows of none: PTX then serves any."""
    nvrtc, count = installed(), ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    supported = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(supported)
    if int(arch.removeprefix("sm_").rstrip("af")) >= min(supported):
        return "cubin", compile_cubin(source, arch)
    return "ptx", _compile(source, f"compute_{min(supported)}", "PTX")


def compile_cubin(source: str, arch: str) -> bytearray:
    return _compile(source, arch, "CUBIN")


def installed() -> ctypes.CDLL:
    nvrtc = cuda_libraries.load("nvrtc")
    if nvrtc is None or cuda_libraries.include_folder() is None:
        raise MachineError("compiling for CUDA needs NVRTC and the CUDA headers: install the `cuda` extra")
    return nvrtc


def _compile(source: str, arch: str, wanted: str) -> bytearray:
    nvrtc, headers = installed(), cuda_libraries.include_folder()
    options = [f"--gpu-architecture={arch}", "--std=c++17", "-default-device", "-w", f"-I{headers}"]
    program, texts, names = ctypes.c_void_p(), _strings(_STAND_IN_HEADERS.values()), _strings(_STAND_IN_HEADERS)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", len(names), texts, names)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
            raise RuntimeError(f"NVRTC failed: {_result(nvrtc, program, 'ProgramLog')[:-1].decode(errors='replace')}")
        return _result(nvrtc, program, wanted)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _result(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, name: str) -> bytearray:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{name}Size"](program, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{name}"](program, result)
    return bytearray(result)
