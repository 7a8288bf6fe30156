"""The nodes that become our operators. Each module here declares its own, in the tables below."""

import importlib
import pkgutil
from collections.abc import Callable

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]


def _merged(table: str) -> dict[str, Callable]:
    return {name: function for module in _MODULES for name, function in getattr(module, table, {}).items()}


STOCK = _merged("STOCK")  # Relax's op: (call) -> Translation
ONNX = _merged("ONNX")  # ONNX's node: (bb, inputs, attrs, params, opset) -> Expr
EXPORTED = _merged("EXPORTED")  # An exported program's operator: (node, importer) -> Expr
WHOLE_ONLY_IF = _merged("WHOLE_ONLY_IF")  # For one of those: (*its arguments) -> False if PyTorch is to decompose it
# For the calls of a stock op that stay with TVM, where its own handling will not do.
FALLBACK_LOWERING = _merged("FALLBACK_LOWERING")  # (bb, call, reason) -> Expr, or None for TVM's lowering
