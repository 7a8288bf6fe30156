"""Works out in NumPy what follows from constant weights: their layout, and a batch norm's scale and shift.

TVM's `FoldConstant` compiles a function for each op, which takes a minute for a ResNet-50. On the CPU it does not run.
"""

from collections.abc import Callable

import numpy as np
from tvm import ir, relax

from ...runtime.workload import FLOAT_DTYPES, accumulator
from ..layer import plain
from .graph import Graph, dtype_of, op_name, static_shape

_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negative": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_MOVES = ("astype", "reshape", "expand_dims", "permute_dims")


def fold_constants(graph: Graph) -> None:
    for var, call in graph.calls():
        name = op_name(call)
        if name not in (*_ARITHMETIC, *_MOVES) or not graph.is_local(var) or static_shape(var) is None:
            continue
        operands = [graph.value(one) for one in (call.args[:1] if name in _MOVES else call.args)]
        are_floats = all(isinstance(one, ir.GenericConst) and dtype_of(one) in FLOAT_DTYPES for one in operands)
        if are_floats and dtype_of(var) in FLOAT_DTYPES and var.ty.vdevice is None:
            arrays = [one.value.numpy().astype(accumulator(dtype_of(one))) for one in operands]
            with np.errstate(all="ignore"):
                result = _result(call, arrays).reshape(static_shape(var) or ()).astype(dtype_of(var), order="C")
            graph.replace({var: relax.const(result, dtype_of(var))})


def _result(call: relax.Call, arrays: list[np.ndarray]) -> np.ndarray:
    if op_name(call) == "permute_dims":
        return arrays[0].transpose(plain(call.attrs.axes))
    return np.asarray(_ARITHMETIC[op_name(call)](*arrays)) if op_name(call) in _ARITHMETIC else arrays[0]
