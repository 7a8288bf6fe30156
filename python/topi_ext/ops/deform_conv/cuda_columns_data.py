"""Backward-data: one product gives the columns' gradients, from which the other three follow."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.atomics import clear
from ...kernels.builder import Array, Expr
from ...kernels.cell_gather import CellGather
from ...kernels.cell_sort import CellSort
from ...kernels.deferred_pixels import DeferredPixels
from ...kernels.hopper import is_hopper
from ...kernels.pixel_rows import Chunk, InPlace, Repacker, chunks
from ...kernels.resources import MULTIPROCESSORS
from ...kernels.tensor_core import why_not_tensor_cores
from ...runtime.target import shared_memory_limit
from ...runtime.workload import TensorSpec
from .chunked import (
    ChunkedTemplate,
    Product,
    chunk_size,
    columns_matrix,
    columns_spec,
    define_product,
    takes_warpgroups,
    weights_matrix,
)
from .offset_gradient import OffsetGradient, scatters_in_pairs
from .offsets import Offsets
from .packing import LINE_VECTORS, Packing, stage
from .tap_samples import cell_sort, read_sample
from .weights import Weights, by_column, by_filter
from .window_gather import WindowGather
from .window_offset_gradient import write_offset_gradient
from .workload import DeformWorkload

_LONGEST_RUN = 32


class _Work(NamedTuple):
    """A chunk. `pack` launches copies of the product's operands, and `multiply` then puts it in `scratch`."""

    packing: Packing
    chunk: Chunk
    data: Array
    offsets: Offsets
    outputs: Sequence[Array]
    scratch: dict[str, Array]
    pack: Callable[[], None]
    multiply: Callable[[], None]


def _copies_by_column(packing: Packing, warpgroups: bool) -> bool:
    """Warpgroups cannot transpose float32, so they need the weights with their filters innermost."""
    return packing.w.dtype == "float32" and warpgroups


def _weights(packing: Packing, warpgroups: bool) -> Weights:
    return (by_column if _copies_by_column(packing, warpgroups) else by_filter)(packing)


