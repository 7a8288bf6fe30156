"""autotvm's names and habits on today's TVM: knobs, tasks, tuners, logs and dispatch."""

from . import callback, record, task, tuner
from .dispatch import apply_history_best
from .measure import LocalBuilder, LocalRunner, measure_option
from .record import MeasureErrorNo, MeasureInput, MeasureResult
from .registry import create_schedule, get_config, register_topi_compute, register_topi_schedule, template
from .remote import RPCRunner
from .space import ConfigEntity, ConfigSpace, InstantiationError
from .tuner import GATuner, GridSearchTuner, RandomTuner, XGBTuner

__all__ = [
    "ConfigEntity",
    "ConfigSpace",
    "GATuner",
    "GridSearchTuner",
    "InstantiationError",
    "LocalBuilder",
    "LocalRunner",
    "MeasureErrorNo",
    "MeasureInput",
    "MeasureResult",
    "RPCRunner",
    "RandomTuner",
    "XGBTuner",
    "apply_history_best",
    "callback",
    "create_schedule",
    "get_config",
    "measure_option",
    "record",
    "register_topi_compute",
    "register_topi_schedule",
    "task",
    "template",
    "tuner",
]
