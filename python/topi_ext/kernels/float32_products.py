"""A block's float32 products whose operands need work on their way to the tensor cores.

They get the corrections of `split.py`, or they lie depth first, which `wgmma` takes only in 16 bits.
"""

from collections.abc import Iterable, Sequence

from . import builder as k
from . import hopper
from .builder import Array, Expr
from .matmul import BlockProduct, Place, Tile
from .memory import copy_async, move
from .registers import cleared, held
from .resources import REGISTER_FILE
from .split import Carry, corrections, needs_carry
from .tensor_core import load_matrices
from .warpgroup import WarpgroupProduct


class _Carrying(BlockProduct):
    """Carries its sums if they are long."""

    _carries: bool
    _carry: Carry | None = None

    def begin(self, thread: Expr) -> None:
        super().begin(thread)
        self._carry = Carry(self._sums) if self._carries else None

    def _count_tile(self) -> None:
        if self._carry:
            self._carry.count(self.a.depth)

    def _finish(self) -> None:
        super()._finish()
        if self._carry:
            self._carry.finish()
            self._carry = None


class SplitProduct(_Carrying):
    """By `mma.sync`. Each warp works out the corrections of the fragments that it loads."""

    def __init__(self, a: Tile, b: Tile, warps: Sequence[int], depth: Expr = None) -> None:
        super().__init__(a, b, warps)
        self._carries = needs_carry(depth)

    def kernel_registers(self, plain: int) -> int:
        """No tile is refused for its carry, which is used so seldom that it may spill."""
        wanted = plain + self._carries * self.sums_per_thread // 2 + 4
        return max(plain, min(wanted, REGISTER_FILE // self.threads, 255))

    def multiply(self, a: Array, a_at: Expr, b: Array, b_at: Expr, steps: range | None = None) -> None:
        super().multiply(a, a_at, b, b_at, steps)
        if steps is None or steps.stop == self.steps:
            self._count_tile()

    def _multiply_fragments(self, dtype: str, rows: Array, columns: Array) -> None:
        super()._multiply_fragments(dtype, rows, columns)
        super()._multiply_fragments("bfloat16", corrections(rows, False), corrections(columns, True))


class _Squares(Tile):
    """A depth-first tile as squares of 4 x 4, each of which one thread copies and later transposes."""

    @property
    def size(self) -> int:
        return self.length * self.depth

    def squares(self, thread: Expr, threads: int) -> Iterable[tuple[Expr, Expr, list[Expr]]]:
        """This thread's: where each starts, and where its lines lie in the stage.

        Two lanes share a sector of global memory, and eight write all the banks of a swizzled tile.
        """
        side, count = self.vector, self.size // self.vector**2
        for number in k.shared_out(count, thread, threads, unroll=True):
            pair, down, across = k.unravel(number, [1, self.depth // side, 2])
            yield (2 * pair + across) * side, down * side, [(line * count + number) * side for line in range(side)]

    def fill(self, stage: Array, at: Expr, source: Array, place: Place, thread: Expr, threads: int) -> None:
        for along, deep, starts in self.squares(thread, threads):
            for line, start in enumerate(starts):
                exists, index = place(along, deep + line)
                copy_async(stage, at + start, source, index, self.vector, exists)


class PreparedProduct(_Carrying, WarpgroupProduct):
    """By `wgmma`. A goes through registers, and the block writes B's transpose and corrections to tiles of its own."""

    def __init__(self, rows: int, columns: int, splits: bool, depth_first: Sequence[bool], depth: Expr = None) -> None:
        super().__init__(rows, columns, "float32")
        self._splits, self._carries, self._swizzled_b = splits, splits and needs_carry(depth), self.b
        if depth_first[0]:
            self.a = Tile(rows, self.a.depth, "float32", True)
        if depth_first[1]:
            self.b = _Squares(columns, self.b.depth, "float32", True)
        self._own_size = (splits + depth_first[1]) * self.b.size
        self.own_stages = [(2 * self._own_size, "float32")]  # The last turn's product may still be reading one half.

    def kernel_registers(self, plain: int) -> int:
        return plain + self._carries * self.sums_per_thread // 2 + self._splits * 4 * self.steps

    def prepare(self, stages: Sequence[Array], slot: Expr, turn: Expr) -> None:
        (_, b, self._own), side = stages, self.b.vector
        self._own_at = held(turn % 2 * self._own_size)
        self._corrections_at = self._own_at + self._own_size - self.b.size
        values = k.local("values", side, "float32")
        if not isinstance(self.b, _Squares):
            # All loads come first, since the compiler moves none above a store.
            loaded = k.local("loaded", k.round_up(k.ceil_div(self.b.size, self.threads), side), "float32")
            for at, along, deep in self._own_vectors():
                move(loaded, at, b, slot * self.b.size + self.b.index(along, deep), side)
            for at, along, deep in self._own_vectors():
                move(values, 0, loaded, at, side)
                self._write_own(values, along, deep)
            return
        for along, deep, starts in self.b.squares(self._thread, self.threads):
            square = k.local("square", side * side, "float32")
            for line, start in enumerate(starts):
                move(square, line * side, b, slot * self.b.size + start, side)
            for column in range(side):
                for line in range(side):
                    values[line] = square[line * side + column]
                self._write_own(values, along + column, deep)

    def _own_vectors(self) -> Iterable[tuple[Expr, Expr, Expr]]:
        """Those of B that this thread copied, each after the count of the elements before it."""
        count = cleared("count", 1, "int32")
        for along, deep in self.b.own_vectors(self._thread, self.threads):
            yield count[0], along, deep
            count[0] += self.b.vector

    def _write_own(self, values: Array, along: Expr, deep: Expr) -> None:
        index = self._swizzled_b.index(along, deep)
        if self.b.depth_first:
            move(self._own, self._own_at + index, values, 0, values.size)
        if self._splits:
            move(self._own, self._corrections_at + index, corrections(values, True), 0, values.size)

    def multiply(self, a: Array, a_at: Expr, b: Array, b_at: Expr, steps: range | None = None) -> None:
        assert steps in (None, range(self.steps))
        words, side = k.local("fragments", 4 * self.steps, "uint32"), self.a.vector
        for step in range(self.steps):
            if self.a.depth_first:
                for register in range(4):
                    row, deep = self._row + register % 2 * 8, (2 * step + register // 2) * side + self._pair
                    move(words, 4 * step + register, a, a_at + self.a.index(self._first_row + row, deep), 1)
            else:
                index = self.a.index(self._first_row + (self._lane & 15), (2 * step + (self._lane >> 4)) * side)
                load_matrices(words, 4 * step, 4, a.at(a_at + index))
        b, b_at = (self._own, self._own_at) if self.b.depth_first else (b, b_at)
        if self._splits:
            self.multiply_split(words, b, b_at, self._own, self._corrections_at)
        else:
            self.multiply_fragments(words, b, b_at)

    def multiply_split(self, a: Array, b: Array, b_at: Expr, b_corrections: Array, corrections_at: Expr) -> None:
        """As `multiply_fragments`. The corrections of `a` are worked out while its high parts are multiplied."""
        self._count_tile()
        hopper.pin(self._sums)
        self._start_fragments("float32", a, b, b_at)
        self._start_fragments("bfloat16", corrections(a, False), b_corrections, corrections_at)
        hopper.commit_products()


def warpgroup_product(
    rows: int, columns: int, dtype: str, splits: bool, depth_first: Sequence[bool] = (False, False), depth: Expr = None
) -> WarpgroupProduct:
    """`depth` is the most terms of a sum, if that is known."""
    if splits or (dtype == "float32" and any(depth_first)):
        return PreparedProduct(rows, columns, splits, depth_first, depth)
    return WarpgroupProduct(rows, columns, dtype, depth_first)
