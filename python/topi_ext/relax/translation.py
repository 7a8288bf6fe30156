"""What the modules of `ops` build their mappings from."""

from typing import Any, NamedTuple

from tvm import relax

from ..ops.arguments import SPATIAL_LETTERS
from . import gradients
from .layer import RelaxOp
from .views import View, letters


class Translation(NamedTuple):
    """`function` over views of the stock call's leading arguments gives a view of its result."""

    function: RelaxOp
    inputs: dict[str, View]
    output: View
    keywords: dict[str, Any]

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


def with_bias(bb: relax.BlockBuilder, image: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    image = bb.emit(image)
    if bias is None:
        return image
    return bb.emit(relax.op.add(image, relax.op.reshape(bias, [-1, *[1] * (image.ty.ndim - 2)])))
