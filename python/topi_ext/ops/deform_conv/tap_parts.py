"""Backward-data for some of the taps at a time, so that a batch of one image need not hold all its columns."""

import dataclasses
from collections.abc import Callable, Sequence

from tvm.target import Target

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.pixel_rows import Chunk
from ...runtime.workload import CHANNELS_LAST, TensorSpec, itemsize
from .offsets import Offsets
from .packing import Packing
from .workload import DeformWorkload

SMALL_SCRATCH = 4 << 20  # Not worth the further launches to save.


@dataclasses.dataclass(frozen=True)
class _WithTaps(DeformWorkload):
    tap_count: int = 1

    @property
    def taps(self) -> int:
        return self.tap_count


class ColumnPacking(Packing):
    """That of the columns for a run of a layer's `taps`. Its `w` has only so many taps."""

    def __init__(self, layer: DeformWorkload, target: Target, taps: Chunk) -> None:
        self.layer, self.taps, self.is_part = layer, taps, taps.count < layer.taps
        fields = {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
        super().__init__(_WithTaps(**fields, tap_count=taps.count), target)
        self.is_plain &= not self.is_part  # Or else the weights need a copy.
        self._allowance = Packing(layer, target).allowance

    def weight_index(self, kernel: Array, out_channel: Expr, tap: Expr, column: Expr) -> tuple[Expr, Expr]:
        return super().weight_index(kernel, out_channel, self.taps.first + tap, column)

    @property
    def allowance(self) -> Expr:
        return self._allowance

    @property
    def is_last(self) -> Expr:
        return self.taps.first + self.taps.count >= self.layer.taps

    def offsets(self, offset_and_mask: Sequence[Array]) -> Offsets:
        return _PartOffsets(self, offset_and_mask) if self.is_part else Offsets(self.layer, *offset_and_mask)


class _PartOffsets(Offsets):
    def __init__(self, packing: ColumnPacking, offset_and_mask: Sequence[Array]) -> None:
        super().__init__(packing.w, *offset_and_mask)
        self._all, self._taps = Offsets(packing.layer, *offset_and_mask), packing.taps

    def index(self, array: Array, per_sample: int, image: Expr, pixel: Expr, channel: Expr) -> Expr:
        group, own = k.divide(channel, self._taps.count * per_sample)
        first = (group * self._all.w.taps + self._taps.first) * per_sample
        return self._all.index(array, per_sample, image, pixel, first + own)

    def origin(self, pixel: Expr, tap: Expr) -> list[Expr]:
        return self._all.origin(pixel, self._taps.first + tap)


def taps_at_once(w: DeformWorkload, scratch: Callable[[int], Sequence[TensorSpec]]) -> int:
    """The most whose scratch is less than torchvision's: the columns, and copies of channels-last images."""
    if w.batch != 1:
        return w.taps
    grad = w.inputs[0]
    room = grad.size // w.filters * w.taps * w.channels * itemsize(w.dtype)
    room += sum(spec.nbytes for spec in w.inputs[:2]) * (w.layout == CHANNELS_LAST)
    counts = sorted({k.ceil_div(w.taps, parts) for parts in range(1, w.taps + 1)}, reverse=True)
    sizes = {count: sum(spec.nbytes for spec in scratch(count)) for count in counts}
    return next(
        (count for count in counts if sizes[count] < max(room, SMALL_SCRATCH)), min(counts, key=sizes.__getitem__)
    )