class _ColumnsData(ChunkedTemplate):
    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        kinds = [True] * (is_hopper(target) and packing.tensor_cores) + [False]
        copy = _weights(packing, kinds[0]).scratch
        cfg.define_knob("chunk", packing.chunk_choices(lambda images: self._scratch(cfg, packing, images), copy))
        define_product(cfg, packing, self._shape(packing, cfg["chunk"].val), warpgroups=kinds)

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        packing, images = Packing(workload, target), cfg["chunk"].val
        return {
            **self._product(cfg, packing, target, images).features(),
            "chunks": k.ceil_div(workload.batch, images),
            "column_bytes": columns_spec(packing, images).nbytes,
        }

    def _shape(self, packing: Packing, images: Expr) -> tuple[Expr, Expr, Expr]:
        return images * packing.pixels, packing.depth, packing.bundle_filters

    def _product(self, cfg: ConfigEntity, packing: Packing, target: Target, images: Expr) -> Product:
        depth_first = False, not _copies_by_column(packing, takes_warpgroups(cfg))
        return Product(cfg, packing, target, self._shape(packing, images), depth_first, packing.w.dtype)

    def _scratch(self, cfg: ConfigEntity, packing: Packing, images: Expr) -> list[TensorSpec]:
        return [columns_spec(packing, images), *packing.grad.scratch(images)]

    def _run(self, cfg: ConfigEntity, target: Target, work: _Work) -> None:
        """Writes a chunk's three gradients."""
        raise NotImplementedError

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        packing = Packing(workload, target)
        by_column, weights = _copies_by_column(packing, takes_warpgroups(cfg)), _weights(packing, takes_warpgroups(cfg))
        images = chunk_size(cfg, packing, lambda images: self._scratch(cfg, packing, images), weights.scratch)

        def emit(inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
            grad, data, kernel, *offset_and_mask = inputs

            def pack(chunk: Chunk) -> None:
                weights.pack(kernel, scratch, chunk.first <= 0)
                packing.grad.pack(grad, scratch, chunk)

            def multiply(chunk: Chunk) -> None:
                grads = packing.grad_matrix(packing.grad.rows(grad, scratch, chunk), chunk)
                matrix = weights_matrix(packing, weights.array(kernel, scratch), by_column).transposed
                product = self._product(cfg, packing, target, chunk.count)
                out = columns_matrix(packing, scratch["columns"], chunk.count)
                product.matmul.launch(grads, matrix, out, packing.vector, product.resident)

            for chunk in chunks(workload.batch, images):
                steps = (functools.partial(step, chunk) for step in (pack, multiply))
                self._run(
                    cfg,
                    target,
                    _Work(packing, chunk, data, Offsets(workload, *offset_and_mask), outputs, scratch, *steps),
                )

        return stage(workload, inputs, [*self._scratch(cfg, packing, images), *weights.scratch], emit, images)


class Windows(_ColumnsData):
    """Sorts the samples by cell, and reads the columns' gradients once, for two products on the tensor cores."""

    name = "deform_windows.cuda"

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        reason = why_not_tensor_cores(workload.dtype, workload.tf32, target)
        require(reason is None, str(reason))
        packing = Packing(workload, target)
        wide = packing.group_width > LINE_VECTORS * packing.vector
        cfg.define_knob("vectors", [2 * LINE_VECTORS] * wide + [LINE_VECTORS])  # Of channels, in a warp's slab.
        super().define_knobs(cfg, workload, target)
        height = workload.size[-2]
        gather = WindowGather(packing, cell_sort(packing, cfg["chunk"].val), cfg["vectors"].val, height)
        one_wave = k.ceil_div(height, max(1, MULTIPROCESSORS * gather.resident(target) // math.prod(gather.grid)))
        run = one_wave if one_wave <= _LONGEST_RUN else _LONGEST_RUN // 2
        cfg.define_knob("run", [run, k.ceil_div(run, 2), k.ceil_div(3 * run, 2)])  # Lines that a warp finishes.

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        packing, images = Packing(workload, target), cfg["chunk"].val
        scratch = [*self._scratch(cfg, packing, images), *_weights(packing, takes_warpgroups(cfg)).scratch]
        require(packing.affords(images, scratch), "has too many slabs' corner sums for its chunk")
        return super().features(cfg, workload, target)

    def _sort(self, packing: Packing, images: Expr) -> CellSort:
        return cell_sort(packing, images, ranked=packing.w.deterministic)

    def _scratch(self, cfg: ConfigEntity, packing: Packing, images: Expr) -> list[TensorSpec]:
        gather = WindowGather(packing, self._sort(packing, images), cfg["vectors"].val, 1)
        return [*super()._scratch(cfg, packing, images), *gather.sort.scratch, gather.corner_sums]

    def _run(self, cfg: ConfigEntity, target: Target, work: _Work) -> None:
        packing, chunk, data, offsets, outputs, scratch, pack, multiply = work
        sort = self._sort(packing, chunk.count)
        gather = WindowGather(packing, sort, cfg["vectors"].val, cfg["run"].val)
        image = InPlace(data, packing.w.layout, packing.volume, packing.channels, chunk)
        out = image._replace(array=outputs[0])

        def write(n: Expr, pixel: Expr, column: Expr, sums: Array) -> None:
            out.write(n, pixel, column, [sums[v] for v in range(sums.size)])

        sort.run(functools.partial(read_sample, packing, chunk, offsets), scratch, pack, multiply)
        gather.launch(scratch, image, out, target)
        with k.side_by_side():
            DeferredPixels(sort, scratch, scratch["columns"], write).launch()
            write_offset_gradient(gather, scratch, image, offsets, outputs[1:])


class _BySample(_ColumnsData):
    """Goes through the samples for the gradients of the offsets and the mask, with plain multiply-adds."""

    scatters: bool

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        super().define_knobs(cfg, workload, target)
        packing = Packing(workload, target)
        teams = [OffsetGradient(packing, target, lanes, self.scatters) for lanes in (8, 4, 16)]
        fitting = [team.lanes for team in teams if k.shared_bytes(*team.shared) <= shared_memory_limit(target)]
        require(bool(fitting), "has too many taps to stage their offsets")
        cfg.define_knob("lanes", fitting)  # That share a sample.

    def _image_grad(self, packing: Packing) -> Repacker:
        if not self.scatters:
            return packing.image._replace(name="image_grad_rows", dtype=packing.out_dtype)
        plane = packing.group_width if scatters_in_pairs(packing) else packing.channels.width
        return packing.image._replace(name="image_grad_rows", dtype="float32", plane=plane)

    def _scratch(self, cfg: ConfigEntity, packing: Packing, images: Expr) -> list[TensorSpec]:
        copies = [*packing.image.scratch(images), *self._image_grad(packing).scratch(images)]
        sorting = [] if self.scatters else cell_sort(packing, images).scratch
        return [*super()._scratch(cfg, packing, images), *copies, *sorting]

    def _run(self, cfg: ConfigEntity, target: Target, work: _Work) -> None:
        packing, chunk, data, offsets, outputs, scratch, pack, multiply = work
        image_grad = self._image_grad(packing)
        image, sums = packing.image.rows(data, scratch, chunk), image_grad.rows(outputs[0], scratch, chunk)

        def pack_all() -> None:
            pack()
            packing.image.pack(data, scratch, chunk)

        sort = cell_sort(packing, chunk.count)
        if self.scatters:
            with k.side_by_side():
                clear(sums.array)
                pack_all()
            multiply()
        else:
            sort.run(functools.partial(read_sample, packing, chunk, offsets), scratch, pack_all, multiply)
        by_sample = OffsetGradient(packing, target, cfg["lanes"].val, self.scatters)
        by_sample.launch(chunk, image, scratch["columns"], offsets, outputs[1:], sums if self.scatters else None)
        if not self.scatters:
            gather = CellGather(sort, scratch, scratch["columns"], sums)
            gather.walk(cfg["run"].val)
            DeferredPixels(sort, scratch, scratch["columns"], gather.write).launch()
        image_grad.unpack(outputs[0], scratch, chunk)


class Sorted(_BySample):
    """Deterministic: sorts the samples by cell, and gathers the input's gradient."""

    name = "deform_sorted.cuda"
    scatters = False

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        super().define_knobs(cfg, workload, target)
        packing = Packing(workload, target)
        threads = cfg["chunk"].val * packing.volume * packing.channels.width // packing.vector
        run = max(run for run in (1, 2, 4, 8) if run == 1 or threads >= run * 480 * MULTIPROCESSORS)
        cfg.define_knob("run", [run, max(1, run // 2), 2 * run])  # Pixels that a gathering thread walks down.


class Atomic(_BySample):
    """Scatters the input's gradient with vector atomics, into float32."""

    name = "deform_atomic.cuda"
    scatters = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        require(not workload.deterministic, "adds with atomics, in no fixed order")
        super().define_knobs(cfg, workload, target)
