"""A warp's way through the records that touch its window of 2 x 8 pixels, with their rows of the output's gradient.

A *turn* is one tap for one slab of the filters. Its records lie in three runs, one for each line of cells, and come in
steps of 16. The copies for the next steps are in flight, whichever turns those belong to.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels import warp
from ...kernels.builder import Array, Expr
from ...kernels.memory import commit_copies, copy_async, move, wait_for_copies
from ...kernels.registers import cleared, held
from ...kernels.tensor_core import WARP
from .tap_sort import TapSort
from .window_products import ACROSS, ENTRY, STEP, WindowProducts, clamped_share

_LINES = 3  # Of cells.
_RUNS = 8  # A tap's words: what makes a count into a record's index in each run, and then the count at each one's end.
_ENDS = 4
# A corner is numbered by its line times this, plus its column. The bits that are left show one outside the window.
_LINE, _INSIDE = 16, 16 + ACROSS - 1
_FOUND_PITCH = 28  # Against bank conflicts.
_NO_CORNER, _NO_ROW = 1 << 10, -8  # Of a record that is missing. Even a copy of nothing needs an aligned source.


class Window(NamedTuple):
    exists: Expr
    image: Expr
    top: Expr
    left: Expr
    group: Expr  # Of the offsets.
    first_filter: Expr  # Among the padded ones.
    first_sums: Expr  # The slab of the corner sums that its first slab of filters gives.


class RecordStream:
    def __init__(self, sort: TapSort, products: WindowProducts, warps: int, depth: int, cached: bool) -> None:
        """It holds `depth` steps, two or three. If they are `cached`, the rows pass through the L1."""
        self._sort, self._products, self._depth, self._cached = sort, products, depth, cached
        self._packing = packing = products.packing
        self.slabs, records = k.ceil_div(packing.filters.padded_run, products.slab), warps * depth * STEP
        self.turns = self.slabs * packing.w.taps
        self.shared = [
            (records * products.pitch, packing.w.dtype),
            (warps * 2 * STEP * sort.words, "float32"),
            (records * ENTRY, "float32"),
            (records, "int32"),
            (warps * packing.w.taps * _RUNS, "int32"),
            (warps * STEP * _FOUND_PITCH, "float32"),
        ]

    def begin(
        self, shared: list[Array], scratch: dict[str, Array], rows: Array, window: Window, own_warp: Expr, lane: Expr
    ) -> None:
        """Starts the first copies from `rows`."""
        self._tile, self._records, self._table, self._places, self._runs, self._found = shared
        self._scratch, self._rows, self._window, self._warp, self._lane = scratch, rows, window, own_warp, lane
        self._products.begin(self._tile, lane)
        self._list_runs()
        self._turn, self._taken, self._slot = (cleared(name, 1, "int32") for name in ("turn", "taken", "slot"))
        self._fetched = [cleared("fetched", 3, "int32") for _ in range(2)]  # Each step's index, slab and place.
        for side in range(2):
            commit_copies()
            self._fetch(((own_warp * 2 + side) * STEP + (lane & STEP - 1)) * self._sort.words)
        for slot in k.serial(self._depth - 1):
            wait_for_copies(1)
            warp.sync()
            self._fill(slot)

    def _runs_of(self, tap: Expr) -> Expr:
        return held((self._warp * self._packing.w.taps + tap) * _RUNS)

    def _list_runs(self) -> None:
        window, starts, (height, width) = self._window, self._scratch["starts"], self._packing.w.size
        cells = held(k.minimum(ACROSS, width - window.left) + 1)
        for tap in k.shared_out(self._packing.w.taps, self._lane, WARP):
            runs, bounds = cleared("runs", _RUNS, "int32"), k.local("bounds", 2 * _LINES, "int32")
            for line in range(_LINES):
                cell = self._sort.tap_cell(window.image, window.group, tap, [window.top + line, window.left])
                for side in range(2):
                    has_line = k.all_of(window.exists, window.top + line <= height)
                    move(bounds, 2 * line + side, starts, cell + side * cells, 1, has_line)
            for line in range(_LINES):
                runs[line] = bounds[2 * line] - (runs[_ENDS + line - 1] if line else 0)
                runs[_ENDS + line] = bounds[2 * line + 1] - runs[line]
            move(self._runs, self._runs_of(tap), runs, 0, _RUNS)
        warp.sync()

    def _fetch(self, place: Expr) -> None:
        """Starts to copy the records of the next step, this lane's to `place`. A turn with none still has a step."""
        runs, (slab, tap) = k.local("runs", _RUNS, "int32"), k.unravel(self._turn[0], [1, self._packing.w.taps])
        move(runs, 0, self._runs, self._runs_of(tap), _RUNS)
        count, total = held(self._taken[0] + (self._lane & STEP - 1)), runs[_ENDS + _LINES - 1]
        run = tirx.Select(count < runs[_ENDS], runs[0], tirx.Select(count < runs[_ENDS + 1], runs[1], runs[2]))
        exists, index = held(k.all_of(count < total, self._turn[0] < self.turns)), held(run + count)
        with k.when(self._lane < STEP):
            copy_async(
                self._records, place, self._scratch["records"], index * self._sort.words, self._sort.words, exists
            )
        commit_copies()
        older, newer = self._fetched
        for i, value in enumerate((tirx.Select(exists, index, -1), slab * (self.slabs > 1), place)):
            older[i] = newer[i]
            newer[i] = value
        is_last = held(self._taken[0] + STEP >= total)
        self._taken[0] = tirx.Select(is_last, 0, self._taken[0] + STEP)
        self._turn[0] += k.cast(is_last, "int32")

    def _first_of(self, slot: Expr) -> Expr:
        return held((self._warp * self._depth + slot) * STEP)

    def _fill(self, slot: Expr) -> None:
        """Puts the older of the two fetched steps into a slot, and fetches another."""
        window, first, words = self._window, self._first_of(slot), k.local("record", self._sort.words, "float32")
        index, slab, place = (held(self._fetched[0][i]) for i in range(3))
        move(words, 0, self._records, place, words.size)
        row, scale, (y, x) = self._sort.record(words)
        self._copy_rows(first, held(tirx.Select(index < 0, _NO_ROW, row)), slab * self._products.slab)
        with k.when(self._lane < STEP):
            line, column = (k.cast(tirx.floor(at), "int32") for at in (y, x))
            corner = tirx.Select(index < 0, _NO_CORNER, (line - window.top) * _LINE + column - window.left)
            shares = (scale * clamped_share(y, window.top + below) for below in range(2))
            entry = k.local("entry", ENTRY, "float32")
            for i, word in enumerate((x, tirx.reinterpret("float32", held(corner)), *shares)):
                entry[i] = word
            move(self._table, (first + self._lane) * ENTRY, entry, 0, ENTRY)
            if self._packing.w.gives_offsets:
                self._places[first + self._lane] = (window.first_sums + slab) * self._sort.samples + index
        warp.sync()
        self._fetch(place)

    def _copy_rows(self, first: Expr, row: Expr, first_member: Expr) -> None:
        products, run, width = self._products, self._packing.filters.padded_run, self._packing.vector
        at_once = WARP // products.vectors
        taker, vector = map(held, k.unravel(self._lane, [at_once, products.vectors]))
        member = held(first_member + vector * width)
        own, column = held((first + taker) * products.pitch + vector * width), held(self._window.first_filter + member)
        for part in k.unrolled(STEP // at_once):
            start = warp.shuffle(row, part * at_once + taker)
            exists = k.all_of(tirx.Not(k.equal(start, _NO_ROW)), k.any_of(run % products.slab == 0, member < run))
            at = own + part * at_once * products.pitch
            copy_async(self._tile, at, self._rows, start + column, width, exists, self._cached)
        commit_copies()

    def steps(self, turn: Expr) -> Iterator[Expr]:
        """Yields where each step of a turn lies in the tile, and has added it to the products' sums."""
        total = self._runs[self._runs_of(k.divide(turn, self._packing.w.taps)[1]) + _ENDS + _LINES - 1]
        for _ in k.serial(held(k.maximum(k.divide(total + (STEP - 1), STEP)[0], 1))):
            wait_for_copies(self._depth - 1)  # Each step commits its rows, and then its records.
            warp.sync()
            slot = held(self._slot[0])
            self._fill(tirx.Select(slot > 0, slot, self._depth) - 1)
            first = self._first_of(slot)
            self._products.add(first, self._table, self._window.left)
            yield first
            self._slot[0] = tirx.Select(slot < self._depth - 1, slot + 1, 0)

    def write_corner_sums(self, first: Expr) -> None:
        """They pass through shared memory, so that four lanes write those of one record."""
        products, found, own = self._products, self._products.corner_sums(first), self._warp * STEP * _FOUND_PITCH
        (taker, across, below), out = map(held, k.unravel(self._lane, [ACROSS, 2, 2])), self._scratch["corner_sums"]
        for i in range(4):
            for line in range(2):
                at = own + products.own_record(i) * _FOUND_PITCH + line * _LINE + taker
                self._found[at] = found[i // 2 * 4 + 2 * line + i % 2]
        warp.sync()
        for record in (taker, taker + ACROSS):
            corner = held(tirx.reinterpret("int32", self._table[(first + record) * ENTRY + 1]) + below * _LINE + across)
            value = held(self._found[own + record * _FOUND_PITCH + (corner & _INSIDE)])
            place = held(self._places[first + record] * 4 + (self._lane & 3))
            with k.when(k.equal(corner & ~_INSIDE, 0)):
                out[place] = value
