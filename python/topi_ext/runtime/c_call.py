"""A call of another library's C function, as plain data, so that native code can make it as well as Python."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tvm
import tvm_ffi

STREAM = "stream"  # As an argument: the caller's stream.
_set_device = tvm.get_global_func("__tvm_set_device")


class TensorAt(NamedTuple):
    """As an argument: the address of one of the caller's tensors."""

    place: int


class CCall(NamedTuple):
    """The function takes only pointers and integers of their width, and returns 0 unless it fails."""

    name: str
    address: int
    arguments: tuple[int | str | TensorAt, ...]


class CFunction:
    """Called with tensors, as a built kernel is. `on_device` gives the call for the GPU of that index."""

    def __init__(self, on_device: Callable[[int], CCall]) -> None:
        self.on_device = functools.cache(on_device)
        self._converting = tvm_ffi.convert_func(self.run)  # It also finds the stream of PyTorch's tensors.

    def __call__(self, *tensors: Any) -> None:
        self._converting(*tensors)

    def run(self, *tensors: tvm_ffi.Tensor) -> None:
        device = tensors[0].device
        _set_device(int(device.dlpack_device_type()), device.index)  # A new thread has no context yet.
        name, address, arguments = self.on_device(device.index)
        stream = tvm_ffi.get_raw_stream(device)
        words = [
            tensors[one.place].data_ptr() if isinstance(one, TensorAt) else stream if one is STREAM else one
            for one in arguments
        ]
        if status := ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * len(words))(address)(*words):
            raise RuntimeError(f"{name} failed with status {status}")
