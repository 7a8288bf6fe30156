"""PyTorch's modes, and the shortcuts by which its kernels ignore a scale factor."""

from collections.abc import Sequence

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
