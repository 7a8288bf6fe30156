"""Built libraries on disk, shared between processes, and bounded in size."""

import contextlib
import contextvars
import functools
import hashlib
import json
import os
import re
import stat
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from filelock import FileLock
from tvm.support import cc
from tvm.target import Target

from . import nvrtc
from .build import Program, compile_function
from .cpu_threads import has_parallel_loops, on_own_thread
from .faults import CacheError, MachineError, blaming
from .target import is_cuda
from .workload import TensorSpec, freeze

_PACKAGE = Path(__file__).parents[1]
_DEFAULT_MEGABYTES = 1024
_GRACE_SECONDS = 60  # Another process may be about to load an entry that it used this recently.
_TEMPORARY_BYTES = 8 << 20  # Several times what a large build writes.
_ENTRY_FILE = re.compile(r"([0-9a-f]{32})\.(so|json|lock|\d+\.so)")
_SPARE = 0.1  # The share of a full cache that is freed at once.
_BUILDERS = 64  # So many processes may fill it at once, and it still keeps to its limit.
_unlisted_room: dict[tuple[Path, float], float] = defaultdict(float)  # By folder and limit.
_may_build = contextvars.ContextVar("may_build", default=True)


class CacheMissError(LookupError):
    """The library is not built, and `no_builds` is in force."""


class Library(NamedTuple):
    """A built `Program`."""

    path: Path
    scratch: tuple[TensorSpec, ...]

    def load(self) -> Callable[..., Any]:
        function = load_module(self.path)["main"]
        return on_own_thread(function) if has_parallel_loops(self.path) else function


def load_module(path: Path) -> tvm_ffi.Module:
    try:
        return tvm.runtime.load_module(str(path))
    except (RuntimeError, ValueError) as error:
        is_kernels_own = "undefined symbol" in str(error)
        if path.exists() and (is_kernels_own or "Failed to load dynamic shared library" not in str(error)):
            raise
        cause = "it is on a noexec mount" if _is_noexec(path.parent) else str(error).rpartition(": ")[2].strip()
        raise CacheError(f"cannot load a kernel from {path.parent}: {cause}") from error


def _is_noexec(folder: Path) -> bool:
    return folder.exists() and bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


def cache_folder() -> Path:
    chosen = os.environ.get("TOPI_EXT_CACHE")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "topi_ext"))


@contextlib.contextmanager
def no_builds() -> Iterator[None]:
    """Makes a miss in this thread raise `CacheMissError`, for callers that cannot wait."""
    token = _may_build.set(False)
    try:
        yield
    finally:
        _may_build.reset(token)


def writable_folder() -> Path:
    """The cache's folder, which is made if need be. Raises CacheError if a build could not be stored there."""
    folder = cache_folder()
    _size_limit()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CacheError(f"cannot write to {folder}: {error.strerror}. Set TOPI_EXT_CACHE to another folder") from error
    _check_folder(folder)
    return folder


def linker() -> str:
    if (found := cc.get_cc()) is None:
        raise MachineError("building a kernel needs g++, which is not on the PATH: install it")
    return found


def build_library(program: Program, target: Target, path: Path) -> Library:
    compiler = linker()
    executable = compile_function(program.func, target)
    _require_temporary_space()
    with blaming(MachineError, f"cannot link a kernel with {compiler}"):
        executable.export_library(str(path), fcompile=_link)
    return Library(path, program.scratch)


def _require_temporary_space() -> None:
    """LLVM ends the whole process if it cannot write its object file."""
    with blaming(MachineError, "cannot build a kernel"):
        folder = tempfile.gettempdir()
    with blaming(MachineError, f"cannot write to the temporary folder {folder}"), tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, _TEMPORARY_BYTES)


def _link(output: str, objects: list[str], **options: Any) -> None:
    """A shared library may leave symbols undefined, so a failure here is never the kernel's."""
    try:
        cc.create_shared(output, objects, **options)
    except RuntimeError as error:
        said = " ".join(str(error).partition("Command line:")[0].split()).removeprefix("Compilation error:")
        raise MachineError(f"cannot link a kernel in {Path(output).parent} with {cc.get_cc()}:{said}") from None


def cached_library(identity: Any, target: Target, make: Callable[[], Program]) -> Library:
    """The library of `make()`, built only if the cache lacks it. `identity` is JSON that determines it."""
    described = [identity, str(target), _toolchain(is_cuda(target))]
    return cached_file(described, lambda path: build_library(make(), target, path))


