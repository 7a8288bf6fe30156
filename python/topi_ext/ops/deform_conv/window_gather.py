"""The input's gradient from sorted samples, on tensor cores, with what the offsets' and the mask's gradients need.

A warp slides a window of 2 x 8 pixels down the image, for a slab of channels. The records of the cells between the two
lines enter two products. Their weights times their columns' gradients add to the window's gradient. The window's
values times the same gradients give the corner sums: for each corner of a record, the sum over the slab's channels.
"""

import math

from tvm import tirx
from tvm.target import Target

from ...kernels import builder as k
from ...kernels import warp
from ...kernels.builder import Array, Expr
from ...kernels.cell_sort import CellSort, pixel_share
from ...kernels.deferred_pixels import defer_pixel
from ...kernels.memory import commit_copies, copy_async_once, move, wait_for_copies
from ...kernels.pixel_rows import InPlace
from ...kernels.registers import cleared, held
from ...kernels.resources import resident_blocks
from ...kernels.tensor_core import TILE_COLUMNS, WARP
from ...runtime.workload import TensorSpec, itemsize
from .packing import Packing
from .window_products import ACROSS, ENTRY, STEP, WindowProducts


class WindowGather:
    def __init__(self, packing: Packing, sort: CellSort, vectors: int, run: int) -> None:
        """A slab has up to `vectors` of channels, and a warp finishes `run` lines of pixels."""
        self.sort, self.packing, self.run, w = sort, packing, run, packing.w
        needed = self.packing.group_width // self.packing.vector
        self.vectors = max(2, min(vectors, 1 << (needed - 1).bit_length()))
        self.slab, self.slabs = self.vectors * self.packing.vector, k.ceil_div(needed, self.vectors)
        self.products = WindowProducts(packing, self.vectors)
        self._shared = [(WARP * self.products.pitch, w.dtype), (WARP * ENTRY, "float32")]
        *depth, height, width = w.size
        stretches = [k.ceil_div(height, run), k.ceil_div(width, ACROSS)]
        self.grid = [sort.sampling.images, math.prod(depth), *stretches, w.offset_groups, self.slabs]

    @property
    def corner_sums(self) -> TensorSpec:
        """By slab and record, then by the corner's side along depth, width and height."""
        return TensorSpec("corner_sums", (self.slabs, self.sort.samples, 2 ** len(self.packing.w.size)), "float32")

    def resident(self, target: Target) -> int:
        return resident_blocks(target, WARP, k.shared_bytes(*self._shared), self.products.registers + 64)

    def launch(self, scratch: dict[str, Array], image: InPlace, out: InPlace, target: Target, adds: bool) -> None:
        """Pixels beside an overfull cell are deferred to `DeferredPixels`, and its records get no corner sums.

        If it `adds` to what `out` holds, it leaves those pixels untouched.
        """
        self._scratch, (*depth, height, width) = scratch, self.packing.w.size
        with k.launch(math.prod(self.grid), WARP, self.resident(target)) as (block, lane):
            self._tile, self._table = k.shared(*self._shared)
            n, self._z, stretch, segment, group, self._slab = map(held, k.unravel(block, self.grid))
            self._lane, (self._row, self._pair) = lane, map(held, k.unravel(lane, [ACROSS, 4]))
            self._first_column = held(group * self.packing.group_width + self._slab * self.slab)
            self._left, top = held(segment * ACROSS), held(stretch * self.run)
            self._x = held(self._left + self._row)
            self.products.begin(self._tile, lane)
            overfull = cleared("overfull", 2, "uint32")  # A bit for each cell, in the last line and in this one.
            for line in k.serial(k.let(k.minimum(self.run, height - top) + 1)):
                y = held(top + line)
                pixel = held((self._z * height + y) * width + self._x)
                self._slide(image, n, pixel, held(k.all_of(y < height, self._x < width)))
                overfull[0], overfull[1] = overfull[1], 0
                for side in k.serial(2 if depth else 1):
                    cell = self.sort.cell(n, group, [self._z + side, y, segment * ACROSS][-len(depth) - 2 :])
                    cells = k.minimum(ACROSS, width - segment * ACROSS) + 1
                    passed = self._add_cells(cell, cells, y, side, held(k.any_of(line > 0, k.equal(top, 0))))
                    overfull[1] = overfull[1] | passed
                with k.when(k.all_of(line > 0, self._x < width)):
                    beside = k.cast(overfull[0] | overfull[1], "int32") >> self._row & 3
                    with k.when(k.any_of(not adds, beside < 1)):
                        if adds:
                            self._add_earlier(out, n, pixel - width)
                        self._write(out, n, pixel - width)
                    with k.when(k.all_of(beside > 0, k.equal(self._pair + self._slab, 0))):
                        defer_pixel(self.sort, scratch, n, group, pixel - width)

    def _has(self, channel: Expr) -> Expr:
        """Whether the offset group reaches this far into the slab."""
        width = self.packing.group_width
        return k.any_of(width % self.slab == 0, self._slab * self.slab + channel < width)

    def _slide(self, image: InPlace, n: Expr, pixel: Expr, exists: Expr) -> None:
        def read(vector: Expr, channel: Expr, count: int) -> Array:
            first = vector * self.packing.vector
            return image.read(n, pixel, self._first_column + first + channel, count, k.all_of(exists, self._has(first)))

        if self.packing.w.gives_offsets:
            self.products.slide_values(read)
        self.products.slide_sums()

    def _add_earlier(self, out: InPlace, n: Expr, pixel: Expr) -> None:
        """All loads come first, since the compiler moves none above a store."""
        for tile in k.unrolled(self.slab // TILE_COLUMNS):
            channel = tile * TILE_COLUMNS + 2 * self._pair
            earlier = out.read(n, pixel, self._first_column + channel, 2, self._has(channel))
            for i in range(2):
                self.products.sums[4 * tile + i] += earlier[i]

    def _write(self, out: InPlace, n: Expr, pixel: Expr) -> None:
        for tile in k.unrolled(self.slab // TILE_COLUMNS):
            channel = tile * TILE_COLUMNS + 2 * self._pair
            with k.when(self._has(channel)):
                out.write(n, pixel, self._first_column + channel, [self.products.sums[4 * tile + i] for i in (0, 1)])

    def _add_cells(self, cell: Expr, cells: Expr, y: Expr, side: Expr, owned: Expr) -> Expr:
        """Adds a run of cells, or each by itself if any is overfull. Gives a bit for each that is."""
        start = held(self._scratch["starts"][cell + k.minimum(self._lane, cells)])
        end = warp.shuffle(start, k.minimum(self._lane + 1, cells))
        overfull = warp.ballot(end - start > self.sort.capacity)
        bits = k.cast(overfull, "int32")
        for piece in k.serial(held(k.select(bits > 0, cells, 1))):
            last = k.select(bits > 0, piece + 1 - (bits >> piece & 1), cells)
            self._add_records(warp.shuffle(start, piece), warp.shuffle(start, last), y, side, owned)
        return overfull

    def _add_records(self, first: Expr, end: Expr, y: Expr, side: Expr, owned: Expr) -> None:
        """Two warps read the line of cells between their stretches. The one that has `owned` gives its corner sums."""
        sort, lane = self.sort, self._lane
        words = cleared("record", sort.words, "float32")

        def fetch(at: Expr) -> None:
            move(words, 0, self._scratch["records"], (at + lane) * sort.words, sort.words, at + lane < end)

        fetch(first)
        for turn in k.serial(held((end - first + WARP - 1) // WARP)):
            at = held(first + turn * WARP)
            row, scale, (*z, along, x) = sort.record(words)
            warp.sync()
            self._copy_columns(held(row), held(end - at))
            both, entry = held(scale * pixel_share(z[0], self._z) if z else scale), k.local("entry", ENTRY, "float32")
            upper = held(both * (k.cast(y, "float32") - along))
            corner = k.select(at + lane < end, tirx.floor(x), -2.0)  # No pixel is beside a record that is missing.
            for i, word in enumerate((x, corner, upper, both - upper)):
                entry[i] = word
            move(self._table, lane * ENTRY, entry, 0, ENTRY)
            fetch(at + WARP)
            wait_for_copies()
            warp.sync()
            for step in range(0, WARP, STEP):
                with k.when(k.any_of(step == 0, at + step < end)):
                    corners = self.products.add(step, self._table, self._left)
                    if self.packing.w.gives_offsets:
                        with k.when(owned):
                            self._write_corner_sums(step, at + step, side, corners)

    def _copy_columns(self, row: Expr, count: Expr) -> None:
        packing, at_once = self.packing, WARP // self.vectors
        member, vector = map(held, k.unravel(self._lane, [at_once, self.vectors]))
        channel = vector * packing.vector
        step = held(packing.column_step(self._first_column + k.select(self._has(channel), channel, 0)))
        columns, pitch = self._scratch["columns"], self.products.pitch
        own = warp.shared_address(self._tile, member * pitch + channel, self._lane)
        for part in k.unrolled(self.vectors):
            record = part * at_once + member
            index, valid = warp.shuffle(row, record) + step, k.all_of(record < count, self._has(channel))
            ahead = k.cast(part * at_once * pitch * itemsize(columns.dtype), "uint32")
            copy_async_once(own + ahead, columns, index, valid)  # So the cache keeps those that are yet to be read.
        commit_copies()

    def _write_corner_sums(self, first: int, slot: Expr, side: Expr, corners: list[Expr]) -> None:
        """Writes the corner sums of this lane's pixel with those of its records that it is a corner of."""
        found, out = self.products.corner_sums(first), self._scratch["corner_sums"]
        _, samples, words = self.corner_sums.shape
        start = held((self._slab * samples + slot) * words + (1 - side) * (words - 4))
        for i, corner in enumerate(corners):
            across, lines = held(self._x - k.cast(corner, "int32")), k.local("lines", 2, "float32")
            with k.when(k.cast(across, "uint32") < tirx.const(2, "uint32")):
                for below in range(2):
                    lines[below] = found[i // 2 * 4 + 2 * below + i % 2]
                move(out, start + self.products.own_record(i) * words + 2 * across, lines, 0, 2)
