"""Reads a model from a file."""

import contextlib
import functools
import importlib.util
import json
import logging
import os
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tvm import ir, relax

from ..runtime.workload import Workload
from .extract import count_workloads
from .importers import from_exported_program, from_onnx, require_onnx
from .input_shapes import Declared, Shapes, spelled, static_shapes, symbolic_inputs
from .layer import plain
from .ops.noise import AS_ZEROS


def is_model_file(path: Path) -> bool:
    """An ONNX or a `.pt2` file, or a JSON object as `tvm.ir.save_json` writes. A workload file is a JSON list."""
    if path.suffix.lower() in _LOADERS:
        return True
    if path.is_fifo():  # Looking into a pipe would use it up.
        return False
    with path.open("rb") as file:
        return b'"root_index"' in file.read(256)


def load_module(path: str | os.PathLike, shapes: Shapes | None = None) -> ir.IRModule:
    """The Relax module of an `.onnx` file, a `.pt2` file, or one that holds `tvm.ir.save_json(mod)`.

    `shapes` gives inputs a static shape, by name. PyTorch unpickles a `.pt2` file, so load only one that you trust.
    """
    return _loaded(Path(path), shapes, _LOADERS)


def _loaded(path: Path, shapes: Shapes | None, loaders: Mapping[str, Callable[..., ir.IRModule]]) -> ir.IRModule:
    try:
        return loaders.get(path.suffix.lower(), _load_json)(path, shapes or {})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def workloads_in_file(
    path: str | os.PathLike, backward: bool = True, shapes: Shapes | None = None
) -> dict[Workload, int]:
    """Each distinct workload of a model with its number of calls. `backward` adds the gradients if it has none."""
    return count_workloads(load_with_layers(path, shapes), backward)


def load_with_layers(path: str | os.PathLike, shapes: Shapes | None) -> ir.IRModule:
    """A module to take the layers from, and not to run. It says if some or all of them can have no workload."""
    mod = _loaded(Path(path), shapes, _LOADERS | {".pt2": functools.partial(_load_exported, converters=AS_ZEROS)})
    declared = _inputs_of(mod)
    advice = "; ".join(
        f"input {name!r} is {spelled(declared[name])}, so give it a static shape"
        for name in symbolic_inputs(declared, first_axis=1)
    )
    if not count_workloads(mod):
        lack = "has none of topi_ext's operators with a shape that is static but for the batch"
        raise ValueError(f"{path}: {lack}" + f"; {advice}" * bool(advice))
    if advice:
        warnings.warn(f"{path}: layers of a symbolic size are left out; {advice}", stacklevel=3)
    return mod


@contextlib.contextmanager
def _failing_as(fault: str) -> Iterator[None]:
    """Readers and importers raise many unrelated types."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(f"{fault}: {textwrap.shorten(cause, 300, placeholder=' ...')}") from None


def _inputs_of(mod: ir.IRModule) -> Declared:
    params = mod["main"].params if "main" in mod and isinstance(mod["main"], relax.Function) else ()
    shapes = {one.name: getattr(one.ty.shape, "values", None) for one in params if isinstance(one.ty, relax.TensorType)}
    return {name: _named(plain(shape)) for name, shape in shapes.items() if shape is not None}


def _named(shape: Any) -> list[int | str]:
    return [length if isinstance(length, int) else str(length) for length in shape]


def _load_json(path: Path, shapes: Shapes) -> ir.IRModule:
    with _failing_as("is neither an .onnx or .pt2 file nor a module from tvm.ir.save_json"):
        text = path.read_text(encoding="utf-8-sig")
        if not isinstance(graph := json.loads(text), dict) or not {"root_index", "nodes"} <= graph.keys():
            raise ValueError("it has no root_index and nodes")
        mod = ir.load_json(text)
    if not isinstance(mod, ir.IRModule):
        raise ValueError(f"must hold an IRModule, got {type(mod).__name__}")
    if not shapes:
        return mod
    static = static_shapes(declared := _inputs_of(mod), shapes)
    pairs = (pair for name, shape in declared.items() for pair in zip(shape, static[name]))
    with _failing_as("cannot take these shapes"):
        lengths = {symbol: length for symbol, length in pairs if isinstance(symbol, str) and symbol.isidentifier()}
        return relax.transform.BindSymbolicVars(lengths, "main")(mod)


def _load_onnx(path: Path, shapes: Shapes) -> ir.IRModule:
    onnx, fault = require_onnx(), "cannot be imported as an ONNX model"
    with _failing_as(fault):
        model = onnx.load(path, format="protobuf")
    weights = {one.name for one in model.graph.initializer}
    declared = {
        one.name: [
            axis.dim_value if axis.dim_value > 0 else axis.dim_param or f"{one.name}[{place}]"
            for place, axis in enumerate(one.type.tensor_type.shape.dim)
        ]
        for one in model.graph.input
        if one.name not in weights
    }
    static = static_shapes(declared, shapes) if shapes else {}
    with _failing_as(fault):
        return from_onnx(model, {name: list(shape) for name, shape in static.items()})


def _load_exported(path: Path, shapes: Shapes, converters: Any = None) -> ir.IRModule:
    try:
        torch = importlib.import_module("torch")
    except ModuleNotFoundError:
        raise RuntimeError("reading a .pt2 file needs the `torch` extra") from None
    for library in filter(importlib.util.find_spec, ("topi_ext.torch", "torchvision")):
        importlib.import_module(library)  # Defines operators that the file may name.
    fault = "cannot be read by torch.export.load"
    with path.open("rb") as file, _failing_as(fault), _logged_error_raised("torch.export"):
        program = torch.export.load(file)
    if shapes:
        program = _exported_again(torch, program, shapes)
    with _failing_as("cannot be imported as an exported program"):
        return from_exported_program(program, custom_convert_map=converters)


@contextlib.contextmanager
def _logged_error_raised(logger: str) -> Iterator[None]:
    """PyTorch logs why it cannot read a file, with a traceback, and then raises an error that names no cause."""
    causes: list[BaseException] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.exc_info and (logged := record.exc_info[1]):
            causes.append(logged.__cause__ or logged)
        return not record.exc_info

    logging.getLogger(logger).addFilter(keep)
    try:
        yield
    except Exception as error:
        raise (causes[0] if causes else error) from None
    finally:
        logging.getLogger(logger).removeFilter(keep)


def _exported_again(torch: Any, program: Any, shapes: Shapes) -> Any:
    """With static shapes from the start, the importer takes every form of our operators."""
    nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    tensors = {node.name: node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)}
    static = static_shapes({name: _named(tensor.shape) for name, tensor in tensors.items()}, shapes)
    leaves = [
        torch.zeros(static[name], dtype=tensors[name].dtype, device=tensors[name].device) if name in tensors else name
        for name in program.graph_signature.user_inputs  # One that is no tensor is there as its value.
    ]
    with _failing_as("cannot take these shapes"):
        return torch.export.export(program.module(), *program.call_spec.in_spec.unflatten(leaves))


_LOADERS: dict[str, Callable[..., ir.IRModule]] = {".onnx": _load_onnx, ".pt2": _load_exported}
