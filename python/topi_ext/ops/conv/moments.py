"""Each channel's mean and variance, taken from a kernel's results while they are in registers.

A warp sums the distances from a centre, which is the first of its values, and their squares. So a large mean costs no
accuracy. A second kernel joins the warps in a fixed order.
"""

from collections.abc import Callable

from tvm import te

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_block, across_lanes, dealt_sums
from ...kernels.memory import move, store
from ...kernels.registers import cleared
from ...kernels.warp import LANES, shuffle
from ...runtime.workload import TensorSpec
from ..stages import stage_name
from .workload import ConvWorkload

RUN = 8  # The neighbouring channels that a lane holds. As many lanes share a run, each with its own pixels.
_STEP = LANES // RUN  # Between those lanes.
_CENTRE, _SUM, _SQUARES, _COUNT = _FIELDS = range(4)
_THREADS = 256


def partial_moments(w: ConvWorkload, warps: int) -> TensorSpec:
    return TensorSpec(stage_name(w, "partial_moments"), (w.out_channels, warps, len(_FIELDS)), "float32")


class WarpMoments:
    """A lane keeps the sums of one channel of each of its runs, which lie 32 channels apart."""

    def __init__(self, runs: int, lane: Expr) -> None:
        self._runs, (self._member, self._leader) = runs, k.unravel(lane, [RUN, _STEP])
        self._centres, self._sums = cleared("centres", runs, "float32"), cleared("moments", 2 * runs, "float32")
        self._pixels = cleared("pixels", 1, "int32")

    def add(self, exists: Array, value: Callable[[Expr, Expr, Expr], Expr]) -> None:
        """Takes `value(pixel, run, channel in the run)`. If the leader's first pixel does not exist, none may."""
        is_first = k.equal(shuffle(self._pixels[0], self._leader), 0)
        for pixel in k.unrolled(exists.size):
            self._pixels[0] += exists[pixel]
        for run in k.unrolled(self._runs):
            sums = cleared("own", 2 * RUN, "float32")
            for c in k.unrolled(RUN):
                offered = k.select(is_first, k.select(exists[0] > 0, value(0, run, c), 0.0), self._centres[run])
                centre = shuffle(offered, self._leader + k.select(is_first, 0, c * _STEP))
                self._centres[run] = k.select(k.equal(self._member, c), centre, self._centres[run])
                for pixel in k.unrolled(exists.size):
                    distance = k.held(k.select(exists[pixel] > 0, value(pixel, run, c) - centre, 0.0))
                    sums[2 * c] += distance
                    sums[2 * c + 1] += distance * distance
            for i, total in enumerate(dealt_sums([sums[i] for i in range(sums.size)], self._member, RUN, _STEP)):
                self._sums[2 * run + i] += total

    def write(self, w: ConvWorkload, partial: Array, warp: Expr, first_channel: Expr) -> None:
        """`first_channel` is that of the lane's first run."""
        fields, warps = k.local("fields", len(_FIELDS), "float32"), partial.size // len(_FIELDS) // w.out_channels
        fields[_COUNT] = across_lanes(self._pixels[0], RUN, step=_STEP)
        for run in k.unrolled(self._runs):
            fields[_CENTRE] = self._centres[run]
            fields[_SUM], fields[_SQUARES] = self._sums[2 * run], self._sums[2 * run + 1]
            channel = k.held(first_channel + run * LANES + self._member)
            with k.when(channel < w.out_channels):
                store(partial, (channel * warps + warp) * fields.size, fields, 0, fields.size)


def joined_moments(w: ConvWorkload, partial: te.Tensor) -> list[te.Tensor]:
    """A block for each channel."""
    warps, width, pixels = int(partial.shape[1]), len(_FIELDS), float(w.outputs[0].size // w.out_channels)
    share = k.ceil_div(warps, _THREADS)

    def emit(parts: Array, means: Array, variances: Array) -> None:
        with k.launch(w.out_channels, _THREADS) as (channel, thread):
            (stage,), own = k.shared((_THREADS // LANES, "float32")), k.local("own", share * width, "float32")
            for i in k.unrolled(share):
                warp = i * _THREADS + thread
                move(own, i * width, parts, (channel * warps + warp) * width, width, warp < warps)

            def average(term: Callable[..., Expr]) -> Expr:
                total = cleared("total", 1, "float32")
                for i in k.unrolled(share):
                    total[0] += term(*(own[i * width + field] for field in _FIELDS))
                across_block(total, stage, thread, _THREADS)
                return k.held(total[0] / pixels)

            mean = average(lambda centre, first, _, count: count * centre + first)
            variance = average(lambda centre, first, second, count: _moved(first, second, count, mean - centre))
            with k.when(k.equal(thread, 0)):
                means[channel], variances[channel] = mean, k.select(variance < 0, 0.0, variance)  # NaN stays.

    return k.extern(stage_name(w, "moments"), [partial], w.outputs[1:], emit)


def _moved(first: Expr, second: Expr, count: Expr, shift: Expr) -> Expr:
    """The sum of squared distances from a centre that lies `shift` further on."""
    return second + shift * (count * shift - 2.0 * first)
