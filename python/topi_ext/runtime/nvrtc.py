"""Compiles TVM's CUDA source with NVRTC.

TVM's own route parses libcu++ for a few type names, which takes a second per kernel and needs a CUDA toolkit.
It also turns on fast math, which flushes denormals and approximates division.
"""

import functools
from collections.abc import Callable

from cuda import pathfinder
from cuda.bindings import nvrtc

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
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, pathfinder.DynamicLibNotFoundError):
        return "none"
    return f"{major}.{minor}"


@functools.cache
def _include_folder() -> str:
    folder = pathfinder.find_nvidia_header_directory("cudart")
    if folder is None or version() == "none":
        raise MachineError("compiling for CUDA needs NVRTC and the CUDA headers: install the `cuda` extra")
    return folder


def compile_code(source: str, arch: str) -> tuple[str, bytearray]:
    """The format and the code. TVM names a GPU too old for NVRTC when it knows of none: PTX then serves any."""
    _include_folder()
    oldest = min(nvrtc.nvrtcGetSupportedArchs()[1])
    if int(arch.removeprefix("sm_").rstrip("af")) >= oldest:
        return "cubin", compile_cubin(source, arch)
    return "ptx", _compile(source, f"compute_{oldest}", nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)


def compile_cubin(source: str, arch: str) -> bytearray:
    return _compile(source, arch, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)


def _compile(source: str, arch: str, get_size: Callable, get_code: Callable) -> bytearray:
    options = [f"--gpu-architecture={arch}", "--std=c++17", "-default-device", "-w", f"-I{_include_folder()}"]
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(),
        b"kernels.cu",
        len(_STAND_IN_HEADERS),
        [text.encode() for text in _STAND_IN_HEADERS.values()],
        [name.encode() for name in _STAND_IN_HEADERS],
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed: {log[:-1].decode(errors='replace')}")
        code = bytearray(get_size(program)[1])
        get_code(program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)
