"""ONNX's `Clip`, which TVM imports as a kernel that has no gradient."""

import math
from typing import Any

from tvm import ir, relax

from ...runtime.workload import FLOAT_DTYPES
from ..views import is_nan

_UNBOUNDED = {"min": -math.inf, "max": math.inf}


def _onnx(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
    """A bound that is NaN is none, as in ONNX Runtime."""
    x, numbers = bb.normalize(inputs[0]), _UNBOUNDED | attrs
    dtype, tensors = str(x.ty.dtype), []
    for name, bound, apply in zip(_UNBOUNDED, (inputs[1], inputs[2]), (relax.op.maximum, relax.op.minimum)):
        if bound is None:
            continue
        if dtype not in FLOAT_DTYPES:
            tensors.append((apply, bound))
        elif isinstance(bound, ir.GenericConst) and (name == "min" or not tensors):
            numbers[name] = float(bound.value.numpy().item())
        else:
            bound = bb.normalize(bound)
            tensors.append((apply, relax.op.where(is_nan(bb, bound), relax.const(_UNBOUNDED[name], dtype), bound)))
    if dtype in FLOAT_DTYPES:
        x = relax.op.clip(
            x, *(none if math.isnan(numbers[name]) else numbers[name] for name, none in _UNBOUNDED.items())
        )
    for apply, bound in tensors:
        x = apply(x, bound)
    return x


ONNX = {"Clip": _onnx}
