"""The tensor-expression face of an operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec

from tvm import s_tir, te
from tvm.target import Target

from .. import strategy
from ..autotvm.implementation import Template
from ..autotvm.registry import schedule_call
from ..autotvm.task import FACTORIES, Task
from ..runtime.target import cuda_target, has_gpu, local_target
from ..runtime.workload import Workload

Arguments = ParamSpec("Arguments")


def _unwrap(outs: list[te.Tensor]) -> Any:
    return outs[0] if len(outs) == 1 else outs


class Described(NamedTuple):
    """A call as its workload, the tensors for the workload's inputs, and how its outputs become the result."""

    workload: Workload
    inputs: Sequence[te.Tensor]
    finish: Callable[[list[te.Tensor]], Any] = _unwrap


class Operator(Generic[Arguments]):
    """Called, it gives the definition. `compute` and `schedule` are the tuned pair.

    `describe` checks a call's arguments, and lends the operator its signature and docstring.
    """

    def __init__(
        self, name: str, describe: Callable[Arguments, Described], op: str | None = None, only: Template | None = None
    ) -> None:
        """`op` is its workloads' name for it, if that is not `name`. `only` takes the place of the strategy."""
        functools.update_wrapper(self, describe)
        self.__name__ = self.__qualname__ = name
        self.describe, self._op, self._only = describe, op or name, only
        FACTORIES[name] = FACTORIES[f"{name}.cuda"] = self._create_task

    def __call__(self, *args: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        workload, inputs, finish = self.describe(*args, **keywords)
        return finish(workload.define(*inputs))

    def compute(self, *args: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        """The stages of the implementation that the logs choose for the current target."""
        workload, inputs, finish = self.describe(*args, **keywords)
        target = Target.current(allow_none=True) or (local_target("cuda") if has_gpu() else cuda_target(80))
        return finish(strategy.compute_selected(self._task(workload, target), inputs))

    def schedule(self, outs: te.Tensor | Sequence[te.Tensor]) -> s_tir.Schedule:
        """Schedules the result of `compute`, and any stages before or after it."""
        return schedule_call(self._op, outs)

    def _create_task(self, args: Sequence[Any], keywords: dict[str, Any], target: Target) -> Task:
        return self._task(self.describe(*args, **keywords).workload, target)

    def _task(self, workload: Workload, target: Target) -> Task:
        return Task(workload, target, [self._only]) if self._only else strategy.create_task(workload, target)
