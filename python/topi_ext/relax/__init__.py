"""The Relax front end: after `register()`, a graph gets topi_ext's gradients and tuned kernels."""

from . import op
from .files import load_module, workloads_in_file
from .importers import from_exported_program, from_onnx
from .registration import register
from .replay import CudaGraph
from .settings import options
from .training import training_step

__all__ = [
    "CudaGraph",
    "from_exported_program",
    "from_onnx",
    "load_module",
    "op",
    "options",
    "register",
    "training_step",
    "workloads_in_file",
]
