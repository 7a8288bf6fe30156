"""One reflect, replicate or circular padding, or its gradient: its checks, shapes and cost."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...runtime.lengths import BATCH_BUCKETS, SIDE_BUCKETS, SIDES, Length, typical_in
from ...runtime.workload import CHANNELS_FIRST, INT32_ELEMENTS, TensorSpec
from .. import arguments
from ..operator import FORWARD, PassWorkload
from . import compute, reference
from .geometry import CIRCULAR, MODES, REFLECT, PaddedAxis


def sides_of(pad: Any, rank: int) -> tuple[tuple[int, int], ...]:
    """A pair for each spatial axis, from PyTorch's list, which starts at the last axis and may leave out the first."""
    numbers = arguments.integers("pad", pad, -INT32_ELEMENTS)
    if len(numbers) % 2 or not 0 < len(numbers) <= 2 * rank:
        raise ValueError(f"pad must have two numbers for each of at most {rank} spatial axes, got {numbers}")
    numbers += (0,) * (2 * rank - len(numbers))
    return tuple(zip(numbers[::2], numbers[1::2]))[::-1]


@dataclasses.dataclass(frozen=True)
class PadWorkload(PassWorkload):
    """Sizes are those of the forward pass's input, whatever the direction. Build one with `create`."""

    NEARNESS: ClassVar = {"batch": 0.2, "channels": 1.0, "size": 0.5, "padding": 0.3, "mode": 0.3, "dtype": 0.1}
    FARTHEST_RECORD: ClassVar = 1.0  # The defaults follow the shape closely.
    channels: int
    size: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    mode: str
    layout: str
    dtype: str

    @classmethod
    def create(
        cls,
        input_shape: Sequence[int],
        pad: Any,
        mode: str,
        *,
        dtype: str,
        direction: str = FORWARD,
        layout: str = CHANNELS_FIRST,
    ) -> Self:
        """Checks a call. The shape and `pad` are in PyTorch's order."""
        batch, channels, *size = arguments.image_shape("input", input_shape)
        mode, dtype = arguments.one_of("mode", mode, MODES), arguments.float_dtype("dtype", dtype)
        w = cls(direction, batch, channels, tuple(size), sides_of(pad, len(size)), mode, layout, dtype)
        for axis in w.axes:
            sides, most = (axis.before, axis.after), {REFLECT: axis.length - 1, CIRCULAR: axis.kept_length}.get(mode)
            if not 0 < axis.padded_length <= INT32_ELEMENTS:
                raise ValueError(f"pad {sides} must leave 1 to 2^30 pixels of an axis of {axis.length}")
            if most is not None and max(sides) > most:
                raise ValueError(
                    f"pad must be at most {most} in mode {mode!r} on an axis of {axis.length}, got {sides}"
                )
        return w

    @property
    def op(self) -> str:
        return "pad" if self.direction == FORWARD else "pad_backward"

    @property
    def axes(self) -> list[PaddedAxis]:
        return [PaddedAxis(self.mode, length, *sides) for length, sides in zip(self.size, self.padding)]

    @property
    def out_size(self) -> tuple[int, ...]:
        return tuple(axis.padded_length for axis in self.axes)

    @property
    def pad(self) -> tuple[int, ...]:
        """As PyTorch spells it."""
        return tuple(side for sides in reversed(self.padding) for side in sides)

    @property
    def runtime_sizes(self) -> dict[str, int]:
        return {"batch": self.batch, **dict(zip(SIDES[-len(self.size) :], self.size))}

    def bucketed(self) -> Self:
        """With channels first, whether the last two sides are even decides how wide the stores are."""
        sides = []
        for name, axis in zip(SIDES[-len(self.size) :], self.axes):
            alignment = 2 if self.layout == CHANNELS_FIRST and name != "depth" else 1
            least = abs(axis.before) + abs(axis.after) + 1
            sides.append(Length.aligned(name, axis.length, typical_in(SIDE_BUCKETS, axis.length), alignment, least))
        changes: dict[str, Any] = {"batch": Length.bucketed("batch", self.batch, BATCH_BUCKETS), "size": tuple(sides)}
        return dataclasses.replace(self, **changes)

    def _spec(self, name: str, size: Sequence[int]) -> tuple[TensorSpec, ...]:
        return (TensorSpec(name, arguments.lay_out(self.layout, self.batch, self.channels, size), self.dtype),)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._spec("data", self.size) if self.direction == FORWARD else self._spec("grad", self.out_size)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._spec(self.op, self.out_size if self.direction == FORWARD else self.size)

    @property
    def flops(self) -> int:
        """One for each padded element: memory, not arithmetic, sets the floor."""
        return self._spec("", self.out_size)[0].size

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        return [getattr(compute, self.direction)(self, *inputs) if self.batch != 0 else self.outputs[0].zeros()]

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return [getattr(reference, self.direction)(self, *inputs)]
