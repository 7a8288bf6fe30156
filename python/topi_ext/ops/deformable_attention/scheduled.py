"""The definition under plain schedules. They take every workload, and are deterministic."""

from ..scatter import ScatterTemplate


class General(ScatterTemplate):
    name = "deformable_attention_general.cuda"


class Cpu(ScatterTemplate):
    name = "deformable_attention.cpu"
