"""The definitions: padding as a copy, and its gradient as a sum over each pixel's copies."""

from typing import TYPE_CHECKING

from tvm import te

from ...kernels import builder as k
from ...kernels.builder import Expr
from ...runtime.workload import accumulator
from ..arguments import lay_out, take_apart
from ..stages import converted, stage_name

if TYPE_CHECKING:
    from .workload import PadWorkload


def forward(w: "PadWorkload", data: te.Tensor) -> te.Tensor:
    def element(*index: Expr) -> Expr:
        image, channel, positions = take_apart(w.layout, index)
        return data(*lay_out(w.layout, image, channel, [axis.source(at) for axis, at in zip(w.axes, positions)]))

    return te.compute(w.outputs[0].shape, element, w.op)


def backward(w: "PadWorkload", grad: te.Tensor) -> te.Tensor:
    def total(*index: Expr) -> Expr:
        image, channel, pixels = take_apart(w.layout, index)
        copies = [axis.copies(pixel) for axis, pixel in zip(w.axes, pixels)]
        # A cropped pixel has no copy, and TVM would leave a sum with no terms unset.
        numbers = [te.reduce_axis((0, k.cast(k.maximum(one.total, 1), "int32")), "copy") for one in copies]
        positions = [one.position(number.var) for one, number in zip(copies, numbers)]
        term = grad(*lay_out(w.layout, image, channel, positions)).astype(wide := accumulator(w.dtype))
        return te.sum(k.select(k.all_of(*(one.total > 0 for one in copies)), term, k.cast(0, wide)), numbers)

    return converted(te.compute(w.outputs[0].shape, total, stage_name(w, "sums")), w.dtype, w.op)
