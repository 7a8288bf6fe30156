"""Times deformable convolution on its hardest inputs, and fails if one is slower than the call that bounds it.

A depthwise layer must keep up with the dense one of its width. The gradient of samples that all fall in one cell must
keep up with torchvision's in float32, which is what autocast runs. Nothing else may use the GPU meanwhile.
"""

import functools
import statistics
import sys
from collections.abc import Callable, Iterator

import torch
import torchvision

import topi_ext.torch as ours

PILED = [  # The input's shape, the filters, the offset groups, the dtype, and whether ours is deterministic.
    ((2, 128, 100, 168), 128, 1, torch.float32, True),
    ((2, 128, 100, 168), 128, 1, torch.float16, True),
    ((8, 128, 64, 64), 64, 16, torch.float32, True),
    ((8, 128, 64, 64), 64, 16, torch.float32, False),
]
random = functools.partial(torch.randn, device="cuda")


def operands(shape: tuple[int, ...], filters: int, groups: int = 1, offset_groups: int = 1) -> list[torch.Tensor]:
    """The input, the offsets, the weight and the mask of a padded 3 x 3 layer."""
    batch, channels, *size = shape
    offset, mask = (random(batch, count * offset_groups, *size) for count in (18, 9))
    return [random(shape), 2 * offset, random(filters, channels // groups, 3, 3) / 32, mask.sigmoid()]


def piled_like(offset: torch.Tensor) -> torch.Tensor:
    """Offsets that move every tap of every pixel to one point."""
    tap_y, tap_x, y, x = torch.meshgrid(*map(torch.arange, (3, 3, *offset.shape[2:])), indexing="ij")
    moves = torch.stack([8.3 - tap_y - y, 8.6 - tap_x - x], 2).flatten(0, 2)
    return moves.repeat(len(offset), offset.shape[1] // 18, 1, 1).to(offset)


def microseconds(deform: Callable[..., torch.Tensor], inputs: list[torch.Tensor], backward: bool) -> float:
    leaves = [tensor.detach().requires_grad_(backward) for tensor in inputs]
    run = functools.partial(deform, *leaves[:3], mask=leaves[3], padding=1)
    if backward:
        out = run()
        run = functools.partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)
    for _ in range(2):  # After this, the layer has its final kernel.
        for _ in range(3):
            run()
        ours.wait()
    times = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(4_000_000)  # The host queues the launches meanwhile.
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def comparisons() -> Iterator[tuple[str, float, float]]:
    """A label, our time and its bound."""
    depthwise, dense = (operands((8, 256, 28, 28), 256, groups) for groups in (256, 1))
    for name, backward in (("forward", False), ("backward", True)):
        time, bound = (microseconds(ours.deform_conv2d, inputs, backward) for inputs in (depthwise, dense))
        yield f"depthwise {name}, against dense", time, bound
    for shape, filters, offset_groups, dtype, deterministic in PILED:
        x, offset, *others = operands(shape, filters, offset_groups=offset_groups)
        inputs = [one.to(dtype, memory_format=torch.channels_last) for one in (x, piled_like(offset), *others)]
        with torch.backends.cudnn.flags(enabled=True, deterministic=deterministic):
            time = microseconds(ours.deform_conv2d, inputs, backward=True)
        bound = microseconds(torchvision.ops.deform_conv2d, [one.float() for one in inputs], backward=True)
        yield f"piled {shape} {dtype}{', deterministic' * deterministic}, against torchvision", time, bound


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    torch.manual_seed(0)
    is_slower = False
    for label, time, bound in comparisons():
        print(f"{label}: {time:.0f} / {bound:.0f} us{' SLOWER' * (time > bound)}")
        is_slower |= time > bound
    return int(is_slower)


if __name__ == "__main__":
    sys.exit(main())
