"""Backward-data: one product gives the columns' gradients, from which the other three follow."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.hopper import is_hopper
from ...kernels.pixel_rows import Chunk, chunks
from ...runtime.workload import TensorSpec
from .chunked import (
    ChunkedTemplate,
    Product,
    chunk_size,
    columns_matrix,
    columns_spec,
    define_product,
    takes_warpgroups,
)
from .column_operands import Operands
from .offsets import Offsets
from .packing import stage
from .part_sums import PartSums
from .tap_parts import ColumnPacking, taps_at_once
from .workload import DeformWorkload


class Work(NamedTuple):
    """A chunk. Once its operands are packed, `multiply` puts the columns' gradients in `scratch`."""

    packing: ColumnPacking
    chunk: Chunk
    data: Array
    offsets: Offsets
    data_grad: Array | None
    offset_grads: Sequence[Array]  # With the mask's. Empty if they are not wanted.
    scratch: dict[str, Array]
    operands: Operands
    multiply: Callable[[], None]


class ColumnsData(ChunkedTemplate):
    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing, kinds = self._packing(workload, target), [True] * is_hopper(target) + [False]
        copy = self._operands(packing, kinds[0]).weights_scratch
        cfg.define_knob("chunk", packing.chunk_choices(lambda images: self._scratch(cfg, packing, images), copy))
        define_product(cfg, packing, self._shape(packing, cfg["chunk"].val), warpgroups=kinds)

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        packing, images = self._packing(workload, target), cfg["chunk"].val
        return {
            **self._product(cfg, packing, target, images).features(),
            "chunks": k.ceil_div(workload.batch, images),
            "column_bytes": columns_spec(packing, images).nbytes,
        }

    def _packing(self, w: DeformWorkload, target: Target, taps: Chunk | None = None) -> ColumnPacking:
        return ColumnPacking(w, target, taps or Chunk(0, w.taps))

    def _operands(self, packing: ColumnPacking, warpgroups: bool) -> Operands:
        return Operands(packing, warpgroups)

    def _shape(self, packing: ColumnPacking, images: Expr) -> tuple[Expr, Expr, Expr]:
        return images * packing.pixels, packing.depth, packing.bundle_filters

    def _product(self, cfg: ConfigEntity, packing: ColumnPacking, target: Target, images: Expr) -> Product:
        depth_first = self._operands(packing, takes_warpgroups(cfg)).depth_first
        return Product(cfg, packing, target, self._shape(packing, images), depth_first, packing.w.dtype)

    def _scratch(self, cfg: ConfigEntity, packing: ColumnPacking, images: Expr) -> list[TensorSpec]:
        """What grows with the chunk."""
        return [columns_spec(packing, images), *self._operands(packing, False).scratch(images)]

    def _part_scratch(self, out: TensorSpec) -> list[TensorSpec]:
        """What sums the input's gradient over parts of the taps."""
        raise NotImplementedError

    def _all_scratch(self, cfg: ConfigEntity, packing: ColumnPacking, images: Expr) -> list[TensorSpec]:
        part = self._part_scratch(packing.layer.outputs[0]) * (packing.is_part and packing.w.gives_data)
        weights = self._operands(packing, takes_warpgroups(cfg)).weights_scratch
        return [*self._scratch(cfg, packing, images), *weights, *part]

    def _run(self, cfg: ConfigEntity, target: Target, work: Work) -> None:
        """Writes a chunk's gradients."""
        raise NotImplementedError

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        w, warpgroups, usual = workload, takes_warpgroups(cfg), workload.typical
        taps = taps_at_once(usual, lambda n: self._all_scratch(cfg, self._packing(usual, target, Chunk(0, n)), 1))
        largest = self._packing(w, target, Chunk(0, taps))
        fixed = self._operands(largest, warpgroups).weights_scratch
        images = chunk_size(cfg, largest, lambda images: self._scratch(cfg, largest, images), fixed)

        def emit(inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
            grad, data, kernel, *offset_and_mask = inputs
            grads = scratch.get("part", outputs[0]) if w.gives_data else None, outputs[w.gives_data :]

            def multiply(operands: Operands, chunk: Chunk) -> None:
                packing, product = operands.packing, self._product(cfg, operands.packing, target, chunk.count)
                matrices = (
                    operands.grads(),
                    operands.weights(),
                    columns_matrix(packing, scratch["columns"], chunk.count),
                )
                product.matmul.launch(*matrices, packing.vector, product.resident)

            for chunk in chunks(w.batch, images):
                for part in chunks(w.taps, taps):
                    packing = self._packing(w, target, part)
                    offsets, operands = packing.offsets(offset_and_mask), self._operands(packing, warpgroups)
                    operands.begin(grad, kernel, scratch, chunk)
                    product = functools.partial(multiply, operands, chunk)
                    self._run(cfg, target, Work(packing, chunk, data, offsets, *grads, scratch, operands, product))
                    if "part" in scratch:
                        PartSums(packing, outputs[0], scratch.get("low_halves")).add(scratch["part"])

        return stage(w, inputs, self._all_scratch(cfg, largest, images), emit, images)
