"""The operands of the product that gives the columns' gradients: the output's gradient and the weights."""

from ...kernels import builder as k
from ...kernels.batched_matmul import Matrix
from ...kernels.builder import Array, Expr
from ...kernels.pixel_rows import Chunk
from ...runtime.lengths import typical
from ...runtime.workload import CHANNELS_FIRST, TensorSpec, itemsize
from .chunked import weights_matrix
from .tap_parts import ColumnPacking
from .weights import by_column, by_filter


class Operands:
    """The gradient as a row for each pixel. All but the scratch's description needs `begin` first."""

    def __init__(self, packing: ColumnPacking, warpgroups: bool) -> None:
        # Warpgroups want float32 weights with their filters innermost. Split ones pass through registers anyway, and
        # are turned there, which is slower, if that spares a copy that would be large beside an image's columns.
        is_large = 16 * packing.bundle_filters > typical(packing.pixels)
        spares_copy = packing.splits and is_large and not by_filter(packing).scratch
        self.packing, self._by_column = packing, packing.w.dtype == "float32" and warpgroups and not spares_copy
        self._weights = (by_column if self._by_column else by_filter)(packing)
        self.depth_first = False, not self._by_column
        self.weights_scratch = self._weights.scratch

    def scratch(self, images: Expr) -> list[TensorSpec]:
        return self.packing.grad.scratch(images)

    def begin(self, grad: Array, kernel: Array, scratch: dict[str, Array], chunk: Chunk) -> None:
        self._grad, self._kernel, self._scratch, self._chunk = grad, kernel, scratch, chunk

    def pack(self) -> None:
        """Launches copies, which may run side by side."""
        self._weights.pack(self._kernel, self._scratch, self._chunk.first <= 0)
        if (is_new := self.packing.taps.first <= 0) is not False:
            with k.when(is_new):
                self._pack_grad()

    def _pack_grad(self) -> None:
        self.packing.grad.pack(self._grad, self._scratch, self._chunk)

    def grads(self) -> Matrix:
        return self.packing.grad_matrix(self.packing.grad.rows(self._grad, self._scratch, self._chunk), self._chunk)

    def weights(self) -> Matrix:
        stored = self._weights.array(self._kernel, self._scratch)
        return weights_matrix(self.packing, stored, self._by_column).transposed


class GradInPlace(Operands):
    """A channels-first gradient, read where it lies."""

    def __init__(self, packing: ColumnPacking, warpgroups: bool) -> None:
        super().__init__(packing, warpgroups)
        self.depth_first = True, True

    @staticmethod
    def takes(packing: ColumnPacking) -> bool:
        w = packing.w
        return w.layout == CHANNELS_FIRST and itemsize(w.dtype) == 2 and packing.pixels % packing.vector == 0

    def scratch(self, images: Expr) -> list[TensorSpec]:
        return []

    def _pack_grad(self) -> None:
        pass

    def grads(self) -> Matrix:
        packing, chunk, grad = self.packing, self._chunk, self._grad

        def index(bundle: Expr, pixel: Expr, member: Expr) -> Expr:
            n, flat = k.unravel(pixel, [chunk.count, packing.pixels])
            place = [chunk.first + n, bundle * packing.bundle_filters + member, flat]
            return grad.offset(place, [packing.w.filters * packing.pixels, packing.pixels, 1])

        return Matrix(grad, (chunk.count * packing.pixels, packing.bundle_filters), index)
