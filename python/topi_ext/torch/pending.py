"""A kernel that is on its way, from the build cache or from a worker."""

import concurrent.futures
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple, Self

from ..autotvm.dispatch import Choice
from ..autotvm.fallback import first_that_builds
from ..autotvm.space import ConfigEntity
from ..autotvm.task import Task
from ..runtime.cache import CacheMissError, no_builds
from ..runtime.faults import CacheError
from . import builds
from .kernel import Kernel, Signature


class Running(NamedTuple):
    """What makes a route's calls, and why."""

    kernel: Kernel | None
    implementation: str
    reason: str

    @classmethod
    def stock(cls, reason: str) -> Self:
        return cls(None, "stock", reason)


class Pending:
    """The first of some choices that builds."""

    def __init__(self, task: Task, choices: Iterable[Choice], signature: Signature) -> None:
        self._task, self._signature = task, signature
        self._tried: list[Choice] = []
        self._untried = iter(choices)  # Ranking the later ones takes long, and they are seldom needed.
        self._builds: dict[ConfigEntity, Future[None]] = {}

    def build_here(self) -> Running:
        return self._first(lambda config: Kernel(self._task, config, self._signature))

    def poll(self, wait: bool = False) -> Running | None:
        """None while it is being built. Raises the first choice's error if none builds."""
        while wait or all(build.done() for build in self._builds.values()):
            try:
                return self._first(self._fetch)
            except CacheMissError:
                if not wait:
                    break
                concurrent.futures.wait(self._builds.values())
        return None

    def _fetch(self, config: ConfigEntity) -> Kernel:
        if (build := self._builds.get(config)) and build.done():
            build.result()
        try:
            with no_builds():
                return Kernel(self._task, config, self._signature)
        except CacheMissError:
            if build and build.done():
                raise CacheError("the build cache lacks a kernel that was just built") from None
            self._builds[config] = build or builds.submit(self._task, config)
            raise

    def _choices(self) -> Iterable[Choice]:
        yield from list(self._tried)
        for choice in self._untried:
            self._tried.append(choice)
            yield choice

    def _first(self, load: Callable[[ConfigEntity], Kernel]) -> Running:
        (config, reason), kernel = first_that_builds(self._choices(), load)
        return Running(kernel, config.implementation, reason)
