"""Times work on the current GPU, on memory of its own, with no kernel to build.

It uses the driver, since a failed allocation by the runtime would surface in PyTorch's next check for errors.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
from cuda.bindings import driver, runtime

from .gpu import checked

_FLUSH_BYTES = 128 << 20  # More than any L2.
_REPEATS = 5
_SLOW_SECONDS = 0.005  # A run this long is timed well enough at once.


class Stopwatch(contextlib.ExitStack):
    """Works on the default stream. Whatever allocates raises MemoryError if the GPU is full."""

    def __init__(self, device: int) -> None:
        super().__init__()
        checked(runtime.cudaSetDevice(device))  # A new thread has no context yet.
        self._flush = self.enter_context(self.memory(_FLUSH_BYTES))
        self._events = [checked(driver.cuEventCreate(0)) for _ in range(2)]
        for event in self._events:
            self.callback(driver.cuEventDestroy, event)

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[int]:
        pointer = int(checked(driver.cuMemAlloc(max(1, size))))
        try:
            yield pointer
        finally:
            driver.cuStreamSynchronize(0)
            driver.cuMemFree(pointer)

    def fill(self, pointer: int, size: int, values: np.ndarray) -> None:
        """Repeats `values` over `size` bytes."""
        filled = min(size, values.nbytes)
        checked(driver.cuMemcpyHtoD(pointer, values.ctypes.data, filled))
        while filled < size:
            checked(driver.cuMemcpyDtoD(pointer + filled, pointer, min(filled, size - filled)))
            filled *= 2

    def download(self, pointer: int, array: np.ndarray) -> None:
        checked(driver.cuMemcpyDtoH(array.ctypes.data, pointer, array.nbytes))

    def poison(self, pointer: int, size: int) -> None:
        """Fills memory with what is NaN in every float type."""
        checked(driver.cuMemsetD8(pointer, 0xFF, size))

    def seconds(self, run: Callable[[], None]) -> float:
        """The best of a few runs, each from a cold cache."""
        (start, end), best = self._events, float("inf")
        for _ in range(_REPEATS):
            for _ in range(4):  # The host queues the rest meanwhile.
                self.poison(self._flush, _FLUSH_BYTES)
            checked(driver.cuEventRecord(start, 0))
            run()
            checked(driver.cuEventRecord(end, 0))
            checked(driver.cuEventSynchronize(end))
            best = min(best, checked(driver.cuEventElapsedTime(start, end)) / 1e3)
            if best > _SLOW_SECONDS:
                break
        return best
