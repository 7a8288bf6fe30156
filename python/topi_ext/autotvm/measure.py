"""Builds candidates in parallel, and runs them in a worker process that may crash or hang."""

import concurrent.futures
import math
import statistics
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvm.target import Target

from ..runtime.cache import Library, build_library, cached_library
from ..runtime.faults import MachineError, blaming
from ..runtime.target import is_cuda, local_device, local_memory, require_memory
from ..runtime.workload import Workload
from . import trial
from .implementation import Template
from .record import MeasureErrorNo, MeasureInput, MeasureResult, Record
from .space import ConfigEntity
from .task import Task
from .workers import KilledError, Worker, WorkerPool, cores, last_line

SETUP_SECONDS = 600  # For the oracle, which is slow by design.
RUNS_PER_PROCESS = 5000  # TVM never unloads a library, and Linux limits the mappings of a process.
FINALISTS = 3
_ROUNDS = 3


class DeviceLostError(MachineError):
    """The runner has no device any more. The trial that it was to run is not at fault."""


def _build(template: Template, config: ConfigEntity, workload: Workload, target: str, path: Path) -> Library:
    return build_library(template.program(config, workload, Target(target)), Target(target), path)


def _describe(template: Template, workload: Workload, target_json: str) -> trial.Problem:
    target = Target(target_json)
    program = template.oracle(workload, target)
    oracle = cached_library(["oracle", program.func.script()], target, lambda: program)
    return trial.describe_problem(template.signature(workload, target), target, oracle)


class LocalBuilder:
    """Builds in `n_parallel` processes, one for each core by default. Several tuners may share one."""

    def __init__(self, timeout: float = 60, n_parallel: int | None = None, *, build_func: str = "default") -> None:
        if build_func != "default":
            raise ValueError(f"build_func must be 'default', which links with this machine's g++, got {build_func!r}")
        self.n_parallel = n_parallel or cores()
        self._pool = WorkerPool(self.n_parallel, timeout)
        with blaming(MachineError, "cannot create a temporary folder for the builds"):
            self._folder = tempfile.TemporaryDirectory(prefix="topi_ext_", ignore_cleanup_errors=True)
        self._problems: weakref.WeakKeyDictionary[Task, concurrent.futures.Future] = weakref.WeakKeyDictionary()
        self._kept: weakref.WeakKeyDictionary[Task, dict[ConfigEntity, tuple[float, concurrent.futures.Future]]]
        self._kept = weakref.WeakKeyDictionary()

    def problem(self, task: Task) -> "concurrent.futures.Future[trial.Problem]":
        known = self._problems.get(task)
        if known is None or (known.done() and known.exception()):  # The machine may have been mended since.
            template = next(iter(task.templates.values()))
            self._problems[task] = self._pool.submit(_describe, template, task.workload, str(task.target))
        return self._problems[task]

    def build(self, task: Task, config: ConfigEntity) -> "concurrent.futures.Future[Library]":
        if kept := self._kept.get(task, {}).pop(config, None):
            return kept[1]
        path = Path(self._folder.name, f"{uuid.uuid4().hex}.so")
        template = task.templates[config.implementation]
        return self._pool.submit(_build, template, config, task.workload, str(task.target), path)

    def release(self, task: Task, config: ConfigEntity, build: concurrent.futures.Future, seconds: float) -> None:
        """Deletes a build, unless it is fast enough to be timed again as a finalist."""
        kept = self._kept.setdefault(task, {})
        kept[config] = seconds, build
        if len(kept) > FINALISTS + 1:
            _, slowest = kept.pop(max(kept, key=lambda other: kept[other][0]))
            if not slowest.exception():
                slowest.result().path.unlink(missing_ok=True)

    def close(self) -> None:
        self._pool.close()
        self._folder.cleanup()


