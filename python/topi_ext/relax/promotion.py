"""PyTorch's type promotion, around the converters of an exported program.

TVM's compute in the dtype of the tensor that they get, so `pixels / 255` would round and `labels * 0.5` be zero.
"""

import re
from collections.abc import Callable
from typing import Any

from tvm import relax

from ..runtime.workload import NARROW_DTYPES
from .translation import dtype_of, operator_name
from .views import as_dtype

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_IN_RESULTS_DTYPE = ("any", "cat", "cumprod", "cumsum", "prod")  # As the pointwise operators are.
_OF_FLAGS_AS_NUMBERS = ("add", "mul", "max", "min", "maximum", "minimum")  # TVM has none of them for bool.
_NOT_IN_16_BITS = re.compile(r"a(sin|cos|tan)h?|atan2|sinh|cosh|fmod|pow|isnan|isinf")  # Some target lacks each.
_WITH_WIDE_NUMBERS = ("add", "sub", "mul", "div")  # A Python number may not fit 16 bits.


def promoted(convert: Callable[[Any], relax.Expr], node: Any, importer: Any) -> relax.Expr:
    """Calls `convert` while the node's tensors are bound to casts of themselves."""
    if (dtype := _working_dtype(node)) is None:
        return convert(node)
    bb, condition = importer.block_builder, node.args[0] if operator_name(node) == "where" else None
    own = {one: importer.env[one] for one in node.all_input_nodes if _is_tensor(one) and one is not condition}
    importer.env.update({one: as_dtype(bb, bb.normalize(tensor), dtype) for one, tensor in own.items()})
    result = convert(node)
    importer.env.update(own)
    return as_dtype(bb, bb.normalize(result), dtype_of(node))


def _is_tensor(argument: Any) -> bool:
    return hasattr(getattr(argument, "meta", {}).get("val"), "dtype")


def _working_dtype(node: Any) -> str | None:
    """None for a node that takes its tensors as they are."""
    import torch

    if not _is_tensor(node):
        return None
    name, dtype = operator_name(node), dtype_of(node)
    if name in _COMPARISONS:
        values = (one.meta["val"] if isinstance(one, torch.fx.Node) else one for one in node.args[:2])
        common = torch.result_type(*(0 if isinstance(one, torch.SymInt) else one for one in values))
        return str(common).removeprefix("torch.")
    if name in _OF_FLAGS_AS_NUMBERS and dtype == "bool":
        return "int32"
    if name in _WITH_WIDE_NUMBERS and dtype in NARROW_DTYPES and not all(map(_is_tensor, node.args)):
        return "float32"
    if _NOT_IN_16_BITS.fullmatch(name) and (dtype_of(node.args[0]) if dtype == "bool" else dtype) in NARROW_DTYPES:
        return "float32"
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return dtype if name in _IN_RESULTS_DTYPE or (is_pointwise and dtype != "bool") else None
