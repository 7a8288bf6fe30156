"""Matrix products: a block's sums over tiles in shared memory, and the loop that feeds them.

They run on tensor cores, which take float32 as TF32. `float32_products.py` has those that keep its accuracy.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ..runtime.lengths import Length
from ..runtime.workload import itemsize
from . import builder as k
from .builder import Array, Expr
from .memory import VECTOR_BYTES, commit_copies, copy_async, move, wait_for_copies
from .registers import cleared, held
from .tensor_core import TILE_COLUMNS, TILE_ROWS, WARP, load_matrices, multiply_add

# From a row and a column, or a tile's own two coordinates: whether the element exists, and its index.
Place = Callable[[Expr, Expr], tuple[Expr, Expr]]
# Starts to copy the tiles of a turn into a slot, or zeros if that turn is not wanted.
Fill = Callable[[Expr, Expr, Expr], None]
_BLOCK = 16  # Rows or columns in one load of fragments.


@dataclass(frozen=True)
class Tile:
    """An operand in shared memory: `length` rows or columns of the result, by `depth` terms of its sums."""

    length: int
    depth: int
    dtype: str
    depth_first: bool  # Whether depth is the outer axis in memory.
    swizzled: bool = False  # Rows of 128 bytes whose vectors are permuted, in place of padding.

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // itemsize(self.dtype)

    @property
    def pitch(self) -> int:
        """Padded so that fragments load without bank conflicts."""
        padding = 0 if self.swizzled else 8 if self.depth_first else self.vector
        return (self.length if self.depth_first else self.depth) + padding

    @property
    def size(self) -> int:
        return self.pitch * (self.depth if self.depth_first else self.length)

    def index(self, along: Expr, deep: Expr) -> Expr:
        if self.swizzled and self.depth_first:  # Blocks of one row's length, each as deep as the tile.
            line, along, deep = 8 * self.vector, k.cast(along, "int32"), k.cast(deep, "int32")
            return (along & -line) * self.depth + deep * line + (along & line - 1 ^ (deep & 7) * self.vector)
        if self.swizzled:
            deep = k.cast(deep, "int32") ^ (k.cast(along, "int32") & 7) * self.vector
        return deep * self.pitch + along if self.depth_first else along * self.pitch + deep

    def fill(self, stage: Array, at: Expr, source: Array, place: Place, thread: Expr, threads: int) -> None:
        """Starts copying the tile to stage[at:], with zeros for what does not exist."""
        for along, deep in self.own_vectors(thread, threads):
            exists, index = place(along, deep)
            copy_async(stage, at + self.index(along, deep), source, index, self.vector, exists)

    def own_vectors(self, thread: Expr, threads: int) -> Iterable[tuple[Expr, Expr]]:
        """Where those that this thread copies start."""
        outer, inner = (self.depth, self.length) if self.depth_first else (self.length, self.depth)
        for line, start in _vectors(outer, inner, self.vector, thread, threads):
            yield (start, line) if self.depth_first else (line, start)


def _vectors(lines: int, length: int, width: int, thread: Expr, threads: int) -> Iterable[tuple[Expr, Expr]]:
    """Deals out the (line, start) of vectors. A thread keeps its start, so that its addresses differ by constants."""
    across = math.gcd(length // width, threads)
    down = threads // across
    own_line, own_vector = map(held, k.unravel(thread, [down, across]))
    for turn in k.unrolled(k.ceil_div(lines, down)):
        with k.when(k.any_of(lines % down == 0, turn * down + own_line < lines)):
            for part in k.unrolled(length // width // across):
                yield turn * down + own_line, (part * across + own_vector) * width


class BlockProduct:
    """One block's sums over tiles `a` (rows) and `b` (columns), shared among a grid of warps."""

    is_async = False
    own_stages: Sequence[tuple[int, str]] = ()  # Shared memory for `prepare`, which follows the two operands'.

    def __init__(self, a: Tile, b: Tile, warps: Sequence[int]) -> None:
        self.a, self.b, self.warps = a, b, warps
        self.threads = math.prod(warps) * WARP
        self.warp_rows, self.warp_columns = a.length // warps[0], b.length // warps[1]
        self._tiles = (self.warp_rows // TILE_ROWS, self.warp_columns // TILE_COLUMNS)
        self.sums_per_thread = self.warp_rows * self.warp_columns // WARP
        self.registers = self.sums_per_thread + (self.warp_rows + self.warp_columns) // 4
        self.steps = a.depth // (2 * a.vector)  # One `mma` takes 32 bytes of depth.

    @property
    def is_whole(self) -> bool:
        """Whether every warp gets whole fragments."""
        return self.a.length % (self.warps[0] * _BLOCK) == 0 and self.b.length % (self.warps[1] * _BLOCK) == 0

    def kernel_registers(self, plain: int) -> int:
        """What a kernel needs with this product, if with one of unsplit operands it would need `plain`."""
        return plain

    def begin(self, thread: Expr) -> None:
        self._thread = thread
        down, across, self._lane = map(held, k.unravel(thread, [*self.warps, WARP]))
        self._first_row, self._first_column = down * self.warp_rows, across * self.warp_columns
        self._row, self._pair = k.unravel(self._lane, [8, 4])
        self._sums = cleared("sums", self.sums_per_thread, "float32")

    def prepare(self, stages: Sequence[Array], slot: Expr, turn: Expr) -> None:
        """Work on this thread's own vectors of a turn's tiles, between their arrival and the barrier."""

    def multiply(self, a: Array, a_at: Expr, b: Array, b_at: Expr, steps: range | None = None) -> None:
        """Adds some or all steps of the product of the tiles at a[a_at:] and b[b_at:]."""
        steps, per_step = range(self.steps) if steps is None else steps, 2 * self.a.vector
        a_at, b_at = a_at + self.a.index(self._first_row, 0), b_at + self.b.index(self._first_column, 0)
        for step in k.unrolled(len(steps)):
            deep = (steps.start + step) * per_step
            rows = self._fragments(self.a, a, a_at, deep, self.warp_rows, depth_inner=False)
            columns = self._fragments(self.b, b, b_at, deep, self.warp_columns, depth_inner=True)
            self._multiply_fragments(self.a.dtype, rows, columns)

    def _multiply_fragments(self, dtype: str, rows: Array, columns: Array) -> None:
        for j in k.unrolled(self._tiles[1]):
            for i in k.unrolled(self._tiles[0]):
                multiply_add(dtype, self._sums, self._sums_at(i, j), rows, 4 * i, columns, 2 * j)

    def barrier(self) -> None:
        """After it, the tiles that threads wrote may be multiplied, and those that were may be overwritten."""
        k.barrier()

    def _finish(self) -> None:
        """Comes before the sums are read."""
        self.barrier()

    def _sums_at(self, i: Expr, j: Expr) -> Expr:
        return (i * self._tiles[1] + j) * 4

    def _fragments(self, tile: Tile, stage: Array, at: Expr, deep: Expr, length: int, depth_inner: bool) -> Array:
        """Four registers for each 16 rows or columns: two halves of those by two halves of the step's depth."""
        registers = k.local("fragments", length // _BLOCK * 4, "uint32")

        def halves(register: Expr) -> tuple[Expr, Expr]:
            along, down = (register // 2, register % 2) if depth_inner else (register % 2, register // 2)
            return along * 8, down * tile.vector

        by_element = tile.depth_first and itemsize(tile.dtype) == 4  # `ldmatrix` transposes only 16-bit elements.
        if by_element:
            own = held(at + tile.index(self._row, self._pair))
        else:
            own = held(at + tile.index(*halves(self._lane >> 3)) + (self._lane & 7) * tile.pitch)
        for block in k.unrolled(length // _BLOCK):
            start = own + tile.index(block * _BLOCK, deep)
            if by_element:
                for register in range(4):
                    value = stage[start + tile.index(*halves(register))]
                    registers[4 * block + register] = tirx.reinterpret("uint32", value)
            else:
                load_matrices(registers, 4 * block, 4, stage.at(start), tile.depth_first)
        return registers

    def _places(self) -> Iterable[tuple[Expr, Expr, Expr]]:
        """Of each two neighbouring sums that this thread holds: the row, the first column and the first register."""
        for i in k.unrolled(self._tiles[0]):
            for half in k.unrolled(2):
                for j in k.unrolled(self._tiles[1]):
                    row = self._first_row + i * TILE_ROWS + half * 8 + self._row
                    yield row, self._first_column + j * TILE_COLUMNS + 2 * self._pair, self._sums_at(i, j) + 2 * half

    def _pairs(self, dtype: str) -> Iterable[tuple[Expr, Expr, Array]]:
        """The same with their values."""
        for row, column, at in self._places():
            pair = k.local("pair", 2, dtype)
            for side in range(2):
                pair[side] = self._sums[at + side]
            yield row, column, pair

    def apply(self, change: Callable[[Expr, Expr, Expr], Expr]) -> None:
        """Replaces each finished sum by `change(row, column, sum)`."""
        self._finish()
        for row, column, at in self._places():
            for side in range(2):
                self._sums[at + side] = change(row, column + side, self._sums[at + side])

    def store_directly(self, out: Array, place: Place, transposed: bool) -> None:
        """Writes the sums, or their transpose, from registers, which fills whole sectors only in float32."""
        self._finish()
        for row, column, pair in self._pairs(out.dtype):
            for side in range(1 + transposed):
                exists, index = place(column + side, row) if transposed else place(row, column)
                with k.when(exists):
                    move(out, index, pair, side, 2 - transposed)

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
        self._finish()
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
                values = cleared("values", width, out.dtype)
                move(values, 0, staging, line * result.pitch + start, width)
                if add is not False:
                    earlier = k.local("earlier", width, out.dtype)
                    move(earlier, 0, out, index, width, add)
                    for v in k.unrolled(width):
                        values[v] += earlier[v]
                move(out, index, values, 0, width)


def main_loop(product: BlockProduct, stages: Sequence[Array], turns: Expr, slots: int, fill: Fill) -> None:
    """Multiplies the tiles of each turn, while those of the next turns are on their way."""
    steps, ahead = range(product.steps), slots - 1

    def multiply(slot: Expr, steps: range) -> None:
        product.multiply(stages[0], slot * product.a.size, stages[1], slot * product.b.size, steps)

    def start(turn: Expr, slot: Expr, wanted: Expr = True) -> None:
        fill(turn, slot, wanted)
        commit_copies()

    if isinstance(turns, int) and turns <= slots:
        for turn in k.unrolled(turns):
            start(turn, turn)
        for turn in range(turns):
            wait_for_copies(turns - 1 - turn)
            product.prepare(stages, turn, turn)
            product.barrier()
            multiply(turn, steps)
        return
    for turn in k.unrolled(ahead):
        start(turn, turn, isinstance(turns, int | Length) or turn < turns)
    slot, early = cleared("slot", 1, "int32"), len(steps) if product.is_async else 1
    for turn in k.serial(turns):
        wait_for_copies(ahead - 1)
        product.prepare(stages, slot[0], turn)
        product.barrier()
        # With no branch round it, the copies' arithmetic hides among the multiplications.
        multiply(slot[0], steps[:early])
        start(turn + ahead, held(k.select(slot[0] > 0, slot[0] - 1, ahead)), turn + ahead < turns)
        if early < len(steps):
            multiply(slot[0], steps[early:])
        slot[0] = k.select(slot[0] < ahead, slot[0] + 1, 0)
    wait_for_copies()
