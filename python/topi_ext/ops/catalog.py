"""Every operator. Each folder here describes its own, as `OPERATOR`."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from .operator import Operator

_FOLDERS = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.ispkg]

OPERATORS: list[Operator] = [importlib.import_module(f"{__package__}.{name}").OPERATOR for name in _FOLDERS]
LAYERS = {op: layer for operator in OPERATORS for op, layer in operator.layers.items()}


def operator_of(workload: Any) -> Operator:
    return next(operator for operator in OPERATORS if type(workload) is operator.workload)
