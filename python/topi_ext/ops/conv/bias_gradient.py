"""The bias gradient, for a weight gradient's kernel that has no room for it."""

from collections.abc import Sequence

from tvm import te

from ...kernels.channel_sums import channel_sums
from .geometry import gather_of
from .workload import ConvWorkload


def bias_gradient(w: ConvWorkload, inputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """Empty unless the workload asks for it."""
    if not w.bias_gradient:
        return []
    (grad, data), gather = inputs, gather_of(w)
    summed = (grad, gather.result) if w.bias_gradient == "grad" else (data, gather.source)
    return [channel_sums(*summed, w.outputs[1])]
