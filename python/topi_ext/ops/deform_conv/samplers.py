"""Bilinear sampling of 16-byte vectors of channels: by one thread, and by a warp into a tile for the tensor cores."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...kernels import builder as k
from ...kernels import warp
from ...kernels.builder import Array, Expr
from ...kernels.memory import commit_copies, move, wait_for_copies
from ...kernels.pixel_rows import Chunk, Rows
from ...kernels.registers import held
from ...kernels.sampling import Sample, blend, corner_steps, corners, first_corner, load_corners
from ...kernels.tensor_core import WARP
from ...runtime.workload import CHANNELS_FIRST
from .offsets import Offsets
from .packing import LINE_VECTORS, Packing

# From a step: the warp's pixels, by their number in the warp, then its tap and its slab.
Work = Callable[[Expr], tuple[Callable[[Expr], Expr], Expr, Expr]]


class _Entry(NamedTuple):
    stored: Array  # Its offsets and mask.
    slot: Expr
    image: Expr
    pixel: Expr
    group: Expr
    tap: Expr


def sample_vector(
    packing: Packing, offsets: Offsets, image: Rows, chunk: Chunk, pixel: Expr, tap: Expr, column: Expr
) -> Callable[[Expr], Expr]:
    """Samples a vector of channels for a pixel of the chunk. The result gives each in float32."""
    w, width = packing.w, packing.vector
    n, flat = k.unravel(pixel, [chunk.count, packing.pixels])
    group = 0 if w.offset_groups == 1 else column // packing.group_width
    stored = k.local("stored", len(w.size) + w.masked, offsets.offset.dtype)
    offsets.load(stored, chunk.first + n, flat, group, tap)
    position, scale = offsets.decode(offsets.origin(flat, tap), [stored[i] for i in range(stored.size)])
    sample = Sample(w.size, position, k.let)
    weights = [k.let(sample.weight(corner) * scale) for corner in corners(w.size)]
    values = k.local("corners", len(weights) * width, w.dtype)
    load_corners(values, 0, image, corner_steps(w.size), first_corner(n, sample), column, width)
    return lambda lane: blend(values, 0, weights, width, lane)


def slab_lanes(packing: Packing) -> int:
    """The vectors of a bundle's channels that are sampled at once: a cache line, unless the bundle is narrower."""
    vectors = packing.bundle_width // packing.vector
    return LINE_VECTORS if vectors > 4 else 4 if vectors > 2 else 2


