"""Builds candidates in parallel, and runs them in a worker process that may crash or hang."""

import concurrent.futures
import os
import signal
import sys
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvm.support.popen_pool import PopenPoolExecutor, PopenWorker
from tvm.target import Target

from ..runtime.cache import Library, build_library, cached_library
from ..runtime.target import is_cuda, local_device
from ..runtime.workload import Workload
from . import bench
from .implementation import Template
from .record import MeasureErrorNo, MeasureInput, MeasureResult, Record
from .space import ConfigEntity
from .task import Task

_SETUP_SECONDS = 600  # For the oracle, which is slow by design.


def _start_worker(path: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and ends its workers.
    sys.path[:] = path  # A user's template may live in any module that the parent could import.


def worker_pool(processes: int | None = None, timeout: float | None = None) -> PopenPoolExecutor:
    processes = processes or len(os.sched_getaffinity(0))
    return PopenPoolExecutor(processes, timeout, initializer=_start_worker, initargs=(sys.path,))


def last_line(error: BaseException) -> str:
    """A worker's exception carries its whole traceback as the message."""
    lines = str(error).strip().splitlines()
    return (lines[-1] if lines else type(error).__name__)[:300]


def _build(template: Template, config: ConfigEntity, workload: Workload, target: str, path: Path) -> Library:
    return build_library(template.program(config, workload, Target(target)), Target(target), path)


def _describe(template: Template, workload: Workload, target_json: str) -> bench.Problem:
    target = Target(target_json)
    program = template.oracle(workload, target)
    oracle = cached_library(["oracle", program.func.script()], target, lambda: program)
    return bench.describe_problem(template.signature(workload, target), target, oracle)


class LocalBuilder:
    """Builds in `n_parallel` processes, one for each core by default. Several tuners may share one."""

    def __init__(self, timeout: float = 60, n_parallel: int | None = None) -> None:
        self.n_parallel = n_parallel or len(os.sched_getaffinity(0))
        self._pool = worker_pool(self.n_parallel, timeout)
        self._folder = tempfile.TemporaryDirectory(prefix="topi_ext_", ignore_cleanup_errors=True)
        self._problems: weakref.WeakKeyDictionary[Task, concurrent.futures.Future] = weakref.WeakKeyDictionary()

    def problem(self, task: Task) -> "concurrent.futures.Future[bench.Problem]":
        if task not in self._problems:
            template = next(iter(task.templates.values()))
            self._problems[task] = self._pool.submit(_describe, template, task.workload, str(task.target))
        return self._problems[task]

    def build(self, task: Task, config: ConfigEntity) -> "concurrent.futures.Future[Library]":
        path = Path(self._folder.name, f"{uuid.uuid4().hex}.so")
        template = task.templates[config.implementation]
        return self._pool.submit(_build, template, config, task.workload, str(task.target), path)

    def close(self) -> None:
        close_pool(self._pool)
        self._folder.cleanup()


def close_pool(pool: PopenPoolExecutor) -> None:
    # TVM's shutdown would restart workers for the jobs still queued.
    pool._threadpool.shutdown(wait=False, cancel_futures=True)
    pool.shutdown(wait=False)


class LocalRunner:
    """Runs one trial at a time on this machine's device. Several tuners may share one.

    A trial is `repeat` timings of `number` runs each, with more runs if they take under `min_repeat_ms`.
    On a GPU each timing starts from a cold L2. The tensors of the `tasks_kept` latest tasks stay on the device.
    """

    def __init__(
        self, timeout: float = 10, number: int = 1, repeat: int = 7, min_repeat_ms: int = 0, tasks_kept: int = 1
    ) -> None:
        self.timeout, self.timing, self.tasks_kept = (
            timeout,
            bench.Timing(number, repeat, min_repeat_ms),
            tasks_kept,
        )
        self._worker = PopenWorker(_start_worker, (sys.path,))
        self._busy = threading.Lock()
        self.closed = False

    def check_target(self, target: Target) -> None:
        local_device(target)

    def _call(self, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        if self.closed:
            raise concurrent.futures.CancelledError
        self._worker.send(function, args, timeout=timeout)
        return self._worker.recv()

    def start(self, target: Target) -> None:
        """Starts the worker, which takes seconds, so that it can happen while the first candidates build."""
        if not self._worker.is_alive():
            with self._busy:
                self._call(_SETUP_SECONDS, bench.open_device, str(target))

    def _prepare(self, problem: bench.Problem) -> None:
        self._call(_SETUP_SECONDS, bench.prepare_locally, problem, self.tasks_kept)

    def _trial(self, problem: bench.Problem, library: Library) -> MeasureResult:
        return self._call(self.timeout, bench.run_locally, problem.key, library, self.timing)

    def run(self, problem: bench.Problem, library: Library) -> MeasureResult:
        with self._busy:
            try:
                self._prepare(problem)
            except Exception as error:
                self._worker.kill()
                raise RuntimeError(f"cannot set up the trials on the device: {last_line(error)}") from error
            try:
                return self._trial(problem, library)
            except TimeoutError:
                return MeasureResult.now((), MeasureErrorNo.RUN_TIMEOUT, f"ran for over {self.timeout} s")
            except Exception as error:
                if self.closed:
                    raise concurrent.futures.CancelledError from error
                self._worker.kill()  # A fault leaves the CUDA context unusable.
                return MeasureResult.now((), MeasureErrorNo.RUNTIME_ERROR, last_line(error))

    def reference_error(self, task: Task, library: Library) -> float:
        with self._busy:
            return self._call(_SETUP_SECONDS, bench.reference_error, task.workload, str(task.target), library)

    def close(self) -> None:
        self.closed = True
        self._worker.kill()


class RPCRunner(LocalRunner):
    """Runs trials on a device that TVM's RPC tracker at `host`:`port` knows by `key`."""

    def __init__(
        self,
        key: str,
        host: str,
        port: int,
        priority: int = 1,
        timeout: float = 60,
        number: int = 1,
        repeat: int = 7,
        min_repeat_ms: int = 0,
    ) -> None:
        super().__init__(timeout, number, repeat, min_repeat_ms)
        self.key, self.tracker, self.priority = key, (host, port), priority

    def check_target(self, target: Target) -> None:
        from tvm import rpc

        # With no server, a request would wait for ever.
        connection = rpc.connect_tracker(*self.tracker)
        known = connection.summary()["queue_info"]
        connection.close()
        if self.key not in known:
            raise ValueError(f"key {self.key!r} has no server at the tracker; it has {sorted(known)}")

    def start(self, target: Target) -> None:
        """This machine need not have the device."""

    def _prepare(self, problem: bench.Problem) -> None:
        """Each trial has a session of its own."""

    def _trial(self, problem: bench.Problem, library: Library) -> MeasureResult:
        route = (self.tracker, self.key, self.priority, self.timeout)
        return self._call(self.timeout, bench.run_remotely, problem, library, self.timing, *route)


class MeasureOption(NamedTuple):
    builder: LocalBuilder
    runner: LocalRunner

    def measure(self, task: Task, configs: Sequence[ConfigEntity]) -> Iterator[Record]:
        """Yields each trial as soon as it is measured."""
        problem = self.builder.problem(task)
        builds = [self.builder.build(task, config) for config in configs]
        try:
            self.runner.start(task.target)
            if not is_cuda(task.target):  # The builds would compete with the trials for the cores.
                concurrent.futures.wait(builds)
            for config, build in zip(configs, builds):
                result = self._result(problem.result(), build)
                yield Record(MeasureInput(task.device, task.workload.to_json(), config), result)
        finally:
            for build in builds:
                build.cancel()

    def _result(self, problem: bench.Problem, build: "concurrent.futures.Future[Library]") -> MeasureResult:
        error = build.exception()
        if self.runner.closed:
            raise concurrent.futures.CancelledError
        if isinstance(error, TimeoutError):
            return MeasureResult.now((), MeasureErrorNo.BUILD_TIMEOUT, "the build ran out of time")
        if error:
            return MeasureResult.now((), MeasureErrorNo.COMPILE_ERROR, last_line(error))
        try:
            return self.runner.run(problem, build.result())
        finally:
            build.result().path.unlink(missing_ok=True)

    def close(self) -> None:
        """Ends the worker processes now, rather than at exit."""
        self.runner.close()
        self.builder.close()


def measure_option(builder: LocalBuilder | str = "local", runner: LocalRunner | str = "local") -> MeasureOption:
    """How trials are built and run. "local" stands for a `LocalBuilder()` or a `LocalRunner()`."""
    for name, given, kind in (("builder", builder, LocalBuilder), ("runner", runner, LocalRunner)):
        if given != "local" and not isinstance(given, kind):
            raise TypeError(f"{name} must be 'local' or a {kind.__name__}, got {given!r}")
    return MeasureOption(
        builder if isinstance(builder, LocalBuilder) else LocalBuilder(),
        runner if isinstance(runner, LocalRunner) else LocalRunner(),
    )
