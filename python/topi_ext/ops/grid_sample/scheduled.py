"""The definition under plain schedules. They take every workload, and are deterministic."""

from ..scatter import ScatterTemplate


class General(ScatterTemplate):
    name = "grid_sample_general.cuda"
    fuses = True


class Cpu(ScatterTemplate):
    name = "grid_sample.cpu"
    fuses = True
