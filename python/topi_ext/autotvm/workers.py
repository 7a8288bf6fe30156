"""TVM's worker processes, quick to start, and a pool of them that never holds up the program's exit."""

import contextlib
import itertools
import math
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tvm.support.popen_pool import PopenWorker

from ..runtime.faults import MachineError, as_machine_error

_Job = tuple[Future, Callable[..., Any], tuple]
_IDLE_SECONDS = 30
_EXIT_SECONDS = 10
_NICENESS = 10
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU, signal.SIGXFSZ)
# The parent handles Ctrl-C. TVM and cuDNN's frontend import PyTorch if they can, which would double a worker's start-up
# time and memory. A user's template may live in any module that the parent could import, even one that imports PyTorch.
_MAIN = """
import sys
sys.path[:] = {path!r}
import contextlib, gc, os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.nice({niceness})
sys.modules["torch"] = None
gc.disable()  # Imports make many objects and little garbage.
import topi_ext
from tvm.exec.popen_worker import main
with contextlib.suppress(Exception):
    import cudnn
gc.freeze()
gc.enable()
del sys.modules["torch"]
with contextlib.suppress(BrokenPipeError):
    main()
"""


class KilledError(MachineError, ChildProcessError):
    """Something outside ended a worker. Its own faults end it by other signals."""


def cores() -> int:
    return len(os.sched_getaffinity(0))


def last_line(error: BaseException) -> str:
    """A worker's exception carries its whole traceback as the message."""
    lines = str(error).strip().splitlines()
    return (lines[-1] if lines else type(error).__name__)[:300]


class Worker(PopenWorker):
    """It ends when its pipe closes. One in the `background` is silent, gives way, and has a session of its own."""

    def __init__(self, initializer: Callable[..., None] | None = None, *args: Any, background: bool = False) -> None:
        super().__init__(initializer, args)
        self._background, self._parent = background, os.getpid()

    def _start(self) -> None:
        (results, worker_writes), (worker_reads, jobs) = os.pipe(), os.pipe()
        script = _MAIN.format(path=list(map(str, sys.path)), niceness=_NICENESS * self._background)
        output = subprocess.DEVNULL if self._background else None
        self._proc = subprocess.Popen(
            [sys.executable, "-c", script, str(worker_reads), str(worker_writes)],
            pass_fds=(worker_reads, worker_writes),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=self._background,
        )
        os.close(worker_reads)
        os.close(worker_writes)
        self._reader, self._writer = os.fdopen(results, "rb"), os.fdopen(jobs, "wb")

    def recv(self) -> Any:
        try:
            return super().recv()
        except ChildProcessError:
            raise
        except MachineError as error:
            raise type(error)(str(error).strip().splitlines()[-1].partition("Error: ")[2]) from None
        except Exception as error:
            if fault := as_machine_error(error):
                raise fault from error
            raise

    def _child_process_error(self) -> ChildProcessError:
        code = None
        if process := self._proc:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(_EXIT_SECONDS)
        self.kill()
        if code is None or code >= 0:
            return ChildProcessError(f"the worker process exited with status {code}")
        if -code in _OUTSIDE_SIGNALS:
            hint = ", as happens when the machine runs out of memory" * (-code == signal.SIGKILL)
            return KilledError(f"a worker process was killed by {signal.Signals(-code).name}{hint}")
        return ChildProcessError(f"the worker process crashed: {signal.strsignal(-code)}")

    def interrupt(self) -> None:
        """Fails the job in progress. Unlike `kill`, it is safe while another thread waits for the result."""
        if process := self._proc:
            process.kill()

    def __del__(self) -> None:
        if self._parent == os.getpid():  # A forked data loader must not end its parent's workers.
            super().__del__()


class WorkerPool:
    """Starts up to `size` workers as jobs come, and ends those that stay idle.

    TVM's pool runs all its queued jobs before the program can exit, and deadlocks if Ctrl-C cuts its shutdown short.
    """

    def __init__(self, size: int, timeout: float | None = None, background: bool = False) -> None:
        self._size, self._timeout, self._background = size, timeout, background
        self._jobs: queue.PriorityQueue[tuple[float, int, _Job | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._workers: set[Worker] = set()
        self._unfinished, self._closed = 0, False
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., Any], *args: Any, worth: float = 0.0) -> Future:
        """Jobs of more `worth` run first, and others in turn."""
        future: Future = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("the workers have been closed")
            self._jobs.put((-worth, next(self._arrivals), (future, function, args)))
            self._unfinished += 1
            if len(self._workers) < min(self._size, self._unfinished):
                self._workers.add(worker := Worker(background=self._background))
                threading.Thread(target=self._serve, args=(worker,), name="topi_ext worker", daemon=True).start()
        return future

    def close(self) -> None:
        """Cancels the queued jobs, and fails those in progress."""
        with self._lock:
            self._closed = True
            for worker in self._workers:
                self._jobs.put((math.inf, next(self._arrivals), None))
                worker.interrupt()

    def _serve(self, worker: Worker) -> None:
        while job := self._next_job(worker):
            future, function, args = job
            if self._closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._run(worker, function, args))
                except Exception as error:
                    future.set_exception(error)
            with self._lock:
                self._unfinished -= 1
        worker.kill()

    def _run(self, worker: Worker, function: Callable[..., Any], args: tuple) -> Any:
        """A worker may die of something other than its job, so the job gets a second one."""
        try:
            worker.send(function, args, timeout=self._timeout)
            return worker.recv()
        except ChildProcessError:
            if self._closed:
                raise
        worker.send(function, args, timeout=self._timeout)
        return worker.recv()

    def _next_job(self, worker: Worker) -> _Job | None:
        """None once the worker should end."""
        while True:
            try:
                return self._jobs.get(timeout=_IDLE_SECONDS)[2]
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._workers.remove(worker)
                        return None
