"""Says what topi_ext finds on this machine, and what to do about anything that is missing."""

import argparse
import importlib
import shutil
import subprocess
from collections.abc import Callable
from types import ModuleType

from ..autotvm.shipped import nearest_devices
from ..autotvm.workers import last_line
from ..contrib import cudnn
from ..runtime import cache, cuda_libraries, nvrtc
from ..runtime.faults import MachineError
from ..runtime.target import capability, device_model, driver_release, has_gpu, local_target, require_recent_driver
from .output import print_fitted, printable


def _driver() -> str:
    require_recent_driver()
    if (release := driver_release()) is None:
        raise MachineError("none found, so kernels run on the CPU. For a GPU, install NVIDIA's driver 580 or later")
    return f"for CUDA {release}"


def _cuda_libraries() -> str:
    if cuda_libraries.load("cudart") is None:
        raise MachineError("a GPU needs the runtime of CUDA 13: install the `cuda` extra")
    nvrtc.installed()
    return f"the runtime, its headers and NVRTC {nvrtc.version()}"


def _gpu() -> str:
    if not has_gpu():
        raise MachineError("none found. It needs the driver and CUDA above, and CUDA_VISIBLE_DEVICES must not hide it")
    target = local_target("cuda")
    name, nearest = device_model(target), nearest_devices(target)[0]
    logs = "its own shipped logs" if nearest == name else f"the logs of the {nearest} to start from"
    return f"{name} (sm_{capability(target)}), with {logs}"


def _compiler() -> str:
    path = cache.linker()
    try:
        found = f"{path}, version {subprocess.check_output([path, '-dumpversion'], text=True).strip()}"
    except (OSError, subprocess.CalledProcessError) as error:
        raise MachineError(f"{path} does not run: install g++, and unset CXX and CC if they name it") from error
    return found if shutil.which("g++") else f"{found}. Install g++ too, or `enable()` makes every call through Python"


def _imported(name: str, needed_for: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:  # A broken install raises other errors than ImportError.
        raise MachineError(f"{last_line(error)}. {needed_for}: install the `{extra}` extra") from error


def _pytorch() -> str:
    torch = _imported("torch", "topi_ext.torch, `bench` and .pt2 models need it", "torch")
    if torch.__version__ < (2, 11):
        raise MachineError(f"{torch.__version__} is too old: install 2.11 or later")
    if has_gpu() and not torch.cuda.is_available():
        raise MachineError(f"{torch.__version__} cannot use the GPU: install a build of it for CUDA")
    vision = _imported("torchvision", f"PyTorch {torch.__version__} is there, but `bench` needs both", "torch")
    return f"{torch.__version__}, with torchvision {vision.__version__}"


def _cudnn() -> str:
    if reason := cudnn.why_not_installed():
        raise MachineError(f"our own kernels run without it. As a candidate in tuning and Relax, it {reason}")
    return cudnn.version()


def _xgboost() -> str:
    return str(_imported("xgboost", "Without it, `tune` does not learn from its trials", "xgboost").__version__)


def _cache() -> str:
    return str(cache.writable_folder())


# cuDNN follows PyTorch, which may bring it.
_CHECKS: dict[str, Callable[[], str]] = {
    "driver": _driver,
    "CUDA": _cuda_libraries,
    "GPU": _gpu,
    "compiler": _compiler,
    "PyTorch": _pytorch,
    "cuDNN": _cudnn,
    "XGBoost": _xgboost,
    "cache": _cache,
}
_NEEDED_TO_BUILD = {"compiler", "cache"}


def run(_: argparse.Namespace) -> int:
    """Fails only if no kernel can be built at all, not even for the CPU."""
    status = 0
    for name, check in _CHECKS.items():
        try:
            verdict, found = "ok", check()
        except MachineError as error:
            verdict, found = "ERROR" if name in _NEEDED_TO_BUILD else "no", str(error)
            status |= name in _NEEDED_TO_BUILD
        start = f"{name:<9} {verdict:<6}"
        print_fitted(start + printable(found), " " * len(start))
    return status
