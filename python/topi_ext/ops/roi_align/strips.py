"""What a gradient's tile needs to know of the boxes, found for strips: the rows, and the columns, of tiles."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import te, tirx

from ...kernels import builder as k
from ...kernels import warp
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.registers import held
from ...kernels.warp import LANES
from ...runtime.lengths import Length
from ...runtime.workload import TensorSpec
from .compute import box_fields
from .geometry import Box, Span, clamp, pick, read_box, taps, window
from .workload import RoiAlignWorkload

CHUNK = LANES * LANES  # Boxes whose bits a warp reads at once.
IMAGE_SLOTS = 32  # Further images share masks, which keeps those linear in the number of boxes.
_THREADS = 256


class Tables(NamedTuple):
    masks: Array  # [chunk, mask, word]: a bit for each box that may touch a strip.
    ranges: Array  # [box, strip]: the first bin that touches it, plus 2^16 x the number from there to the last.
    weights: Array  # [box, strip, bin, pixel]. Only those within a range are written.


class Strips:
    """A box's strips are those of its own level: rows first, then columns."""

    def __init__(self, w: RoiAlignWorkload, tile: Sequence[int]) -> None:
        self.w, self.tile = w, tile
        self.grids = [[k.ceil_div(n, side) for n, side in zip(size, tile)] for size in w.sizes]
        self.counts = [functools.reduce(k.maximum, lengths) for lengths in zip(*self.grids)]
        self.image_slots = k.minimum(w.batch, IMAGE_SLOTS)
        # The masks of columns serve every level and image. Those of rows follow.
        row_masks = (self.image_slots * rows for rows, _ in self.grids)
        *self._first_row_mask, self.mask_count = itertools.accumulate(row_masks, initial=self.counts[1])
        self._per_strip = [bins * side for bins, side in zip(w.out_size, tile)]
        self._first_column_weight = k.round_up(self.counts[0] * self._per_strip[0], 4)
        self._per_box = k.round_up(self._first_column_weight + self.counts[1] * self._per_strip[1], 4)

    def mask(self, tables: Tables, chunk: Expr, which: Expr, word: Expr) -> Expr:
        return tables.masks.offset([chunk, which, word], [self.mask_count * LANES, LANES, 1])

    def row_mask(self, level: Expr, image: Expr, strip: Expr) -> Expr:
        slot = image if self.image_slots == self.w.batch else self._slot(image, tirx.truncmod)
        return pick(level, self._first_row_mask) + strip * self.image_slots + slot

    def _slot(self, index: Expr, remainder: Callable[[Expr, int], Expr]) -> Expr:
        """Meaningless for a negative index."""
        if isinstance(self.image_slots, Length):
            return k.divide(k.maximum(index, 0), self.image_slots)[1]
        return remainder(index, self.image_slots)

    def range(self, tables: Tables, box: Expr, axis: Expr, strip: Expr) -> Expr:
        return tables.ranges.offset([box, axis * self.counts[0] + strip], [sum(self.counts), 1])

    def weight(self, tables: Tables, box: Expr, axis: int, strip: Expr, place: Expr) -> Expr:
        own = axis * self._first_column_weight + strip * self._per_strip[axis] + place * self.tile[axis]
        return tables.weights.offset([box, own], [self._per_box, 1])

    def specs(self, boxes: Expr) -> list[TensorSpec]:
        return [
            TensorSpec("roi_masks", ((boxes + CHUNK - 1) // CHUNK, self.mask_count, LANES), "uint32"),
            TensorSpec("roi_ranges", (boxes, sum(self.counts)), "int32"),
            TensorSpec("roi_weights", (boxes, self._per_box), "float32"),
        ]

    def tabulate(self, rois: te.Tensor) -> list[te.Tensor]:
        """One launch: some blocks for each word of the masks, then a block for each box."""
        boxes = k.cast(rois.shape[0], "int32")
        pieces = k.ceil_div(self.mask_count, 64)

        def emit(rois: Array, *arrays: Array) -> None:
            tables, mask_blocks = Tables(*arrays), tirx.truncdiv(boxes + (LANES - 1), LANES) * pieces
            with k.launch(mask_blocks + boxes, _THREADS) as (block, thread):
                with k.when(block < mask_blocks):
                    word, piece = k.unravel(block, [1, pieces])
                    self._fill_masks(tables, rois, boxes, word, piece, thread)
                number = held(block - mask_blocks)
                with k.when(k.within(number, boxes)):
                    self._weigh(tables, read_box(self.w, box_fields(rois, number), held), number, thread)

        return k.extern("roi_strips", [rois], self.specs(rois.shape[0]), emit)

    def _touched(self, box: Box, axis: int) -> tuple[Expr, Expr]:
        """The first strip that a box may touch, and how many."""
        span, side = box.spans[axis], self.tile[axis]
        end = span.bin(k.cast(self.w.out_size[axis], "float32"), held).start
        low, high = k.minimum(span.start, end), k.maximum(span.start, end) + 1.0
        last = k.cast(span.map_length - 1, "float32")
        first, final = (held(tirx.truncdiv(k.cast(clamp(at, 0.0, last), "int32"), side)) for at in (low, high))
        return first, held(k.select(box.sampled, final + 1 - first, 0))

    def _fill_masks(self, tables: Tables, rois: Array, boxes: Expr, word: Expr, piece: Expr, thread: Expr) -> None:
        team, lane = k.unravel(thread, [_THREADS // LANES, LANES])
        number = held(word * LANES + lane)
        box = read_box(self.w, box_fields(rois, k.minimum(number, boxes - 1)), held)
        (top, rows), (left, columns) = (self._touched(box, axis) for axis in (0, 1))
        own_first = held(self.row_mask(box.level, box.image, top))
        for turn in k.unrolled(64 * LANES // _THREADS):
            which = held(piece * 64 + turn * (_THREADS // LANES) + team)
            down = held(which - own_first)
            in_row = k.all_of(k.within(down, rows * self.image_slots), k.equal(self._slot(down, tirx.floormod), 0))
            bits = warp.ballot(k.all_of(number < boxes, k.any_of(in_row, k.within(which - left, columns))))
            with k.when(k.all_of(lane < 1, which < self.mask_count)):
                chunk, place = k.unravel(word, [1, LANES])
                tables.masks[self.mask(tables, chunk, which, place)] = bits

    def _weigh(self, tables: Tables, box: Box, number: Expr, thread: Expr) -> None:
        """Half of the block takes each axis."""
        team = _THREADS // 2
        own_axis, member = k.unravel(thread, [2, team])
        touched = [self._touched(box, axis) for axis in (0, 1)]
        for axis, ((first, count), bins) in enumerate(zip(touched, self.w.out_size)):
            with k.when(k.equal(own_axis, axis)):
                for turn in k.serial(tirx.truncdiv(count * bins + (team - 1) - member, team)):
                    strip, place = k.unravel(turn * team + member, [1, bins])
                    span = box.spans[axis].bin(k.cast(place, "float32"), held)
                    weights = self._bin_weights(span, (first + strip) * self.tile[axis], self.tile[axis])
                    move(
                        tables.weights,
                        self.weight(tables, number, axis, first + strip, place),
                        weights,
                        0,
                        weights.size,
                    )
        k.barrier()
        for axis, (first, count) in enumerate(touched):
            with k.when(k.equal(own_axis, axis)):
                for strip in k.shared_out(self.counts[axis], member, team):
                    packed = self._find_range(tables, number, axis, strip, k.within(strip - first, count))
                    tables.ranges[self.range(tables, number, axis, strip)] = packed

    def _bin_weights(self, span: Span, first_pixel: Expr, side: int) -> Array:
        weights, found = k.local("weights", side, "float32"), window(self.w, span, True, held)
        weights.clear()
        share = held(1.0 / span.samples)
        for visit in k.serial(found.visits):
            near = taps(self.w, span, found.sample(visit, "float32"), held)
            for pixel, weight in zip(near.pixels, near.weights):
                for i in k.unrolled(side):
                    weights[i] += k.select(k.all_of(near.inside, k.equal(pixel - first_pixel, i)), weight * share, 0.0)
        return weights

    def _find_range(self, tables: Tables, number: Expr, axis: int, strip: Expr, touched: Expr) -> Expr:
        side, bins = self.tile[axis], self.w.out_size[axis]
        weights, ends = k.local("weights", side, "float32"), k.local("ends", 2, "int32")
        ends[0], ends[1] = bins, 0
        with k.when(touched):
            for place in (k.unrolled if bins <= 16 else k.serial)(bins):
                move(weights, 0, tables.weights, self.weight(tables, number, axis, strip, place), side)
                with k.when(sum(weights[i] for i in range(side)) > 0.0):
                    ends[0], ends[1] = k.minimum(ends[0], place), place + 1
        return ends[0] + k.maximum(ends[1] - ends[0], 0) * (1 << 16)
