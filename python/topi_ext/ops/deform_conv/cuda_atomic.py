"""Backward-data that goes through the samples with plain multiply-adds, and needs no sort."""

import contextlib

from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.atomics import clear
from ...kernels.builder import Expr
from ...kernels.pixel_rows import Repacker
from ...runtime.target import shared_memory_limit
from ...runtime.workload import TensorSpec
from .cuda_columns_data import ColumnsData, Work
from .offset_gradient import OffsetGradient, scatters_in_pairs
from .tap_parts import ColumnPacking
from .workload import DeformWorkload


class Atomic(ColumnsData):
    """Scatters the input's gradient, if that is wanted, with vector atomics into float32."""

    name = "deform_atomic.cuda"

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        require(not (workload.deterministic and workload.gives_data), "adds with atomics, in no fixed order")
        super().define_knobs(cfg, workload, target)
        packing = self._packing(workload, target)
        teams = [OffsetGradient(packing, target, lanes) for lanes in (8, 4, 16)]
        fitting = [team.lanes for team in teams if k.shared_bytes(*team.shared) <= shared_memory_limit(target)]
        require(bool(fitting), "has too many taps to stage their offsets")
        cfg.define_knob("lanes", fitting)  # That share a sample.

    def _image_grad(self, packing: ColumnPacking) -> Repacker:
        plane = packing.group_width if scatters_in_pairs(packing) else packing.channels.width
        return packing.image._replace(name="image_grad_rows", dtype="float32", plane=plane)

    def _scratch(self, cfg: ConfigEntity, packing: ColumnPacking, images: Expr) -> list[TensorSpec]:
        for_offsets = packing.image.scratch(images) * packing.w.gives_offsets
        for_data = self._image_grad(packing).scratch(images) * packing.w.gives_data
        return [*super()._scratch(cfg, packing, images), *for_offsets, *for_data]

    def _part_scratch(self, out: TensorSpec) -> list[TensorSpec]:
        """Every part adds to the same float32 rows."""
        return []

    def _run(self, cfg: ConfigEntity, target: Target, work: Work) -> None:
        packing, chunk, data, offsets, data_grad, offset_grads, scratch, operands, multiply = work
        image = packing.image.rows(data, scratch, chunk) if offset_grads else None
        image_grad = self._image_grad(packing)
        sums = image_grad.rows(data_grad, scratch, chunk) if data_grad else None
        clears_always = sums and not packing.is_part
        if sums and packing.is_part and (is_first := packing.taps.first <= 0) is not False:
            with k.when(is_first):
                clear(sums.array)
        # The host may skip the operands' copies, so neither can lead a group.
        with k.side_by_side() if clears_always or (image and packing.image.copies) else contextlib.nullcontext():
            if sums and clears_always:
                clear(sums.array)
            if image:
                packing.image.pack(data, scratch, chunk)
            operands.pack()
        multiply()
        by_sample = OffsetGradient(packing, target, cfg["lanes"].val)
        by_sample.launch(chunk, image, scratch["columns"], offsets, offset_grads, sums)
        if data_grad and packing.is_last is not False:
            with k.when(packing.is_last):
                image_grad.unpack(data_grad, scratch, chunk)
