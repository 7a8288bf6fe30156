"""Which implementations an operator has on a target, and which of them runs."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import te
from tvm.target import Target

from .autotvm.dispatch import Choice, DispatchContext, forget_kernels, set_workspace_limit
from .autotvm.fallback import choose_buildable
from .autotvm.implementation import Template
from .autotvm.provenance import Call, remember
from .autotvm.registry import PairTemplate
from .autotvm.task import Task
from .runtime.target import resolve_target
from .runtime.workload import Workload

__all__ = ["OpStrategy", "create_task", "register", "select_implementation", "select_kernel", "set_workspace_limit"]


class Implementation(NamedTuple):
    template: Template
    plevel: int


class OpStrategy:
    """The implementations of one workload. With no record to go by, the highest `plevel` that applies wins."""

    def __init__(self) -> None:
        self.implementations: list[Implementation] = []

    def add_implementation(
        self, compute: Callable[..., Any], schedule: Callable[..., Any], name: str, plevel: int = 10
    ) -> None:
        """Adds `compute(cfg, workload, *inputs)` and `schedule(cfg, outs)`.

        To decline a workload or a config, either raises `autotvm.InstantiationError`.
        """
        self.add_template(PairTemplate(name, inspect.unwrap(compute), inspect.unwrap(schedule)), plevel)

    def add_template(self, template: Template, plevel: int = 10) -> None:
        """Adds a `Template` object, as the built-in operators do. It replaces any of the same name."""
        others = [known for known in self.implementations if known.template.name != template.name]
        self.implementations = sorted([*others, Implementation(template, plevel)], key=lambda one: -one.plevel)


class _BucketTasks(dict[tuple[Workload, str, bool], Task]):
    """By stand-in, target and whether other libraries may be called."""


Extender = Callable[[OpStrategy, Any, Target], None]
_extenders: dict[tuple[str, str], list[Extender]] = defaultdict(list)


def register(ops: str | Sequence[str], target_kind: str) -> Callable[[Extender], Extender]:
    """Decorates a function (strategy, workload, target) that adds implementations of `ops` on "cuda" or "llvm"."""

    def decorate(extender: Extender) -> Extender:
        for op in [ops] if isinstance(ops, str) else ops:
            _extenders[op, target_kind].append(extender)
        forget_kernels()
        return extender

    return decorate


def get_strategy(workload: Workload, target: Target) -> OpStrategy:
    extenders = _extenders.get((workload.op, target.kind.name))
    if not extenders:
        raise ValueError(f"target {target.kind.name!r} has no implementation of {workload.op}")
    strategy = OpStrategy()
    for extend in extenders:
        extend(strategy, workload, target)
    return strategy


def create_task(workload: Workload, target: Target | str | dict | None = None, *, externs: bool = True) -> Task:
    """The tuning task over every implementation that applies. Without `externs`, none touches another library."""
    target = resolve_target(target)
    implementations = get_strategy(workload.typical, target).implementations
    return Task(workload, target, [one.template for one in implementations if externs or not one.template.is_extern])


def select_implementation(
    workload: Workload, target: Target | str | dict | None = None, *, externs: bool = True
) -> tuple[Task, Choice]:
    """The task, and the config that the logs in force choose for it, with the reason."""
    task = create_task(workload, target, externs=externs)
    return task, DispatchContext.current.choose(task)


def select_kernel(
    workload: Workload, target: Target | str | dict | None = None, *, externs: bool = True
) -> tuple[Task, Choice]:
    """As `select_implementation`, but a shape that no log has gets a kernel with run-time sizes, if there is one.

    The task is then that of `workload.stand_in()`, which stands for all shapes that share the kernel.

    Kernels are shared by `task.workload.code_key` and config. `workload.runtime_sizes` sizes their scratch.
    """
    target, context, stand_in = resolve_target(target), DispatchContext.current, workload.stand_in()
    if stand_in is not workload and not context.is_logged(target, workload):
        tasks, key = context.cache(_BucketTasks), (stand_in, str(target), externs)
        task = tasks.get(key) or tasks.setdefault(key, create_task(stand_in, target, externs=externs))
        if choice := context.choose_resizable(task, workload):
            return task, choice
    return select_implementation(workload, target, externs=externs)


def compute_selected(task: Task, inputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """The chosen implementation's stages, for `schedule_call` to schedule."""
    cfg = choose_buildable(task).config
    outs = task.templates[cfg.implementation].compute(cfg, task.workload, task.target, *inputs)
    remember(outs, Call(task, cfg, inputs))
    return outs
