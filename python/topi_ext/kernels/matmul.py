"""Matrix products: a block's main loop over tiles in shared memory, and a batched product built on it.

They run on tensor cores, or with plain multiply-adds for float32 that may not be rounded.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tvm import tirx

from ..runtime.workload import itemsize
from . import builder as k
from .builder import Array, Expr
from .memory import VECTOR_BYTES, copy_async, move, pipelined
from .tensor_core import TILE_COLUMNS, TILE_ROWS, WARP, load_matrices, multiply_add

# From a row and a column, or a tile's own two coordinates: whether the element exists, and its index.
Place = Callable[[Expr, Expr], tuple[Expr, Expr]]
_BLOCK = 16  # Rows or columns in one load of fragments.


class Tile(NamedTuple):
    """An operand in shared memory: `length` rows or columns of the result, by `depth` terms of its sums."""

    length: int
    depth: int
    dtype: str
    depth_first: bool  # Whether depth is the outer axis in memory.

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // itemsize(self.dtype)

    @property
    def pitch(self) -> int:
        """Padded so that fragments load without bank conflicts."""
        return self.length + 8 if self.depth_first else self.depth + self.vector

    @property
    def size(self) -> int:
        return self.pitch * (self.depth if self.depth_first else self.length)

    def index(self, along: Expr, deep: Expr) -> Expr:
        return deep * self.pitch + along if self.depth_first else along * self.pitch + deep

    def fill(self, stage: Array, at: Expr, source: Array, place: Place, thread: Expr, threads: int) -> None:
        """Starts copying the tile to stage[at:], with zeros for what does not exist."""
        outer, inner = (self.depth, self.length) if self.depth_first else (self.length, self.depth)
        for line, start in _vectors(outer, inner, self.vector, thread, threads):
            exists, index = place(start, line) if self.depth_first else place(line, start)
            copy_async(stage, at + line * self.pitch + start, source, index, self.vector, exists)


def _vectors(lines: int, length: int, width: int, thread: Expr, threads: int) -> Iterable[tuple[Expr, Expr]]:
    """Deals out the (line, start) of vectors. A thread keeps its start, so that its addresses differ by constants."""
    across = math.gcd(length // width, threads)
    down = threads // across
    own_line, own_vector = k.unravel(thread, [down, across])
    for turn in k.unrolled(k.ceil_div(lines, down)):
        with k.when(k.any_of(lines % down == 0, turn * down + own_line < lines)):
            for part in k.unrolled(length // width // across):
                yield turn * down + own_line, (part * across + own_vector) * width


class BlockProduct:
    """One block's sums over tiles `a` (rows) and `b` (columns), shared among a grid of warps."""

    def __init__(self, a: Tile, b: Tile, warps: Sequence[int], tensor_cores: bool) -> None:
        self.a, self.b, self.warps, self.tensor_cores = a, b, warps, tensor_cores
        self.threads = math.prod(warps) * WARP
        self.warp_rows, self.warp_columns = a.length // warps[0], b.length // warps[1]
        self._tiles = (self.warp_rows // TILE_ROWS, self.warp_columns // TILE_COLUMNS)
        self.sums_per_thread = self.warp_rows * self.warp_columns // WARP
        self.steps = a.depth // (2 * a.vector)  # One `mma` takes 32 bytes of depth.

    @property
    def is_whole(self) -> bool:
        """Whether every warp gets whole fragments."""
        return self.a.length % (self.warps[0] * _BLOCK) == 0 and self.b.length % (self.warps[1] * _BLOCK) == 0

    def begin(self, thread: Expr) -> None:
        self._thread = thread
        down, across, self._lane = k.unravel(thread, [*self.warps, WARP])
        self._first_row, self._first_column = down * self.warp_rows, across * self.warp_columns
        self._row, self._pair = k.unravel(self._lane, [8, 4])
        self._sums = k.local("sums", self.sums_per_thread, "float32")
        self._sums.clear()

    def multiply(self, a: Array, a_at: Expr, b: Array, b_at: Expr, steps: range | None = None) -> None:
        """Adds some or all steps of the product of the tiles at a[a_at:] and b[b_at:]."""
        steps, per_step = range(self.steps) if steps is None else steps, 2 * self.a.vector
        a_at, b_at = a_at + self.a.index(self._first_row, 0), b_at + self.b.index(self._first_column, 0)
        if not self.tensor_cores:
            for deep in k.serial(len(steps) * per_step):
                self._multiply_exactly(a, a_at, b, b_at, steps.start * per_step + deep)
            return
        for step in k.unrolled(len(steps)):
            deep = (steps.start + step) * per_step
            rows = self._fragments(self.a, a, a_at + self.a.index(0, deep), self.warp_rows, depth_inner=False)
            columns = self._fragments(self.b, b, b_at + self.b.index(0, deep), self.warp_columns, depth_inner=True)
            for j in k.unrolled(self._tiles[1]):
                for i in k.unrolled(self._tiles[0]):
                    multiply_add(self.a.dtype, self._sums, self._sums_at(i, j), rows, 4 * i, columns, 2 * j)

    def _sums_at(self, i: Expr, j: Expr) -> Expr:
        return (i * self._tiles[1] + j) * 4

    def _fragments(self, tile: Tile, stage: Array, at: Expr, length: int, depth_inner: bool) -> Array:
        """Four registers for each 16 rows or columns: two halves of those by two halves of the step's depth."""
        registers = k.local("fragments", length // _BLOCK * 4, "uint32")

        def halves(register: Expr) -> tuple[Expr, Expr]:
            along, deep = (register // 2, register % 2) if depth_inner else (register % 2, register // 2)
            return along * 8, deep * tile.vector

        for block in k.unrolled(length // _BLOCK):
            start = at + tile.index(block * _BLOCK, 0)
            if tile.depth_first and itemsize(tile.dtype) == 4:  # `ldmatrix` transposes only 16-bit elements.
                for register in range(4):
                    along, deep = halves(register)
                    value = stage[start + tile.index(along + self._row, deep + self._pair)]
                    registers[4 * block + register] = tirx.reinterpret("uint32", value)
            else:
                along, deep = halves(self._lane // 8)
                line = tile.index(along, deep) + self._lane % 8 * tile.pitch
                load_matrices(registers, 4 * block, 4, stage.at(start + line), tile.depth_first)
        return registers

    def _multiply_exactly(self, a: Array, a_at: Expr, b: Array, b_at: Expr, deep: Expr) -> None:
        for i in k.unrolled(self._tiles[0]):
            for j in k.unrolled(self._tiles[1]):
                for part in k.unrolled(4):
                    left = a[a_at + self.a.index(i * TILE_ROWS + part // 2 * 8 + self._row, deep)]
                    right = b[b_at + self.b.index(j * TILE_COLUMNS + 2 * self._pair + part % 2, deep)]
                    self._sums[self._sums_at(i, j) + part] += left * right

    def _pairs(self, dtype: str) -> Iterable[tuple[Expr, Expr, Array]]:
        """The row, the first column and the values of each two neighbouring sums that this thread holds."""
        for i in k.unrolled(self._tiles[0]):
            for half in k.unrolled(2):
                for j in k.unrolled(self._tiles[1]):
                    pair = k.local("pair", 2, dtype)
                    for side in range(2):
                        pair[side] = self._sums[self._sums_at(i, j) + 2 * half + side]
                    row = self._first_row + i * TILE_ROWS + half * 8 + self._row
                    yield row, self._first_column + j * TILE_COLUMNS + 2 * self._pair, pair

    def store_pairs(self, out: Array, place: Place) -> None:
        """Writes the sums straight from registers, which fills whole sectors only in float32."""
        for row, column, pair in self._pairs(out.dtype):
            exists, index = place(row, column)
            with k.when(exists):
                move(out, index, pair, 0, 2)

    def staging(self, dtype: str, by_column: bool = False) -> tuple[int, str]:
        """The shared memory that `store` needs."""
        return self._result(dtype, by_column).size, dtype

    def _result(self, dtype: str, by_column: bool) -> Tile:
        return Tile(self.b.length, self.a.length, dtype, depth_first=not by_column)

    def store(
        self, staging: Array, out: Array, place: Place, width: int, by_column: bool = False, add: Expr = False
    ) -> None:
        """Writes the sums in vectors of `width` along rows, or along columns. `staging` may overlay the tiles.

        Where `add` holds, they are added to what is there.
        """
        result = self._result(out.dtype, by_column)
        k.barrier()
        for row, column, pair in self._pairs(out.dtype):
            if by_column:
                for side in range(2):
                    staging[result.index(column + side, row)] = pair[side]
            else:
                move(staging, result.index(column, row), pair, 0, 2)
        k.barrier()
        lines, length = (self.b.length, self.a.length) if by_column else (self.a.length, self.b.length)
        for line, start in _vectors(lines, length, width, self._thread, self.threads):
            exists, index = place(start, line) if by_column else place(line, start)
            with k.when(exists):
                values = k.local("values", width, out.dtype)
                values.clear()  # TVM shrinks an array that is reached only through its address.
                move(values, 0, staging, line * result.pitch + start, width)
                if add is not False:
                    earlier = k.local("earlier", width, out.dtype)
                    move(earlier, 0, out, index, width, add)
                    for v in k.unrolled(width):
                        values[v] += earlier[v]
                move(out, index, values, 0, width)


class Matrix(NamedTuple):
    """A batch of matrices in global memory. `index` takes the matrix, then (length, depth) or (row, column).

    An operand is zero past its `shape`. Its inner axis is a whole number of aligned 16-byte vectors.
    """

    array: Array
    shape: tuple[int, int]
    index: Callable[[Expr, Expr, Expr], Expr]

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.array, (self.shape[1], self.shape[0]), lambda matrix, i, j: self.index(matrix, j, i))

    def place(self, matrix: Expr, starts: Sequence[Expr], covered: Sequence[int]) -> Place:
        """For the tile at `starts`. Tiles reach as far as `covered`."""

        def place(*within: Expr) -> tuple[Expr, Expr]:
            at = [start + step for start, step in zip(starts, within)]
            inside = (k.any_of(reach <= n, i < n) for i, n, reach in zip(at, self.shape, covered))
            return k.all_of(*inside), self.index(matrix, *at)

        return place


class Matmul:
    """A kernel for `batch` products of `shape` (rows, columns, depth), with the depth shared among `splits` blocks."""

    def __init__(
        self,
        product: BlockProduct,
        batch: int,
        shape: Sequence[int],
        slots: int,
        out_dtype: str,
        by_column: bool = False,
        splits: int = 1,
    ) -> None:
        self.product, self.by_column = product, by_column
        slabs = k.ceil_div(shape[2], product.a.depth)
        self.turns = k.ceil_div(slabs, splits)
        self.splits, self.slots = k.ceil_div(slabs, self.turns), min(slots, self.turns + (self.turns > 1))
        self.grid = [self.splits, k.ceil_div(shape[0], product.a.length), batch, k.ceil_div(shape[1], product.b.length)]
        self.covered = [self.grid[1] * product.a.length, self.grid[3] * product.b.length]
        self.use = math.prod(shape[:2]) / math.prod(self.covered)
        self._batch = batch
        self._stages = [(self.slots * tile.size, tile.dtype) for tile in (product.a, product.b)]
        self._staging = product.staging(out_dtype, by_column)
        self.shared_bytes = max(k.shared_bytes(*self._stages), k.shared_bytes(self._staging))
        self.registers = product.sums_per_thread + (product.warp_rows + product.warp_columns) // 4 + 32

    def launch(self, a: Matrix, b: Matrix, out: Matrix, width: int, resident: int, add: Expr = False) -> None:
        """`out` has a matrix for each split of each product: split x batch + product. See `BlockProduct.store`."""
        product, slab = self.product, self.product.a.depth
        with k.launch(math.prod(self.grid), product.threads, resident) as (block, thread):
            *stages, staging = k.shared(*self._stages, reused_as=self._staging)
            split, row_block, matrix, column_block = k.unravel(block, self.grid)
            starts = [row_block * product.a.length, column_block * product.b.length]

            def fill(turn: Expr, slot: Expr) -> None:
                deep, depth = (split * self.turns + turn) * slab, self.splits * self.turns * slab
                for tile, stage, source, start, reach in zip(
                    (product.a, product.b), stages, (a, b), starts, self.covered
                ):
                    place = source.place(matrix, [start, deep], [reach, depth])
                    tile.fill(stage, slot * tile.size, source.array, place, thread, product.threads)

            product.begin(thread)
            for _, slot in pipelined(self.turns, self.slots, fill):
                product.multiply(stages[0], slot * product.a.size, stages[1], slot * product.b.size)
            place = out.place(split * self._batch + matrix, starts, self.covered)
            product.store(staging, out.array, place, width, self.by_column, add)
