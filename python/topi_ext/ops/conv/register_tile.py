"""What the direct templates share: a thread's tile of result pixels, and the source rows that it reads."""

import math
from collections.abc import Iterator

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import RegisterRow
from ...runtime.workload import accumulator, itemsize
from ..operator import BACKWARD_WEIGHT
from .geometry import Gather, Sweep

MOST_UNROLLED = 4200  # Multiply-adds in a loop body. More overflow the instruction cache and compile slowly.
_SET_UP = 60  # About the instructions that find a tile's place.


class RegisterTile:
    def __init__(self, gather: Gather, cfg: ConfigEntity) -> None:
        self.gather, self.vector = gather, cfg["vector"].val
        self.tile = [cfg[name].val for name in ("depth", "height", "width")]
        self.counts = [axis.tiles(tile) for axis, tile in zip(gather.axes, self.tile)]
        self.vectors = gather.result.channels // self.vector
        self.sources = max(1, self.vector // gather.result_width)  # Source channels that the vector reads at once.
        self.wide = accumulator(gather.dtype)
        across, width = gather.axes[-1], self.tile[-1]
        self.source_row = RegisterRow(
            gather.source, across.offsets(width), across.origins(width), self.sources, self.sources
        )
        image = gather.result
        if gather.workload.direction != BACKWARD_WEIGHT:
            image = image._replace(dtype=gather.workload.outputs[0].dtype)
        self.result_row = RegisterRow(image, range(width), k.steps(across.length, width), self.vector, self.vector)
        require(self.source_row.size <= 512, "has too long a row")

    @staticmethod
    def define_knobs(cfg: ConfigEntity, gather: Gather) -> None:
        depth, height, width = gather.axes
        cfg.define_knob("depth", depth.tile_choices(1, 2, 4) if depth.taps > 1 else [depth.phases])
        cfg.define_knob("height", height.tile_choices(1, 2, 4, 7, 8, 14))
        cfg.define_knob("width", width.tile_choices(2, 4, 6, 7, 8, 14, 16, 28))
        cfg.define_knob("vector", gather.vector_choices())
        cfg.define_knob("threads", [128, 256, 64])

    def source_channel(self, channel: Expr, member: Expr) -> Expr:
        return k.let(channel // self.gather.result_width * self.gather.source_width + member)

    def source_of(self, v: Expr) -> Expr:
        return v // self.gather.result_width if self.sources > 1 else 0

    def products(
        self, source: Array, corner: list[Expr], sweeps: list[Sweep], first_taps: list[Expr]
    ) -> Iterator[tuple[list[Expr], list[Expr], Expr, Expr]]:
        """Unrolled: yields a result pixel, a held tap, the channel in the vector, and the source value for them."""
        image, channel, *origin = corner
        across, size = self.gather.axes[-1], self.gather.source.size
        for plane, plane_users in sweeps[0].rows(first_taps[0]):
            for line, line_users in sweeps[1].rows(first_taps[1]):
                d, h = origin[0] + plane, origin[1] + line
                row = k.local("row", self.source_row.size, self.wide)
                inside = k.all_of(k.within(d, size[0]), k.within(h, size[1]))
                self.source_row.load(row, 0, source, [image, channel, d, h, origin[2]], inside)
                for jd, kd in plane_users:
                    for jh, kh in line_users:
                        for kw in k.unrolled(across.taps):
                            for jw, column in across.readers(self.tile[-1], kw):
                                for v in k.unrolled(self.vector):
                                    value = row[self.source_row.index(column, self.source_of(v))]
                                    yield [jd, jh, jw], [kd, kh, kw], v, value

    def result_rows(self, place: list[Expr]) -> Iterator[tuple[Expr, list[Expr], Expr]]:
        """Unrolled: yields a row's start among the tile's registers, its first pixel, and whether it exists."""
        size = self.gather.result.size
        for jd in k.unrolled(self.tile[0]):
            for jh in k.unrolled(self.tile[1]):
                pixel = [at * tile + j for at, tile, j in zip(place, self.tile, (jd, jh, 0))]
                exists = k.all_of(*(k.any_of(n % tile == 0, at < n) for at, n, tile in zip(pixel[:2], size, self.tile)))
                yield (jd * self.tile[1] + jh) * self.result_row.size, pixel, exists

    def result_index(self, pixel: list[Expr], v: Expr) -> Expr:
        return (pixel[0] * self.tile[1] + pixel[1]) * self.result_row.size + self.result_row.index(pixel[2], v)

    def features(self, sweeps: list[Sweep], resident_threads: float) -> dict[str, float]:
        """Counts instructions for each useful result. Raises `InstantiationError` if the body is too long."""
        results = math.prod(self.tile) * self.vector
        taps = sweeps[0].taps_held * sweeps[1].taps_held * self.gather.axes[-1].taps
        phases = math.prod(axis.phases for axis in self.gather.axes)
        require(results * taps <= MOST_UNROLLED * phases, "unrolls too many products")
        rows = sweeps[0].rows_unrolled * sweeps[1].rows_unrolled
        require(rows <= 100 and rows * len(self.source_row.accesses) <= 400, "unrolls too many loads")
        use = math.prod(self.gather.result.size) / math.prod(self.counts) / math.prod(self.tile)
        rows_read, item = sweeps[0].rows_read * sweeps[1].rows_read, itemsize(self.gather.dtype)
        loads, widened = rows_read * len(self.source_row.accesses), rows_read * self.source_row.size * (item == 2)
        products = results * sweeps[0].axis.taps * sweeps[1].axis.taps * self.gather.axes[-1].taps / phases
        return {
            "tile_use": use,
            "results": results,
            "body": results * taps / phases,
            "loads_per_result": loads / results / use,
            "products_per_load": products / loads,
            "instructions_per_product": (products + 3 * loads + widened + results + _SET_UP) / products / use,
            "reads_per_result": rows_read * self.source_row.size / results / use,
            "bytes_in_flight": self.source_row.size * item * resident_threads,
            "load_bytes": max(count for *_, count in self.source_row.accesses) * item,
            "result_bytes": self.result_row.accesses[0][2] * item,
        }


def spare_registers(cfg: ConfigEntity, registers: int) -> int:
    """How far an estimate is under the config's cap. Raises `InstantiationError` if it is well over."""
    spare = (cfg["register_cap"].val or 255) - registers
    require(spare >= -24, "would spill under its register cap")
    return spare


def preferred_tile(gather: Gather) -> dict[str, int]:
    """A start for both templates' defaults."""
    plane_taps, width = gather.axes[1].taps * gather.axes[2].taps, gather.result.size[-1]
    half = itemsize(gather.dtype) == 2
    if gather.result.channels_last:
        vector = 4 if gather.result_width >= 4 or (half and gather.taps <= 9) else 2
        return {
            "depth": 1,
            "height": 4,
            "width": 4 if plane_taps <= 25 else 7 if width % 7 == 0 else 8,
            "vector": vector,
        }
    wide = gather.result_width < 4 and width % 8 == 0 and (half or plane_taps > 9)
    return {"depth": 1, "height": 4, "width": 8 if wide else 4, "vector": 4}
