"""A task: one workload on one target, with the implementations that could run it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tvm import s_tir, te
from tvm.target import Target

from ..runtime.build import Program
from ..runtime.cache import Library, cached_library
from ..runtime.target import device_model, resolve_target
from ..runtime.workload import TensorSpec, Workload
from .implementation import Loaded, Template
from .space import ConfigEntity, ConfigSpace, InstantiationError, UnionSpace, require

__all__ = ["Task", "create", "extract_from_program"]

# By task name: a function from a call's arguments, its keywords and a target to the task.
FACTORIES: dict[str, Callable[[Sequence[Any], dict[str, Any], Target], "Task"]] = {}
# By front end: what finds a program's tasks. Front ends import this module, so the package's root fills it in.
EXTRACTORS: dict[str, Callable[..., list["Task"]]] = {}


class Task:
    """One workload on one target, with its implementations. `config_space` holds the configs of them all.

    `templates` come in order of priority. Those that do not apply end up in `declined`, with the reason.
    Where the workload has run-time sizes (a stand-in), the configs are those of its typical shape.
    """

    count = 1  # The calls that it stands for, in the program that it was extracted from.

    def __init__(self, workload: Workload, target: Target, templates: Sequence[Template]) -> None:
        self.workload, self.target, self.device = workload, target, device_model(target)
        self.name = workload.op
        self.templates: dict[str, Template] = {}
        self.declined: dict[str, str] = {}
        self._scratch: dict[ConfigEntity, tuple[TensorSpec, ...]] = {}
        spaces = {}
        added_flop = 0
        for template in templates:
            declared = ConfigEntity(None, template.name, template.version)
            try:
                template.define_knobs(declared, (workload if template.fuses else workload.plain).typical, target)
            except InstantiationError as reason:
                self.declined[template.name] = str(reason)
            else:
                self.templates[template.name], spaces[template.name] = template, ConfigSpace(declared)
                added_flop = max(added_flop, declared.flop)
        self.config_space = UnionSpace(spaces)
        self.flop = added_flop or workload.typical.flops

    def workload_of(self, config: ConfigEntity) -> Workload:
        """The one that this config's function computes."""
        return self.workload if self.templates[config.implementation].fuses else self.workload.plain

    def features(self, config: ConfigEntity) -> dict[str, float]:
        """Raises `InstantiationError` unless `config` is legal here."""
        space = self.config_space.spaces.get(config.implementation)
        if space is None:
            raise InstantiationError(f"{config.implementation} does not apply")
        template = self.templates[config.implementation]
        require(config.version == template.version, f"the config is for version {config.version}")
        if template.former_knobs:
            kept = {name: value for name, value in config.values.items() if name not in template.former_knobs}
            config = ConfigEntity(kept, config.implementation, config.version)
        require(config in space, "the config is outside the template's space")
        return template.features(config, self.workload_of(config).typical, self.target)

    def is_legal(self, config: ConfigEntity) -> bool:
        try:
            self.features(config)
        except InstantiationError:
            return False
        return True

    def adapt(self, config: ConfigEntity) -> ConfigEntity | None:
        """The legal config most like one from another workload, if there is one."""
        space = self.config_space.spaces.get(config.implementation)
        if space is None or config.version != space.default.version:
            return None
        snapped = space.snap(config)
        return snapped if self.is_legal(snapped) else None

    def sibling(self, logged: dict[str, Any]) -> "Task | None":
        """The task of a logged workload of the same operator, unless the log is malformed."""
        try:
            return Task(self.workload.like(logged), self.target, list(self.templates.values()))
        except (TypeError, ValueError):
            return None

    def defaults(self) -> list[ConfigEntity]:
        """Each implementation's default config, in order of priority."""
        found = [space.default for space in self.config_space.spaces.values() if self.is_legal(space.default)]
        if not found:
            reasons = "".join(f"; {name} {reason}" for name, reason in self.declined.items())
            raise ValueError(f"no implementation takes {self.workload.key} on {self.target.kind.name}{reasons}")
        return found

    def instantiate(self, config: ConfigEntity) -> tuple[s_tir.Schedule, list[te.Tensor]]:
        return self.templates[config.implementation].instantiate(config, self.workload_of(config), self.target)

    def program(self, config: ConfigEntity) -> Program:
        return self.templates[config.implementation].program(config, self.workload_of(config), self.target)

    def workspace(self, config: ConfigEntity, exact: Workload | None = None) -> int:
        """The bytes of scratch memory that a run takes: of `exact`, if the task is a stand-in's."""
        if config not in self._scratch:
            self._scratch[config] = self.load(config)[1] if self.loads_at_once(config) else self.program(config).scratch
        sizes = (exact or self.workload.typical).runtime_sizes
        return sum(spec.sized(sizes).nbytes for spec in self._scratch[config])

    def within(self, config: ConfigEntity, limit: int | None, exact: Workload | None = None) -> ConfigEntity | None:
        """`config`, or the one most like it, whose workspace is at most `limit`."""
        if limit is None:
            return config
        template = self.templates[config.implementation]
        changes = template.workspace_reductions(config, exact or self.workload_of(config), self.target)
        reduced = (ConfigEntity(config.values | change, config.implementation, config.version) for change in changes)
        candidates = (config, *filter(self.is_legal, reduced))
        return next((one for one in candidates if self.workspace(one, exact) <= limit), None)

    def library(self, config: ConfigEntity) -> Library:
        """The built config, from the build cache."""
        identity: list[Any] = [self.workload_of(config).code_key, config.key]
        if self.templates[config.implementation].cacheable:
            return cached_library(identity, self.target, lambda: self.program(config))
        program = self.program(config)
        return cached_library([*identity, program.func.script()], self.target, lambda: program)

    def loads_at_once(self, config: ConfigEntity) -> bool:
        """Whether `load` needs no build."""
        return self.templates[config.implementation].loads_at_once(self.workload_of(config))

    def load(self, config: ConfigEntity) -> Loaded:
        """The config's function, built first if it has to be, and the scratch tensors that it takes last."""
        if self.loads_at_once(config):
            return self.templates[config.implementation].load(config, self.workload_of(config))
        library = self.library(config)
        return library.load(), library.scratch

    def only(self, is_kept: Callable[[Template], bool]) -> "Task":
        kept = list(filter(is_kept, self.templates.values()))
        return self if len(kept) == len(self.templates) else Task(self.workload, self.target, kept)

    def without_externs(self) -> "Task":
        return self.only(lambda template: not template.is_extern)

    def __repr__(self) -> str:
        return f"Task({self.workload.key}, {self.device})"


def create(task_name: str, args: Sequence[Any], target: Target | str | dict | None = None, **keywords: Any) -> Task:
    """The task for one call of a registered template or operator. Tensors in `args` are `te.Tensor`s."""
    if task_name not in FACTORIES:
        raise ValueError(f"task_name {task_name!r} is not registered; the names are {sorted(FACTORIES)}")
    return FACTORIES[task_name](args, keywords, resolve_target(target))


def extract_from_program(
    mod: Any,
    params: Mapping[str, Any] | None = None,
    target: Target | str | dict | None = None,
    *,
    ops: Collection[str] | None = None,
    backward: bool = False,
) -> list[Task]:
    """A task for each distinct workload of a Relax module or function, with its number of calls as `count`.

    `ops` keeps only the operators of these names. `backward` adds the gradients, if the module has none.
    """
    return EXTRACTORS["relax"](mod, params, target, ops, backward)
