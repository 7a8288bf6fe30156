"""Runs parallel CPU kernels from a thread of our own, which keeps TVM's thread pool out of the user's way.

TVM gives each calling thread a pool, and pins both to the machine's first cores. A forked child inherits the forking
thread's pool without its threads, and would wait for them for ever. It does not inherit our thread, and starts another.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

_SHARE_ALL_CORES = -3  # TVM's `kSpecifyThreadShareAllCore`.
Reply = queue.SimpleQueue[tuple[Any, Exception | None]]  # A `Future` takes longer than the change of threads.
Calls = queue.SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...], Reply]]


def has_parallel_loops(library: Path) -> bool:
    return b"__TVMBackendParallelLaunch" in library.read_bytes()


def on_own_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        reply: Reply = queue.SimpleQueue()
        _calls().put((function, arguments, reply))
        result, error = reply.get()
        if error:
            raise error
        return result

    return call


@functools.cache
def _calls() -> Calls:
    """Not an executor's, which refuses work once the main thread has ended."""
    calls: Calls = queue.SimpleQueue()
    threading.Thread(target=_serve, args=[calls], name="topi_ext CPU kernels", daemon=True).start()
    return calls


def _serve(calls: Calls) -> None:
    cores = [str(core) for core in os.sched_getaffinity(0)]
    threads = tvm_ffi.get_global_func("runtime.NumThreads")()  # It follows TVM_NUM_THREADS and OMP_NUM_THREADS.
    tvm_ffi.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, min(threads, len(cores)), cores)
    while True:
        _run(*calls.get())


def _run(function: Callable[..., Any], arguments: tuple[Any, ...], reply: Reply) -> None:
    try:
        reply.put((function(*arguments), None))
    except Exception as error:
        reply.put((None, error))


os.register_at_fork(after_in_child=_calls.cache_clear)
