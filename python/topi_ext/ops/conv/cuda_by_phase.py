"""A strided convolution of few channels as an unstrided one, with the phases of the stride as more channels.

A tensor core's tile is 16 channels wide, of which an RGB image fills 3. With a stride of 2 x 2 this fills 12.
"""

import dataclasses
import math
from typing import Any

from tvm import s_tir, te, tirx
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels.builder import ceil_div, round_up, row_major
from ...kernels.tensor_core import TILE_COLUMNS
from ...runtime.schedule import bind_elements
from ...runtime.workload import INT32_ELEMENTS
from ..arguments import lay_out, take_apart
from ..operator import BACKWARD_DATA, FORWARD
from .bias_gradient import bias_gradient
from .rewrite import Rewrite
from .workload import ConvWorkload


class ByPhase(Rewrite):
    prefix = "by_phase"

    def __init__(self, inner: Template) -> None:
        super().__init__(inner)
        self.resizable, self.fuses = inner.resizable, inner.fuses

    def resizes(self, cfg: ConfigEntity, stand_in: ConvWorkload, exact: ConvWorkload) -> bool:
        fits = all(spec.size <= INT32_ELEMENTS for spec in self.inner_workload(exact).inputs)
        return fits and self.inner.resizes(cfg, self.inner_workload(stand_in), exact)

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        require(w.direction != BACKWARD_DATA, "has no backward-data form")
        require(w.groups == 1 and max(w.dilation) == 1, "takes no groups or dilation")
        require(max(w.stride) > 1 and w.in_channels < TILE_COLUMNS, "gains only with a stride and under 8 channels")
        kernel = tuple(map(ceil_div, w.kernel, w.stride))
        *leading, width = (length + taps - 1 for length, taps in zip(w.out_size, kernel))
        # Rows and channels are rounded up so that loads are aligned. Negative padding crops the rows again.
        size = (*leading, round_up(width, TILE_COLUMNS))
        return dataclasses.replace(
            w,
            in_channels=round_up(w.in_channels * math.prod(w.stride), TILE_COLUMNS),
            size=size,
            kernel=kernel,
            stride=(1,) * len(size),
            padding=(*[(0, 0)] * len(leading), (0, width - size[-1])),
            kernel_layout="OIK",
            flip=False,
            bias_gradient=None,
        )

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        w, inner = workload, self.inner_workload(workload)
        if w.direction == FORWARD:
            operands = _phases(w, inner, inputs[0]), _taps(w, inner, inputs[1]), *inputs[2:]
            return self.inner.compute(cfg, inner, target, *operands)
        (folded,) = self.inner.compute(cfg, inner, target, inputs[0], _phases(w, inner, inputs[1]))

        def gradient(*index: Any) -> Any:
            out_channel, channel, taps = w.kernel_coordinates(index)
            phase = sum(tap % step * stride for tap, step, stride in zip(taps, w.stride, row_major(w.stride)))
            return folded(out_channel, phase * w.in_channels + channel, *(t // s for t, s in zip(taps, w.stride)))

        return [te.compute(w.outputs[0].shape, gradient, f"{w.op}_unfolded"), *bias_gradient(w, inputs)]

    def schedule(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, s: s_tir.Schedule) -> None:
        s.unroll(bind_elements(s, s.get_sblock(f"{workload.op}_phases"), per_thread=8))


def _unfold(w: ConvWorkload, channel: Any, coarse: Any) -> tuple[Any, Any, list[Any]]:
    """From a channel and a pixel or tap of the folded problem: whether they exist, and the original ones."""
    phase = channel // w.in_channels
    fine = [at * step + phase // stride % step for at, step, stride in zip(coarse, w.stride, row_major(w.stride))]
    return phase < math.prod(w.stride), channel % w.in_channels, fine


def _phases(w: ConvWorkload, inner: ConvWorkload, data: te.Tensor) -> te.Tensor:
    def element(*index: Any) -> Any:
        image, folded, coarse = take_apart(w.layout, index)
        exists, channel, padded = _unfold(w, folded, coarse)
        pixel = [at - before for at, (before, _) in zip(padded, w.padding)]
        inside = te.all(exists, *(at >= 0 for at in pixel), *(at < n for at, n in zip(pixel, w.size)))
        return te.if_then_else(inside, data(*lay_out(w.layout, image, channel, pixel)), tirx.const(0, w.dtype))

    return te.compute(lay_out(w.layout, w.batch, inner.in_channels, inner.size), element, f"{w.op}_phases")


def _taps(w: ConvWorkload, inner: ConvWorkload, kernel: te.Tensor) -> te.Tensor:
    def element(*index: Any) -> Any:
        exists, channel, taps = _unfold(w, index[1], index[2:])
        inside = te.all(exists, *(tap < count for tap, count in zip(taps, w.kernel)))
        return te.if_then_else(inside, kernel(*w.kernel_index(index[0], channel, taps)), tirx.const(0, w.dtype))

    return te.compute(inner.inputs[1].shape, element, f"{w.op}_taps")
