"""Backward-data: one product gives the columns' gradients, from which the other three follow."""

from collections.abc import Sequence

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.atomics import clear
from ...kernels.builder import Array, Expr
from ...kernels.pixel_rows import Chunk, Repacker, Rows, chunks
from ...kernels.resources import MULTIPROCESSORS
from ...runtime.lengths import Length
from ...runtime.target import shared_memory_limit
from ...runtime.workload import TensorSpec
from .cell_sort import CellSort
from .chunked import ChunkedTemplate, Product, chunk_size, columns_matrix, columns_spec, define_product, weights_matrix
from .gather import Gather
from .motion import Motion
from .motion_gradient import MotionGradient
from .packing import Packing, stage
from .workload import DeformWorkload


class _ColumnsData(ChunkedTemplate):
    scatters: bool

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        cfg.define_knob("chunk", packing.chunk_choices(lambda images: self._scratch(packing, images)))
        define_product(cfg, packing, self._shape(packing, cfg["chunk"].val))
        teams = [MotionGradient(packing, target, lanes, self.scatters) for lanes in (8, 4, 16)]
        fitting = [team.lanes for team in teams if k.shared_bytes(*team.shared) <= shared_memory_limit(target)]
        require(bool(fitting), "has too many taps to stage their offsets")
        cfg.define_knob("lanes", fitting)  # That share a sample.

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
        return Product(cfg, packing, target, self._shape(packing, images), (False, True), packing.w.dtype)

    def _image_grad(self, packing: Packing) -> Repacker:
        dtype = "float32" if self.scatters else packing.out_dtype
        return packing.image._replace(name="image_grad_rows", dtype=dtype, forced=self.scatters)

    def _scratch(self, packing: Packing, images: Expr) -> list[TensorSpec]:
        copies = (packing.grad, packing.image, self._image_grad(packing))
        sorting = [] if self.scatters else CellSort(packing, images).scratch
        return [columns_spec(packing, images), *(spec for copy in copies for spec in copy.scratch(images)), *sorting]

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        packing = Packing(workload, target)
        images = chunk_size(cfg, packing, lambda images: self._scratch(packing, images))
        image_grad = self._image_grad(packing)
        motion_gradient = MotionGradient(packing, target, cfg["lanes"].val, self.scatters)

        def emit(inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
            (grad, data, weights, *given), columns = inputs, scratch["columns"]
            motion = Motion(workload, *given)
            for chunk in chunks(workload.batch, images):
                grads = packing.grad_matrix(packing.grad.pack(grad, scratch, chunk), chunk)
                product, out = (
                    self._product(cfg, packing, target, chunk.count),
                    columns_matrix(packing, columns, chunk.count),
                )
                product.matmul.launch(
                    grads, weights_matrix(packing, weights).transposed, out, packing.vector, product.resident
                )
                image, sums = packing.image.pack(data, scratch, chunk), image_grad.rows(outputs[0], scratch, chunk)
                if self.scatters:
                    clear(sums.array)
                motion_gradient.launch(chunk, image, columns, motion, outputs[1:], sums if self.scatters else None)
                if not self.scatters:
                    _sort_and_gather(packing, chunk, motion, scratch, sums, cfg["run"].val)
                image_grad.unpack(outputs[0], scratch, chunk)

        grad, data, kernel, *motion = inputs
        scratch = self._scratch(packing, images)
        return stage(workload, [grad, data, packing.weights(kernel), *motion], scratch, emit, images)


def _sort_and_gather(
    packing: Packing, chunk: Chunk, motion: Motion, scratch: dict[str, Array], out: Rows, run: int
) -> None:
    sort = CellSort(packing, chunk.count)
    sort.run(chunk, motion, scratch)
    gather = Gather(sort, scratch, out)
    gather.walk(run)
    if isinstance(packing.pixels, Length) or packing.pixels * packing.w.taps > sort.crowd:
        gather.crowds()


class Sorted(_ColumnsData):
    """Deterministic: sorts the samples by cell, and gathers the input's gradient."""

    name = "deform_sorted.cuda"
    scatters = False

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        super().define_knobs(cfg, workload, target)
        packing = Packing(workload, target)
        threads = cfg["chunk"].val * packing.volume * packing.channels.width // packing.vector
        run = max(run for run in (1, 2, 4, 8) if run == 1 or threads >= run * 480 * MULTIPROCESSORS)
        cfg.define_knob("run", [run, max(1, run // 2), 2 * run])  # Pixels that a gathering thread walks down.


class Atomic(_ColumnsData):
    """Scatters the input's gradient with vector atomics, into float32."""

    name = "deform_atomic.cuda"
    scatters = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        require(not workload.deterministic, "adds with atomics, in no fixed order")
        super().define_knobs(cfg, workload, target)
