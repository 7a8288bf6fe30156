"""Forward and backward-weight as columns in memory, then one product batched over the bundles."""

import math
from collections.abc import Sequence

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.hopper import is_hopper
from ...kernels.memory import move, vector_width
from ...kernels.pixel_rows import Chunk, Rows, chunks
from ...kernels.resources import MULTIPROCESSORS
from ...runtime.workload import CHANNELS_FIRST, TensorSpec
from ..outlet import Outlet
from .chunked import ChunkedTemplate, Product, chunk_size, columns_matrix, columns_spec, define_product, weights_matrix
from .offsets import Offsets
from .packing import LINE_VECTORS, Packing, stage
from .patches import Patches
from .samplers import sample_vector
from .weights import Weights, by_filter
from .workload import DeformWorkload

_THREADS, _RESIDENT = 128, 5
_TAPS_IN_REGISTERS = 9


def _taps_last(packing: Packing) -> bool:
    """Whether columns can be [channel, tap], as the weights are, which then need no copy."""
    return packing.is_plain and packing.w.kernel_layout == "OIK" and packing.w.taps <= _TAPS_IN_REGISTERS


def _write_columns(
    packing: Packing, offsets: Offsets, image: Rows, chunk: Chunk, columns: Array, taps_last: bool
) -> None:
    w, width = packing.w, packing.vector
    vectors = packing.channels.width // width
    lanes = math.gcd(vectors, LINE_VECTORS)
    patches = Patches(chunk.count, w.out_size, _THREADS // lanes)
    grid, matrix = [patches.count, vectors // lanes], columns_matrix(packing, columns, chunk.count)
    with k.launch(math.prod(grid), _THREADS, _RESIDENT) as (block, thread):
        (patch, line), (member, lane) = k.unravel(block, grid), k.unravel(thread, [patches.size, lanes])
        exists, pixel = patches.pixel(patch, member)
        column = k.let((line * lanes + lane) * width)
        at_once = w.taps if w.taps <= _TAPS_IN_REGISTERS else 1
        done = k.local("done", width * at_once, w.dtype)
        with k.when(exists):
            for turn in k.serial(w.taps // at_once):
                for i in k.unrolled(at_once):
                    sample = sample_vector(packing, offsets, image, chunk, pixel, turn * at_once + i, column)
                    for v in k.unrolled(width):
                        done[v * at_once + i if taps_last else i * width + v] = packing.operand(k.let(sample(v)))
                if not taps_last:  # Only now, since the compiler moves no load above a store.
                    bundle, own = k.unravel(column, [packing.bundles, packing.bundle_width])
                    for i in k.unrolled(at_once):
                        at = matrix.index(bundle, pixel, (turn * at_once + i) * packing.bundle_width + own)
                        move(columns, at, done, i * width, width)
        if taps_last:
            # Lanes swap their runs, so that each store of theirs covers a whole line.
            (swap,) = k.shared((_THREADS * done.size, w.dtype))
            move(swap, thread * done.size, done, 0, done.size)
            k.barrier()
            with k.when(exists):
                for turn in k.unrolled(w.taps):
                    owner, part = k.unravel(turn * lanes + lane, [lanes, w.taps])
                    bundle, own = k.unravel((line * lanes + owner) * width, [packing.bundles, packing.bundle_width])
                    start = ((member * lanes + owner) * w.taps + part) * width
                    move(columns, matrix.index(bundle, pixel, own * w.taps + part * width), swap, start, width)


def _weights(packing: Packing) -> Weights:
    return Weights(packing) if _taps_last(packing) else by_filter(packing)


class Columns(ChunkedTemplate):
    name = "deform_columns.cuda"
    warpgroups = False

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        cfg.define_knob(
            "chunk", packing.chunk_choices(lambda images: self._scratch(packing, images), _weights(packing).scratch)
        )
        define_product(cfg, packing, self._shape(packing, cfg["chunk"].val), warpgroups=[self.warpgroups])

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        return self._product(cfg, Packing(workload, target), target, cfg["chunk"].val).features()

    def _scratch(self, packing: Packing, images: Expr) -> list[TensorSpec]:
        return [columns_spec(packing, images), *packing.image.scratch(images)]

    def _shape(self, packing: Packing, images: Expr) -> tuple[Expr, Expr, Expr]:
        return images * packing.pixels, packing.bundle_filters, packing.depth

    def _product(self, cfg: ConfigEntity, packing: Packing, target: Target, images: Expr) -> Product:
        by_column = packing.w.result_layout == CHANNELS_FIRST
        return Product(cfg, packing, target, self._shape(packing, images), (False, False), packing.out_dtype, by_column)

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        packing = Packing(workload, target)
        packed = _weights(packing)
        images = chunk_size(cfg, packing, lambda images: self._scratch(packing, images), packed.scratch)

        def emit(inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
            (data, kernel, *offset_and_mask), columns = inputs, scratch["columns"]
            outlet = Outlet.of(workload.epilogue, outputs)
            for chunk in chunks(workload.batch, images):
                image = packing.image.pack(data, scratch, chunk)
                with k.side_by_side():
                    _write_columns(
                        packing, Offsets(workload, *offset_and_mask), image, chunk, columns, _taps_last(packing)
                    )
                    weights = packed.pack(kernel, scratch, chunk.first <= 0)
                product = self._product(cfg, packing, target, chunk.count)
                operands = columns_matrix(packing, columns, chunk.count), weights_matrix(packing, weights)
                out, finished = packing.output(outlet.result, chunk), outlet.finished if outlet.steps else None
                product.matmul.launch(*operands, out, packing.output_width(), product.resident, finished=finished)

        return stage(workload, inputs, [*self._scratch(packing, images), *packed.scratch], emit, images)


class ColumnsWarpgroups(Columns):
    name = "deform_columns_wgmma.cuda"
    warpgroups = True

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        packing.require_warpgroups(LINE_VECTORS * packing.vector, target)
        super().define_knobs(cfg, workload, target)


class ColumnsWeight(ChunkedTemplate):
    name = "deform_columns_weight.cuda"

    def define_knobs(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> None:
        packing = Packing(workload, target)
        tiles = packing.bundles * k.ceil_div(packing.bundle_filters, 128) * k.ceil_div(packing.depth, 128)
        splits = max(1, min(2 * MULTIPROCESSORS // tiles, workload.batch * packing.pixels // 1024))
        cfg.define_knob("splits", [splits, 1])
        cfg.define_knob("chunk", packing.chunk_choices(lambda images: self._scratch(packing, images, splits)))
        kinds = [True] * is_hopper(target) + [False]
        shape, transposes = self._shape(packing, cfg["chunk"].val), workload.dtype == "float32"
        define_product(cfg, packing, shape, splits, kinds, transposes)

    def features(self, cfg: ConfigEntity, workload: DeformWorkload, target: Target) -> dict[str, float]:
        return self._product(cfg, Packing(workload, target), target, cfg["chunk"].val).features()

    def _is_direct(self, packing: Packing, images: Expr, splits: int) -> bool:
        """Whether one product gives the gradient as it lies in memory."""
        laid_out = _taps_last(packing) or (packing.is_plain and packing.w.kernel_layout == "OKI")
        return laid_out and images == packing.w.batch and splits == 1

    def _scratch(self, packing: Packing, images: Expr, splits: int) -> list[TensorSpec]:
        partial = [] if self._is_direct(packing, images, splits) else [packing.partial(splits)]
        rows = [*packing.image.scratch(images), *packing.grad.scratch(images)]
        if self._shares_rows(packing):
            rows = [max(rows, key=lambda spec: spec.size)._replace(name=packing.image.name)]
        return [columns_spec(packing, images), *rows, *partial]

    def _shares_rows(self, packing: Packing) -> bool:
        """Whether the gradient's copy replaces the image's. Of a lone image, a plain algorithm copies neither."""
        return packing.w.batch == 1 and packing.image.copies and packing.grad.copies

    def _shape(self, packing: Packing, images: Expr) -> tuple[Expr, Expr, Expr]:
        return packing.bundle_filters, packing.depth, images * packing.pixels

    def _product(self, cfg: ConfigEntity, packing: Packing, target: Target, images: Expr) -> Product:
        splits = cfg["splits"].val
        dtype = packing.out_dtype if self._is_direct(packing, images, splits) else "float32"
        return Product(cfg, packing, target, self._shape(packing, images), (True, True), dtype, splits=splits)

    def compute(
        self, cfg: ConfigEntity, workload: DeformWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        packing, splits = Packing(workload, target), cfg["splits"].val
        images = chunk_size(cfg, packing, lambda images: self._scratch(packing, images, splits))
        product, direct = self._product(cfg, packing, target, images), self._is_direct(packing, images, splits)

        def emit(inputs: Sequence[Array], outputs: Sequence[Array], scratch: dict[str, Array]) -> None:
            (grad, data, *offset_and_mask), columns = inputs, scratch["columns"]
            sums = outputs[0] if direct else scratch["partial"]
            for chunk in chunks(workload.batch, images):
                image = packing.image.pack(data, scratch, chunk)
                offsets, taps_last = Offsets(workload, *offset_and_mask), direct and _taps_last(packing)
                if self._shares_rows(packing):
                    _write_columns(packing, offsets, image, chunk, columns, taps_last)
                    rows = packing.grad.pack(grad, {packing.grad.name: image.array}, chunk)
                else:
                    with k.side_by_side():
                        rows = packing.grad.pack(grad, scratch, chunk)
                        _write_columns(packing, offsets, image, chunk, columns, taps_last)
                grads = packing.grad_matrix(rows, chunk)
                operands = grads.transposed, columns_matrix(packing, columns, chunk.count).transposed
                width, add = vector_width(sums.dtype, packing.depth), chunk.first > 0
                product.matmul.launch(*operands, weights_matrix(packing, sums), width, product.resident, add)
            if not direct:
                with k.when(isinstance(images, int) or (k.TURN + 1) * images >= workload.batch):
                    packing.finish_weights(sums, product.matmul.splits, outputs[0])

        scratch = self._scratch(packing, images, splits)
        if not direct:
            scratch[-1] = packing.partial(product.matmul.splits)
        return stage(workload, inputs, scratch, emit, images)
