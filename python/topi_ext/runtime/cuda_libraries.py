"""CUDA 13's libraries and headers, found by name: a PyTorch built for CUDA 12 has loaded its own of the same kind."""

import ctypes
import functools
import sys
from pathlib import Path

from cuda import pathfinder


def _from_pip(pattern: str) -> list[Path]:
    """The files of NVIDIA's wheels for CUDA 13, in the first folder of packages that has any."""
    found = (sorted(Path(folder, "nvidia", "cu13").glob(pattern)) for folder in sys.path)
    return next(filter(None, found), [])


@functools.cache
def load(name: str) -> ctypes.CDLL | None:
    """The library "cudart" or "nvrtc", if it is installed. Its symbols stay out of other libraries' sight."""
    file = f"lib{name}.so.13"
    try:
        # NVRTC opens its built-ins by name, which finds them only if they are loaded.
        for path in [*_from_pip(f"lib/lib{name}-builtins.so.13*"), *_from_pip(f"lib/{file}")]:
            ctypes.CDLL(str(path))
        if not _from_pip(f"lib/{file}"):
            pathfinder.load_nvidia_dynamic_lib(name)  # Conda's, or a toolkit's.
        return ctypes.CDLL(file)
    except (OSError, pathfinder.DynamicLibNotFoundError):
        return None


@functools.cache
def include_folder() -> str | None:
    headers = _from_pip("include/cuda_fp16.h")
    return str(headers[0].parent) if headers else pathfinder.find_nvidia_header_directory("cudart")
