"""Backward-data that sorts the samples by cell, and reads the columns' gradients once, on the tensor cores."""

import functools
import math

from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.deferred_pixels import DeferredPixels
from ...kernels.pixel_rows import InPlace
from ...kernels.resources import MULTIPROCESSORS
from ...runtime.workload import TensorSpec, itemsize
from .column_operands import GradInPlace, Operands
from .cuda_columns_data import ColumnsData, Work
from .packing import LINE_VECTORS
from .part_sums import PartSums, SummedImage, part_scratch
from .tap_parts import ColumnPacking
from .tap_samples import cell_sort, read_sample
from .window_gather import WindowGather
from .window_offset_gradient import write_offset_gradient
from .workload import DeformWorkload

_LONGEST_RUN = 32


class Windows(ColumnsData):
    name = "deform_windows.cuda"

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        require(workload.gives_data, "sorts for the input's gradient, which is not wanted")
        packing = self._packing(workload, target)
        wide = packing.group_width > LINE_VECTORS * packing.vector
        cfg.define_knob("vectors", [2 * LINE_VECTORS] * wide + [LINE_VECTORS])  # Of channels, in a warp's slab.
        super().define_knobs(cfg, workload, target)
        height = workload.size[-2]
        gather = self._gather(cfg, packing, cfg["chunk"].val, height)
        one_wave = k.ceil_div(height, max(1, MULTIPROCESSORS * gather.resident(target) // math.prod(gather.grid)))
        run = one_wave if one_wave <= _LONGEST_RUN else _LONGEST_RUN // 2
        cfg.define_knob("run", [run, k.ceil_div(run, 2), k.ceil_div(3 * run, 2)])  # Lines that a warp finishes.

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        packing, images = self._packing(workload, target), cfg["chunk"].val
        scratch = self._all_scratch(cfg, packing, images)
        require(packing.affords(images, scratch), "has too many slabs' corner sums for its chunk")
        return super().features(cfg, workload, target)

    def _operands(self, packing: ColumnPacking, warpgroups: bool) -> Operands:
        return (GradInPlace if GradInPlace.takes(packing) else Operands)(packing, warpgroups)

    def _gather(self, cfg: ConfigEntity, packing: ColumnPacking, images: Expr, run: int) -> WindowGather:
        sort = cell_sort(packing, images, ranked=packing.w.deterministic)
        return WindowGather(packing, sort, cfg["vectors"].val, run)

    def _scratch(self, cfg: ConfigEntity, packing: ColumnPacking, images: Expr) -> list[TensorSpec]:
        gather = self._gather(cfg, packing, images, 1)
        corner_sums = [gather.corner_sums] * packing.w.gives_offsets
        return [*super()._scratch(cfg, packing, images), *gather.sort.scratch, *corner_sums]

    def _part_scratch(self, out: TensorSpec) -> list[TensorSpec]:
        """A part's share in float32 would take twice the memory of a 16-bit result."""
        return part_scratch(out, in_place=itemsize(out.dtype) == 2)

    def _run(self, cfg: ConfigEntity, target: Target, work: Work) -> None:
        packing, chunk, scratch = work.packing, work.chunk, work.scratch
        gather = self._gather(cfg, packing, chunk.count, cfg["run"].val)
        assert work.data_grad
        image, out = (
            InPlace(array, packing.w.layout, packing.volume, packing.channels, chunk)
            for array in (work.data, work.data_grad)
        )
        if adds := "low_halves" in scratch and "part" not in scratch:
            out = SummedImage(*out)
            out.sums = PartSums(packing, work.data_grad, scratch["low_halves"])

        def write(n: Expr, pixel: Expr, column: Expr, sums: Array) -> None:
            earlier = out.read(n, pixel, column, sums.size) if adds else None
            out.write(n, pixel, column, [sums[v] + earlier[v] if earlier else sums[v] for v in range(sums.size)])

        read = functools.partial(read_sample, packing, chunk, work.offsets)
        gather.sort.run(read, scratch, work.operands.pack, work.multiply)
        gather.launch(scratch, image, out, target, adds)
        with k.side_by_side():
            DeferredPixels(gather.sort, scratch, scratch["columns"], write).launch()
            if work.offset_grads:
                write_offset_gradient(
                    packing, gather.sort, gather.corner_sums, scratch, image, work.offsets, work.offset_grads
                )
