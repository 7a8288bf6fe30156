"""Matrix products by cuBLASLt, on raw pointers. It needs no PyTorch."""

import ctypes
import functools
import json
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any, NamedTuple

import tvm_ffi
from cuda import pathfinder
from cuda.bindings import runtime
from tvm import te
from tvm.target import Target

from ..runtime.c_call import STREAM, CCall, CFunction, TensorAt
from ..runtime.gpu import checked, current_device, current_gpu_matches, is_capturing
from ..runtime.workload import TensorSpec, freeze
from .python_stage import python_stage

MOST_ALGORITHMS = 3
_FUNCTION = "topi_ext.cublas.multiply"
_MOST_WORKSPACE = 32 << 20  # As NVIDIA recommends for Hopper.
_ALIGNMENT = 64  # Of every tensor that a kernel gets.
_ONE, _ZERO = c_float(1), c_float(0)
_suggested: list[Any] = []  # Native code keeps the addresses of these, and of all that `_create` makes.

# The numbers of cublasLt.h, which are the same in CUDA 12 and 13.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_FLOAT32, _COMPUTE_TF32 = 68, 77
_TRANSPOSES_A, _TRANSPOSES_B = 3, 4
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_WORKSPACE_BYTES, _REDUCTION_SCHEMES, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE = 2  # The other schemes add a split sum's parts in the output's type.


class CublasError(RuntimeError):
    pass


class Matrix(NamedTuple):
    """A factor, in row-major order."""

    place: int  # Among the inputs.
    rows: int
    columns: int
    transposed: bool = False  # The product takes its transpose.
    batched: bool = False  # Each product of the batch has its own.


class Product(NamedTuple):
    """`batch` products of `left` and `right`, whose row-major results follow one another."""

    left: Matrix
    right: Matrix
    batch: int
    dtype: str
    tf32: bool

    @property
    def result(self) -> Matrix:
        rows = self.left.columns if self.left.transposed else self.left.rows
        return Matrix(2, rows, self.right.rows if self.right.transposed else self.right.columns, batched=True)


class _Suggestion(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", ctypes.c_size_t),
        ("status", c_int32),
        ("waves", c_float),
        ("reserved", c_int32 * 4),
    )


def why_unavailable(target: Target) -> str | None:
    if not current_gpu_matches(target):
        return "needs the target's GPU in this machine, to ask cuBLAS for its algorithms"
    return None if _library() else "needs cuBLAS, which comes with PyTorch or as the package nvidia-cublas"


@functools.cache
def _library() -> Any:
    """The one that is loaded already, such as PyTorch's, if there is one."""
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (OSError, RuntimeError):  # It is missing, or cannot be loaded.
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise CublasError(f"cublasLt{name} failed with status {status}")


def _create(kind: str, *arguments: Any, attributes: dict[int, Any] | None = None) -> c_void_p:
    _call(f"{kind}Create", ctypes.byref(made := c_void_p()), *arguments)
    for attribute, value in (attributes or {}).items():
        _call(f"{kind}SetAttribute", made, attribute, ctypes.byref(value), ctypes.c_size_t(ctypes.sizeof(value)))
    return made


@functools.cache
def _handle(device: int) -> c_void_p:
    if is_capturing(device):
        raise CublasError("cuBLAS cannot start while a CUDA graph is being captured: run the call once before that")
    return _create("")


@functools.cache
def _preference() -> c_void_p:
    limits = {_WORKSPACE_BYTES: c_uint64(_MOST_WORKSPACE), _REDUCTION_SCHEMES: c_int32(_REDUCE_IN_COMPUTE_TYPE)}
    return _create("MatmulPreference", attributes=limits | dict.fromkeys(_ALIGNMENTS, c_int32(_ALIGNMENT)))


