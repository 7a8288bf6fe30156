"""What the modules of `ops` build their mappings from."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import relax

from ..ops.arguments import SPATIAL_LETTERS, float_dtype
from ..ops.operator import FORWARD, Operator
from ..runtime.workload import accumulator
from . import gradients
from .layer import same_length, shape_of
from .views import View, as_dtype, letters


class Translation(NamedTuple):
    """`function` over views of the stock call's leading arguments gives a view of its result."""

    function: Callable[..., relax.Call]
    inputs: dict[str, View]
    output: View
    keywords: dict[str, Any]
    only_differentiates: bool = False  # TVM still lowers the call itself, which it can fuse with its neighbours.

    def stand_in(self) -> relax.Call:
        """Our call, on free variables."""
        return self.function(**{name: view.stand_in(name) for name, view in self.inputs.items()}, **self.keywords)

    def _call(self, bb: relax.BlockBuilder, stock: relax.Call) -> relax.Call:
        viewed = {name: view.to_ours(bb, arg) for (name, view), arg in zip(self.inputs.items(), stock.args)}
        return self.function(**viewed, **self.keywords)

    def emit(self, bb: relax.BlockBuilder, stock: relax.Call) -> relax.Expr:
        result = bb.emit(self._call(bb, stock))
        has_index = isinstance(result.ty, relax.TupleType)
        return self.output.to_theirs(bb, relax.TupleGetItem(result, 0) if has_index else result)

    def partials(self, bb: relax.BlockBuilder, stock: relax.Call, grad: relax.Expr) -> gradients.Partials:
        found = gradients.partials(bb, self._call(bb, stock), None, self.output.to_ours(bb, grad))
        viewed = [None if one is None else view.to_theirs(bb, one) for view, one in zip(self.inputs.values(), found)]
        return [*viewed, *[None] * (len(stock.args) - len(viewed))]


def image_layout(theirs: str, rank: int) -> str:
    spatial = SPATIAL_LETTERS[rank]
    return f"N{spatial}C" if theirs.endswith("C") else f"NC{spatial}"


def spatial_rank(layout: str) -> int:
    return sum(map(str.isupper, letters(layout))) - 2


def size_and_taps(data: relax.Expr, kernel: relax.Expr) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Of an imported filter, whose tensors are channels-first."""
    float_dtype("input", str(data.ty.dtype))
    return shape_of("input", data.ty)[2:], shape_of("weight", kernel.ty)[2:]


def with_bias(bb: relax.BlockBuilder, image: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    """Added in at least float32, since Relax sums the gradient of the bias in the dtype of the addition."""
    image = bb.emit(image)
    if bias is None:
        return image
    dtype, bias = str(image.ty.dtype), bb.emit(relax.op.reshape(bias, [-1, *[1] * (image.ty.ndim - 2)]))
    return as_dtype(bb, bb.emit(relax.op.add(*(as_dtype(bb, one, accumulator(dtype)) for one in (image, bias)))), dtype)


def without_axis(bb: relax.BlockBuilder, tensor: relax.Expr, axis: int) -> relax.Expr:
    """Of length 1. Relax has no gradient for `squeeze`, nor for a `reshape` to a symbolic shape."""
    return bb.emit(relax.op.sum(tensor, axis))


def with_length(bb: relax.BlockBuilder, tensor: relax.Expr, length: Any) -> relax.Expr:
    """A model may give two names to one length of a first axis. They are then compared when it runs."""
    own, *rest = shape_of("tensor", tensor.ty)
    if same_length(own, length) or (isinstance(own, int) and isinstance(length, int)):
        return tensor
    return bb.match_cast(tensor, relax.TensorType([length, *rest], tensor.ty.dtype))


def exported_arguments(node: Any, importer: Any) -> dict[str, Any]:
    """An exported node's arguments under the names of its schema, with the defaults that it leaves out."""
    from torch.fx.node import map_arg
    from torch.fx.operator_schemas import normalize_function

    named: Any = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    return dict(map_arg(named.kwargs, importer.env.__getitem__))


def operator_name(node: Any) -> str:
    """That of an exported node, without its overload."""
    return str(node.target.__name__).partition(".")[0]


def dtype_of(node: Any) -> str:
    """That of an exported node's result."""
    return str(node.meta["val"].dtype).removeprefix("torch.")


def direct_arguments(operator: Operator, node: Any, importer: Any, pass_name: str = FORWARD) -> dict[str, Any]:
    """The same for a function of `topi_ext.torch`, whose node holds its tensors, any `output_size` and its `Call`."""
    tensors, shapes, text = importer.retrieve_args(node)
    fields, tensors = json.loads(text), list(tensors)
    for name in operator.passes[pass_name].reads:
        found = [tensors.pop(0) for operand, *_ in fields["slots"] if operand == name]
        fields[operator.operands[name].keyword or "input"] = found if found[1:] else next(iter(found), None)
    return fields | {"bias": next(iter(tensors), None), "output_size": fields.get("output_size", list(shapes[1:]))}
