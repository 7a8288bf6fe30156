"""The two products between a window of 2 x 8 pixels and a step of 16 records.

A fragment's rows 0 to 7 are the window's upper line, and the rest its lower one. The records' columns are in a tile of
shared memory.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from ...kernels import builder as k
from ...kernels import split
from ...kernels.builder import Array, Expr
from ...kernels.cell_sort import pixel_share
from ...kernels.memory import move
from ...kernels.registers import cleared, held
from ...kernels.tensor_core import TILE_COLUMNS, load_matrices, multiply_add
from ...runtime.workload import itemsize
from .packing import Packing

STEP = 16
ACROSS = 8  # Pixels in a line of the window.
ENTRY = 4  # A record's words in a table: its x, one for the table's owner, and its weights above and below.


def clamped_share(position: Expr, pixel: Expr) -> Expr:
    """`pixel_share`, for any pixel."""
    return tirx.call_pure_extern("float32", "__saturatef", pixel_share(position, pixel))


class WindowProducts:
    def __init__(self, packing: Packing, vectors: int) -> None:
        self.packing, self.vectors, self.slab = packing, vectors, vectors * packing.vector
        self.pitch = self.slab + packing.vector  # Against bank conflicts.
        self.registers = self.slab // 2 + 2 * vectors * (1 + packing.splits)

    def begin(self, tile: Array, lane: Expr) -> None:
        self._tile, self._lane, (self._row, self._pair) = tile, lane, map(held, k.unravel(lane, [8, 4]))
        self.sums = cleared("sums", self.slab // 2, "float32")
        self._window = [cleared("window", 2 * self.vectors, "uint32") for _ in range(1 + self.packing.splits)]

    @property
    def window(self) -> Array:
        """The window's values, as fragments."""
        return self._window[0]

    def own_record(self, i: int) -> Expr:
        """One of the four records of a step for which this lane has weights and corner sums."""
        return 2 * self._pair + i % 2 + i // 2 * 8

    def slide_sums(self) -> None:
        """The lower line becomes the upper one."""
        for tile in k.unrolled(self.slab // TILE_COLUMNS):
            for at in (4 * tile, 4 * tile + 1):
                self.sums[at] = self.sums[at + 2]
                self.sums[at + 2] = 0

    def slide_values(self, read: Callable[[Expr, Expr, int], Array]) -> None:
        """The same for the image. `read(vector, channel, count)` gives this lane's pixel of the new line."""
        count = self.packing.vector // 4
        line = [read(j, self._pair * count, count) for j in range(self.vectors)]
        for j, values in enumerate(line):
            word = k.local("word", count, self.packing.w.dtype)
            for i in range(count):
                word[i] = self.packing.operand(values[i])
            for window in self._window:
                window[2 * j] = window[2 * j + 1]
            move(self._window[0], 2 * j + 1, word, 0, 1)
            if self.packing.splits:
                self._window[1][2 * j + 1] = split.correction(word[0], is_b=False)

    def add(self, first: Expr, table: Array, left: Expr) -> list[Expr]:
        """Adds the step at record `first` to the sums of a window that starts at `left`.

        Gives the owner's word of each of this lane's records.
        """
        dtype, lane, words = self.packing.w.dtype, self._lane, []
        is_wide = dtype == "float32"
        ordered = k.local("weights", 8, dtype)
        for i in range(4):
            entry = k.local("entry", ENTRY, "float32")
            move(entry, 0, table, (first + self.own_record(i)) * ENTRY, ENTRY)
            across = held(clamped_share(entry[0], left + self._row))
            words.append(entry[1])
            for below in range(2):
                weight = self.packing.operand(held(across * entry[2 + below]))
                ordered[2 * i + below if is_wide else i // 2 * 4 + 2 * below + i % 2] = weight
        a = [k.local("a", 2 * itemsize(dtype), "uint32")]
        move(a[0], 0, ordered, 0, a[0].size)
        a += [split.corrections(a[0], is_b=False)] if self.packing.splits else []
        own = held((first + (lane & 15)) * self.pitch + (lane >> 4) * TILE_COLUMNS)
        for pair in k.unrolled(self.slab // (2 * TILE_COLUMNS) or 1):
            if is_wide:  # `ldmatrix` transposes only 16-bit elements.
                b = k.local("b", min(8, self.slab // 2), "uint32")
                for i in range(b.size):
                    channel = (2 * pair + i // 4) * TILE_COLUMNS + self._row
                    move(b, i, self._tile, (first + self.own_record(i % 4)) * self.pitch + channel, 1)
            else:
                b = k.local("b", 4, "uint32")
                load_matrices(b, 0, 4, self._tile.at(own + 2 * pair * TILE_COLUMNS), transpose=True)
            self._multiply(self.sums, 8 * pair, a, 0, b, steps=1 + is_wide)
        return words

    def corner_sums(self, first: Expr) -> Array:
        """Over the slab, the window's values times the columns: by half of the step, line, and own record in it."""
        lane, vector = self._lane, self.packing.vector
        found, b = cleared("found", 8, "float32"), k.local("b", 4, "uint32")
        own = held((first + (lane & 7) + (lane >> 4) * 8) * self.pitch + (lane >> 3 & 1) * vector)
        for pair in k.unrolled(self.vectors // 2):
            load_matrices(b, 0, 4, self._tile.at(own + 2 * pair * vector))
            self._multiply(found, 0, self._window, 4 * pair, b, steps=1)
        return found

    def _multiply(self, sums: Array, at: Expr, a: Sequence[Array], a_at: Expr, b: Array, steps: int) -> None:
        """`a` is an operand and any corrections. `b` has the fragments of one or two tiles, each `steps` deep."""
        columns = [b, split.corrections(b, is_b=True)] if self.packing.splits else [b]
        for kind, left, right in zip((self.packing.w.dtype, "bfloat16"), a, columns):
            for step in range(steps):
                for tile in range(b.size // (2 * steps)):
                    multiply_add(kind, sums, at + 4 * tile, left, a_at + 4 * step, right, 2 * (tile * steps + step))
