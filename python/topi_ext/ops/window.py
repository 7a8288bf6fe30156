"""The geometry of a sliding filter in an imported model, whose sizes may be symbolic."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from . import arguments

Pads = Sequence[tuple[int, int]]  # Before and after, on each axis.


class Window(NamedTuple):
    """How a channels-first kernel moves over its image."""

    size: tuple[Any, ...]
    reach: tuple[int, ...]  # The pixels that it spans, with its dilation.
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def over(cls, size: tuple[Any, ...], taps: tuple[Any, ...], strides: Any, dilation: Any, groups: int) -> Self:
        if len(size) not in arguments.SPATIAL_LETTERS or len(taps) != len(size):
            raise ValueError(f"input and weight must both have 1, 2 or 3 spatial axes, got {len(size)} and {len(taps)}")
        strides = arguments.per_axis("strides", strides, len(size))
        dilation = arguments.per_axis("dilations", dilation, len(size))
        return cls(size, tuple((count - 1) * gap + 1 for count, gap in zip(taps, dilation)), strides, dilation, groups)

    @classmethod
    def of_onnx(cls, size: tuple[Any, ...], taps: tuple[Any, ...], attrs: Mapping[str, Any]) -> Self:
        if tuple(attrs.get("kernel_shape", taps)) != taps:
            raise ValueError(f"kernel_shape must be that of W, {taps}, got {attrs['kernel_shape']}")
        return cls.over(size, taps, attrs.get("strides", 1), attrs.get("dilations", 1), attrs.get("group", 1))

    def onnx_pads(self, attrs: Mapping[str, Any]) -> Pads:
        rank = len(self.size)
        pads = arguments.per_axis("pads", attrs.get("pads", 0), 2 * rank, 0)
        return list(zip(pads[:rank], pads[rank:]))

    def onnx_padding(self, attrs: Mapping[str, Any]) -> Pads:
        """By `pads` or `auto_pad`."""
        auto_pad = auto_pad_of(attrs)
        if not auto_pad.startswith("SAME"):
            return self.onnx_pads(attrs)
        # The output has ceil(size / stride) pixels.
        axes = zip(self.size, self.strides, self.reach)
        totals = [span - 1 - ((n - 1) % step if step > 1 else 0) for n, step, span in axes]
        return [(max(before, 0), max(after, 0)) for before, after in halved(totals, auto_pad == "SAME_UPPER")]

    @property
    def is_static(self) -> bool:
        return all(isinstance(length, int) for length in (*self.size, *self.reach))


def halved(totals: Sequence[Any], odd_pixel_last: bool) -> Pads:
    if not all(isinstance(total, int) for total in totals):
        raise ValueError("this auto_pad or output_shape needs a static image size: give one in shape_dict")
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if odd_pixel_last else [(more, less) for less, more in halves]


def auto_pad_of(attrs: Mapping[str, Any]) -> str:
    given = attrs.get("auto_pad") or "NOTSET"
    if given not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, got {given!r}")
    if given != "NOTSET" and any(attrs.get("pads", ())):
        raise ValueError(f"pads cannot be given with auto_pad {given}")
    return given
