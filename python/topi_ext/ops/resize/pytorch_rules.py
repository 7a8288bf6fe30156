"""PyTorch's modes, and the shortcuts by which its kernels ignore a scale factor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import arguments

# The method, and the number of spatial axes that the name implies.
MODES = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest", None),
    "area": ("area", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
    "lanczos": ("lanczos", 2),
}


class AtenOperator(NamedTuple):
    mode: str
    antialias: bool = False


# What `interpolate` calls, in every mode but area.
ATEN_OPERATORS = {
    **{f"upsample_nearest{rank}d": AtenOperator("nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": AtenOperator("nearest-exact") for rank in (1, 2, 3)},
    **{f"upsample_{mode}{MODES[mode][1]}d": AtenOperator(mode) for mode in ("linear", "bilinear", "trilinear")},
    "upsample_bicubic2d": AtenOperator("bicubic"),
    **{f"_upsample_{mode}2d_aa": AtenOperator(mode, antialias=True) for mode in ("bilinear", "bicubic", "lanczos")},
}


def size_or_factors(size: Sequence[int], out_size: Sequence[int] | None, factors: Sequence[Any]) -> tuple[Any, Any]:
    """`interpolate`'s `size` and `scale_factor`, from an aten operator that may be given both, or some factors."""
    if not any(factors):
        return out_size, None
    if out_size is None:
        return None, factors
    factors = [factor or math.nextafter(m / n, math.inf) for factor, n, m in zip(factors, size, out_size)]
    if [math.floor(n * factor) for n, factor in zip(size, factors)] != list(out_size):
        raise ValueError(f"scales {factors} must take the size {list(size)} to output_size {list(out_size)}")
    return None, factors


def coordinates_of(mode: str, align_corners: bool) -> str:
    if align_corners and mode == "lanczos":
        raise ValueError("align_corners must not be true in mode 'lanczos'")
    nearest = {"nearest": "asymmetric", "nearest-exact": "tf_half_pixel_for_nn"}
    return nearest.get(mode, "align_corners" if align_corners else "half_pixel")


def shortcut_ratios(
    mode: str, antialias: bool, size: Sequence[int], out_size: Sequence[int], on_gpu: bool, pixel_channels: int
) -> tuple[int, ...]:
    """The ratios of an axis's output to its input at which the forward kernel goes by the sizes, not by the factor.

    `pixel_channels` are those that lie side by side in memory.
    """
    method, rank = MODES[mode][0], len(size)
    if on_gpu and mode != "lanczos":  # That has only a CPU kernel.
        if method == "nearest":
            return (1,) if rank == 2 else ()
        return (1,) if not antialias and list(size) == list(out_size) else ()
    if mode == "nearest":
        # Only the channels-last kernel has them. It also takes small images of either layout.
        is_small = rank == 2 and sum(out_size) <= 128
        return (1, 2) if is_small or (rank > 1 and pixel_channels > 3) else ()
    return (1,) if method == "linear" or antialias else ()


def pooled_size(size: Sequence[Any], output_size: Any) -> tuple[Any, ...]:
    """An adaptive pooling's, in which None keeps a side."""
    wanted = arguments.repeated("output_size", output_size, len(size))
    return tuple(own if length is None else length for own, length in zip(size, wanted))
