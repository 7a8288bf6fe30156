"""Convolution on `te.Tensor`s, with TOPI's arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm import te, topi

from ...runtime.workload import CHANNELS_FIRST, TensorSpec
from .. import arguments
from ..arguments import KERNEL_LAYOUTS
from ..function import Described, TensorFunction
from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD
from .cuda_cudnn import Cudnn
from .workload import DIRECTIONS, ConvWorkload

_TRANSPOSED = "transposed"
_CREATE: dict[str, Callable[..., ConvWorkload]] = {
    **{direction: partial(ConvWorkload.create, direction=direction) for direction in DIRECTIONS},
    _TRANSPOSED: ConvWorkload.create_transposed,
}
_GROUPED = "GOIK"  # MegEngine's [groups, O / groups, C / groups, *taps].


class _Rank:
    """The three passes for one number of spatial axes."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def forward(
        self,
        data: te.Tensor,
        kernel: te.Tensor,
        strides: int | Sequence[int] = 1,
        padding: int | str | Sequence[Any] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str | None = None,
        out_dtype: str | None = None,
        *,
        kernel_layout: str | None = None,
        flip: bool = False,
        allow_tf32: bool = False,
        deterministic: bool = False,
    ) -> Described:
        """The convolution of `data` with `kernel`."""
        spec = arguments.float_tensor("data", data, [self.rank + 2], also="int8")
        layout = arguments.data_layout(layout, self.rank)
        kernel, order, weight_shape = self._kernel(kernel, kernel_layout, layout, groups)
        shapes = (arguments.channels_first(layout, spec.shape), weight_shape)
        options = dict(layout=layout, kernel_layout=order, out_dtype=out_dtype, flip=flip, tf32=allow_tf32)
        return _checked(FORWARD, (*shapes, strides, padding, dilation, groups), options, deterministic, data, kernel)

    def backward_data(
        self,
        grad: te.Tensor,
        kernel: te.Tensor,
        input_shape: Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: int | str | Sequence[Any] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str | None = None,
        out_dtype: str | None = None,
        *,
        kernel_layout: str | None = None,
        flip: bool = False,
        allow_tf32: bool = False,
        deterministic: bool = False,
    ) -> Described:
        """The gradient of a convolution's input, whose shape in `layout` is `input_shape`."""
        arguments.float_tensor("grad", grad, [self.rank + 2])
        layout = arguments.data_layout(layout, self.rank)
        kernel, order, weight_shape = self._kernel(kernel, kernel_layout, layout, groups)
        input_shape = arguments.integers("input_shape", input_shape, 0)
        if len(input_shape) != self.rank + 2:
            raise ValueError(f"input_shape must have {self.rank + 2} axes, got {input_shape}")
        shapes = (arguments.channels_first(layout, input_shape), weight_shape)
        options = dict(layout=layout, kernel_layout=order, out_dtype=out_dtype, flip=flip, tf32=allow_tf32)
        return _checked(
            BACKWARD_DATA, (*shapes, strides, padding, dilation, groups), options, deterministic, grad, kernel
        )

    def backward_weight(
        self,
        grad: te.Tensor,
        data: te.Tensor,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: int | str | Sequence[Any] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str | None = None,
        out_dtype: str | None = None,
        *,
        kernel_layout: str | None = None,
        flip: bool = False,
        allow_tf32: bool = False,
        deterministic: bool = False,
    ) -> Described:
        """The gradient of a convolution's kernel, in `kernel_layout`."""
        layout = arguments.data_layout(layout, self.rank)
        grad_shape, input_shape = (
            arguments.channels_first(layout, arguments.float_tensor(name, tensor, [self.rank + 2]).shape)
            for name, tensor in (("grad", grad), ("data", data))
        )
        groups = arguments.integer("groups", groups, 1)
        taps = arguments.per_axis("kernel_size", kernel_size, self.rank)
        shapes = (input_shape, (grad_shape[1], max(1, input_shape[1] // groups), *taps))
        order = self._kernel_layout(kernel_layout, layout)
        options = dict(layout=layout, kernel_layout=order[-3:], out_dtype=out_dtype, flip=flip, tf32=allow_tf32)
        described = _checked(
            BACKWARD_WEIGHT, (*shapes, strides, padding, dilation, groups), options, deterministic, grad, data
        )
        if order != _GROUPED:
            return described
        grouped = (groups, grad_shape[1] // groups, *shapes[1][1:])
        return described._replace(finish=lambda outs: topi.reshape(outs[0], grouped))

    def transposed(
        self,
        data: te.Tensor,
        kernel: te.Tensor,
        strides: int | Sequence[int] = 1,
        padding: int | str | Sequence[Any] = 0,
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str | None = None,
        out_dtype: str | None = None,
        *,
        kernel_layout: str | None = None,
        flip: bool = False,
        allow_tf32: bool = False,
        deterministic: bool = False,
    ) -> Described:
        """The transposed convolution.

        `kernel` is that of the convolution which it transposes, so its O axis counts the channels of `data`.
        """
        spec = arguments.float_tensor("data", data, [self.rank + 2])
        layout = arguments.data_layout(layout, self.rank)
        kernel, order, weight_shape = self._kernel(kernel, kernel_layout, layout, groups)
        shapes = (arguments.channels_first(layout, spec.shape), weight_shape)
        layer = (*shapes, strides, padding, output_padding, dilation, groups)
        options = dict(layout=layout, kernel_layout=order, out_dtype=out_dtype, flip=flip, tf32=allow_tf32)
        return _checked(_TRANSPOSED, layer, options, deterministic, data, kernel)

    def _kernel_layout(self, given: str | None, layout: str) -> str:
        if given is None:
            return "OIK" if layout == CHANNELS_FIRST else "KIO"
        names = {
            order.replace("K", arguments.SPATIAL_LETTERS[self.rank]): order for order in (*KERNEL_LAYOUTS, _GROUPED)
        }
        return names[arguments.one_of("kernel_layout", given, names)]

    def _kernel(
        self, kernel: te.Tensor, given: str | None, layout: str, groups: int
    ) -> tuple[te.Tensor, str, tuple[int, ...]]:
        """The kernel without a group axis, its layout, and its shape in PyTorch's order."""
        if given is None and getattr(kernel, "ndim", 0) == self.rank + 3:
            order = _GROUPED
        else:
            order = self._kernel_layout(given, layout)
        shape = arguments.float_tensor("kernel", kernel, [self.rank + len(order) - 1], also="int8").shape
        if order == _GROUPED:
            if shape[0] != groups:
                raise ValueError(f"kernel has {shape[0]} groups on its first axis, but groups={groups}")
            shape = (shape[0] * shape[1], *shape[2:])
            return topi.reshape(kernel, shape), "OIK", shape
        if order == "KIO":
            return kernel, order, (shape[-1], shape[-2], *shape[:-2])
        return kernel, order, shape if order == "OIK" else (shape[0], shape[-1], *shape[1:-1])


def _checked(
    direction: str, layer: Sequence[Any], options: dict[str, Any], deterministic: bool, *inputs: te.Tensor
) -> Described:
    dtype = TensorSpec.of(inputs[0]).dtype
    names = {"input": "input_shape" if direction == BACKWARD_DATA else "data", "stride": "strides"}
    with arguments.renamed(weight="kernel_size" if direction == BACKWARD_WEIGHT else "kernel", **names):
        workload = _CREATE[direction](*layer, dtype=dtype, deterministic=deterministic, odd_pixel_first=True, **options)
    arguments.match_inputs(workload, inputs)
    return Described(workload, inputs)


def _functions(rank: int) -> tuple[TensorFunction, ...]:
    passes = _Rank(rank)
    return (
        TensorFunction(f"conv{rank}d", passes.forward),
        TensorFunction(f"conv{rank}d_backward_data", passes.backward_data),
        TensorFunction(f"conv{rank}d_backward_weight", passes.backward_weight),
        TensorFunction(f"conv{rank}d_transpose", passes.transposed, op=f"conv{rank}d_backward_data"),
    )


forward, backward_data, backward_weight, transposed = zip(*map(_functions, (1, 2, 3)))


def _in_layout(layout: str) -> TensorFunction:
    def describe(
        data: te.Tensor,
        kernel: te.Tensor,
        strides: int | Sequence[int] = 1,
        padding: int | str | Sequence[Any] = 0,
        dilation: int | Sequence[int] = 1,
        out_dtype: str | None = None,
    ) -> Described:
        """A dense 2-D convolution, under its name in old TOPI."""
        return _Rank(2).forward(data, kernel, strides, padding, dilation, 1, layout, out_dtype)

    return TensorFunction(f"conv2d_{layout.lower()}", describe, op="conv2d")


def _by_cudnn(
    data: te.Tensor,
    kernel: te.Tensor,
    strides: int | Sequence[int] = 1,
    padding: int | str | Sequence[Any] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: str = "NCHW",
    out_dtype: str | None = None,
) -> Described:
    """A 2-D convolution that cuDNN alone runs. As in old TOPI, an NHWC kernel is OHWI."""
    order = "OIHW" if arguments.data_layout(layout, 2) == CHANNELS_FIRST else "OHWI"
    return _Rank(2).forward(data, kernel, strides, padding, dilation, groups, layout, out_dtype, kernel_layout=order)


of_old_topi = _in_layout("NCHW"), _in_layout("NHWC"), TensorFunction("conv2d_cudnn", _by_cudnn, "conv2d", only=Cudnn())
