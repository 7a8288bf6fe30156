"""Dense forward and backward-data on Hopper: cells are the rows of a `wgmma`, and channels its columns.

Blocks are persistent. One warpgroup stages pixels and has the TMA fetch weights, while the others multiply.
"""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tvm import te, tirx
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels import hopper
from ...kernels.builder import Array, Expr
from ...kernels.hopper import WARPGROUP, Barriers
from ...kernels.resources import MULTIPROCESSORS, launch_features, set_default
from ...kernels.split import Carry, correction, corrections, needs_carry, product_dtypes
from ...kernels.tensor_core import TILE_ROWS, WARP, load_matrices, round_to_tf32
from ...runtime.target import shared_memory_limit
from ...runtime.workload import itemsize
from ..outlet import Outlet
from . import compute
from .geometry import Axis, Gather, gather_of
from .moments import RUN, WarpMoments, joined_moments, partial_moments
from .staging import Bundles, Cells, Run, Stage, up_to
from .workload import ConvWorkload

_TEAMS = 2  # Warpgroups that multiply.
_WARPS = _TEAMS * WARPGROUP // WARP
_THREADS = (1 + _TEAMS) * WARPGROUP
_STAGING_REGISTERS, _TEAM_REGISTERS = 88, 208  # Together, the 168 a thread that the launch starts with.
_ADDRESS_REGISTERS = 30
_MOST_SLOTS = 6


class Wgmma(Template):
    name = "conv_wgmma.cuda"
    resizable = fuses = True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        require(hopper.is_hopper(target), "needs sm_90a")
        gather = gather_of(workload)
        Bundles(gather, target)
        require(gather.groups == 1 and gather.result_width > 16, "takes one group, with over 16 result channels")
        steps = k.ceil_div(gather.source_width * itemsize(gather.dtype), 32)
        cfg.define_knob("columns", up_to(gather.result_width, 64, 32, 96, 128, 160))  # Result channels in a block.
        cfg.define_knob("height", gather.axes[1].tile_choices(1, 2))
        cfg.define_knob("width", gather.axes[2].tile_choices(2, 4, 7, 8))
        cfg.define_knob("slab", up_to(steps, 1, 2, 4))  # Steps of 32 bytes of source channels staged at once.
        wishes = [
            {"columns": 64, "width": 4 if gather.result_width > 32 else 8, "slab": 1 if gather.taps > 3 else 2},
            {"width": 4, "slab": 1},
            *[{"width": 2}] * (workload.splits and gather.result_width > 32),
            {"columns": 32},
            {"width": 2},
            {"width": 1},
        ]
        set_default(self, cfg, workload, target, wishes)

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        require(kernel.rows_at_once > 0, "needs too many registers")
        staged = kernel.stage.size + (0 if kernel.keeps_weights else kernel.slab_size)
        return {
            **launch_features(target, kernel.splits * kernel.owners, _THREADS, k.shared_bytes(*kernel.shared), 168),
            "tile_use": kernel.cells.use * kernel.gather.result_width / (kernel.owners * kernel.columns),
            "results": kernel.sums,
            "staged_per_result": staged / kernel.sums / kernel.slab,
            "load_bytes": 16 if kernel.stage.is_async else kernel.stage.run * itemsize(workload.dtype),
            "slots": kernel.slots,
            "turn_use": kernel.items * kernel.owners / MULTIPROCESSORS / k.ceil_div(kernel.items, kernel.splits),
        }

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        kernel = _Kernel(gather_of(workload), cfg, target)
        operands = [inputs[0], kernel.matrices(inputs[1]), *inputs[2:]]
        if not workload.moments:
            return k.extern(workload.op, operands, workload.outputs, kernel.emit)
        outputs = [partial_moments(workload, kernel.splits * _WARPS), workload.outputs[0]]
        partial, result = k.extern(workload.op, operands, outputs, kernel.emit)
        return [result, *joined_moments(workload, partial)]


class _Row(NamedTuple):
    """A row of a cell's source pixels."""

    offsets: list[Expr]  # Along depth and height.
    users: list[tuple[int, int, Expr]]  # The depth and height of each row of results that reads it, and its first tap.


