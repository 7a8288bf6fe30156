"""One max or average pooling, or its gradient: its checks, shapes and cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...kernels.memory import VECTOR_BYTES
from ...runtime.lengths import BATCH_BUCKETS, SIDE_BUCKETS, SIDES, Length, typical_in
from ...runtime.workload import CHANNELS_FIRST, INT32_LIMIT, TensorSpec, itemsize
from .. import arguments
from ..operator import BACKWARD, FORWARD, PassWorkload
from . import compute, reference
from .geometry import WindowAxis, window_count

MAX, AVERAGE = MODES = ("max", "avg")
# How a max pooling names each window's winner: by its place in the window, or by its number in the image.
PLACE, PIXEL = "place", "pixel"
INDEX_DTYPES = {PLACE: "uint8", PIXEL: "int64"}
MOST_PLACES = 256
# The options of PyTorch's functions, in their order.
PYTORCH_OPTIONS = {
    MAX: ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    AVERAGE: ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"),
}


def smallest_index(kernel: Sequence[int]) -> str:
    return PLACE if math.prod(kernel) <= MOST_PLACES else PIXEL


@dataclasses.dataclass(frozen=True)
class PoolWorkload(PassWorkload):
    """Sizes are those of the forward pass, whatever the direction. Build one with `create`."""

    NEARNESS: ClassVar = {
        "batch": 0.2,
        "channels": 1.0,
        "size": 0.5,
        "out_size": 0.5,
        "padding": 0.3,
        **dict.fromkeys(("dtype", "ceil_mode", "counts_padding", "divisor"), 0.1),
    }
    FARTHEST_RECORD: ClassVar = 1.0  # The defaults follow the shape closely.
    mode: str
    channels: int
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    layout: str
    dtype: str
    ceil_mode: bool = False
    index: str | None = None
    counts_padding: bool = True
    divisor: int | None = None  # In place of the number of pixels in a window.

    @classmethod
    def create(
        cls,
        mode: str,
        input_shape: Sequence[int],
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dtype: str,
        direction: str = FORWARD,
        layout: str = CHANNELS_FIRST,
        index: str | None = None,
    ) -> Self:
        """Checks a call. The shape is in PyTorch's order, and no stride means the kernel's size."""
        batch, channels, *size = arguments.image_shape("input", input_shape)
        kernel = arguments.per_axis("kernel_size", kernel_size, len(size))
        is_unset = stride is None or (arguments.is_sequence(stride) and not len(stride))
        strides = kernel if is_unset else arguments.per_axis("stride", stride, len(size))
        gaps = arguments.per_axis("dilation", dilation, len(size))
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps)]
        pads, ceil_mode = arguments.padding_pairs(padding, reach, True), arguments.flag("ceil_mode", ceil_mode)
        out_size = tuple(window_count(*axis, ceil_mode) for axis in zip(size, reach, strides, pads))
        if min(out_size) < 1:
            raise ValueError(f"kernel_size {kernel} spans {tuple(reach)}, more than the padded input of {tuple(size)}")
        if max(math.prod(kernel), *(n + sum(pad) + step for n, pad, step in zip(size, pads, strides))) > INT32_LIMIT:
            raise ValueError(f"kernel_size {kernel}, with its stride and padding, must stay under 2^31 pixels")
        if index is not None and arguments.one_of("index", index, INDEX_DTYPES) == PLACE != smallest_index(kernel):
            raise ValueError(f"index 'place' needs a window of at most {MOST_PLACES} pixels, got {kernel}")
        if divisor_override is not None and not arguments.integer("divisor_override", divisor_override, -INT32_LIMIT):
            raise ValueError("divisor_override must not be zero")
        counts_padding = arguments.flag("count_include_pad", count_include_pad) or not any(map(any, pads))
        return cls(
            FORWARD,
            batch,
            mode,
            channels,
            tuple(size),
            out_size,
            kernel,
            strides,
            pads,
            gaps,
            layout,
            arguments.float_dtype("dtype", dtype),
            ceil_mode,
            index and arguments.one_of("index", index, INDEX_DTYPES),
            counts_padding or divisor_override is not None,
            divisor_override and int(divisor_override),
        ).for_pass(direction)

    @classmethod
    def from_pytorch(cls, mode: str, input_shape: Sequence[int], *, padding: Any, **options: Any) -> Self:
        """PyTorch pads both sides alike, by at most half of the kernel."""
        pads = arguments.per_axis("padding", padding, len(arguments.image_shape("input", input_shape)) - 2, 0)
        w = cls.create(mode, input_shape, padding=pads, **options)
        if any(2 * pad > taps for pad, taps in zip(pads, w.kernel)):
            raise ValueError(f"padding must be at most half of kernel_size {w.kernel}, got {pads}")
        return w

    def for_pass(self, direction: str) -> Self:
        needs_index = (self.mode, direction, self.index) == (MAX, BACKWARD, None)
        index = smallest_index(self.kernel) if needs_index else self.index
        return dataclasses.replace(self, direction=direction, index=index)

    @property
    def arguments_for_gradient(self) -> dict[str, Any]:
        return {"with_index": smallest_index(self.kernel)} if self.mode == MAX and not self.index else {}

    @property
    def op(self) -> str:
        return f"{self.mode}_pool" + "_backward" * (self.direction == BACKWARD)

    @property
    def axes(self) -> list[WindowAxis]:
        fields = zip(self.size, self.out_size, self.kernel, self.stride, self.dilation)
        return [WindowAxis(*some, *pads) for some, pads in zip(fields, self.padding)]

    @property
    def fixed_divisor(self) -> int | None:
        """An average's divisor, if it is the same for every window."""
        return self.divisor or (math.prod(self.kernel) if self.counts_padding and not self.ceil_mode else None)

    @property
    def runtime_sizes(self) -> dict[str, int]:
        names = SIDES[-len(self.size) :]
        pooled = {f"out_{name}": length for name, length in zip(names, self.out_size)}
        return {"batch": self.batch, **dict(zip(names, self.size)), **pooled}

    def bucketed(self) -> Self:
        """An axis goes by its number of windows, and a contiguous row by its alignment before and after pooling."""
        by_rows = self.layout == CHANNELS_FIRST or self.channels == 1
        sides = []
        for name, axis in zip(SIDES[-len(self.size) :], self.axes):
            alignment = VECTOR_BYTES // itemsize(self.dtype) if by_rows and name == "width" else 1
            windows = typical_in(SIDE_BUCKETS, axis.windows)
            length = (windows - 1) * axis.stride + axis.reach - axis.before - axis.after
            side = Length.aligned(name, axis.length, max(length, 1), alignment)
            sides.append((side, Length.aligned(f"out_{name}", axis.windows, windows, alignment)))
        size, out_size = zip(*sides)
        batch: Any = Length.bucketed("batch", self.batch, BATCH_BUCKETS)
        return dataclasses.replace(self, batch=batch, size=size, out_size=out_size)

    def _image(self, name: str) -> tuple[TensorSpec, ...]:
        return (TensorSpec(name, arguments.lay_out(self.layout, self.batch, self.channels, self.size), self.dtype),)

    def _pooled(self, name: str) -> tuple[TensorSpec, ...]:
        values = TensorSpec(name, arguments.lay_out(self.layout, self.batch, self.channels, self.out_size), self.dtype)
        return (values, TensorSpec("index", values.shape, INDEX_DTYPES[self.index])) if self.index else (values,)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._image("data") if self.direction == FORWARD else self._pooled("grad")

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._pooled(self.op) if self.direction == FORWARD else self._image(self.op)

    @property
    def flops(self) -> int:
        """One for each pixel of each window."""
        return self._pooled("")[0].size * math.prod(self.kernel)

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        if self.batch == 0:
            return [spec.zeros() for spec in self.outputs]
        forward = compute.maximum if self.mode == MAX else compute.average
        return (forward if self.direction == FORWARD else compute.gradient)(self, *inputs)

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return (reference.pool if self.direction == FORWARD else reference.scatter)(self, *inputs)

    def sample_inputs(self, rng: np.random.Generator) -> list[np.ndarray]:
        values, *indices = self.inputs
        return [values.random(rng), *(self._sample_index(spec, rng) for spec in indices)]

    def _sample_index(self, spec: TensorSpec, rng: np.random.Generator) -> np.ndarray:
        """Any place of each window. As a pixel's number, a place in the padding is -1."""
        if self.index == PLACE:
            return rng.integers(math.prod(self.kernel), size=spec.shape, dtype=np.uint8)
        number, inside = np.int64(0), np.True_
        for axis, windows in zip(self.axes, arguments.take_apart(self.layout, np.indices(spec.shape, sparse=True))[2]):
            pixel = axis.pixel(windows, rng.integers(axis.taps, size=spec.shape))
            number, inside = number * axis.length + pixel, inside & (pixel >= 0) & (pixel < axis.length)
        return np.where(inside, number, -1)
