"""The definition under plain schedules. They take every workload, and are deterministic."""

from ...autotvm.implementation import Template


class General(Template):
    name = "deformable_attention_general.cuda"


class Cpu(Template):
    name = "deformable_attention.cpu"
