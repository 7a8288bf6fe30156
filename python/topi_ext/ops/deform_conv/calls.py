"""Deformable convolution on `te.Tensor`s, with TOPI's arguments."""

from collections.abc import Sequence
from typing import Any

from tvm import te

from ...runtime.workload import CHANNELS_FIRST
from .. import arguments
from ..arguments import KERNEL_LAYOUTS
from ..function import Described, TensorFunction
from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD
from .workload import DeformWorkload

Ints = int | Sequence[int]
Padding = int | str | Sequence[Any]


class _Rank:
    """The three passes for one number of spatial axes."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def forward(
        self,
        data: te.Tensor,
        offset: te.Tensor,
        kernel: te.Tensor,
        strides: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        deformable_groups: int = 1,
        groups: int = 1,
        out_dtype: str | None = None,
        *,
        mask: te.Tensor | None = None,
        layout: str | None = None,
        kernel_layout: str | None = None,
        allow_tf32: bool = False,
    ) -> Described:
        """The convolution of `kernel` with samples of `data` that are moved by `offset` and scaled by `mask`."""
        layout, order = self._layouts(layout, kernel_layout)
        layer = (self._weight_shape(kernel, order), strides, padding, dilation, groups)
        workload = self._workload(data, offset, mask, layer, deformable_groups, layout, order, out_dtype, allow_tf32)
        return _checked(workload.for_pass(FORWARD), data, kernel, offset, mask)

    def backward_data(
        self,
        grad: te.Tensor,
        data: te.Tensor,
        offset: te.Tensor,
        kernel: te.Tensor,
        strides: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        deformable_groups: int = 1,
        groups: int = 1,
        out_dtype: str | None = None,
        *,
        mask: te.Tensor | None = None,
        layout: str | None = None,
        kernel_layout: str | None = None,
        allow_tf32: bool = False,
        deterministic: bool = False,
    ) -> Described:
        """The gradients of `data`, of `offset` and, if it is given, of `mask`. For a GPU, call it under the target."""
        self._shape("grad", grad)
        layout, order = self._layouts(layout, kernel_layout)
        layer = (self._weight_shape(kernel, order), strides, padding, dilation, groups)
        workload = self._workload(data, offset, mask, layer, deformable_groups, layout, order, out_dtype, allow_tf32)
        return _checked(workload.for_pass(BACKWARD_DATA, deterministic), grad, data, kernel, offset, mask)

    def backward_weight(
        self,
        grad: te.Tensor,
        data: te.Tensor,
        offset: te.Tensor,
        kernel_size: Ints,
        strides: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        deformable_groups: int = 1,
        groups: int = 1,
        out_dtype: str | None = None,
        *,
        mask: te.Tensor | None = None,
        layout: str | None = None,
        kernel_layout: str | None = None,
        allow_tf32: bool = False,
    ) -> Described:
        """The gradient of the kernel, in `kernel_layout`."""
        layout, order = self._layouts(layout, kernel_layout)
        filters, channels = (
            arguments.take_apart(layout, self._shape(name, tensor))[1]
            for name, tensor in (("grad", grad), ("data", data))
        )
        taps = arguments.per_axis("kernel_size", kernel_size, self.rank)
        weight_shape = (filters, max(1, channels // arguments.integer("groups", groups, 1)), *taps)
        layer = (weight_shape, strides, padding, dilation, groups)
        workload = self._workload(data, offset, mask, layer, deformable_groups, layout, order, out_dtype, allow_tf32)
        return _checked(workload.for_pass(BACKWARD_WEIGHT), grad, data, offset, mask)

    def _shape(self, name: str, tensor: te.Tensor) -> tuple[int, ...]:
        return arguments.float_tensor(name, tensor, [self.rank + 2]).shape

    def _layouts(self, layout: str | None, kernel_layout: str | None) -> tuple[str, str]:
        layout = arguments.data_layout(layout, self.rank)
        if kernel_layout is None:
            return layout, "OIK" if layout == CHANNELS_FIRST else "KIO"
        names = {order.replace("K", arguments.SPATIAL_LETTERS[self.rank]): order for order in KERNEL_LAYOUTS}
        return layout, names[arguments.one_of("kernel_layout", kernel_layout, names)]

    def _weight_shape(self, kernel: te.Tensor, order: str) -> tuple[int, ...]:
        """In PyTorch's order."""
        shape = self._shape("kernel", kernel)
        if order == "KIO":
            return (shape[-1], shape[-2], *shape[:-2])
        return shape if order == "OIK" else (shape[0], shape[-1], *shape[1:-1])

    def _workload(
        self,
        data: te.Tensor,
        offset: te.Tensor,
        mask: te.Tensor | None,
        layer: Sequence[Any],
        deformable_groups: int,
        layout: str,
        order: str,
        out_dtype: str | None,
        tf32: bool,
    ) -> DeformWorkload:
        shape = arguments.channels_first(layout, self._shape("data", data))
        self._shape("offset", offset)
        if mask is not None:
            self._shape("mask", mask)
        options: dict[str, Any] = dict(layout=layout, kernel_layout=order, out_dtype=out_dtype, tf32=tf32)
        with arguments.renamed(input="data", weight="kernel", stride="strides", offset_groups="deformable_groups"):
            plain = DeformWorkload.create(shape, *layer, dtype=str(data.dtype), odd_pixel_first=True, **options)
            return plain.deformed(deformable_groups, mask is not None, str(offset.dtype))


def _checked(workload: DeformWorkload, *tensors: te.Tensor | None) -> Described:
    inputs = [tensor for tensor in tensors if tensor is not None]
    arguments.match_inputs(workload, inputs)
    return Described(workload, inputs)


def _functions(rank: int) -> tuple[TensorFunction, TensorFunction, TensorFunction]:
    passes = _Rank(rank)
    return (
        TensorFunction(f"deformable_conv{rank}d", passes.forward),
        TensorFunction(f"deformable_conv{rank}d_backward_data", passes.backward_data),
        TensorFunction(f"deformable_conv{rank}d_backward_weight", passes.backward_weight),
    )


forward, backward_data, backward_weight = zip(*map(_functions, (2, 3)))
