"""A kernel that is on its way, from the build cache or from a worker."""

import concurrent.futures
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..autotvm.dispatch import Choice
from ..autotvm.fallback import first_that_builds
from ..autotvm.space import ConfigEntity
from ..autotvm.task import Task
from ..runtime.cache import CacheMissError, no_builds
from ..runtime.faults import CacheError
from . import builds
from .request import Request, Running


class Pending:
    """The first of some choices that builds. Builds of more `worth` come first."""

    def __init__(self, request: Request, task: Task, choices: Iterable[Choice], worth: float = math.inf) -> None:
        self._request, self._task, self._worth = request, task, worth
        self._untried = iter(choices)  # Ranking the later ones takes long, and they are seldom needed.
        self._tried = [next(self._untried)]
        self._builds: dict[ConfigEntity, concurrent.futures.Future[None]] = {}
        self._is_own = task.workload == request.workload
        self.own_config = self._tried[0].config if self._is_own else None

    def build_here(self) -> Running:
        return self._first(lambda config: self._request.load(self._task, config))

    def poll(self, wait: bool = False) -> Running | None:
        """None while it is being built. Raises the first choice's error if none builds."""
        while wait or all(build.done() for build in self._builds.values()):
            concurrent.futures.wait(self._builds.values())
            try:
                return self._first(self._fetch)
            except CacheMissError:
                continue
        return None

    def _fetch(self, config: ConfigEntity) -> Any:
        if build := self._builds.get(config):
            build.result()
        try:
            with no_builds():
                return self._request.load(self._task, config)
        except CacheMissError:
            if build:
                raise CacheError("the build cache lacks a kernel that was just built") from None
            self._builds[config] = builds.submit(self._task, config, self._worth)
            raise

    def _choices(self) -> Iterator[Choice]:
        yield from list(self._tried)
        for choice in self._untried:
            self._tried.append(choice)
            yield choice

    def _first(self, load: Callable[[ConfigEntity], Any]) -> Running:
        (config, reason), kernel = first_that_builds(self._choices(), load)
        return Running(kernel, config.implementation, reason, config if self._is_own else None)
