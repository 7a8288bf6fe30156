"""TVM's ONNX and PyTorch importers, with the operators that they lack or get wrong."""

import importlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import ir, relax

from . import ops

_importing = threading.Lock()


def require_onnx() -> Any:
    try:
        return importlib.import_module("onnx")
    except ModuleNotFoundError:
        raise RuntimeError("reading an ONNX model needs the `onnx` extra") from None


class _OnnxConverter(NamedTuple):
    convert: Callable[..., relax.Expr]

    def get_converter(self, opset: int) -> Callable[..., relax.Expr]:
        return lambda *arguments: self.convert(*arguments, opset)


def from_onnx(model: Any, *args: Any, **keywords: Any) -> ir.IRModule:
    """`tvm.relax.frontend.onnx.from_onnx`, with `DeformConv`, and with `RoiAlign` right at any `spatial_scale`."""
    require_onnx()
    from tvm.relax.frontend.onnx import onnx_frontend as frontend

    ours = {name: _OnnxConverter(convert) for name, convert in ops.ONNX.items()}
    with _importing:  # This importer takes no converters as an argument.
        stock = frontend._get_convert_map
        frontend._get_convert_map = lambda: stock() | ours
        try:
            return frontend.from_onnx(model, *args, **keywords)
        finally:
            frontend._get_convert_map = stock


def from_exported_program(program: Any, **keywords: Any) -> ir.IRModule:
    """TVM's `from_exported_program`, with torchvision's operators, and with PyTorch's own rules for resizing."""
    from tvm.relax.frontend import torch as frontend

    converters = ops.EXPORTED | (keywords.pop("custom_convert_map", None) or {})
    return frontend.from_exported_program(program, custom_convert_map=converters, **keywords)
