"""Native kernels in front of our Python ones, which repeat a call once its steps are final.

In a real step, a trip through Python costs as much host time as cuDNN's whole call. `native/` is compiled against
the installed PyTorch, once, in the background.
"""

import contextlib
import functools
import subprocess
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from tvm_ffi import libinfo

from ...autotvm import dispatch
from ...autotvm.workers import last_line
from ...choosing import builds
from ...runtime.cache import CacheMissError, Library, cached_file, load_module, no_builds
from ...runtime.faults import as_machine_error
from .. import tape
from .plans import plan_of

_SOURCE = Path(__file__).with_name("native") / "shortcuts.cpp"
_MOST_PLANS = 20_000
Kernel = Callable[..., Any]

_lock = threading.RLock()
_native: Any = None
_build: Future[Any] | None = None
_has_failed = False
_counters: list[Any] = []  # The native plans write to these.


def load() -> bool:
    """Whether the native code has become available just now."""
    global _native, _build, _has_failed
    if _native or _has_failed:
        return False
    try:
        if (build := _build) and build.done():
            _build = None  # Should the cache have lost it, it is built again.
            build.result()
        with no_builds():
            _native = load_module(_library()().path)
    except CacheMissError:
        return False
    except Exception as error:
        # The first kernel meets a fault of the machine too, and says so. It may be mended later.
        if not (isinstance(error, OSError) or as_machine_error(error)):
            _has_failed = True
            warnings.warn(f"rerouted calls stay in Python, at some cost in host time: {last_line(error)}", stacklevel=4)
    return bool(_native)


@contextlib.contextmanager
def in_front(
    undo: contextlib.ExitStack, name: str, key: str, boxes_at: int | None, is_wanted: bool
) -> Iterator[Callable[[Kernel], Kernel]]:
    """Its block registers a Python kernel, wrapped in what this yields. A native one then stands before it."""
    if not (is_wanted and _native):
        yield _building if is_wanted else lambda kernel: kernel
        return
    _native.keep_stock(name, key)
    yield _taped
    _native.attach(name, key, -1 if boxes_at is None else boxes_at)
    undo.callback(_native.detach)


def _building(kernel: Kernel) -> Kernel:
    def call(*arguments: Any) -> Any:
        global _build
        if _build is None and not _has_failed:
            _build = builds.submit_job(_SOURCE, _library())
        return kernel(*arguments)

    return call


def _taped(kernel: Kernel) -> Kernel:
    def call(*arguments: Any) -> Any:
        outer, tape.thread.tape = tape.thread.tape, (own := tape.Tape())
        try:
            result = kernel(*arguments)
        finally:
            tape.thread.tape = outer
        if own.is_final and _native.wants_plan():
            _repeat_from_now_on(plan_of(own, arguments, result), own.counters)
        return result

    return call


def _repeat_from_now_on(plan: dict[str, Any] | None, counters: list[Any]) -> None:
    with _lock:
        if len(_counters) > _MOST_PLANS:
            _forget()
        _counters.extend(counters)
        _native.add_plan(plan, [calls.buffer_info()[0] + place * calls.itemsize for calls, place in counters])


def _forget() -> None:
    with _lock:
        if _native:
            _native.forget()
        _counters.clear()


dispatch.on_new_choices.append(_forget)


@functools.cache
def _library() -> Callable[[], Library]:
    """A job that gives the built file. It runs in a worker that has no PyTorch, so it holds all that it needs."""
    root, cuda = Path(torch.__file__).parent, torch.version.cuda is not None
    includes = [root / "include", libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
    command = [
        *("g++", "-std=c++20", "-O2", "-w", "-shared", "-fPIC", "-fvisibility=hidden", *["-DUSE_CUDA"] * cuda),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{folder}" for folder in includes),
        *(
            str(_SOURCE),
            f"-L{root / 'lib'}",
            "-lc10",
            "-ltorch_cpu",
            *["-ltorch_cuda"] * cuda,
            libinfo.find_libtvm_ffi(),
        ),
    ]
    sources = [path.read_text() for path in (_SOURCE, *sorted(_SOURCE.parent.glob("*.h")))]
    identity = [command, sources, str(torch.__version__), torch.version.git_version, tvm_ffi.__version__]

    def build(path: Path) -> Library:
        done = subprocess.run([*command, "-o", path], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(next((line for line in done.stderr.splitlines() if "error" in line), done.stderr))
        return Library(path, ())

    return functools.partial(cached_file, identity, build)