class LocalRunner:
    """Runs one trial at a time on this machine's device. Several tuners may share one.

    A trial is `repeat` timings of `number` runs each, with more runs if they take under `min_repeat_ms`.
    Each timing starts from a cold cache on a GPU, and on a CPU with `enable_cpu_cache_flush`.
    The tensors of the `tasks_kept` latest tasks stay on the device.
    """

    def __init__(
        self,
        timeout: float = 10,
        number: int = 1,
        repeat: int = 7,
        min_repeat_ms: int = 0,
        tasks_kept: int = 1,
        gpu_index: int = 0,
        *,
        enable_cpu_cache_flush: bool = False,
    ) -> None:
        self.timeout, self.timing = timeout, trial.Timing(number, repeat, min_repeat_ms, enable_cpu_cache_flush)
        self.tasks_kept, self.gpu_index = tasks_kept, gpu_index
        self._worker = Worker(trial.use_gpu, gpu_index)
        self._busy = threading.RLock()
        self._runs = 0
        self.closed = False

    def check_target(self, target: Target) -> None:
        local_device(target, self.gpu_index)

    def memory(self, target: Target) -> int:
        """The device's memory, in bytes."""
        return local_memory(target, self.gpu_index)

    def _call(self, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        if self.closed:
            raise concurrent.futures.CancelledError
        self._worker.send(function, args, timeout=timeout)
        return self._worker.recv()

    def start(self, target: Target) -> None:
        """Starts the worker, which takes seconds, so that it can happen while the first candidates build."""
        if not self._worker.is_alive():
            with self._busy:
                self._call(SETUP_SECONDS, trial.open_device, str(target))

    def run(self, problem: trial.Problem, library: Library) -> MeasureResult:
        """Raises `MachineError` for a failure that is not the trial's."""
        with self._busy:
            try:
                return self._run_once(problem, library)
            except KilledError:
                return self._run_once(problem, library)

    def _run_once(self, problem: trial.Problem, library: Library) -> MeasureResult:
        self._runs += 1
        if self._runs % RUNS_PER_PROCESS == 0:
            self._worker.kill()
        try:
            self._call(SETUP_SECONDS, trial.prepare_locally, problem, self.tasks_kept)
        except Exception as error:
            self._worker.kill()
            if isinstance(error, MachineError):
                raise
            raise RuntimeError(f"cannot set up the trials on the device: {last_line(error)}") from error
        # Running out of memory is a config's own fault only if it asks for most of the device.
        scratch = sum(spec.sized(problem.sizes).nbytes for spec in library.scratch)
        if scratch > self.memory(Target(problem.target)) // 2:
            message = f"its workspace of {scratch:,} bytes is over half of the device"
            return MeasureResult.now((), MeasureErrorNo.RUNTIME_ERROR, message)
        try:
            return self._call(self.timeout, trial.run_locally, problem.key, library, self.timing)
        except TimeoutError:
            return MeasureResult.now((), MeasureErrorNo.RUN_TIMEOUT, f"ran for over {self.timeout} s")
        except Exception as error:
            if self.closed:
                raise concurrent.futures.CancelledError from error
            self._worker.kill()  # A fault leaves the CUDA context unusable.
            if isinstance(error, MachineError):
                raise
            return MeasureResult.now((), MeasureErrorNo.RUNTIME_ERROR, last_line(error))

    def reference_error(self, task: Task, library: Library) -> float:
        with self._busy:
            return self._call(SETUP_SECONDS, trial.reference_error, task.workload, str(task.target), library)

    def close(self) -> None:
        self.closed = True
        self._worker.kill()


class MeasureOption(NamedTuple):
    builder: LocalBuilder
    runner: LocalRunner

    def check(self, task: Task) -> None:
        """Raises ValueError if the runner's device cannot run the task's trials."""
        self.runner.check_target(task.target)
        signature = next(iter(task.templates.values())).signature(task.workload, task.target)
        require_memory(f"tuning {task.workload.key}", trial.footprint(signature), self.runner.memory(task.target))

    def measure(self, task: Task, configs: Sequence[ConfigEntity]) -> Iterator[Record]:
        """Yields each trial as soon as it is measured. A fault of the machine is no trial: it raises `MachineError`."""
        problem = self.builder.problem(task)
        builds = [self.builder.build(task, config) for config in configs]
        try:
            self.runner.start(task.target)
            if not is_cuda(task.target):  # The builds would compete with the trials for the cores.
                concurrent.futures.wait(builds)
            for config, build in zip(configs, builds):
                result = self._result(problem.result(), build)
                self.builder.release(task, config, build, result.seconds)
                yield Record(MeasureInput(task.device, task.workload.to_json(), config), result)
        finally:
            for build in builds:
                build.cancel()

    def measure_in_turns(self, task: Task, configs: Sequence[ConfigEntity]) -> list[Record]:
        """Times configs in turns, so that drift hits all alike, and takes medians, so that luck helps none."""
        problem = self.builder.problem(task)
        builds = [self.builder.build(task, config) for config in configs]
        concurrent.futures.wait(builds)
        rounds = [[self._result(problem.result(), build) for build in builds] for _ in range(_ROUNDS)]
        records = []
        for config, build, results in zip(configs, builds, zip(*rounds)):
            result = max(results, key=lambda one: one.seconds)
            if result.seconds < math.inf:
                result = MeasureResult.now([statistics.median(one.seconds for one in results)])
            self.builder.release(task, config, build, result.seconds)
            inp = MeasureInput(task.device, task.workload.to_json(), config)
            records.append(Record(inp, result._replace(finalist=True)))
        return records

    def _result(self, problem: trial.Problem, build: "concurrent.futures.Future[Library]") -> MeasureResult:
        error = build.exception()
        if self.runner.closed:
            raise concurrent.futures.CancelledError
        if isinstance(error, MachineError):
            raise error
        if isinstance(error, TimeoutError):
            return MeasureResult.now((), MeasureErrorNo.BUILD_TIMEOUT, "the build ran out of time")
        if error:
            return MeasureResult.now((), MeasureErrorNo.COMPILE_ERROR, last_line(error))
        return self.runner.run(problem, build.result())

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