class WarpSampler:
    """In each step a warp samples one tap of `pixels` pixels, for a slab of one bundle's channels.

    One lane works out each sample's corners and weights, and the lanes that need them read them from a table.
    With fewer samples than lanes, the table is for several steps.
    """

    def __init__(self, packing: Packing, pixels: int, warps: int, in_flight: int) -> None:
        self.packing, self.pixels, self.lanes = packing, pixels, slab_lanes(packing)
        self.slab = self.lanes * packing.vector
        self.slabs = k.ceil_div(packing.bundle_width, self.slab)
        run = packing.channels.padded_run // packing.vector
        self._sharing = self.lanes if packing.w.offset_groups == 1 else math.gcd(self.lanes, run)
        self._samples = self.lanes // self._sharing  # Of one pixel, in one step.
        self._turns = k.ceil_div(pixels * self._samples, WARP)
        self._span = k.ceil_div(WARP, max(1, pixels * self._samples))
        self._corners = len(corners(packing.w.size))
        self._entries = self._span * self._samples * (pixels + 1)  # Padded against bank conflicts.
        self.is_whole = pixels * self.lanes % WARP == 0 and pixels > 0
        self.rounds = max(1, pixels * self.lanes // WARP)
        self.in_flight = min(in_flight, self.rounds)
        self.shared = [(warps * self._entries * self._corners, "float32"), (warps * self._entries, "int32")]
        self.registers = 4 * self._corners * self.in_flight + 3 * self._turns

    def begin(
        self, table: Sequence[Array], image: Rows, offsets: Offsets, bundle: Expr, thread: Expr, steps: Expr, work: Work
    ) -> None:
        self._weights, self._firsts = table
        self.image, self._offsets, self._bundle, self._steps, self._work = image, offsets, bundle, steps, work
        own_warp, self._lane = map(held, k.unravel(thread, [1024 // WARP, WARP]))
        self._table = k.let(own_warp * self._entries)
        count = len(self.packing.w.size) + self.packing.w.masked
        self._stored = [k.local("stored", count, offsets.offset.dtype) for _ in range(self._turns)]
        self._fetch(0)

    def _column(self, slab: Expr, vector: Expr) -> Expr:
        """Lanes past the bundle's end repeat its last vector."""
        packing, column = self.packing, slab * self.slab + vector * self.packing.vector
        if packing.bundle_width % self.slab:
            column = k.minimum(column, packing.bundle_width - packing.vector)
        return held(self._bundle * packing.bundle_width + column)

    def _slot(self, ahead: Expr, sample: Expr, row: Expr) -> Expr:
        return held(self._table + (ahead * self._samples + sample) * (self.pixels + 1) + row)

    def _own_entries(self, step: Expr) -> Iterator[_Entry]:
        """This lane's, of the table that begins at `step`. Lanes go in the order in which offsets lie in memory."""
        w = self.packing.w
        for turn, stored in enumerate(self._stored):
            entry = held(turn * WARP + self._lane)
            if w.layout == CHANNELS_FIRST:
                ahead, sample, row = k.unravel(entry, [self._span, self._samples, self.pixels])
            else:
                ahead, row, sample = k.unravel(entry, [self._span, self.pixels, self._samples])
            ahead = ahead if self._span > 1 else 0
            pixel_of, tap, slab = self._work(held(k.minimum(step + ahead, self._steps - 1)))
            column = self._column(slab, sample * self._sharing)
            group = 0 if w.offset_groups == 1 else column // self.packing.group_width
            n, flat = k.unravel(pixel_of(row), [w.batch, self.packing.pixels])
            yield _Entry(stored, self._slot(ahead, sample, row), n, flat, group, tap)

    def _fetch(self, step: Expr) -> None:
        for stored, _, *place in self._own_entries(step):
            self._offsets.load(stored, *place)

    def tabulate(self, step: Expr) -> None:
        """Makes the table hold `step`, once all lanes are done with the one before."""
        with k.when(self._span == 1 or k.equal(step & self._span - 1, 0)):
            for stored, slot, n, flat, _, tap in self._own_entries(step):
                values = [stored[i] for i in range(stored.size)]
                position, scale = self._offsets.decode(self._offsets.origin(flat, tap), values)
                sample = Sample(self.packing.w.size, position, k.let)
                weights = k.local("weights", self._corners, "float32")
                for i, corner in enumerate(corners(sample.size)):
                    weights[i] = sample.weight(corner) * scale
                move(self._weights, slot * self._corners, weights, 0, self._corners)
                self._firsts[slot] = first_corner(n, sample)
            self._fetch(step + self._span)
            warp.sync()

    def blend(self, step: Expr, places: Sequence[tuple[Expr, Expr]]) -> Iterator[tuple[int, Array]]:
        """Samples each (pixel of the warp, vector of the slab). Yields a few at once, with the first one's number."""
        packing, width, (_, _, slab) = self.packing, self.packing.vector, self._work(step)
        ahead, steps = step & self._span - 1, corner_steps(packing.w.size)
        for first in range(0, len(places), self.in_flight):
            taken = places[first : first + self.in_flight]
            slots = [self._slot(ahead, k.unravel(vector, [1, self._sharing])[0], row) for row, vector in taken]
            values = k.local("corners", self.in_flight * self._corners * width, packing.w.dtype)
            for i, (slot, (_, vector)) in enumerate(zip(slots, taken)):
                at, column = i * self._corners * width, self._column(slab, vector)
                load_corners(values, at, self.image, steps, self._firsts[slot], column, width)
            weights = k.local("weights", self.in_flight * self._corners, "float32")
            done = k.local("done", self.in_flight * width, packing.w.dtype)
            for i, slot in enumerate(slots):
                move(weights, i * self._corners, self._weights, slot * self._corners, self._corners)
            for v in k.unrolled(width):  # Outermost, or the compiler would load each sample only when its turn comes.
                for i in k.unrolled(self.in_flight):
                    shares = [weights[i * self._corners + corner] for corner in range(self._corners)]
                    value = k.let(blend(values, i * self._corners * width, shares, width, v))
                    done[i * width + v] = packing.operand(value)
            yield first, done

    def run(
        self,
        tile: Array,
        place: Callable[[Expr, Expr, Expr], Expr],
        fill: Callable[[Expr, Expr], None],
        multiply: Callable[[Expr], None],
        barrier: Callable[[], None],
    ) -> None:
        """A block's main loop, over two slots. Each turn multiplies one step and samples the next, with one barrier.

        A sample goes to tile[place(slot, pixel, channel)]. `fill(step, slot)` starts copying the other operand, and
        `multiply(slot)` adds a step's product.
        """
        at_once, width = WARP // self.lanes, self.packing.vector
        row, vector = map(held, k.unravel(self._lane, [at_once, self.lanes]))
        places = [(turn * at_once + row, vector) for turn in range(self.rounds)]

        def advance(step: Expr, slot: Expr, overlapped: bool) -> None:
            fill(step, slot)
            commit_copies()
            self.tabulate(step)
            if overlapped:
                multiply(1 - slot)
            for first, done in self.blend(step, places):
                for i in range(self.in_flight):
                    move(tile, place(slot, places[first + i][0], vector * width), done, i * width, width)
            wait_for_copies()
            barrier()

        advance(0, 0, overlapped=False)
        for done in k.serial(self._steps - 1):
            advance(done + 1, k.let((done + 1) % 2), overlapped=True)
        multiply((self._steps - 1) % 2)
