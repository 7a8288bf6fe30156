"""The padding that ONNX's ConvTranspose asks for, by `pads`, `auto_pad` or `output_shape`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import arguments
from ..window import Pads, Window, auto_pad_of, halved


def transposed_padding(w: Window, attrs: Mapping[str, Any]) -> tuple[Pads, tuple[int, ...]]:
    """The pixels that are cut from the whole result, which may be fewer than none, and those added to its end."""
    auto_pad, pads, rank = auto_pad_of(attrs), w.onnx_pads(attrs), len(w.size)
    extra = arguments.per_axis("output_padding", attrs.get("output_padding", 0), rank, 0)
    totals = [span + more - step for span, more, step in zip(w.reach, extra, w.strides)]  # For size x stride pixels.
    if wanted := attrs.get("output_shape"):
        wanted = arguments.per_axis("output_shape", wanted[2:] if len(wanted) == rank + 2 else wanted, rank)
        totals = [total + n * step - m for total, n, step, m in zip(totals, w.size, w.strides, wanted)]
    if auto_pad.startswith("SAME"):
        pads = halved(totals, auto_pad == "SAME_UPPER")
    elif wanted:  # An output that is larger than the whole result grows at its end.
        pads = [pair if sum(pair) > 0 else (0, sum(pair)) for pair in halved(totals, False)]
    return pads, extra


class TransposedAxis(NamedTuple):
    """One axis of the convolution whose backward-data is a given transposed convolution."""

    size: int
    padding: tuple[int, int]
    zero_taps: tuple[int, int]  # To add before and after the kernel's own.


def transposed_axes(w: Window, pads: Pads, extra: Sequence[int]) -> list[TransposedAxis]:
    """A convolution's input begins at its first tap, and ends within a stride of its last. Zero taps go further."""
    axes = []
    for n, span, step, gap, (before, after), more in zip(w.size, w.reach, w.strides, w.dilation, pads, extra):
        if (size := (n - 1) * step + span - before - after + more) < 1:
            raise ValueError(f"pads {list(pads)} leave no pixel of the output")
        first, last = (max(0, -(pixels // gap)) for pixels in (before, after - more + step - 1))
        axes.append(TransposedAxis(size, (before + first * gap, max(after - more + last * gap, 0)), (first, last)))
    return axes
