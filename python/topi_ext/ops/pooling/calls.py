"""Max and average pooling on `te.Tensor`s, with PyTorch's names for the options."""

from collections.abc import Sequence
from typing import Any

from tvm import te

from .. import arguments
from ..function import Described, TensorFunction
from ..operator import BACKWARD
from .workload import AVERAGE, INDEX_DTYPES, MAX, PoolWorkload

Ints = int | Sequence[int]


def _max_pool(
    data: te.Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Any = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    *,
    with_index: str | None = None,
) -> Described:
    """The largest value of each window. `with_index` adds a second result, which names the winners for the gradient.

    It is "place" for a uint8 place in the window, or "pixel" for PyTorch's int64 number of the pixel in its image.
    """
    with arguments.renamed(index="with_index"):
        options = kernel_size, stride, padding, dilation, ceil_mode
        return Described(_workload(MAX, "data", data, None, layout, *options, index=with_index), [data])


def _max_pool_backward(
    grad: te.Tensor,
    index: te.Tensor,
    input_size: Ints,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Any = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
) -> Described:
    """The gradient of a max pooling's input, whose spatial size is `input_size`. `index` is the forward pass's."""
    kinds = {dtype: kind for kind, dtype in INDEX_DTYPES.items()}
    if not isinstance(index, te.Tensor) or str(index.dtype) not in kinds:
        raise TypeError(f"index must be a te.Tensor of {' or '.join(kinds)}, got {getattr(index, 'dtype', index)}")
    options = kernel_size, stride, padding, dilation, ceil_mode
    workload = _workload(MAX, "grad", grad, input_size, layout, *options, index=kinds[str(index.dtype)])
    arguments.match_inputs(workload, [grad, index])
    return Described(workload, [grad, index])


def _avg_pool(
    data: te.Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Any = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    *,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Described:
    """The mean of each window."""
    options = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override
    return Described(_workload(AVERAGE, "data", data, None, layout, *options), [data])


def _avg_pool_backward(
    grad: te.Tensor,
    input_size: Ints,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Any = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    *,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Described:
    """The gradient of an average pooling's input, whose spatial size is `input_size`."""
    options = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override
    workload = _workload(AVERAGE, "grad", grad, input_size, layout, *options)
    arguments.match_inputs(workload, [grad])
    return Described(workload, [grad])


def _workload(
    mode: str, name: str, tensor: te.Tensor, size: Any, layout: str | None, *options: Any, **keywords: Any
) -> PoolWorkload:
    spec = arguments.float_tensor(name, tensor, (3, 4, 5))
    layout = arguments.data_layout(layout, len(spec.shape) - 2)
    shape = arguments.image_shape(name, arguments.channels_first(layout, spec.shape))
    if name == "grad":
        shape = *shape[:2], *arguments.per_axis("input_size", size, len(shape) - 2)
        keywords["direction"] = BACKWARD
    return PoolWorkload.create(mode, shape, *options, dtype=spec.dtype, layout=layout, **keywords)


FORWARDS = [TensorFunction("max_pool", _max_pool), TensorFunction("avg_pool", _avg_pool)]
BACKWARDS = [
    TensorFunction("max_pool_backward", _max_pool_backward),
    TensorFunction("avg_pool_backward", _avg_pool_backward),
]
