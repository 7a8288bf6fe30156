"""Built libraries on disk, shared between processes."""

import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from filelock import FileLock
from tvm.target import Target

from . import nvrtc
from .build import Program, compile_function
from .target import has_gpu, is_cuda
from .workload import TensorSpec, freeze

_PACKAGE = Path(__file__).parents[1]


class Library(NamedTuple):
    """A built `Program`."""

    path: Path
    scratch: tuple[TensorSpec, ...]

    def load(self) -> tvm_ffi.Function:
        return tvm.runtime.load_module(str(self.path))["main"]


def cache_folder() -> Path:
    chosen = os.environ.get("TOPI_EXT_CACHE")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "topi_ext"))


def build_library(program: Program, target: Target, path: Path) -> Library:
    compile_function(program.func, target).export_library(str(path))
    return Library(path, program.scratch)


def cached_library(identity: Any, target: Target, make: Callable[[], Program]) -> Library:
    """The library of `make()`, built only if the cache lacks it. `identity` is JSON that determines it."""
    described = json.dumps([identity, str(target), _toolchain(is_cuda(target))], sort_keys=True)
    path = cache_folder() / f"{_digest(described.encode())}.so"
    if found := _read(path):
        return found
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if found := _read(path):
            return found
        built = build_library(make(), target, path.with_suffix(".part.so"))
        manifest = {"digest": _digest(built.path.read_bytes()), "scratch": built.scratch}
        built.path.replace(path)
        path.with_suffix(".json").write_text(json.dumps(manifest))
        return Library(path, built.scratch)


def _read(path: Path) -> Library | None:
    """The entry at `path`. A missing, half-written or damaged one is a miss."""
    try:
        manifest = json.loads(path.with_suffix(".json").read_bytes())
        scratch = tuple(TensorSpec(name, freeze(shape), dtype) for name, shape, dtype in manifest["scratch"])
        return Library(path, scratch) if manifest["digest"] == _digest(path.read_bytes()) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def _toolchain(cuda: bool) -> list[str]:
    folders = ("runtime", "autotvm", "kernels", "ops")
    files = sorted(path for folder in folders for path in (_PACKAGE / folder).rglob("*.py"))
    tools = [_digest(b"".join(path.read_bytes() for path in files)), tvm.__version__, tvm_ffi.__version__]
    return [*tools, nvrtc.version(), "cubin" if has_gpu() else "source"] if cuda else tools
