"""Which choice made a tensor, so that a schedule function can go on with that of its compute function."""

import ctypes
import threading
from collections.abc import Sequence
from typing import NamedTuple

import tvm_ffi
from tvm import te

from ..runtime.schedule import stages
from .space import ConfigEntity
from .task import Task


class Call(NamedTuple):
    task: Task
    cfg: ConfigEntity
    inputs: Sequence[te.Tensor]


# By the address of the output's operation, which the array keeps alive. A weak reference would not do: TVM's graph
# holds an operation long after its Python wrapper is gone.
_calls: dict[int, tuple[tvm_ffi.Array, Call]] = {}
_lock = threading.Lock()


def _references(address: int) -> int:
    """In tvm-ffi's ABI, an object starts with a 64-bit word whose low half counts its strong references."""
    return ctypes.c_uint64.from_address(address).value & 0xFFFFFFFF


def remember(outs: Sequence[te.Tensor], call: Call) -> None:
    """Also forgets the calls whose outputs nobody else holds any more."""
    with _lock:
        for address in reversed(list(_calls)):  # A consumer holds its producers, so it goes first.
            if _references(address) == 1:
                del _calls[address]
        for out in outs:
            _calls[out.op.__chandle__()] = tvm_ffi.Array([out.op]), call


def call_that_made(tensor: te.Tensor) -> Call | None:
    return known[1] if (known := _calls.get(tensor.op.__chandle__())) else None


def calls_behind(outs: Sequence[te.Tensor]) -> list[Call]:
    return [call for call in map(call_that_made, stages(outs)) if call]
