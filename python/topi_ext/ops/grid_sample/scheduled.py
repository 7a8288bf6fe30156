"""The definition under plain schedules. They take every workload, and are deterministic."""

from ...autotvm.implementation import Template


class General(Template):
    name = "grid_sample_general.cuda"
    fuses = True


class Cpu(Template):
    name = "grid_sample.cpu"
    fuses = True
