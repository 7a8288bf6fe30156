"""Reflect, replicate and circular padding on `te.Tensor`s."""

from collections.abc import Sequence

from tvm import te

from .. import arguments
from ..function import Described, TensorFunction
from ..operator import BACKWARD, FORWARD
from .workload import PadWorkload, sides_of


def _pad(data: te.Tensor, pad: Sequence[int], mode: str = "reflect", layout: str | None = None) -> Described:
    """`data` with a border of its own pixels. `pad` is PyTorch's: before and after, from the last spatial axis back."""
    return _describe(FORWARD, "data", data, pad, mode, layout)


def _pad_backward(grad: te.Tensor, pad: Sequence[int], mode: str = "reflect", layout: str | None = None) -> Described:
    """The gradient of a padding's input."""
    return _describe(BACKWARD, "grad", grad, pad, mode, layout)


def _describe(
    direction: str, name: str, tensor: te.Tensor, pad: Sequence[int], mode: str, layout: str | None
) -> Described:
    spec = arguments.float_tensor(name, tensor, (3, 4, 5))
    layout = arguments.data_layout(layout, len(spec.shape) - 2)
    batch, channels, *size = arguments.image_shape(name, arguments.channels_first(layout, spec.shape))
    if direction == BACKWARD:
        size = [length - sum(sides) for length, sides in zip(size, sides_of(pad, len(size)))]
        if min(size) < 1:
            raise ValueError(f"pad {tuple(pad)} is too much to have given grad's shape, {spec.shape}")
    shape = batch, channels, *size
    return Described(
        PadWorkload.create(shape, pad, mode, dtype=spec.dtype, direction=direction, layout=layout), [tensor]
    )


pad = TensorFunction("pad", _pad)
pad_backward = TensorFunction("pad_backward", _pad_backward)
