"""Templates that users write as functions, with autotvm's decorators."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
from tvm import ir, s_tir, te, tirx
from tvm.target import Target

from ..runtime.build import Program, expose_scratch
from ..runtime.schedule import schedule_rest, stages, to_schedule
from ..runtime.target import resolve_target
from ..runtime.workload import TensorSpec, Workload
from .fallback import choose_buildable
from .implementation import Template
from .provenance import Call, calls_behind, remember
from .space import ConfigEntity
from .task import FACTORIES, Task

Function = Callable[..., Any]
Outputs: TypeAlias = te.Tensor | te.tensor.Operation | Sequence[te.Tensor | te.tensor.Operation]
_TENSOR = "TENSOR"


@dataclasses.dataclass
class _Building:
    cfg: ConfigEntity
    args: Sequence[te.Tensor] | None  # The function's parameters, where the caller has fixed them.
    scheduled_args: Sequence[te.Tensor] = ()  # Those of `cfg.schedule`.


_building: contextvars.ContextVar[_Building | None] = contextvars.ContextVar("building", default=None)


@contextlib.contextmanager
def _build_with(cfg: ConfigEntity, target: Target, args: Sequence[te.Tensor] | None = None) -> Iterator[_Building]:
    token = _building.set(building := _Building(cfg, args))
    try:
        with target:
            yield building
    finally:
        _building.reset(token)


def get_config() -> ConfigEntity:
    """The config of the template that is being built."""
    building = _building.get()
    if building is None:
        raise RuntimeError("get_config() works only inside a function registered with autotvm.template")
    return building.cfg


def as_list(outs: Outputs) -> list[te.Tensor]:
    """An operation, such as `tensor.op`, stands for all of its outputs."""
    if isinstance(outs, te.Tensor):
        return [outs]
    if isinstance(outs, te.tensor.Operation):
        return [outs.output(index) for index in range(outs.num_outputs)]
    if not isinstance(outs, list | tuple | ir.Array):
        raise TypeError(f"outs must be tensors or their operations, got {type(outs).__name__}")
    return list(dict.fromkeys(tensor for one in outs for tensor in as_list(one)))


def parameters(outs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """The placeholders behind `outs`, then `outs`. A registered call's keep the order of its arguments."""
    passed = [tensor for call in calls_behind(outs) for tensor in call.inputs]
    return [*(t for t in stages([*passed, *outs]) if isinstance(t.op, te.PlaceholderOp)), *outs]


def create_schedule(outs: Outputs, args: Sequence[te.Tensor] | None = None) -> s_tir.Schedule:
    """An `s_tir.Schedule` of the function over `args`: by default the placeholders in order of use, then `outs`."""
    building = _building.get()
    args = args or (building and building.args) or parameters(as_list(outs))
    s = to_schedule(args)
    if building:
        building.cfg.schedule, building.scheduled_args = s, args
    return s


def current_target() -> Target:
    return resolve_target(Target.current(allow_none=True))


@dataclasses.dataclass(frozen=True)
class CallWorkload(Workload):
    """A call of a user's template. A tensor argument is stored as ("TENSOR", shape, dtype)."""

    NEARNESS: ClassVar = {"args": 1.0}
    name: str
    args: tuple[Any, ...]

    @property
    def op(self) -> str:
        return self.name

    @property
    def flops(self) -> int:
        return 0

    def arguments(self) -> list[Any]:
        return [_thaw(value, f"arg{position}") for position, value in enumerate(self.args)]


@dataclasses.dataclass(frozen=True)
class _Signature(Workload):
    """A user's call as its tensors, which are known only once the template has run."""

    read: tuple[TensorSpec, ...]
    written: tuple[TensorSpec, ...]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.read

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.written


def _describe(value: Any) -> Any:
    if isinstance(value, te.Tensor):
        return (_TENSOR, *TensorSpec.of(value)[1:])
    if isinstance(value, tuple | list | ir.Array):
        return tuple(map(_describe, value))
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, ir.PrimType):
        return str(value)
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError(f"args must be tensors, numbers, strings, None or tuples of them, got {value!r}")


