"""One pass of one convolution: its checks, shapes and cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...runtime.lengths import BATCH_BUCKETS, SIDE_BUCKETS, SIDES, Length, typical_in
from ...runtime.workload import CHANNELS_FIRST, LAYOUTS, TF32_TOLERANCE, TensorSpec, accumulator, itemsize
from .. import arguments
from ..arguments import Item
from ..epilogue import Epilogue, operand_specs
from ..epilogue import reference as epilogue_reference
from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD, PassWorkload
from . import compute, reference

DIRECTIONS = (FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT)
Padding = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class ConvWorkload(PassWorkload):
    """Sizes are those of the forward pass, whatever the direction. Build one with `create`."""

    NEARNESS: ClassVar = {
        "batch": 0.3,
        "groups": 0.5,
        "in_channels": 4.0,
        "out_channels": 4.0,
        "size": 0.7,
        "kernel": 6.0,
        "stride": 12.0,
        "padding": 0.1,
        "dilation": 6.0,
        "kernel_layout": 0.5,
        "dtype": 0.1,
        "out_dtype": 0.5,
        "flip": 0.1,
        "tf32": 1.0,
        "deterministic": 0.1,
    }
    FUSED_FIELDS: ClassVar = ("epilogue", "mixed_layouts", "bias_gradient", "moments")
    groups: int
    in_channels: int  # Of one group, as is `out_channels`.
    out_channels: int
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    layout: str
    kernel_layout: str
    dtype: str
    out_dtype: str | None = None  # None unless it differs from `dtype`.
    flip: bool = False
    tf32: bool = False
    deterministic: bool = False  # Our own kernels always are. This bars cuDNN's that are not.
    epilogue: Epilogue = ()  # Of forward or backward-data.
    # `layout` is then that of the image which the taps read, and the pass's other image has the opposite one.
    mixed_layouts: bool = False
    # Backward-weight also gives this input's sum for each channel: "grad", or for a transposed layer "data".
    bias_gradient: str | None = None
    moments: bool = False  # Forward, with no epilogue, also gives each channel's mean and biased variance.

    @classmethod
    def create(
        cls,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        *,
        dtype: str,
        direction: str = FORWARD,
        layout: str = CHANNELS_FIRST,
        kernel_layout: str = "OIK",
        out_dtype: str | None = None,
        flip: bool = False,
        tf32: bool = False,
        deterministic: bool = False,
        odd_pixel_first: bool = False,
    ) -> Self:
        """Checks a call. Shapes are in PyTorch's order, whatever the layouts."""
        input_shape = arguments.image_shape("input", input_shape)
        weight_shape = arguments.integers("weight", weight_shape, 1)
        if len(weight_shape) != len(input_shape):
            raise ValueError(f"weight must have {len(input_shape)} axes, as input has, got shape {weight_shape}")
        batch, channels, *size = input_shape
        filters, in_channels, *kernel = weight_shape
        groups = arguments.integer("groups", groups, 1)
        if channels % groups or filters % groups:
            raise ValueError(f"groups must divide the {channels} input and {filters} output channels, got {groups}")
        if in_channels * groups != channels:
            raise ValueError(
                f"weight must have {channels // groups} input channels, for an input of {channels} channels "
                f"and groups={groups}, got {in_channels}"
            )
        stride = arguments.per_axis("stride", stride, len(size))
        dilation = arguments.per_axis("dilation", dilation, len(size))
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation)]
        pairs = arguments.padding_pairs(padding, reach, odd_pixel_first)
        padded = [length + sum(pair) for length, pair in zip(size, pairs)]
        if any(need > have for need, have in zip(reach, padded)):
            raise ValueError(f"weight spans {reach} pixels with its dilation, more than the padded input's {padded}")
        arguments.integers("padding plus the input's size", padded, 1)
        if dtype == "int8":
            _check_int8(direction, layout, out_dtype)
        return cls(
            direction,
            batch,
            groups,
            in_channels,
            filters // groups,
            tuple(size),
            tuple(kernel),
            stride,
            pairs,
            dilation,
            layout,
            kernel_layout,
            dtype if dtype == "int8" else arguments.float_dtype("dtype", dtype),
            "int32" if dtype == "int8" else arguments.other_dtype(out_dtype, dtype),
            arguments.flag("flip", flip),
            arguments.flag("allow_tf32", tf32) and dtype == "float32",
            arguments.flag("deterministic", deterministic),
        )

    @classmethod
    def create_transposed(
        cls,
        input_shape: Sequence[int],
        weight_shape: Sequence[int],
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        **options: Any,
    ) -> Self:
        """A transposed convolution, as the backward-data that it is. The weight is [C, O / groups, *taps]."""
        batch, channels, *in_size = arguments.image_shape("input", input_shape)
        weight_shape, rank = arguments.integers("weight", weight_shape, 1), len(in_size)
        if len(weight_shape) != rank + 2 or weight_shape[0] != channels:
            raise ValueError(
                f"weight must have {rank + 2} axes and the input's {channels} channels, got {weight_shape}"
            )
        stride, dilation = arguments.per_axis("stride", stride, rank), arguments.per_axis("dilation", dilation, rank)
        extra = arguments.per_axis("output_padding", output_padding, rank, 0)
        if any(more >= max(step, gap) for more, step, gap in zip(extra, stride, dilation)):
            raise ValueError(f"output_padding must be less than the stride or the dilation, got {extra}")
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(weight_shape[2:], dilation)]
        pairs = arguments.padding_pairs(padding, reach, options.get("odd_pixel_first", False))
        axes = zip(in_size, stride, reach, pairs, extra)
        size = [(n - 1) * step + span - sum(pair) + more for n, step, span, pair, more in axes]
        if min(size) < 1:
            raise ValueError(f"padding {padding} leaves no pixel of the output")
        shape = (batch, weight_shape[1] * arguments.integer("groups", groups, 1), *size)
        made = cls.create(shape, weight_shape, stride, pairs, dilation, groups, direction=BACKWARD_DATA, **options)
        # Whole strides of extra output would stand for more input pixels. Less padding, even below 0, undoes that.
        trimmed = ((before, after - more // step * step) for (before, after), more, step in zip(pairs, extra, stride))
        return dataclasses.replace(made, padding=tuple(trimmed))

    @property
    def op(self) -> str:
        return f"conv{len(self.size)}d" + ("" if self.direction == FORWARD else f"_{self.direction}")

    @property
    def out_size(self) -> tuple[int, ...]:
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation)
        return tuple((n + sum(pair) - (taps - 1) * gap - 1) // step + 1 for n, taps, step, pair, gap in axes)

    @property
    def takes_epilogue(self) -> bool:
        return self.direction != BACKWARD_WEIGHT and self.dtype != "int8" and self.batch != 0

    @property
    def takes_bias_gradient(self) -> bool:
        return self.direction == BACKWARD_WEIGHT and self.batch != 0

    @property
    def takes_moments(self) -> bool:
        return self.direction == FORWARD and self.takes_epilogue and self.groups == 1 and self.out_dtype is None

    @property
    def result_layout(self) -> str:
        """That of the image which a gather gives, or of backward-weight's incoming gradient."""
        return LAYOUTS[LAYOUTS.index(self.layout) ^ self.mixed_layouts]

    def layout_of(self, image: str) -> str:
        """Of "data" or "grad"."""
        return self.layout if (image == "grad") == (self.direction == BACKWARD_DATA) else self.result_layout

    @property
    def runtime_sizes(self) -> dict[str, int]:
        return {"batch": self.batch, **dict(zip(SIDES[-len(self.size) :], self.size))}

    def bucketed(self) -> Self:
        """Sides go by the bucket of the output's. Where rows are contiguous, their alignment counts too."""
        if max(*self.size, *self.out_size) >= 1 << 28:
            return self
        by_rows = CHANNELS_FIRST in (self.layout, self.result_layout)
        by_rows |= self.groups * min(self.in_channels, self.out_channels) == 1
        size: list[Any] = []
        for axis, name in enumerate(SIDES[-len(self.size) :]):
            step, lost = self.stride[axis], (self.kernel[axis] - 1) * self.dilation[axis] - sum(self.padding[axis])
            near = typical_in(SIDE_BUCKETS, self.out_size[axis]) * step + lost
            alignment = 16 // itemsize(self.dtype) * math.gcd(step, 4) if by_rows and name == "width" else 1
            size.append(Length.aligned(name, self.size[axis], near, alignment, least=max(1, lost + 1)))
        batch: Any = Length.bucketed("batch", self.batch, BATCH_BUCKETS)
        return dataclasses.replace(self, batch=batch, size=tuple(size))

    def kernel_order(self, out_channel: Item, in_channel: Item, taps: Sequence[Item]) -> tuple[Item, ...]:
        """A kernel's lengths or indices in the order of memory."""
        parts = {"O": [out_channel], "I": [in_channel], "K": taps}
        return tuple(item for letter in self.kernel_layout for item in parts[letter])

    def kernel_index(self, out_channel: Any, in_channel: Any, taps: Sequence[Any]) -> tuple[Any, ...]:
        """Where the weight lies that a correlation would have at `taps`."""
        stored = [count - 1 - tap if self.flip else tap for tap, count in zip(taps, self.kernel, strict=True)]
        return self.kernel_order(out_channel, in_channel, stored)

    def kernel_coordinates(self, index: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
        """The inverse of `kernel_index`."""
        at = dict(zip(self.kernel_order(-1, -2, range(len(self.kernel))), index))
        return at[-1], at[-2], [count - 1 - at[n] if self.flip else at[n] for n, count in enumerate(self.kernel)]

    def _specs(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        filters = self.groups * self.out_channels
        data = arguments.lay_out(self.layout_of("data"), self.batch, self.groups * self.in_channels, self.size)
        return (
            TensorSpec("data", data, self.dtype),
            TensorSpec("kernel", self.kernel_order(filters, self.in_channels, self.kernel), self.dtype),
            TensorSpec(
                "grad", arguments.lay_out(self.layout_of("grad"), self.batch, filters, self.out_size), self.dtype
            ),
        )

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        data, kernel, grad = self._specs()
        own = {FORWARD: (data, kernel), BACKWARD_DATA: (grad, kernel), BACKWARD_WEIGHT: (grad, data)}[self.direction]
        return (*own, *operand_specs(self.epilogue, self.outputs[0], self.result_layout)) if self.epilogue else own

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        data, kernel, grad = self._specs()
        like = {FORWARD: grad, BACKWARD_DATA: data, BACKWARD_WEIGHT: kernel}[self.direction]
        out = TensorSpec(self.op, like.shape, self.out_dtype or self.dtype)
        if self.moments:
            wide = accumulator(self.dtype)
            return out, *(TensorSpec(f"{self.op}_{name}", (self.out_channels,), wide) for name in ("mean", "variance"))
        if not self.bias_gradient:
            return (out,)
        width = self.out_channels if self.bias_gradient == "grad" else self.in_channels
        return out, TensorSpec(f"{self.op}_bias", (self.groups * width,), out.dtype)

    @property
    def flops(self) -> int:
        weights = self.groups * self.out_channels * self.in_channels * math.prod(self.kernel)
        return 2 * self.batch * math.prod(self.out_size) * weights

    @property
    def splits(self) -> bool:
        """Whether tensor cores must take each operand in a high and a low part."""
        return self.dtype == "float32" and not self.tf32

    @property
    def tolerance(self) -> float:
        return max(super().tolerance, TF32_TOLERANCE * self.tf32)

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        if self.batch == 0:
            return [spec.zeros() for spec in self.outputs]
        out = getattr(compute, self.direction)(self, *inputs)
        if self.moments:
            return [out, *compute.moments(self, out)]
        return [out, compute.bias_gradient(self, *inputs)] if self.bias_gradient else [out]

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        out = getattr(reference, self.direction)(self, *inputs[:2])
        if self.moments:
            return [out, *reference.moments(self, out)]
        if self.bias_gradient:
            return [out, reference.bias_gradient(self, *inputs)]
        return [epilogue_reference(self.epilogue, out, inputs[2:], self.result_layout)]


def _check_int8(direction: str, layout: str, out_dtype: Any) -> None:
    if direction != FORWARD:
        raise TypeError("dtype int8 has a forward pass only")
    if layout == CHANNELS_FIRST:
        raise ValueError("layout must be channels-last for int8: use NHWC")
    if out_dtype is not None and str(out_dtype) != "int32":
        raise TypeError(f"out_dtype must be int32 for int8 inputs, got {out_dtype}")
