"""Targets for the devices of this machine, and the names under which logs know them."""

import contextlib
import ctypes
import functools
import itertools
import json

import psutil
import tvm
from tvm.target import Target

from .faults import MachineError

# The shared memory that a block may opt in to, by compute capability. TVM reports only the first 48 KiB.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
_OLDEST_DRIVER = 13000


def has_gpu() -> bool:
    return bool(tvm.cuda().exist)


def cuda_target(capability: int, model: str = "unknown") -> Target:
    """The target for GPUs of a compute capability such as 90."""
    return Target(
        {
            "kind": "cuda",
            "arch": "sm_90a" if capability == 90 else f"sm_{capability}",
            "max_shared_memory_per_block": _SHARED_KIB.get(capability, 48) << 10,
            "max_threads_per_block": 1024,
            "model": model,
        }
    )


@functools.cache
def local_target(kind: str, index: int = 0) -> Target:
    """The target for this machine's CPU ("llvm") or one of its GPUs ("cuda")."""
    if kind == "llvm":
        described = json.loads(str(Target.from_device("cpu")))
        return Target({**described, "model": f"CPU {described['mcpu']}"})
    return _gpu_target(index)


def _driver_version() -> int:
    """As 12080 for CUDA 12.8, or 0 with no driver. Asking does not start it."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def driver_release() -> str | None:
    """The latest CUDA that the driver supports, such as "12.8"."""
    return f"{version // 1000}.{version % 1000 // 10}" if (version := _driver_version()) else None


def require_recent_driver() -> None:
    """A machine with no driver passes."""
    if 0 < _driver_version() < _OLDEST_DRIVER:
        raise MachineError(
            f"the NVIDIA driver is too old: it supports CUDA {driver_release()}, "
            "and topi_ext needs CUDA 13 (driver 580 or later)"
        )


def _gpu_target(index: int) -> Target:
    require_recent_driver()
    device = tvm.cuda(index)
    if not device.exist:
        raise ValueError("target 'cuda' needs an NVIDIA GPU and its driver, and this machine shows none")
    return cuda_target(int(device.compute_version.replace(".", "")), device.device_name)


def resolve_target(target: Target | str | dict | None = None) -> Target:
    """Takes a TVM target, its JSON, "llvm", "cuda", an architecture such as "sm_90", or None for the best here."""
    if isinstance(target, Target):
        return target
    if isinstance(target, dict):
        return Target(target)
    if target is None:
        return local_target("cuda" if has_gpu() else "llvm")
    name = target.strip().lower()
    if name in ("llvm", "cpu", "cuda"):
        return local_target("cuda" if name == "cuda" else "llvm")
    if name.startswith("sm_") and name[3:].removesuffix("a").isdigit():
        return cuda_target(int(name[3:].removesuffix("a")))
    try:
        return Target(target)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"target must be 'cuda', 'llvm', an architecture such as 'sm_90', or a TVM target; got {target!r}"
        ) from error


def is_cuda(target: Target) -> bool:
    return target.kind.name == "cuda"


def capability(target: Target) -> int:
    return int(str(target.attrs["arch"]).removeprefix("sm_").rstrip("af"))


def full_arch(target: Target) -> str:
    """With all of the GPU's instructions: `sm_90a` where TVM's own description says `sm_90`."""
    return max(str(target.attrs["arch"]), str(cuda_target(capability(target)).attrs["arch"]))


def shared_memory_limit(target: Target) -> int:
    stated = target.attrs.get("max_shared_memory_per_block", 0)
    return max(int(stated), _SHARED_KIB.get(capability(target), 48) << 10)


def device_model(target: Target) -> str:
    """The device that logs name: the target's `model`, else this machine's device if the target fits it."""
    model = str(target.attrs.get("model", "unknown"))
    if model != "unknown":
        return model
    if not is_cuda(target):
        return f"CPU {target.attrs.get('mcpu', 'generic')}"
    if has_gpu() and capability(local_target("cuda")) == capability(target):
        return device_model(local_target("cuda"))
    return f"sm_{capability(target)}"


def device_names(target: Target) -> list[str]:
    """The devices whose records suit a target, its own first.

    A target that names no model, such as `Target("llvm")`, and this machine's device take each other's records.
    """
    names = [device_model(target)]
    if is_cuda(target):
        names.append(f"sm_{capability(target)}")
    elif target.kind.name == "llvm":
        here = local_target("llvm")
        same_kind = str(target.attrs.get("mtriple", "")).split("-")[0] in ("", str(here.attrs["mtriple"]).split("-")[0])
        if same_kind and target.attrs.get("mcpu", "generic") in ("generic", "native", here.attrs["mcpu"]):
            names += [device_model(here), "CPU native"]
        names.append("CPU generic")
    return list(dict.fromkeys(names))


def local_device(target: Target, index: int = 0) -> tvm.runtime.Device:
    if not is_cuda(target):
        return tvm.cpu()
    here = local_target("cuda", index)
    if capability(here) != capability(target):
        raise ValueError(f"target {target.attrs['arch']} does not run on this GPU, an {here.attrs['arch']}")
    return tvm.cuda(index)


def local_indices(target: Target) -> list[int]:
    """The devices here that are of the same model as the first, so that their times compare."""
    local_device(target)
    if not is_cuda(target):
        return [0]
    names = [device.device_name for device in itertools.takewhile(lambda d: d.exist, map(tvm.cuda, itertools.count()))]
    return [index for index, name in enumerate(names) if name == names[0]]


def local_memory(target: Target, index: int = 0) -> int:
    """The device's memory, in bytes."""
    return int(local_device(target, index).total_global_memory if is_cuda(target) else psutil.virtual_memory().total)


def require_memory(name: str, needed: int, memory: int) -> None:
    if needed > memory:
        raise ValueError(f"{name} needs {needed / 2**30:,.1f} GiB of memory, and the device has {memory / 2**30:,.1f}")