def _descriptions(product: Product) -> list[c_void_p]:
    """Of the operation, its two factors and its result.

    cuBLAS is column-major, so it sees every matrix transposed, and takes the right factor first.
    """

    def layout(matrix: Matrix) -> c_void_p:
        stride = matrix.rows * matrix.columns * matrix.batched
        batches = {_BATCH_COUNT: c_int32(product.batch), _BATCH_STRIDE: c_int64(stride)} if product.batch > 1 else {}
        sizes = c_uint64(matrix.columns), c_uint64(matrix.rows), c_int64(matrix.columns)
        return _create("MatrixLayout", _DATA_TYPES[product.dtype], *sizes, attributes=batches)

    transposes = {_TRANSPOSES_A: c_int32(product.right.transposed), _TRANSPOSES_B: c_int32(product.left.transposed)}
    compute = _COMPUTE_TF32 if product.tf32 and product.dtype == "float32" else _COMPUTE_FLOAT32
    operation = _create("MatmulDesc", compute, _DATA_TYPES["float32"], attributes=transposes)
    return [operation, *map(layout, (product.right, product.left, product.result))]


class _Plans:
    """The algorithms that cuBLAS suggests for a product, best first. Make it with `device` current."""

    def __init__(self, product: Product, device: int) -> None:
        checked(runtime.cudaSetDevice(device))  # A new thread has no context yet.
        self._product, self._handle, self._described = product, _handle(device), _descriptions(product)
        found, count = (_Suggestion * MOST_ALGORITHMS)(), c_int32()
        problem = *self._described, self._described[-1], _preference()
        _call("MatmulAlgoGetHeuristic", self._handle, *problem, len(found), found, ctypes.byref(count))
        _suggested.append(found)
        self.suggestions = [one for one in found[: count.value] if not one.status]

    def call(self, rank: int, workspace_bytes: int) -> CCall:
        """Over the inputs, the output and any workspace. If the algorithm does not fit that, another one runs."""
        fitting = [
            one for one in (*self.suggestions[rank : rank + 1], *self.suggestions) if one.workspace <= workspace_bytes
        ]
        if not fitting:
            raise CublasError(f"cuBLAS has no algorithm for {self._product}")
        (operation, right, left, result), product = (one.value or 0 for one in self._described), self._product
        factors = TensorAt(product.right.place), right, TensorAt(product.left.place), left
        output = TensorAt(product.result.place), result
        scratch = TensorAt(product.result.place + 1) if workspace_bytes else 0, workspace_bytes
        one, zero, algorithm = map(ctypes.addressof, (_ONE, _ZERO, fitting[0]))
        arguments = (
            self._handle.value or 0,
            operation,
            one,
            *factors,
            zero,
            *output,
            *output,
            algorithm,
            *scratch,
            STREAM,
        )
        return CCall("cublasLtMatmul", ctypes.cast(_library().cublasLtMatmul, c_void_p).value or 0, arguments)


_plans = functools.cache(_Plans)


def workspaces(product: Product) -> list[int]:
    """The bytes that each of its algorithms needs, in the order of their ranks."""
    return [one.workspace for one in _plans(product, current_device()).suggestions]


@functools.cache
def _function(product: Product, rank: int, workspace_bytes: int) -> CFunction:
    return CFunction(lambda device: _plans(product, device).call(rank, workspace_bytes))


def load(product: Product, rank: int) -> tuple[CFunction, tuple[TensorSpec, ...]]:
    """A function over the inputs, the output and the scratch, which runs the algorithm with nothing to build."""
    size = workspaces(product)[rank]
    return _function(product, rank, size), (TensorSpec("workspace", (size,), "uint8"),) if size else ()


def multiply(product: Product, rank: int, inputs: Sequence[te.Tensor], out: TensorSpec) -> te.Tensor:
    """A stage that runs the algorithm."""
    size = workspaces(product)[rank]
    return python_stage(_FUNCTION, json.dumps([product, rank, size]), inputs, out, size)


@functools.cache
def _described_function(described: str) -> CFunction:
    (left, right, *fields), rank, size = freeze(json.loads(described))
    return _function(Product(Matrix(*left), Matrix(*right), *fields), rank, size)


@tvm_ffi.register_global_func(_FUNCTION)
def _run(described: str, *tensors: tvm_ffi.Tensor) -> None:
    _described_function(str(described)).run(*tensors)
