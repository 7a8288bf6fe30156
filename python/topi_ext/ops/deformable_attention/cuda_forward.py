"""The forward pass, in which a team of threads adds up the corners of one head's points."""

import functools

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels.builder import Array
from ...kernels.memory import store, vector_width
from ...kernels.registers import cleared
from .teams import CORNERS, Operands, Teams
from .workload import AttentionWorkload


class Gather(Template):
    name = "deformable_attention_gather.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target) -> None:
        Teams.define_knobs(cfg, workload, vector_width(workload.dtype, 0))

    def features(self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target) -> dict[str, float]:
        return Teams(workload, cfg).features(target)

    def compute(
        self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        teams = Teams(workload, cfg)
        return k.extern(workload.op, inputs, workload.outputs, functools.partial(_emit, teams))


def _emit(teams: Teams, *arrays: Array) -> None:
    operands, out, vector = Operands(*arrays[:-1]), arrays[-1], teams.vector
    with teams.launch() as place:
        sums = cleared("sums", vector, "float32")
        for own, count in teams.rounds(operands, place):
            weights = [k.held(corner.weight * own.weight) for corner in own.corners]
            loaded = teams.load(operands.value, place, own, count)
            for member in k.unrolled(count):
                for corner, weight in enumerate(weights):
                    told = teams.told(weight, member)
                    for v in k.unrolled(vector):
                        sums[v] += told * k.cast(loaded[(member * CORNERS + corner) * vector + v], "float32")
        done = k.local("done", vector, out.dtype)
        for v in k.unrolled(vector):
            done[v] = sums[v]
        with k.when(k.all_of(place.has_item, place.has_channels)):
            store(out, place.item * teams.w.channels + place.column, done, 0, vector)
