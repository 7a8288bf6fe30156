"""Native kernels in front of our Python ones, which repeat the calls whose routes have settled.

In a real step, a trip through Python costs as much host time as cuDNN's whole call. `native/` is compiled against
the installed PyTorch, once, in the background.
"""

import array
import contextlib
import dataclasses
import functools
import subprocess
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from tvm_ffi import libinfo

from ...autotvm import dispatch
from ...autotvm.workers import last_line
from ...kernels.builder import row_major
from ...runtime.cache import CacheMissError, Library, cached_file, no_builds
from .. import builds
from .route import SERVED_DEVICES, Route

_SOURCE = Path(__file__).with_name("native") / "shortcuts.cpp"
_MOST_PLANS = 20_000
_MANY_BOXES = 1 << 20  # Shapes for one box and for these show which first axes grow with the boxes, and how fast.

_lock = threading.RLock()
_native: Any = None
_build: Future[Any] | None = None
_operators: list[tuple[str, str]] = []  # By name and dispatch key: those whose Python kernels call `settle`.
_attached = False
_counters: list[array.array] = []  # The native plans write to these.


def offer(undo: contextlib.ExitStack, name: str, device: str, layer: str = "") -> None:
    """Names a Python kernel that has been registered, as `Overrides.kernel` does, until `undo` is closed."""
    if device in SERVED_DEVICES:
        _operators.append((name, layer + device.upper()))
        undo.callback(_detach)


def attach() -> None:
    """Puts the shortcuts in place, if built. Like any change to the dispatcher, that must not race with calls."""
    global _native, _attached
    if _attached or not _operators:
        return
    if _build and _build.done() and (error := _build.exception()):
        return warnings.warn(
            f"rerouted calls stay in Python, at some cost in host time: {last_line(error)}", stacklevel=3
        )
    with contextlib.suppress(CacheMissError), no_builds():
        _native = _native or tvm_ffi.load_module(str(_library()().path))
        for operator in _operators:
            _native.attach(*operator)
        _attached = True


def _detach() -> None:
    global _attached
    if _attached:
        _native.detach()
    _operators.clear()
    _attached = False


def settle(*routes: Route | None) -> None:
    """A Python kernel gives the route of each pass, or None for an unwanted one. Our kernels must have run."""
    global _build
    if not _attached:
        if not (_build or _native) and any(route and route.device.type in SERVED_DEVICES for route in routes):
            _build = builds.submit_job(_SOURCE, _library())
        return
    wanted = [route for route in routes if route]
    if all(route.is_settled and route.device.type in SERVED_DEVICES for route in wanted):
        with _lock:
            if len(_counters) > _MOST_PLANS:
                _forget()
            _counters.extend(route.calls for route in wanted)
            kernels = [_describe(route) if route and route.runs_ours else None for route in routes]
            _native.settle(
                kernels, [route.calls.buffer_info()[0] + route.runs_ours * route.calls.itemsize for route in wanted]
            )


def _forget() -> None:
    with _lock:
        if _native:
            _native.forget()
        _counters.clear()


dispatch.on_new_choices.append(_forget)


def _describe(route: Route) -> dict[str, Any]:
    w = route.workload
    few, many = [dataclasses.replace(w, rois=n) for n in (1, _MANY_BOXES)] if "boxes" in w.runtime_sizes else (w, w)
    specs = ([*one.inputs, *one.outputs, *route.kernel.scratch(one)] for one in (few, many))
    return {
        "function": route.kernel.function,
        "results": [{"shape": shape, "strides": strides} for shape, strides, _ in route.outputs],
        "channels_last": route.memory_format != torch.contiguous_format,
        "operands": [
            {
                "shape": spec.shape,
                "strides": row_major(spec.shape),
                "dtype": spec.dtype,
                "boxes_per_row": 0 if spec.shape == grown.shape else _MANY_BOXES // grown.shape[0],
            }
            for spec, grown in zip(*specs)
        ],
    }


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
