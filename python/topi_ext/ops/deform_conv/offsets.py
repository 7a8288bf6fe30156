"""The offsets and the mask, as hand-written kernels read them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.registers import held
from ...runtime.workload import CHANNELS_FIRST, accumulator

if TYPE_CHECKING:
    from .workload import DeformWorkload


def origin(w: "DeformWorkload", pixel: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
    """The input pixel that a tap of an output pixel reads before its offset is added."""
    axes = zip(pixel, tap, w.stride, w.dilation, w.padding)
    return [at * step + index * gap - before for at, index, step, gap, (before, _) in axes]


class Offsets:
    """With the mask, if there is one. A `pixel` is flat within its output image, and a `tap` within the kernel."""

    def __init__(self, w: "DeformWorkload", offset: Array, mask: Array | None = None) -> None:
        self.w, self.offset, self.mask = w, offset, mask
        self.arrays = [offset] if mask is None else [offset, mask]

    def index(self, array: Array, per_sample: int, image: Expr, pixel: Expr, channel: Expr) -> Expr:
        """Where an element of the offsets, the mask or one of their gradients lies."""
        pixels = math.prod(self.w.out_size)
        channels = self.w.offset_groups * self.w.taps * per_sample
        strides = (1, pixels) if self.w.layout == CHANNELS_FIRST else (channels, 1)
        return array.offset([image, pixel, channel], [channels * pixels, *strides])

    def stored(self, image: Expr, pixel: Expr, group: Expr, tap: Expr) -> list[Expr]:
        """A sample's offset along each axis, then its mask if there is one."""
        rank, number = len(self.w.size), held(group * self.w.taps + tap)
        values = [self.offset[self.index(self.offset, rank, image, pixel, number * rank + i)] for i in range(rank)]
        return values if self.mask is None else [*values, self.mask[self.index(self.mask, 1, image, pixel, number)]]

    def load(self, to: Array, image: Expr, pixel: Expr, group: Expr, tap: Expr) -> None:
        """The same into registers, with one load for offsets that are neighbours."""
        values = self.stored(image, pixel, group, tap)
        paired = 2 * (self.w.layout != CHANNELS_FIRST and len(self.w.size) == 2)
        if paired:
            move(to, 0, self.offset, self.index(self.offset, 2, image, pixel, 2 * (group * self.w.taps + tap)), 2)
        for i in range(paired, len(values)):
            to[i] = values[i]

    def origin(self, pixel: Expr, tap: Expr) -> list[Expr]:
        return origin(self.w, k.unravel(pixel, self.w.out_size), k.unravel(tap, self.w.kernel))

    def decode(self, starts: Sequence[Expr], stored: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        """A sample's position, and the factor of its value."""
        wide = accumulator(self.w.dtype)
        position = [k.let(k.cast(start, wide) + k.cast(move, wide)) for start, move in zip(starts, stored)]
        return position, k.cast(1, wide) if self.mask is None else k.let(k.cast(stored[-1], wide))

    def read(self, image: Expr, pixel: Expr, group: Expr, tap: Expr) -> tuple[list[Expr], Expr]:
        return self.decode(self.origin(pixel, tap), self.stored(image, pixel, group, tap))
