"""The definition under plain schedules, with a thread or a loop's turn for each result. They take every workload."""

from ...autotvm.implementation import Template


class General(Template):
    name = "pad_general.cuda"


class Cpu(Template):
    name = "pad.cpu"
