"""Reads a model from a file, as data."""

import json
import os
from pathlib import Path

from tvm import ir

from ..runtime.workload import Workload
from .extract import count_workloads
from .importers import from_onnx, require_onnx


def is_model_file(path: Path) -> bool:
    """An ONNX file, or a JSON object as `tvm.ir.save_json` writes. A workload file is a JSON list."""
    if path.suffix.lower() == ".onnx":
        return True
    if path.is_fifo():  # Looking into a pipe would use it up.
        return False
    with path.open("rb") as file:
        return b'"root_index"' in file.read(256)


def load_module(path: str | os.PathLike) -> ir.IRModule:
    """The Relax module of an `.onnx` file, or of one that holds `tvm.ir.save_json(mod)`."""
    path = Path(path)
    return _load_onnx(path) if path.suffix.lower() == ".onnx" else _load_json(path)


def workloads_in_file(path: str | os.PathLike, backward: bool = True) -> dict[Workload, int]:
    """Each distinct workload of a model with its number of calls. `backward` adds the gradients if it has none."""
    counts = count_workloads(load_module(path), backward)
    if not counts:
        raise ValueError(f"{path}: has none of topi_ext's operators with a shape that is static but for the batch")
    return counts


def _load_json(path: Path) -> ir.IRModule:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not isinstance(graph := json.loads(text), dict) or not {"root_index", "nodes"} <= graph.keys():
            raise ValueError("it has no root_index and nodes")
        mod = ir.load_json(text)
    except OSError:
        raise
    except Exception as error:  # TVM's reader raises several unrelated types.
        raise ValueError(
            f"{path}: is neither an .onnx file nor a module from tvm.ir.save_json: {_line(error)}"
        ) from None
    if not isinstance(mod, ir.IRModule):
        raise ValueError(f"{path}: must hold an IRModule, got {type(mod).__name__}")
    return mod


def _load_onnx(path: Path) -> ir.IRModule:
    onnx = require_onnx()
    try:
        return from_onnx(onnx.load(path, format="protobuf"))
    except OSError:
        raise
    except Exception as error:  # So do protobuf and TVM's importer.
        raise ValueError(f"{path}: cannot be imported as an ONNX model: {_line(error)}") from None


def _line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
