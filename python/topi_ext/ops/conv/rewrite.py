"""The base of templates that turn a convolution into another one."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tvm import te, tirx
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...runtime.build import Program
from ...runtime.schedule import has_root, stage
from ...runtime.workload import TensorSpec
from .workload import ConvWorkload


class Rewrite(Template):
    """Its knobs are those of `inner` for the other problem, so the tuner chooses and tunes that one in turn."""

    prefix: str

    def __init__(self, inner: Template) -> None:
        self.inner, self.name = inner, f"{self.prefix}.{inner.name}"
        self.version, self.cacheable = inner.version, inner.cacheable
        self.library, self.calls_python = inner.library, inner.calls_python

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        """The other problem. Raises `InstantiationError` if there is none."""
        raise NotImplementedError

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        self.inner.define_knobs(cfg, self.inner_workload(workload), target)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        return self.inner.features(cfg, self.inner_workload(workload), target)

    def names_its_engine(self, cfg: ConfigEntity, workload: ConvWorkload) -> bool:
        return self.inner.names_its_engine(cfg, self.inner_workload(workload))

    def fastest_engine(self, cfg: ConfigEntity, workload: ConvWorkload, limit: int | None) -> dict[str, Any] | None:
        return self.inner.fastest_engine(cfg, self.inner_workload(workload), limit)

    def workspace_reductions(
        self, cfg: ConfigEntity, workload: ConvWorkload, target: Target
    ) -> Iterator[dict[str, Any]]:
        return self.inner.workspace_reductions(cfg, self.inner_workload(workload), target)


def in_turns(
    program: Program, turns: int, inputs: Sequence[te.Tensor], out: TensorSpec, whole: Collection[int] = ()
) -> te.Tensor:
    """Runs the program in a loop on the host, in one workspace, on equal parts of each tensor's first axis.

    The inputs at the places in `whole` are not cut.
    """
    body = program.func.body.block.body if has_root(program.func) else program.func.body

    def loop(ins: Sequence[Any], outs: Sequence[Any]) -> tirx.Stmt:
        turn = tirx.Var("turn", "int32")

        def start(place: int, buffer: Any) -> Any:
            first = 0 if place in whole else turn * (int(buffer.shape[0]) // turns)
            return tirx.address_of(tirx.BufferLoad(buffer, [first, *[0] * (len(buffer.shape) - 1)]))

        pointers = [*(start(*item) for item in enumerate((*ins, outs[0]))), *(scratch.data for scratch in outs[1:])]
        views = [tirx.DeclBuffer(parameter, data=pointer) for parameter, pointer in zip(program.func.params, pointers)]
        return tirx.For(turn, 0, turns, tirx.ForKind.SERIAL, tirx.SeqStmt([*views, body]))

    return stage(out.name, inputs, [out, *program.scratch], loop)[0]