def _sweep(axis: Axis, tile: int, rolled: bool) -> Iterator[list[tuple[Expr, list[tuple[int, Expr]]]]]:
    """Yields source offsets, each with the (result, tap) pairs that read it: all at once, or by tap in a real loop."""
    if rolled and axis.phases == 1:
        for tap in k.serial(axis.taps):
            yield [(axis.reads(j, tap)[1], [(j, tap)]) for j in range(tile)]
    else:
        pairs = list(itertools.product(range(tile), range(axis.taps)))
        yield [(at, [pair for pair in pairs if axis.reads(*pair) == (True, at)]) for at in axis.offsets(tile)]


class _Kernel:
    def __init__(self, gather: Gather, cfg: ConfigEntity, target: Target) -> None:
        self.gather, self.columns, self.slab = gather, cfg["columns"].val, cfg["slab"].val
        self.tile = [gather.axes[0].phases, cfg["height"].val, cfg["width"].val]
        self.sums = math.prod(self.tile) * self.columns // 2
        self.dtypes = product_dtypes(gather.dtype, gather.workload.splits)
        self.carries = gather.workload.splits and needs_carry(gather.source_width * gather.taps)
        spare = _TEAM_REGISTERS - _ADDRESS_REGISTERS - self.sums - self.carries * self.sums // 2
        self.rows_at_once = spare // (4 * len(gather.axes[2].offsets(self.tile[2])))
        self.cells = Cells(gather, self.tile, _WARPS * TILE_ROWS)
        self.step = 32 // itemsize(gather.dtype)  # Source channels in one `wgmma`.
        self.slabs = k.ceil_div(gather.source_width, self.slab * self.step)
        self.stage = Stage(gather.source, self.cells.source_reach(), gather.source_width, self.slab * self.step)
        self.stage.bytes_in_flight = 192  # Few threads stage, so each must do more.
        # The steps of a slab's weights, and then those of their corrections.
        self.slab_shape = [len(self.dtypes) * self.slab, gather.taps, self.columns // 8, 2, 8, self.stage.chunk]
        self.slab_size = math.prod(self.slab_shape)
        room = (shared_memory_limit(target) - 512) // itemsize(gather.dtype)
        # Weights that fit beside two slots are fetched once, since a block keeps its channels.
        self.keeps_weights = self.slabs * self.slab_size + 2 * self.stage.size <= room
        if self.keeps_weights:
            self.slots = min(_MOST_SLOTS, (room - self.slabs * self.slab_size) // self.stage.size)
        else:
            self.slots = min(_MOST_SLOTS, room // (self.stage.size + self.slab_size))
        require(self.slots >= 2, "needs too much shared memory")
        self.shared = [
            (self.slots * self.stage.size, gather.dtype),
            ((self.slabs if self.keeps_weights else self.slots) * self.slab_size, gather.dtype),
            (2 * self.slots, "uint64"),
        ]
        self.owners, self.items = k.ceil_div(gather.result_width, self.columns), math.prod(self.cells.blocks)
        self.splits = k.minimum(self.items, max(1, MULTIPROCESSORS // self.owners))

    def matrices(self, kernel: te.Tensor) -> te.Tensor:
        """The weights as they lie in shared memory, with columns in the order that gives a lane its runs."""
        w, gather = self.gather.workload, self.gather

        def element(*index: Any) -> Any:
            owner, slab, step, tap, eight, half, column, part = index
            is_correction, step = (step >= self.slab, step % self.slab) if w.splits else (False, step)
            source = (slab * self.slab + step) * self.step + half * self.stage.chunk + part
            result = owner * self.columns + eight // 4 * 32 + column // 2 * RUN + eight % 4 * 2 + column % 2
            taps = [tap // stride % count for stride, count in zip(k.row_major(w.kernel), w.kernel)]
            weight = kernel(*compute.weight_index(w, source, result, taps))
            if w.splits:
                weight = tirx.Select(is_correction, tirx.reinterpret("float32", correction(weight, is_b=True)), weight)
            exists = te.all(source < gather.source_width, result < gather.result_width)
            return te.if_then_else(exists, round_to_tf32(weight) if w.tf32 else weight, tirx.const(0, w.dtype))

        return te.compute((self.owners, self.slabs, *self.slab_shape), element, f"{w.op}_matrices")

    def emit(self, source: Array, matrices: Array, *others: Array) -> None:
        w = self.gather.workload
        outlet = Outlet.of(w.epilogue, others)
        with k.launch(self.splits * self.owners, _THREADS, 1) as (block, thread):
            pixels, weights, words = k.shared(*self.shared)
            barriers = Barriers(words)  # For each slot one that says it is full, then for each one that it is free.
            with k.when(k.equal(thread, 0)):
                barriers.start([WARPGROUP + 1] * self.slots + [_TEAMS * WARPGROUP] * self.slots)
            k.barrier()
            split, owner = k.unravel(block, [self.splits, self.owners])
            team, member = k.unravel(thread, [1 + _TEAMS, WARPGROUP])
            with k.when(team >= _TEAMS):
                hopper.set_registers(_STAGING_REGISTERS, more=False)
                for turn, place in self._tiles(split):
                    for slab, slot, lap in self._slabs(turn):
                        barriers.wait(self.slots + slot, lap - 1)
                        self._fetch_weights(barriers, weights, matrices, member, owner, turn, slab, slot)
                        first = (0, slab * self.slab * self.step)
                        self.stage.fill(pixels, slot * self.stage.size, source, place, first, (member, WARPGROUP))
                        (barriers.arrive_after_copies if self.stage.is_async else barriers.arrive)(slot)
            with k.when(team < _TEAMS):
                hopper.set_registers(_TEAM_REGISTERS, more=True)
                warp, lane = k.unravel(thread, [_WARPS, WARP])
                own = k.let(self.stage.cell(warp * TILE_ROWS + lane % TILE_ROWS, lane // TILE_ROWS))
                cell, channel = warp * TILE_ROWS + lane // 4, owner * self.columns + lane % 4 * RUN
                moments = WarpMoments(self.columns // 32, lane) if w.moments else None
                for turn, place in self._tiles(split):
                    sums = k.local("sums", self.sums, "float32")
                    sums.clear()
                    self._carry = Carry(sums) if self.carries else None
                    for slab, slot, lap in self._slabs(turn):
                        barriers.wait(slot, lap)
                        b = hopper.describe(weights, (slab if self.keeps_weights else slot) * self.slab_size)
                        self._multiply(sums, pixels, own + slot * self.stage.size, k.let(b))
                        barriers.arrive(self.slots + slot)
                    if self._carry:
                        self._carry.finish()
                    self._store(outlet, sums, place, cell, channel)
                    if moments:
                        self._add_moments(moments, sums, place, cell)
                if moments:
                    moments.write(w, others[0], split * _WARPS + warp, channel)

    def _tiles(self, split: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        for turn in k.serial(k.share_of(self.items, split, self.splits)):
            yield turn, k.unravel(turn * self.splits + split, self.cells.blocks)

    def _slabs(self, turn: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Yields each slab, its slot, and how often that slot has been used before."""
        for slab in k.serial(self.slabs):
            lap, slot = k.unravel(turn * self.slabs + slab, [1, self.slots])
            yield slab, slot, lap

    def _fetch_weights(
        self,
        barriers: Barriers,
        weights: Array,
        matrices: Array,
        thread: Expr,
        owner: Expr,
        turn: Expr,
        slab: Expr,
        slot: Expr,
    ) -> None:
        with k.when(k.equal(thread, 0)):
            with k.when(k.any_of(not self.keeps_weights, k.equal(turn, 0))):
                to = (slab if self.keeps_weights else slot) * self.slab_size
                barriers.copy(slot, weights, to, matrices, (owner * self.slabs + slab) * self.slab_size, self.slab_size)
            with k.when(k.all_of(self.keeps_weights, turn > 0)):
                barriers.arrive(slot)

    def _multiply(self, sums: Array, pixels: Array, first_pixel: Expr, b: Expr) -> None:
        """A source row is loaded once for all the taps that read it, and as many rows at once as fit in registers."""
        depth, height, across = self.gather.axes
        for step in k.serial(self.slab):
            start = first_pixel + self.stage.offset_of_planes(2 * step)
            for planes in _sweep(depth, self.tile[0], rolled=True):
                for lines in _sweep(height, self.tile[1], rolled=height.taps > 3):
                    rows = [
                        _Row(
                            [plane, line],
                            [
                                (jd, jh, ((step * depth.taps + kd) * height.taps + kh) * across.taps)
                                for (jd, kd), (jh, kh) in itertools.product(in_depth, in_height)
                            ],
                        )
                        for (plane, in_depth), (line, in_height) in itertools.product(planes, lines)
                    ]
                    at_once = k.ceil_div(len(rows), k.ceil_div(len(rows), self.rows_at_once))
                    for first in range(0, len(rows), at_once):
                        self._multiply_rows(sums, pixels, start, b, rows[first : first + at_once])

    def _multiply_rows(self, sums: Array, pixels: Array, start: Expr, b: Expr, rows: list[_Row]) -> None:
        across = self.gather.axes[2]
        columns = across.offsets(self.tile[2])
        fragments = [k.local("a", 4 * across.span(self.tile[2]), "uint32") for _ in rows]
        for a, row in zip(fragments, rows):
            for column in columns:
                address = pixels.at(start + self.stage.offset([*row.offsets, column]))
                load_matrices(a, 4 * (column - columns[0]), 4, address)
        self._multiply_fragments(self.dtypes[0], sums, fragments, b, rows)
        if self.gather.workload.splits:
            fragments = [corrections(a, is_b=False) for a in fragments]
            for a in fragments:
                hopper.pin(a)
            b_corrections = b + k.cast(self.slab * self.gather.taps * 2 * self.columns, "uint64")
            self._multiply_fragments(self.dtypes[1], sums, fragments, b_corrections, rows)
        if self._carry:
            uses = collections.Counter(user[:2] for row in rows for user in row.users)
            self._carry.count(max(uses.values(), default=0) * across.taps * self.step)

    def _multiply_fragments(self, dtype: str, sums: Array, fragments: list[Array], b: Expr, rows: list[_Row]) -> None:
        across = self.gather.axes[2]
        columns = across.offsets(self.tile[2])
        hopper.pin(sums)
        hopper.begin_products()
        for a, row in zip(fragments, rows):
            for jd, jh, first_tap in row.users:
                for kw in k.unrolled(across.taps):
                    matrix = b + k.cast((first_tap + kw) * 2 * self.columns, "uint64")
                    for jw, column in across.readers(self.tile[2], kw):
                        at, registers = (
                            self._sums_at([jd, jh, jw]),
                            [a[4 * (column - columns[0]) + i] for i in range(4)],
                        )
                        hopper.multiply_add_async(dtype, self.columns, sums, at, registers, matrix)
        # The other warpgroup keeps the tensor cores busy while this one loads its next rows.
        hopper.commit_products()
        hopper.wait_for_products(sums)

    def _sums_at(self, pixel: list[Expr]) -> Expr:
        return k.dot(pixel, k.row_major(self.tile)) * (self.columns // 2)

    def _store(self, outlet: Outlet, sums: Array, place: list[Expr], first_cell: Expr, first_channel: Expr) -> None:
        channels = self.gather.result_width
        for half in k.unrolled(2):
            for run in k.unrolled(self.columns // 32):
                channel = k.let(first_channel + run * 32)

                def value(jd: Expr, jh: Expr, jw: Expr, c: Expr, run: Expr = run, half: Expr = half) -> Expr:
                    return sums[self._sums_at([jd, jh, jw]) + _in_fragment(half, run, c)]

                left = None if channels % self.columns == 0 else channels - channel
                self.cells.store(outlet, place, first_cell + 8 * half, Run(channel, RUN, RUN, left), value)

    def _add_moments(self, moments: WarpMoments, sums: Array, place: list[Expr], first_cell: Expr) -> None:
        """Of the results as they are stored."""
        found = [one for half in range(2) for one in self.cells.existing(place, first_cell + 8 * half)]
        exists = k.local("exists", len(found), "int32")
        for pixel, one in enumerate(found):
            exists[pixel] = k.select(one, 1, 0)

        def value(pixel: Expr, run: Expr, c: Expr) -> Expr:
            half, own = pixel // (len(found) // 2), pixel % (len(found) // 2)
            total = sums[own * (self.columns // 2) + _in_fragment(half, run, c)]
            return k.cast(k.cast(total, self.gather.dtype), "float32")

        moments.add(exists, value)


def _in_fragment(half: Expr, run: Expr, c: Expr) -> Expr:
    """Where a lane has a channel of one of its two cells, among the sums of one pixel."""
    return (run * 4 + c // 2) * 4 + half * 2 + c % 2
