"""The fused kernel's windows for run-time sizes, which a small launch writes to scratch beforehand."""

from collections.abc import Sequence

from tvm import te, tirx

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.registers import cleared
from ...runtime.workload import TensorSpec
from .bands import CompiledBands
from .filters import ON_EXPRESSIONS, Filter

_THREADS = 128


class _Band:
    """One axis, from `start` on: each tile's first source and their number, then [chunk, tile, source, result]."""

    def __init__(self, axis_filter: Filter, transposed: bool, tile: int, chunk: int, start: Expr) -> None:
        self.axis_filter, self.transposed, self.tile, self.chunk, self.start = (
            axis_filter,
            transposed,
            tile,
            chunk,
            start,
        )
        self.results, self.sources = (axis_filter.n, axis_filter.m) if transposed else (axis_filter.m, axis_filter.n)
        self.tiles = k.ceil_div(self.results, tile)
        self.entries = k.round_up(axis_filter.most_sources(tile, transposed), chunk) * self.tiles * tile
        self.first_weight = start + k.round_up(2 * self.tiles, 4)
        self.end = self.first_weight + k.round_up(self.entries, 4)

    def window(self, table: Array, tile: Expr) -> list[Expr]:
        pair = k.local("window", 2, "float32")
        move(pair, 0, table, self.start + 2 * tile, 2)
        return [k.held(tirx.reinterpret("int32", pair[i])) for i in range(2)]

    def weights(self, table: Array, chunk: Expr, tile: Expr, position: Expr, count: int) -> Array:
        values = k.local("weights", count, "float32")
        at = self.first_weight + ((chunk * self.tiles + tile) * self.chunk + position) * self.tile
        move(values, 0, table, at, count)
        return values

    def write(self, table: Array, entry: Expr) -> None:
        chunk, tile, position, own = k.unravel(entry, [1, self.tiles, self.chunk, self.tile])
        first, end = self._sources_of(
            k.held(tile * self.tile), k.held(k.minimum((tile + 1) * self.tile, self.results) - 1)
        )
        with k.when(k.equal(chunk + position + own, 0)):
            for i, value in enumerate((first, end - first)):
                table[self.start + 2 * tile + i] = tirx.reinterpret("float32", value)
        source, result = k.held(first + chunk * self.chunk + position), k.held(tile * self.tile + own)
        table[self.first_weight + entry] = 0
        with k.when(k.all_of(source < end, result < self.results)):
            table[self.first_weight + entry] = self._weight(*(source, result)[:: 1 if self.transposed else -1])

    def _pixel(self, out: Expr, tap: Expr) -> Expr:
        return k.held(
            k.cast(self.axis_filter.pixel(ON_EXPRESSIONS, k.cast(out, "int64"), k.cast(tap, "int64")), "int32")
        )

    def _sources_of(self, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """The first source of the results from `low` to `high`, and the end of them."""
        last_tap = self.axis_filter.taps - 1
        if not self.transposed:
            return self._pixel(low, 0), self._pixel(high, last_tap) + 1
        # Pixels never fall as outputs rise, so bisection counts the outputs that end before `low` or start by `high`.
        counts = cleared("counts", 2, "int32")
        bits = k.held(32 - k.cast(tirx.clz(k.cast(self.sources, "int32")), "int32"))
        for turn in k.serial(bits):
            for i, (tap, limit) in enumerate(((last_tap, low), (0, high + 1))):
                tried = k.held(k.minimum(counts[i] + (k.cast(1, "int32") << bits - 1 - turn), self.sources))
                counts[i] = k.select(self._pixel(tried - 1, tap) < limit, tried, counts[i])
        return k.held(counts[0]), k.held(counts[1])

    def _weight(self, out: Expr, pixel: Expr) -> Expr:
        own, total = (cleared(name, 1, "float32") for name in ("own", "total"))
        for tap in k.serial(self.axis_filter.taps):
            weight = k.held(self.axis_filter.weight(ON_EXPRESSIONS, k.cast(out, "int64"), k.cast(tap, "int64")))
            own[0] += k.select(k.equal(self._pixel(out, tap), pixel), weight, 0.0)
            total[0] += weight
        return own[0] / k.select(total[0] != 0, total[0], 1.0) if self.axis_filter.normalises else own[0]


class ScratchBands:
    """As `CompiledBands`. It unrolls as those of the typical shape, `typical_bands`, do."""

    table: Array

    def __init__(
        self, axes: Sequence[Filter | None], transposed: bool, tile: Sequence[Expr], typical_bands: CompiledBands
    ) -> None:
        self._width, self.per_read = tile[2], typical_bands.per_read
        # Uneven ratios read a row more.
        self.in_flight = k.ceil_div(typical_bands.spans[1] + 1, typical_bands.chunks) if axes[1] else 1
        self._bands: dict[int, _Band] = {}
        self._size: Expr = 0
        for axis, (axis_filter, side, chunk) in enumerate(
            zip(axes, (*tile[:2], 1), (1, self.in_flight, self.per_read))
        ):
            if axis_filter:
                self._bands[axis] = _Band(axis_filter, transposed, side, chunk, self._size)
                self._size = self._bands[axis].end
        self._columns = self._bands[2]

    def tabulate(self) -> te.Tensor:
        bands = self._bands.values()
        counts = [k.ceil_div(band.entries, _THREADS) for band in bands]

        def emit(table: Array) -> None:
            with k.launch(sum(counts), _THREADS) as (block, thread):
                for position, band in enumerate(bands):
                    entry = k.held((block - sum(counts[:position])) * _THREADS + thread)
                    with k.when(k.within(entry, band.entries)):
                        band.write(table, entry)

        spec = TensorSpec("resize_windows", (self._size,), "float32")
        return k.extern(spec.name, [], [spec], emit)[0]

    def run(self, align: int) -> Expr:
        columns = self._columns
        most = columns.axis_filter.most_sources(self._width, columns.transposed)
        return k.minimum(k.round_up(most + (align - 1), align), columns.sources)

    def locate(self, place: Sequence[Expr], align: int) -> tuple[list[Expr], list[Expr]]:
        leading = [self._bands[i].window(self.table, place[i]) if i in self._bands else [0, 1] for i in range(2)]
        first, _ = self._columns.window(self.table, place[2] * self._width)
        start = k.held(k.minimum(first & -align, self._columns.sources - self.run(align)))
        return [first for first, _ in leading] + [start], [count for _, count in leading]

    def column_window(self, column: Expr) -> tuple[Expr, Expr]:
        (first, count), taps = self._columns.window(self.table, column), self._columns.axis_filter.taps
        fixed = not self._columns.transposed and isinstance(taps, int) and taps <= self.per_read
        return first, taps if fixed else count

    def plane_weights(self, tile: Expr, plane: Expr) -> Array:
        return self._bands[0].weights(self.table, plane, tile, 0, self._bands[0].tile)

    def row_weights(self, tile: Expr, chunk: Expr, row: Expr) -> Array:
        if 1 in self._bands:
            return self._bands[1].weights(self.table, chunk, tile, row, self._bands[1].tile)
        one = k.local("weights", 1, "float32")
        one[0] = 1
        return one

    def column_weights(self, column: Expr, read: Expr) -> Array:
        return self._columns.weights(self.table, read, column, 0, self.per_read)
