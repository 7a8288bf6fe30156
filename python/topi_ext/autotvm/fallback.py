"""When a choice fails to build, the next one takes its place."""

import collections
import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

from ..runtime.build import compile_function
from ..runtime.cache import CacheMissError
from ..runtime.faults import MachineError, as_machine_error
from .dispatch import Choice, DispatchContext
from .space import ConfigEntity
from .task import Task
from .workers import last_line

Built = TypeVar("Built")
_MOST_FAILURES = 3  # Of one implementation. After these only its default is tried, since each build takes seconds.


def first_that_builds(choices: Iterable[Choice], build: Callable[[ConfigEntity], Built]) -> tuple[Choice, Built]:
    """The first choice for which `build` returns, and its result. It warns if that is not the first of all.

    A fault of the machine raises `MachineError` at once, and a `CacheMissError` passes through.
    If every choice fails, the first one's error is raised.
    """
    failures: list[tuple[ConfigEntity, Exception]] = []
    counts: collections.Counter[str] = collections.Counter()
    for config, reason in choices:
        if counts[config.implementation] >= _MOST_FAILURES and not config.is_fallback:
            continue
        try:
            built = build(config)
        except CacheMissError:
            raise
        except Exception as error:
            if (fault := as_machine_error(error)) is error:
                raise
            if fault:
                raise fault from error
            failures.append((config, error))
            counts[config.implementation] += 1
            continue
        if failures:
            failed, cause = failures[0]
            warnings.warn(f"{failed} failed to build ({last_line(cause)}), so {config} runs instead", stacklevel=2)
            reason += f"; {failed} came first, but failed to build"
        return Choice(config, reason), built
    raise failures[0][1]


def choose_buildable(task: Task) -> Choice:
    """The best choice that compiles, for code that the user compiles later, when no other can take its place."""
    context = DispatchContext.current

    def try_out(config: ConfigEntity) -> None:
        if config == task.defaults()[-1] and config.is_fallback:
            return  # Nothing comes after it.
        program = task.program(config)
        # Compiling twice is slow, and a record shows that a built-in template's config compiles.
        if not (task.templates[config.implementation].cacheable and context.has_run(task, config)):
            compile_function(program.func, task.target)

    try:
        return first_that_builds(context.choices(task), try_out)[0]
    except MachineError:  # The user's own build may use another compiler.
        return context.choose(task)
