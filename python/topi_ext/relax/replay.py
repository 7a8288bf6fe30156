"""Records one call of a compiled Relax function as a CUDA graph, which then runs with a single launch."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tvm
import tvm_ffi
from cuda.bindings import driver, runtime
from tvm import relax

from ..runtime.gpu import checked

_ALLOCATES = "vm.builtin.alloc_storage"


class CudaGraph:
    """A function of `executable`, bound to these tensors. Each call runs it again on what they hold by then.

    Every call gives the same result tensors, and overwrites them.
    """

    def __init__(self, executable: Any, *arguments: Any, function: str = "main") -> None:
        self._arguments = [_tensor(number, one) for number, one in enumerate(arguments)]
        devices = {one.device for one in self._arguments}
        if len(devices) != 1 or (device := devices.pop()).type != "cuda":
            places = ", ".join(sorted({str(one.device) for one in self._arguments})) or "none"
            raise ValueError(f"a CUDA graph needs tensors that are all on one GPU, got {places}")
        self._device = device
        self._machine = relax.VirtualMachine(executable, device)
        self._storage: list[Any] = []
        # TVM's kernels take scratch from a pool of the calling thread, so no other call may use this one.
        self._thread = ThreadPoolExecutor(1, "topi_ext_graph")
        device.sync()  # The arguments may be written on any stream.
        self._results, self._graph = self._thread.submit(self._record, self._machine[function]).result()
        weakref.finalize(self, _release, self._graph, device, self._storage).atexit = False

    def _record(self, function: Any) -> tuple[Any, Any]:
        with _own_stream(self._device) as stream:
            function(*self._arguments)  # Loads the kernels and starts cuDNN, which a capture cannot.
            self._machine.set_instrument(functools.partial(_keep_storage, self._storage))
            try:
                checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
                results = function(*self._arguments)
            except Exception as error:
                raise ValueError(f"the function cannot be recorded as a CUDA graph: {error}") from error
            finally:
                ended = driver.cuStreamEndCapture(stream)
        graph = checked(ended)
        try:
            return results, checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

    def __call__(self) -> Any:
        """Runs on TVM's current stream."""
        checked(runtime.cudaSetDevice(self._device.index))
        checked(driver.cuGraphLaunch(self._graph, tvm_ffi.get_raw_stream(self._device)))
        return self._results


def _tensor(number: int, given: Any) -> Any:
    if not hasattr(given, "__dlpack__"):
        raise TypeError(f"argument {number} must be a tensor, got {type(given).__name__}")
    return tvm.runtime.from_dlpack(given.detach() if hasattr(given, "detach") else given)


def _keep_storage(storage: list[Any], _: Any, name: str, is_before: bool, value: Any, *__: Any) -> None:
    """Sees every step of the call. Relax would hand its memory to other calls once it has ended."""
    if name == _ALLOCATES and not is_before:
        storage.append(value)


@contextlib.contextmanager
def _own_stream(device: Any) -> Iterator[int]:
    checked(runtime.cudaSetDevice(device.index))
    stream = int(checked(driver.cuStreamCreate(0)))
    try:
        with tvm_ffi.use_raw_stream(device, stream):
            yield stream
    finally:
        driver.cuStreamSynchronize(stream)
        driver.cuStreamDestroy(stream)


def _release(graph: Any, device: Any, storage: list[Any]) -> None:
    device.sync()  # A launch may still use the storage.
    driver.cuGraphExecDestroy(graph)
    storage.clear()