def _thaw(value: Any, name: str) -> Any:
    if not isinstance(value, tuple):
        return value
    if value[:1] == (_TENSOR,):
        return te.placeholder(value[1], value[2], name)
    return tuple(_thaw(item, f"{name}_{position}") for position, item in enumerate(value))


def _tensors_in(value: Any) -> list[te.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, te.Tensor) else []


class FunctionTemplate(Template):
    """A user's functions as a template. Its knobs are found by running them once."""

    cacheable = False

    def define_knobs(self, cfg: ConfigEntity, workload: Any, target: Target) -> None:
        _, args = self.instantiate(cfg, workload, target)
        if not (cfg.flop or workload.flops):
            cfg.add_flop(s_tir.analysis.estimate_tir_flops(to_schedule(args).mod))

    def oracle(self, workload: Any, target: Target) -> Program:
        if not isinstance(workload, CallWorkload):
            return super().oracle(workload, target)
        _, args = self.instantiate(ConfigEntity(), workload, target)
        return expose_scratch(schedule_rest(to_schedule(args), target).mod["main"])

    def signature(self, workload: Any, target: Target) -> Workload:
        if not isinstance(workload, CallWorkload):
            return workload
        _, args = self.instantiate(ConfigEntity(), workload, target)
        specs, count = tuple(map(TensorSpec.of, args)), sum(isinstance(t.op, te.PlaceholderOp) for t in args)
        if not all(isinstance(tensor.op, te.PlaceholderOp) for tensor in args[:count]):
            raise ValueError(f"to be tuned, template {self.name!r} must return its placeholders before its outputs")
        return _Signature(specs[:count], specs[count:])


class WholeTemplate(FunctionTemplate):
    """One function that returns (schedule, tensors)."""

    def __init__(self, name: str, function: Function) -> None:
        self.name, self.function = name, function

    def instantiate(self, cfg: ConfigEntity, workload: Any, target: Target) -> tuple[s_tir.Schedule, list[te.Tensor]]:
        return self.call(cfg, target, *workload.arguments())

    def call(self, cfg: ConfigEntity, target: Target, *args: Any) -> tuple[s_tir.Schedule, list[te.Tensor]]:
        """As in autotvm, the order of the returned tensors is that of the compiled function's parameters."""
        with _build_with(cfg, target) as building:
            s, returned = self.function(*args)
        returned, func = list(returned), s.mod["main"]
        if s is cfg.schedule and collections.Counter(returned) == collections.Counter(building.scheduled_args):
            buffers = dict(zip(building.scheduled_args, func.params))
            if list(buffers) != returned:
                s = s_tir.Schedule(tirx.PrimFunc([buffers[one] for one in returned], func.body, attrs=func.attrs))
        elif list(map(TensorSpec.of, func.params)) != list(map(TensorSpec.of, returned)):
            raise ValueError(
                f"template {self.name!r} must return the tensors that its function takes, "
                f"{[buffer.name for buffer in func.params]}; create_schedule(outs, args) sets others"
            )
        return s, returned


