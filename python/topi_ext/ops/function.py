"""A pass of an operator as a function of `te.Tensor`s."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import s_tir, te
from tvm.target import Target

from .. import strategy
from ..autotvm.implementation import Template
from ..autotvm.registry import schedule_call
from ..autotvm.task import FACTORIES, Task
from ..runtime.target import cuda_target, has_gpu, local_target
from ..runtime.workload import Workload


def _unwrap(outs: list[te.Tensor]) -> Any:
    return outs[0] if len(outs) == 1 else outs


class Described(NamedTuple):
    """A call as its workload, the tensors for the workload's inputs, and how its outputs become the result."""

    workload: Workload
    inputs: Sequence[te.Tensor]
    finish: Callable[[list[te.Tensor]], Any] = _unwrap


class TensorFunction:
    """`define` gives the definition, and `compute` and `schedule` are the tuned pair.

    `describe` checks a call's arguments, and lends the public functions their signature and docstring.
    """

    def __init__(
        self, name: str, describe: Callable[..., Described], op: str | None = None, only: Template | None = None
    ) -> None:
        """`op` is its workloads' name for it, if that is not `name`. `only` takes the place of the strategy."""
        self.name, self.describe, self._op, self._only = name, describe, op or name, only
        self.signature = inspect.signature(describe).replace(return_annotation=inspect.Signature.empty)
        FACTORIES[name] = FACTORIES[f"{name}.cuda"] = self._create_task

    def define(self, *args: Any, **keywords: Any) -> Any:
        workload, inputs, finish = self.describe(*args, **keywords)
        return finish(workload.define(*inputs))

    def compute(self, *args: Any, **keywords: Any) -> Any:
        """The stages of the implementation that the logs choose for the current target."""
        workload, inputs, finish = self.describe(*args, **keywords)
        target = Target.current(allow_none=True) or (local_target("cuda") if has_gpu() else cuda_target(80))
        return finish(strategy.compute_selected(self._task(workload, target), inputs))

    def schedule(self, outs: te.Tensor | Sequence[te.Tensor]) -> s_tir.Schedule:
        """Schedules the result of the compute function, and any stages before or after it."""
        return schedule_call(self._op, outs)

    def published(self, module: str, call: Callable[..., Any], tensor_type: type = te.Tensor) -> Callable[..., Any]:
        """`call` as a plain function of `module`, for which `help` shows this one's name, arguments and text."""

        def function(*args: Any, **keywords: Any) -> Any:
            return call(*args, **keywords)

        swapped = {te.Tensor: tensor_type, te.Tensor | None: tensor_type | None}
        parameters = [
            one.replace(annotation=swapped.get(one.annotation, one.annotation))
            for one in self.signature.parameters.values()
        ]
        function.__name__ = function.__qualname__ = self.name
        function.__module__, function.__doc__ = module, self.describe.__doc__
        vars(function)["__signature__"] = self.signature.replace(parameters=parameters)
        return function

    def _create_task(self, args: Sequence[Any], keywords: dict[str, Any], target: Target) -> Task:
        return self._task(self.describe(*args, **keywords).workload, target)

    def _task(self, workload: Workload, target: Target) -> Task:
        return Task(workload, target, [self._only]) if self._only else strategy.create_task(workload, target)
