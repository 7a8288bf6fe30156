"""What every implementation of an operator provides."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import s_tir, te
from tvm.target import Target

from ..runtime.build import Program, expose_scratch
from ..runtime.schedule import schedule_rest, to_schedule
from ..runtime.workload import TensorSpec, Workload
from .space import ConfigEntity

Loaded = tuple[Callable[..., Any], tuple[TensorSpec, ...]]  # A function over inputs, outputs and this scratch.


class Template:
    """One way to compute a workload: when it applies, its knobs, and its code for a config.

    `workload` is the `Workload` subclass of the template's operator.
    """

    name: str
    version = 1  # Raise it when logged configs stop meaning what they did.
    former_knobs: tuple[str, ...] = ()  # Each had one value, which logs may still hold.
    cacheable = True  # The build cache sees changes to this package's source only.
    library = ""  # The name of another library that it calls, which may be missing elsewhere.
    calls_python = False  # What `load` gives is written in Python, which costs the host time at every call.
    fuses = False  # It does the work in a workload's `FUSED_FIELDS`. Else it gets the plain one, and the caller does.
    defers_to_shared = False  # Though not resizable, it leaves a layer's further shapes to a template that is.
    resizable = False  # `compute` and `schedule` take a stand-in. The other methods only ever see exact sizes.

    @property
    def is_extern(self) -> bool:
        return bool(self.library)

    def define_knobs(self, cfg: ConfigEntity, workload: Any, target: Target) -> None:
        """Declares the knobs, or raises `InstantiationError` saying why the template does not apply."""

    def features(self, cfg: ConfigEntity, workload: Any, target: Target) -> dict[str, float]:
        """Numbers for the cost model, found without lowering. Raises `InstantiationError` if `cfg` is illegal."""
        return {}

    def workspace_reductions(self, cfg: ConfigEntity, workload: Any, target: Target) -> Iterator[dict[str, Any]]:
        """Changes to `cfg` that take less and less workspace, for when it is over the user's limit."""
        return iter(())

    def resizes(self, cfg: ConfigEntity, stand_in: Any, exact: Any) -> bool:
        """Whether the stand-in's kernel can take these sizes."""
        return self.resizable

    def loads_at_once(self, workload: Any) -> bool:
        """Whether `load` serves this workload, so that nothing has to be built."""
        return False

    def load(self, cfg: ConfigEntity, workload: Any) -> Loaded:
        """Another library's kernel, ready to run on the current device."""
        raise NotImplementedError

    def engines(self, workload: Any, most: int) -> list[dict[str, Any]]:
        """For an extern, the knobs' values that name each of its library's first suggestions."""
        return []

    def names_its_engine(self, cfg: ConfigEntity, workload: Any) -> bool:
        """False if an extern's library would put a guess of its own in the config's place."""
        return True

    def fastest_engine(self, cfg: ConfigEntity, workload: Any, limit: int | None) -> dict[str, Any] | None:
        """For an extern, the knobs' values of the engine that times best on this machine, if it can time them."""
        return None

    def compute(self, cfg: ConfigEntity, workload: Any, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        with target:  # A scatter is written for the target in force.
            return workload.define(*inputs)

    def schedule(self, cfg: ConfigEntity, workload: Any, target: Target, s: s_tir.Schedule) -> None:
        """Schedules the stages of `compute`. Those that it leaves get a plain schedule."""

    def create_schedule(
        self, cfg: ConfigEntity, workload: Any, target: Target, args: Sequence[te.Tensor]
    ) -> s_tir.Schedule:
        s = to_schedule(args)
        self.schedule(cfg, workload, target, s)
        return schedule_rest(s, target)

    def instantiate(self, cfg: ConfigEntity, workload: Any, target: Target) -> tuple[s_tir.Schedule, list[te.Tensor]]:
        """The scheduled function over fresh placeholders, and its arguments."""
        inputs = workload.placeholders()
        args = [*inputs, *self.compute(cfg, workload, target, *inputs)]
        return self.create_schedule(cfg, workload, target, args), args

    def program(self, cfg: ConfigEntity, workload: Any, target: Target) -> Program:
        return expose_scratch(self.instantiate(cfg, workload, target)[0].mod["main"])

    def oracle(self, workload: Any, target: Target) -> Program:
        """The definition under a plain schedule. The tuner holds every trial to its results."""
        return Template().program(ConfigEntity(), workload, target)

    def signature(self, workload: Any, target: Target) -> Workload:
        """A workload that knows the function's inputs and outputs."""
        return workload
