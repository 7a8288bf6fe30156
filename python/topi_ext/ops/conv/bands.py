"""What the banded templates share: a depthwise filter's row of taps as a band of a matrix, and planes to multiply.

Along one axis, 16 results are a product of a few steps of 16 source pixels with the band. The pixels at one place of
the other axis are a line, and a tap along that axis only picks another line.
"""

import math

from tvm.target import Target

from ...autotvm.space import ConfigEntity, InstantiationError, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import Image
from ...kernels.memory import copy_async, move, vector_width
from ...kernels.tensor_core import why_not_tensor_cores
from ...runtime.workload import itemsize
from .geometry import Gather
from .staging import up_to

STEP = 16  # Pixels of a line in one `mma`, and lines too.
_CHUNK = 8  # Pixels in the 16 bytes that a row of `ldmatrix` is aligned to.
_LEAST_TAPS = 16  # With fewer, the plain cores keep up with memory.
_MOST_UNROLLED = 16


class Bands:
    """A warp takes `groups` steps of results of each line at once. That is one segment of the line."""

    def __init__(self, gather: Gather, cfg: ConfigEntity) -> None:
        self.gather, self.is_tall = gather, bool(cfg["tall"].val)
        self.groups, self.images = cfg["groups"].val, cfg["images"].val
        self.along, self.across = gather.axes[1:] if self.is_tall else gather.axes[:0:-1]
        along = self.along
        first, last = sorted((along.shift, along.shift + (along.taps - 1) * along.gap))
        self.low = first // _CHUNK * _CHUNK  # Where a group's first step starts, from its first result.
        self.steps = k.ceil_div(STEP + last - self.low, STEP)
        self.segments = k.ceil_div(along.length, self.groups * STEP)
        self.read = range(self.groups + self.steps - 1)  # A segment's steps.
        if self.segments == 1:  # Those that lie wholly in the padding are skipped.
            end = k.ceil_div(along.source_length - self.low, STEP)
            self.read = range(max(0, -self.low // STEP), min(end, self.read.stop))
        require(len(self.read) > 0, "would read only padding")
        staged = ((self.segments - 1) * self.groups + len(self.read)) * STEP
        self.source = Planes(gather.source, self, self.low + self.read.start * STEP, staged)
        self.shape = [self.segments, self.images, self.across.length]  # Of a block's lines of results.
        self.lines = math.prod(self.shape)

    @staticmethod
    def define_knobs(cfg: ConfigEntity, gather: Gather, target: Target) -> dict[str, int]:
        """Returns a start for the default."""
        require(gather.source_width == gather.result_width == 1, "takes depthwise layers only")
        require(itemsize(gather.dtype) == 2, "takes 16-bit floats only")
        if reason := why_not_tensor_cores(gather.dtype, False, target):
            raise InstantiationError(reason)
        require(not (gather.source.channels_last or gather.result.channels_last), "takes channels-first images only")
        require(len(gather.workload.size) < 3 and max(gather.workload.stride) == 1, "takes 1-D or 2-D, with no stride")
        require(gather.taps >= _LEAST_TAPS, f"gains only from {_LEAST_TAPS} taps on")
        _, height, width = gather.axes
        cfg.define_knob("tall", [0, 1] if height.taps > width.taps else [0])  # Whether the band runs down the columns.
        cfg.define_knob("groups", [1, 2, 3, 4, 5])
        cfg.define_knob("images", up_to(gather.source.batch, 1, 2, 4, 8, 16, 32))
        is_tall = height.taps >= 2 * width.taps
        length, lines = (height.length, width.length) if is_tall else (width.length, height.length)
        groups = k.ceil_div(length, STEP * k.ceil_div(length, 4 * STEP))
        return {"tall": is_tall, "groups": groups, "images": 7168 // (lines * length)}

    def users(self, step: int) -> list[tuple[int, int]]:
        """The groups that read one of a segment's steps, each with its own number for it."""
        return [(group, step - group) for group in range(self.groups) if 0 <= step - group < self.steps]

    def source_start(self, place: list[Expr], tap: Expr, exists: Expr = True) -> Expr:
        """Where the source's steps start for a line of results and a tap across the lines."""
        segment, image, line = place
        return self.source.start(segment, image, self.across.reads(line, tap)[1], exists)

    def taps(self, across: Expr, along: Expr) -> list[Expr]:
        """In the order of the axes."""
        return [0, along, across] if self.is_tall else [0, across, along]

    def features(self) -> dict[str, float]:
        products = sum(len(self.users(step)) for step in self.read) * self.segments * STEP * STEP
        return {
            "band_use": self.along.length * self.along.taps / products,
            "line_use": self.lines / k.round_up(self.lines, STEP),
            "products_per_load": products / self.segments / len(self.read),
        }


class Planes:
    """One channel of some images in shared memory: `length` pixels of each line from `first`, then a line of zeros."""

    def __init__(self, image: Image, bands: Bands, first: int, length: int) -> None:
        self._image, self._bands, self._first, self._length = image, bands, first, length
        self._lines = image.size[2 if bands.is_tall else 1]
        self._pitch = length + _CHUNK  # An odd number of chunks, so that eight lines fall in different banks.
        self._zeros = bands.images * self._lines * self._pitch
        self.size = self._zeros + self._pitch
        self.run = vector_width(image.dtype, image.size[2])

    def start(self, segment: Expr, image: Expr, line: Expr, exists: Expr = True) -> Expr:
        own = (image * self._lines + line) * self._pitch + segment * self._bands.groups * STEP
        return k.select(k.all_of(exists, k.within(line, self._lines)), own, self._zeros)

    def fill(self, tile: Array, start: Expr, array: Array, corner: tuple[Expr, Expr], team: tuple[Expr, int]) -> None:
        """`corner` is the first image and the channel, and `team` the thread and the number of threads."""
        image, run, is_tall = self._image, self.run, self._bands.is_tall
        for at in k.shared_out(self._pitch, *team):
            tile[start + self._zeros + at] = 0
        counts = [self._bands.images, self._lines // (run if is_tall else 1), self._length // (1 if is_tall else run)]
        for item in k.shared_out(math.prod(counts), *team, unroll=math.prod(counts) <= _MOST_UNROLLED * team[1]):
            n, line, at = k.unravel(item, counts)
            line, at = (line * run, at) if is_tall else (line, at * run)
            pixel = [self._first + at, line] if is_tall else [line, self._first + at]
            inside = k.all_of(corner[0] + n < image.batch, k.within(self._first + at, image.size[1 if is_tall else 2]))
            index = array.offset([corner[0] + n, corner[1], 0, *pixel], image.strides)
            to = start + (n * self._lines + line) * self._pitch + at
            if run > 1 and not is_tall:
                copy_async(tile, to, array, index, run, inside)
                continue
            raw = k.local("raw", run, tile.dtype)
            move(raw, 0, array, index, run, inside)
            for i in k.unrolled(run):
                tile[to + i * self._pitch] = raw[i]
