"""Schedules of the definition, for the GPU and the CPU. They take every workload."""

from ...autotvm.implementation import Template


class General(Template):
    """Each stage is a kernel. A long sum gets a block, which adds in a fixed order."""

    name = "normalisation_general.cuda"


class Cpu(Template):
    name = "normalisation.cpu"
