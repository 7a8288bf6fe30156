"""A kernel for a batch of matrix products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..runtime.lengths import Length, typical
from . import builder as k
from .builder import Array, Expr, held
from .matmul import BlockProduct, Place, main_loop


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices in global memory. `index` takes the matrix, then (length, depth) or (row, column).

    An operand is zero past its `shape`. Its inner axis is a whole number of aligned 16-byte vectors.
    """

    array: Array
    shape: tuple[Expr, Expr]
    index: Callable[[Expr, Expr, Expr], Expr]

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.array, (self.shape[1], self.shape[0]), lambda matrix, i, j: self.index(matrix, j, i))

    def place(self, matrix: Expr, starts: Sequence[Expr], covered: Sequence[Expr], wanted: Expr = True) -> Place:
        """For the tile at `starts`. Tiles reach as far as `covered`."""

        def place(*within: Expr) -> tuple[Expr, Expr]:
            at = [start + step for start, step in zip(starts, within)]
            inside = (
                k.any_of(isinstance(n, int) and reach <= n, i < n) for i, n, reach in zip(at, self.shape, covered)
            )
            return k.all_of(wanted, *inside), self.index(matrix, *at)

        return place


class Matmul:
    """A kernel for `batch` products of `shape` (rows, columns, depth), with the depth shared among `splits` blocks."""

    def __init__(
        self,
        product: BlockProduct,
        batch: int,
        shape: Sequence[Expr],
        slots: int,
        out_dtype: str,
        by_column: bool = False,
        splits: int = 1,
    ) -> None:
        self.product, self.by_column = product, by_column
        slabs = k.ceil_div(shape[2], product.a.depth)
        self.turns = k.ceil_div(slabs, splits)
        self.splits, self.slots = splits, max(2, slots)  # With a run-time depth, the last splits may sum nothing.
        if not isinstance(slabs, Length):
            self.splits, self.slots = k.ceil_div(slabs, self.turns), min(self.slots, self.turns)
        self.grid = [self.splits, k.ceil_div(shape[0], product.a.length), batch, k.ceil_div(shape[1], product.b.length)]
        self.covered = [self.grid[1] * product.a.length, self.grid[3] * product.b.length]
        self.use = typical(math.prod(shape[:2])) / typical(math.prod(self.covered))
        self._batch = batch
        self._stages = [(self.slots * tile.size, tile.dtype) for tile in (product.a, product.b)]
        self._stages += product.own_stages
        self._staging = product.staging(out_dtype, by_column)
        self.shared_bytes = max(k.shared_bytes(*self._stages), k.shared_bytes(self._staging))
        self.registers = product.kernel_registers(product.registers + 32)

    def launch(
        self,
        a: Matrix,
        b: Matrix,
        out: Matrix,
        width: int,
        resident: int,
        add: Expr = False,
        finished: Callable[..., Expr] | None = None,
    ) -> None:
        """`out` has a matrix for each split of each product: split x batch + product. See `BlockProduct.store`.

        `finished(sum, exists, column, index)` is stored in a sum's place. Its columns count on through the batch.
        """
        product, slab = self.product, self.product.a.depth
        with k.launch(math.prod(self.grid), product.threads, resident) as (block, thread):
            *stages, staging = k.shared(*self._stages, reused_as=self._staging)
            split, row_block, matrix, column_block = map(held, k.unravel(block, self.grid))
            starts = [row_block * product.a.length, column_block * product.b.length]
            operands = list(zip((product.a, product.b), stages, (a, b), starts, self.covered))

            def fill(turn: Expr, slot: Expr, wanted: Expr) -> None:
                deep, depth = (split * self.turns + turn) * slab, self.splits * self.turns * slab
                for tile, stage, source, start, reach in operands:
                    place = source.place(matrix, [start, deep], [reach, depth], wanted)
                    tile.fill(stage, slot * tile.size, source.array, place, thread, product.threads)

            product.begin(thread)
            main_loop(product, stages, self.turns, self.slots, fill)
            place = out.place(split * self._batch + matrix, starts, self.covered)

            def changed(row: Expr, column: Expr, value: Expr) -> Expr:
                assert finished
                exists, index = place(row, column)
                return finished(value, exists, matrix * out.shape[1] + starts[1] + column, index)

            if finished:
                product.apply(changed)
            product.store(staging, out.array, place, width, self.by_column, add)
