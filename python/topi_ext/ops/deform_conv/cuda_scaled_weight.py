"""Backward-weight in TF32, by the float16 kernels: float16 has the same 11 bits, and powers of two restore the range.

Each channel of the input, of the output's gradient and of the mask has its own power, which is a factor of whole sums.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from tvm import te, tirx
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.atomics import clear
from ...kernels.builder import Array, Expr
from ...kernels.channel_sizes import measure_channels
from ...kernels.half_range import TOP, factor_and_unit
from ...kernels.memory import move, store, vector_width
from ...kernels.pixel_rows import Channels, Chunk, Repacker, Rows
from ...kernels.registers import held
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, TensorSpec
from .chunked import columns_spec
from .cuda_columns import ColumnsWeight
from .cuda_fused import fusing_pays
from .cuda_fused_weight import FusedWeightWarpgroups
from .packing import Packing
from .scheduled import DeformTemplate
from .workload import DeformWorkload

_THREADS = 256
_GRAD, _DATA, _OFFSET, _MASK = range(4)  # Places among the inputs.


class ScaledWeight(DeformTemplate):
    name = "deform_scaled_weight.cuda"
    defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        require(workload.tf32, "is for float32 that may be rounded to TF32")
        scaling = _Scaling(workload)
        columns = [columns_spec(Packing(scaling.narrow, target), workload.batch)] * scaling.keeps_columns
        scratch = sum(spec.nbytes for spec in (*scaling.copies.values(), *scaling.narrow.outputs, *columns))
        uncopied = workload.inputs[_GRAD].nbytes * (workload.batch == 1)  # Torchvision reads one image's in place.
        require(scratch <= Packing(workload, target).allowance - uncopied, "has too large copies")
        scaling.template.define_knobs(cfg, scaling.narrow, target)

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        scaling = _Scaling(workload)
        return scaling.template.features(cfg, scaling.narrow, target)

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        scaling = _Scaling(workload)
        sizes, *copies = k.extern("scaled", inputs, [scaling.sizes, *scaling.copies.values()], scaling.scale)
        operands = dict(enumerate(inputs)) | dict(zip(scaling.copies, copies))
        (sums,) = scaling.template.compute(cfg, scaling.narrow, target, *operands.values())
        return k.extern("restored", [sums, sizes], workload.outputs, scaling.restore)


class _Scaling:
    def __init__(self, w: DeformWorkload) -> None:
        self.w = w
        self.narrow = dataclasses.replace(
            w, dtype="float16", tf32=False, layout=CHANNELS_LAST, offset_dtype="float32", out_dtype="float32"
        )
        self.keeps_columns = not fusing_pays(self.narrow)
        self.template = ColumnsWeight() if self.keeps_columns else FusedWeightWarpgroups()
        specs = dict(enumerate(self.narrow.inputs))
        self._scaled = {place: spec.shape[-1] for place, spec in specs.items() if place != _OFFSET}  # Their channels.
        self._firsts = dict(zip(self._scaled, itertools.accumulate(self._scaled.values(), initial=0)))
        self.sizes = TensorSpec("sizes", (k.round_up(sum(self._scaled.values()), 4),), "uint32")
        self.copies = {
            place: spec._replace(name=f"scaled_{spec.name}")
            for place, spec in specs.items()
            if place in self._scaled or w.layout == CHANNELS_FIRST
        }

    def _factor_and_unit(self, sizes: Array, place: int, channel: Expr) -> Sequence[Expr]:
        """The mask comes to under 1, so that a sample stays within float16."""
        if place not in self._scaled:
            return 1.0, 1.0
        factor, unit = factor_and_unit(tirx.reinterpret("float32", sizes[self._firsts[place] + channel]))
        return (factor * 2.0**-TOP, unit * 2.0**TOP) if place == _MASK else (factor, unit)

    def scale(self, *arrays: Array) -> None:
        w, (sizes, *copies) = self.w, arrays[len(self.w.inputs) :]
        volumes = {place: math.prod(spec.shape[1:-1]) for place, spec in self.copies.items()}
        clear(sizes)
        with k.side_by_side():
            for place, channels in self._scaled.items():
                run = volumes[place] if w.layout == CHANNELS_FIRST else 1
                measure_channels(arrays[place], channels, run, sizes, self._firsts[place])
        with k.side_by_side():
            for (place, spec), copy in reversed([*zip(self.copies.items(), copies)]):  # The cache has the last ones.
                count = spec.shape[-1]
                repacker = Repacker(spec.name, w.layout, volumes[place], Channels(count, count, count), spec.dtype)

                def factor(channel: Expr, place: int = place) -> Expr:
                    return self._factor_and_unit(sizes, place, channel)[0]

                repacker.pack_scaled(arrays[place], Rows(copy, 0, count), Chunk(0, w.batch), factor)

    def restore(self, sums: Array, sizes: Array, out: Array) -> None:
        w, width = self.w, vector_width(sums.dtype, sums.size)
        with k.launch(k.ceil_div(sums.size, width * _THREADS), _THREADS) as (block, thread):
            first = held((block * _THREADS + thread) * width)
            with k.when(first < sums.size):
                values, done = k.local("values", width, sums.dtype), k.local("done", width, out.dtype)
                move(values, 0, sums, first, width)
                for v in range(width):
                    out_channel, member, taps = w.kernel_coordinates(k.unravel(first + v, w.outputs[0].shape))
                    channel = held(k.divide(out_channel, w.out_channels)[0] * w.in_channels + member)
                    group = k.divide(channel, w.channels // w.offset_groups)[0]
                    sample = group * w.taps + k.dot(taps, k.row_major(w.kernel))
                    units = [
                        self._factor_and_unit(sizes, place, at)[1]
                        for place, at in ((_GRAD, out_channel), (_DATA, channel), (_MASK, sample))
                    ]
                    done[v] = math.prod(units, start=values[v])
                store(out, first, done, 0, width)
