"""Fills the build cache from worker processes, so that training goes on meanwhile."""

import concurrent.futures
import math
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from pathlib import Path

from tvm.target import Target

from ..autotvm.space import ConfigEntity
from ..autotvm.task import Task
from ..autotvm.workers import WorkerPool, cores
from ..runtime.cache import cache_folder

Job = Callable[[], object]

_MOST_WORKERS = 16
_BUILD_SECONDS = 300


def code_of(task: Task, config: ConfigEntity) -> Hashable:
    """Equal for choices that build the same library."""
    return task.workload_of(config).code_key, config, task.device


class _Builds:
    def __init__(self) -> None:
        self.futures: dict[Hashable, Future[None]] = {}
        self._pool: WorkerPool | None = None
        self._lock = threading.Lock()

    def submit(self, code: Hashable, job: Job, worth: float = math.inf) -> "Future[None]":
        """Runs a job that fills the cache, unless one for the same `code` is under way or has failed."""
        folder = cache_folder().absolute()
        key = code, folder
        with self._lock:
            self._pool = self._pool or WorkerPool(_worker_limit(), _BUILD_SECONDS, background=True)
            future = self.futures.get(key)
            # A build that succeeded is asked for again only if the cache has lost it.
            if future is None or (future.done() and not future.exception()):
                future = self.futures[key] = self._pool.submit(_in_folder(job, folder), worth=worth)
            return future


def _worker_limit() -> int:
    """The cores that training leaves free, shared among torchrun's processes."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(cores() // processes - 1, _MOST_WORKERS))


def _in_folder(job: Job, folder: Path) -> Job:
    def build() -> None:  # A closure is pickled whole, so the worker need not import the front end.
        os.environ["TOPI_EXT_CACHE"] = str(folder)
        job()

    return build


_builds = _Builds()
os.register_at_fork(after_in_child=_builds.__init__)  # type: ignore[misc]
submit_job = _builds.submit


def submit(task: Task, config: ConfigEntity, worth: float = math.inf) -> "Future[None]":
    template, workload, target = task.templates[config.implementation], task.workload, str(task.target)
    return submit_job(code_of(task, config), lambda: Task(workload, Target(target), [template]).library(config), worth)


def wait() -> None:
    concurrent.futures.wait(list(_builds.futures.values()))
