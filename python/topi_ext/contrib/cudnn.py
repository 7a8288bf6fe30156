"""Convolution by cuDNN, through NVIDIA's frontend, on raw pointers. It needs no PyTorch."""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import json
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tvm_ffi
from tvm import te
from tvm.target import Target

from ..runtime.gpu import current_device, current_gpu_matches, is_capturing
from ..runtime.workload import TensorSpec, freeze
from .python_stage import python_stage

HEURISTIC = "heuristic"  # As an engine: the first that cuDNN suggests.
_FUNCTION = "topi_ext.cudnn.convolve"
_NO_FRONTEND = "needs the `cudnn` extra"
_DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16", "int8": "INT8", "int32": "INT32"}
_log = logging.getLogger(__name__)
_lock = threading.RLock()  # A handle has one stream at a time.


class CudnnError(RuntimeError):
    pass


class Problem(NamedTuple):
    """One pass with two or three spatial axes. `shapes` are those of its inputs and output, in PyTorch's order."""

    direction: str
    shapes: tuple[tuple[int, ...], ...]
    channels_last: bool
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    dtype: str
    out_dtype: str
    tf32: bool
    deterministic: bool

    def __str__(self) -> str:
        return json.dumps(self._asdict())


def why_unavailable(target: Target) -> str | None:
    if importlib.util.find_spec("cudnn") is None:
        return _NO_FRONTEND
    if not current_gpu_matches(target):
        return "needs the target's GPU in this machine, to ask cuDNN for its engines"
    return _why_frontend_fails()


def why_not_installed() -> str | None:
    return _why_frontend_fails() if importlib.util.find_spec("cudnn") else _NO_FRONTEND


def version() -> str:
    return str(_frontend().backend_version_string())


@functools.cache
def _why_frontend_fails() -> str | None:
    """The extra brings the frontend only. It runs on the cuDNN that is there, such as PyTorch's for CUDA 12."""
    try:
        _frontend().backend_version()
    except Exception as error:  # The frontend raises several unrelated types.
        return f"needs cuDNN 9, which comes with PyTorch or as the package nvidia-cudnn-cu13 ({error})"
    return None


@functools.cache
def _frontend() -> Any:
    with contextlib.suppress(OSError):  # Beside a PyTorch for CUDA 12 it finds two runtimes, and must be told which.
        ctypes.CDLL("libcudart.so.12", os.RTLD_NOLOAD)
        os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", "libcudart.so.13")
    return importlib.import_module("cudnn")


@functools.cache
def _handle(device: int) -> Any:
    """Call it with `device` current."""
    if is_capturing(device):  # Making one allocates memory, which would ruin the capture.
        raise CudnnError("cuDNN cannot start while a CUDA graph is being captured: run the call once before that")
    return _frontend().create_handle()