def cached_notes(identity: Any, target: Target) -> Path:
    """The path of a file of data that holds as long as the target's built libraries do. It may not exist yet."""
    described = json.dumps(["notes", identity, str(target), _toolchain(is_cuda(target))])
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_folder(folder)
    return folder / f"{_digest(described.encode())}.json"


def cached_file(identity: Any, build: Callable[[Path], Library]) -> Library:
    """The same for any shared library, which `build` writes to the path that it is given."""
    path = cache_folder() / f"{_digest(json.dumps(identity, sort_keys=True).encode())}.so"
    _check_folder(path.parent)
    if found := _read(path):
        return found
    if not _may_build.get():
        raise CacheMissError(path)
    limit = _size_limit()
    writing = functools.partial(blaming, CacheError, f"cannot write to the build cache {path.parent}")
    # Eviction may delete the lock, so each builder has a draft of its own.
    draft = path.with_suffix(f".{os.getpid()}.so")
    with contextlib.ExitStack() as held:
        with writing():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _check_folder(path.parent)
            held.enter_context(FileLock(path.with_suffix(".lock")))
            if found := _read(path):
                return found
            draft.touch()
            held.callback(draft.unlink, missing_ok=True)
        built = build(draft)
        with writing():
            manifest = {"digest": _digest(built.path.read_bytes()), "scratch": built.scratch}
            built.path.chmod(built.path.stat().st_mode & 0o755)
            built.path.replace(path)
            path.with_suffix(".json").write_text(json.dumps(manifest))
            _keep_within(path, limit)
    return Library(path, built.scratch)


def _other_writers(status: os.stat_result) -> str | None:
    """Who can change a file besides this user, their own group and root."""
    if status.st_mode & stat.S_IWOTH:
        return "every user"
    if status.st_uid not in (os.geteuid(), 0):
        return f"its owner, user {status.st_uid},"
    return f"group {status.st_gid}" if status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid() else None


def _check_folder(folder: Path) -> None:
    """What lies in the cache gets run, so whoever can write there could run anything as this user."""
    with blaming(CacheError, f"cannot use the build cache {folder}"):
        if not folder.is_dir():
            return
        if writers := _other_writers(folder.stat()):
            raise CacheError(
                f"the build cache {folder} is writable by others: {writers} could run code as you. "
                "Make it yours with mode 700, or set TOPI_EXT_CACHE to another folder"
            )
        if _is_noexec(folder):
            raise CacheError(f"the build cache {folder} is on a noexec mount: set TOPI_EXT_CACHE to another folder")


def _size_limit() -> float:
    text = os.environ.get("TOPI_EXT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise CacheError(f"TOPI_EXT_CACHE_MB must be a number of megabytes, got {text!r}")
    return float(text) * 2**20


def _keep_within(added: Path, limit: float) -> None:
    """Listing a large cache takes longer than a build, so a process first uses up its share of the free room."""
    key, spare = (added.parent, limit), limit * _SPARE
    _unlisted_room[key] -= added.stat().st_size
    if _unlisted_room[key] < 0:
        _unlisted_room[key] = (_evict(added.parent, limit - spare) + spare) / _BUILDERS


def _evict(folder: Path, limit: float) -> float:
    """Deletes the entries that were used longest ago, until the rest fit in `limit` bytes. Returns the room left."""
    entries: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for path in folder.iterdir():
        if name := _ENTRY_FILE.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                entries[name[1]][path] = path.stat()

    def last_use(files: dict[Path, os.stat_result]) -> float:
        return max(status.st_mtime for status in files.values())

    for files in sorted(filter(None, entries.values()), key=last_use, reverse=True):
        limit -= sum(status.st_size for status in files.values())
        if limit < 0 and time.time() - last_use(files) > _GRACE_SECONDS:
            for path in files:
                with contextlib.suppress(OSError):  # It is gone already, or another user's.
                    path.unlink()
    return max(limit, 0)


def _read(path: Path) -> Library | None:
    """The entry at `path`. A missing, half-written, damaged or untrusted one is a miss."""
    try:
        manifest = json.loads(path.with_suffix(".json").read_bytes())
        scratch = tuple(TensorSpec(name, freeze(shape), dtype) for name, shape, dtype in manifest["scratch"])
        if _other_writers(path.stat()) or manifest["digest"] != _digest(path.read_bytes()):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return Library(path, scratch)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def _toolchain(cuda: bool) -> list[str]:
    folders = ("runtime", "autotvm", "kernels", "ops")
    files = sorted(path for folder in folders for path in (_PACKAGE / folder).rglob("*.py"))
    tools = [_digest(b"".join(path.read_bytes() for path in files)), tvm.__version__, tvm_ffi.__version__]
    return [*tools, nvrtc.version()] if cuda else tools
