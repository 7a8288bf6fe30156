"""A pass of an operator as a function of `te.Tensor`s."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from tvm import s_tir, te
from tvm.target import Target

from .. import strategy
from ..autotvm.implementation import Template
from ..autotvm.provenance import Call, call_that_made
from ..autotvm.registry import as_list, parameters, schedule_call
from ..autotvm.task import FACTORIES, Task
from ..runtime.schedule import stages
from ..runtime.target import cuda_target, has_gpu, local_target
from ..runtime.workload import Workload
from . import elementwise


def _unwrap(outs: list[te.Tensor]) -> Any:
    return outs[0] if len(outs) == 1 else outs


def _with_epilogue(result: te.Tensor, call: Call, outs: list[te.Tensor]) -> s_tir.Schedule | None:
    """The chosen kernel once more, with all the stages after it in its epilogue. None unless they fit there."""
    (task, cfg, inputs), workload = call, cast(Any, call.task.workload)
    template = task.templates[cfg.implementation]
    if len(outs) > 1 or not (template.fuses and workload.takes_epilogue):
        return None
    if not (steps := elementwise.as_epilogue(result, outs[0], workload.layout)):
        return None
    fused = dataclasses.replace(workload, epilogue=tuple(name for name, _ in steps))
    made = template.compute(cfg, fused, task.target, *inputs, *(tensor for _, tensor in steps if tensor is not None))
    return template.create_schedule(cfg, fused, task.target, [*parameters(outs)[:-1], *made])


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
        outs = as_list(outs)
        made = [(one, call) for one in stages(outs) if (call := call_that_made(one)) and call.task.name == self._op]
        if made and (s := _with_epilogue(*made[0], outs)):
            return s
        s = schedule_call(self._op, outs)
        if not set(outs) <= set(results := [one for one, _ in made]):
            elementwise.merge_after(s, results)
        return s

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
