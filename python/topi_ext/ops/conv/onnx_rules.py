"""The padding that ONNX's Conv and ConvTranspose ask for, by `pads`, `auto_pad` or `output_shape`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import arguments
from ..window import Pads, Window


def padding(w: Window, attrs: Mapping[str, Any]) -> Pads:
    auto_pad = _auto_pad(attrs)
    if not auto_pad.startswith("SAME"):
        return w.onnx_pads(attrs)
    # The output has ceil(size / stride) pixels.
    totals = [span - 1 - ((n - 1) % step if step > 1 else 0) for n, step, span in zip(w.size, w.strides, w.reach)]
    return [(max(before, 0), max(after, 0)) for before, after in _halves(totals, auto_pad == "SAME_UPPER")]


def transposed_padding(w: Window, attrs: Mapping[str, Any]) -> tuple[Pads, tuple[int, ...]]:
    """The pixels that are cut from the whole result, which may be fewer than none, and those added to its end."""
    auto_pad, pads, rank = _auto_pad(attrs), w.onnx_pads(attrs), len(w.size)
    extra = arguments.per_axis("output_padding", attrs.get("output_padding", 0), rank, 0)
    totals = [span + more - step for span, more, step in zip(w.reach, extra, w.strides)]  # For size x stride pixels.
    if wanted := attrs.get("output_shape"):
        wanted = arguments.per_axis("output_shape", wanted[2:] if len(wanted) == rank + 2 else wanted, rank)
        totals = [total + n * step - m for total, n, step, m in zip(totals, w.size, w.strides, wanted)]
    if auto_pad.startswith("SAME"):
        pads = _halves(totals, auto_pad == "SAME_UPPER")
    elif wanted:  # An output that is larger than the whole result grows at its end.
        pads = [pair if sum(pair) > 0 else (0, sum(pair)) for pair in _halves(totals, False)]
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


def _halves(totals: Sequence[Any], odd_pixel_last: bool) -> Pads:
    if not all(isinstance(total, int) for total in totals):
        raise ValueError("this auto_pad or output_shape needs a static image size: give one in shape_dict")
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if odd_pixel_last else [(more, less) for less, more in halves]


def _auto_pad(attrs: Mapping[str, Any]) -> str:
    given = attrs.get("auto_pad") or "NOTSET"
    if given not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, got {given!r}")
    if given != "NOTSET" and any(attrs.get("pads", ())):
        raise ValueError(f"pads cannot be given with auto_pad {given}")
    return given