class PairTemplate(FunctionTemplate):
    """compute(cfg, *args) and schedule(cfg, outs). For a built-in operator, args is (workload, *inputs)."""

    def __init__(self, name: str, compute: Function | None = None, schedule: Function | None = None) -> None:
        self.name, self.compute_function, self.schedule_function = name, compute, schedule

    def call(self, cfg: ConfigEntity, target: Target, *args: Any) -> Any:
        if self.compute_function is None:
            raise ValueError(f"{self.name!r} has no function registered with register_topi_compute")
        with _build_with(cfg, target):
            return self.compute_function(cfg, *args)

    def compute(self, cfg: ConfigEntity, workload: Any, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        return as_list(self.call(cfg, target, workload, *inputs))

    def create_schedule(
        self, cfg: ConfigEntity, workload: Any, target: Target, args: Sequence[te.Tensor]
    ) -> s_tir.Schedule:
        if self.schedule_function is None:
            raise ValueError(f"{self.name!r} has no function registered with register_topi_schedule")
        with _build_with(cfg, target, args):
            s = self.schedule_function(cfg, [t for t in args if not isinstance(t.op, te.PlaceholderOp)])
        return schedule_rest(s, target)

    def instantiate(self, cfg: ConfigEntity, workload: Any, target: Target) -> tuple[s_tir.Schedule, list[te.Tensor]]:
        if not isinstance(workload, CallWorkload):
            return super().instantiate(cfg, workload, target)
        arguments = workload.arguments()
        args = [*_tensors_in(arguments), *as_list(self.call(cfg, target, *arguments))]
        return self.create_schedule(cfg, workload, target, args), args


_pairs: dict[str, PairTemplate] = {}


def _positional(function: Function, skip: int, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """A call's arguments with defaults filled in, so that every spelling of it is one workload."""
    bound = inspect.signature(function).bind(*[None] * skip, *args, **keywords)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"a template cannot have keyword-only arguments, but has {list(bound.kwargs)}")
    return bound.args[skip:]


def _register(made: FunctionTemplate, function: Function, skip: int) -> None:
    def create(args: Sequence[Any], keywords: dict[str, Any], target: Target) -> Task:
        return Task(CallWorkload(made.name, _describe(_positional(function, skip, args, keywords))), target, [made])

    FACTORIES[made.name] = create


def template(task_name: str) -> Callable[[Function], Function]:
    """Registers a function that builds (schedule, tensors) from `get_config()`. Calls get the best logged config."""

    def decorate(function: Function) -> Function:
        _register(whole := WholeTemplate(task_name, function), function, 0)

        @functools.wraps(function)
        def tuned(*args: Any, **keywords: Any) -> Any:
            task = FACTORIES[task_name](args, keywords, current_target())
            return whole.call(choose_buildable(task).config, task.target, *_positional(function, 0, args, keywords))

        return tuned

    return decorate


def register_topi_compute(task_name: str) -> Callable[[Function], Function]:
    """Registers `compute(cfg, *args)`. Callers leave `cfg` out and get the best logged config."""

    def decorate(function: Function) -> Function:
        pair = _pairs.setdefault(task_name, PairTemplate(task_name))
        pair.compute_function = function
        _register(pair, function, 1)

        @functools.wraps(function)
        def tuned(*args: Any, **keywords: Any) -> Any:
            task = FACTORIES[task_name](args, keywords, current_target())
            cfg = choose_buildable(task).config
            args = _positional(function, 1, args, keywords)
            outs = pair.call(cfg, task.target, *args)
            remember(as_list(outs), Call(task, cfg, _tensors_in(args)))
            return outs

        return tuned

    return decorate


def register_topi_schedule(task_name: str) -> Callable[[Function], Function]:
    """Registers `schedule(cfg, outs)`. Callers leave `cfg` out and get the one that `outs` were computed with."""

    def decorate(function: Function) -> Function:
        _pairs.setdefault(task_name, PairTemplate(task_name)).schedule_function = function

        @functools.wraps(function)
        def tuned(outs: te.Tensor | Sequence[te.Tensor]) -> s_tir.Schedule:
            return schedule_call(task_name, outs)

        return tuned

    return decorate


def schedule_call(op: str, outs: te.Tensor | Sequence[te.Tensor]) -> s_tir.Schedule:
    """Schedules the first call of `op` behind `outs` as it was chosen, and all other stages plainly."""
    outs = as_list(outs)
    for task, cfg, _ in calls_behind(outs):
        if task.name == op:
            chosen = task.templates[cfg.implementation]
            return chosen.create_schedule(cfg, task.workload, task.target, parameters(outs))
    raise ValueError(f"outs must come from the compute function of {op}, but none of them does")
