"""What this machine's GPUs can do, and what the current one is doing."""

import functools
import itertools
import sys
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from cuda.bindings import driver, runtime
from tvm.target import Target

from .faults import MachineError
from .target import capability, device_model, has_gpu, is_cuda, local_target


class Card(NamedTuple):
    """A GPU's nominal figures."""

    multiprocessors: int
    bytes_per_second: float
    hertz: float


def local_card(target: Target) -> Card | None:
    """None unless the target's GPU is in this machine."""
    if not is_cuda(target):
        return None
    indices = itertools.takewhile(lambda index: tvm.cuda(index).exist, itertools.count())
    name = device_model(target)
    return next((_card(index) for index in indices if device_model(local_target("cuda", index)) == name), None)


@functools.cache
def _card(index: int) -> Card:
    driver.cuInit(0)
    _, device = driver.cuDeviceGet(index)

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.cuDeviceGetAttribute(which, device)[1] or 0)

    transfers = 2e3 * attribute("MEMORY_CLOCK_RATE")  # Clocks are in kHz, and memory uses both edges.
    bandwidth = transfers * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Card(attribute("MULTIPROCESSOR_COUNT"), bandwidth, 1e3 * attribute("CLOCK_RATE"))


def checked(answer: tuple[Any, ...]) -> Any:
    """The result of a call of CUDA's driver or runtime."""
    status, *results = answer
    if int(status) == int(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY):
        raise MemoryError("the GPU is out of memory")
    if int(status):
        raise MachineError(f"CUDA failed: {status.name}")
    return results[0] if results else None


def current_device() -> int:
    return int(runtime.cudaGetDevice()[1] or 0)


def current_gpu_matches(target: Target) -> bool:
    """Whether there is one, with the target's compute capability."""
    return has_gpu() and capability(local_target("cuda", current_device())) == capability(target)


def is_capturing(device: int) -> bool:
    """Whether the caller's stream, TVM's or PyTorch's, is recording a CUDA graph."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    stream = tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", device))
    idle = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
    return bool(stream) and driver.cuStreamIsCapturing(stream)[1] != idle