def _strides(shape: Sequence[int], channels_last: bool) -> list[int]:
    order = [0, *range(2, len(shape)), 1] if channels_last else range(len(shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


class _Plans:
    """The engines that cuDNN suggests for a problem, best first. Each is built when it is first needed."""

    def __init__(self, problem: Problem, device: int) -> None:
        cudnn, self.problem, self.handle = _frontend(), problem, _handle(device)
        self._set_stream = cudnn.set_stream
        types = {name: getattr(cudnn.data_type, label) for name, label in _DATA_TYPES.items()}
        sums = types["int32" if problem.dtype == "int8" else "float32"]
        self.graph = graph = cudnn.pygraph(
            io_data_type=types[problem.dtype], intermediate_data_type=sums, compute_data_type=sums, handle=self.handle
        )
        *layouts, (out_shape, out_strides) = ((list(s), _strides(s, problem.channels_last)) for s in problem.shapes)
        first, second = (
            graph.tensor(dim=shape, stride=strides, data_type=types[problem.dtype]) for shape, strides in layouts
        )
        options = {name: list(getattr(problem, name)) for name in ("padding", "stride", "dilation")}
        if problem.direction == "forward":
            out = graph.conv_fprop(image=first, weight=second, **options)
        elif problem.direction == "backward_data":
            out = graph.conv_dgrad(loss=first, filter=second, **options)
        else:
            out = graph.conv_wgrad(loss=first, image=second, **options)
        if problem.dtype == "int8":
            # Written directly, the sums come out multiplied by the bits of a float 1.
            out = graph.identity(input=out.set_dim(out_shape).set_stride(out_strides))
        out.set_output(True).set_dim(out_shape).set_stride(out_strides).set_data_type(types[problem.out_dtype])
        self.tensors = (first, second, out)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        barred = ["DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"]
        barred += ["TENSOR_CORE"] * (problem.dtype == "float32" and not problem.tf32)
        barred += ["NONDETERMINISTIC"] * problem.deterministic
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
        self.indices: dict[str, int] = {}
        for index in range(graph.get_execution_plan_count()):
            self.indices.setdefault(graph.get_plan_name_at_index(index), index)
        self._workspaces: dict[int, int | None] = {}

    def _workspace(self, index: int) -> int | None:
        """None if the engine is barred, or declines the problem."""
        if index not in self._workspaces:
            try:
                self.graph.build_plan_at_index(index)
                self._workspaces[index] = self.graph.get_workspace_size_plan_at_index(index)
            except (_frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError):
                self._workspaces[index] = None
        return self._workspaces[index]

    def usable(self, names: Sequence[str]) -> Iterator[tuple[str, int]]:
        """Those of `names` that can run, each with its workspace."""
        for name in names:
            if name in self.indices and (size := self._workspace(self.indices[name])) is not None:
                yield name, size

    def choose(self, engine: str, limit: float) -> tuple[str, int]:
        for name, size in self.usable([engine, *self.indices]):
            if size <= limit:
                if engine not in (name, HEURISTIC):
                    _log.info("cuDNN cannot use engine %s for %s, so it takes %s", engine, self.problem, name)
                return name, size
        raise CudnnError(f"cuDNN has no engine for {self.problem}")

    def execute(self, index: int, pointers: Sequence[int], workspace: int, stream: int) -> None:
        """Queues a built engine."""
        try:
            with _lock:
                self._set_stream(self.handle, stream)
                self.graph.execute_plan_at_index(dict(zip(self.tensors, pointers)), workspace, index, self.handle)
        except Exception as error:
            raise CudnnError(f"cuDNN failed on {self.problem}: {error}") from error


@functools.cache
def _plans(problem: Problem, device: int) -> _Plans:
    try:
        return _Plans(problem, device)
    except Exception as error:  # The frontend raises several unrelated types.
        raise CudnnError(f"cuDNN failed on {problem}: {error}") from error


def engines(problem: Problem, most: int) -> list[tuple[str, int]]:
    """The names and workspaces of the first engines that can run. A name holds the engine's own knobs."""
    with _lock:
        plans = _plans(problem, current_device())
        return list(itertools.islice(plans.usable(list(plans.indices)), most))


def has_engine(problem: Problem, engine: str) -> bool:
    """Whether this cuDNN has an engine of that name, which can run the problem."""
    with _lock:
        return any(_plans(problem, current_device()).usable([engine]))


def workspace(problem: Problem, engine: str) -> int:
    """The bytes that `engine` needs, or that the heuristic's choice does if this cuDNN lacks it."""
    with _lock:
        return _plans(problem, current_device()).choose(engine, math.inf)[1]


def run_engine(problem: Problem, engine: str, pointers: Sequence[int], workspace: int) -> None:
    """Queues one of `engines` on the default stream."""
    plans = _plans(problem, current_device())
    plans.execute(plans.indices[engine], pointers, workspace, 0)


def convolve(problem: Problem, engine: str, inputs: Sequence[te.Tensor], out: TensorSpec) -> te.Tensor:
    """A stage that runs the engine."""
    return python_stage(_FUNCTION, json.dumps([problem, engine]), inputs, out, workspace(problem, engine))


def load(problem: Problem, engine: str) -> tuple[Callable[..., None], tuple[TensorSpec, ...]]:
    """A function over the inputs, the output and the scratch, which runs the engine with nothing to build."""
    size = workspace(problem, engine)
    described = json.dumps([problem, engine])

    def run(first: Any, second: Any, out: Any, scratch: Any = None) -> None:
        device = out.device  # Callers share the function among GPUs of one model.
        plans, index = _prepared(described, device.index, size)
        pointers = first.data_ptr(), second.data_ptr(), out.data_ptr()
        plans.execute(index, pointers, scratch.data_ptr() if size else 0, tvm_ffi.get_raw_stream(device))

    return tvm_ffi.convert_func(run), (TensorSpec("workspace", (size,), "uint8"),) if size else ()


@functools.cache
def _prepared(described: str, device: int, workspace_bytes: int) -> tuple[_Plans, int]:
    fields, engine = freeze(json.loads(described))
    with _lock:
        plans = _plans(Problem(*fields), device)
        return plans, plans.indices[plans.choose(engine, workspace_bytes)[0]]


@tvm_ffi.register_global_func(_FUNCTION)
def _run(described: str, *tensors: tvm_ffi.Tensor) -> None:
    *operands, scratch = tensors
    plans, index = _prepared(str(described), scratch.device.index, scratch.shape[0])
    pointers = [operand.data_ptr() for operand in operands]
    plans.execute(index, pointers, scratch.data_ptr(), tvm_ffi.get_raw_stream(scratch.device))
