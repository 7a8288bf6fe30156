"""What the CUDA templates share: which threads take which sample, and the corners that they find for it."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.pixel_rows import Channels, Chunk, InPlace, Repacker
from ...kernels.resources import launch_features
from ...kernels.taps import Corner, corner_of, is_finite
from ...runtime.workload import CHANNELS_LAST, INT32_ELEMENTS, INT32_LIMIT, itemsize
from .geometry import NEAREST, TAPS, Position
from .workload import GridSampleWorkload


def require_kernel_dtypes(w: GridSampleWorkload) -> None:
    require(not w.is_empty, "takes no empty tensor")
    require(w.dtype != "float64", "computes in float32")
    require(w.batch * w.samples <= INT32_ELEMENTS, "counts samples in 32 bits")


def widest_vector(w: GridSampleWorkload, most: int) -> int:
    """The channels that a thread takes at once. It pads them only if they have no wide factor."""
    exact = math.gcd(w.channels, most)
    return exact if exact >= 4 else min(most, 1 << (w.channels - 1).bit_length())


def powers_of_two(most: int) -> list[int]:
    """From the first that reaches `most`, down to 1."""
    return [1 << bit for bit in range((most - 1).bit_length(), -1, -1)]


def lanes_for(layout: str, dtype: str, vectors: int) -> int:
    """Neighbouring threads for a pixel's vectors. With channels first, they leave a warp a whole sector of a plane."""
    return min(powers_of_two(vectors)[0], 8 if layout == CHANNELS_LAST else itemsize(dtype))


class Images(NamedTuple):
    """A batch of images, as vectors of channels."""

    w: GridSampleWorkload
    layout: str
    volume: Expr
    vector: int

    @classmethod
    def of_input(cls, w: GridSampleWorkload, vector: int) -> "Images":
        return cls(w, CHANNELS_LAST if w.channels == 1 else w.layout, w.volume, vector)

    @classmethod
    def of_result(cls, w: GridSampleWorkload, vector: int) -> "Images":
        return cls(w, CHANNELS_LAST if w.channels == 1 else w.result_layout, w.samples, vector)

    @property
    def channels(self) -> Channels:
        return Channels(self.w.channels, self.w.channels, k.round_up(self.w.channels, self.vector))

    @property
    def can_be_repacked(self) -> bool:
        """A copy counts its threads in 32 bits."""
        return self.w.batch * k.round_up(self.volume, 16) * (self.channels.width // self.vector) <= INT32_ELEMENTS

    @property
    def chunk(self) -> Chunk:
        return Chunk(0, self.w.batch)

    @property
    def repacker(self) -> Repacker:
        return Repacker("rows", self.layout, self.volume, self.channels, self.w.dtype)

    def in_place(self, array: Array) -> InPlace:
        return InPlace(array, self.layout, self.volume, self.channels, self.chunk)

    def as_rows(self, array: Array, scratch: dict[str, Array]) -> InPlace:
        """Launches a copy, unless they already lie as rows of whole vectors."""
        rows = self.repacker.pack(array, scratch, self.chunk)
        return InPlace(rows.array, CHANNELS_LAST, self.volume, Channels(*[rows.width] * 3), self.chunk)


class Sampled:
    """One position of the grid, whose axes come here in the image's order."""

    def __init__(self, w: GridSampleWorkload, grid: Array, number: Expr) -> None:
        self._w, rank, axes = w, len(w.size), w.axes(k.held)
        raw, together = k.local("coordinates", rank, grid.dtype), 2 if rank == 2 else 1
        for at in range(0, rank, together):
            move(raw, at, grid, grid.offset([number, at], [rank, 1]), together)
        coordinates = [k.held(k.cast(raw[at], "float32")) for at in reversed(range(rank))]
        self.is_finite = k.all_of(*map(is_finite, coordinates))
        self.positions: list[Position] = [axis.position(one) for axis, one in zip(axes, coordinates)]
        self._axes = axes

    def corners(self, side: Expr = 0, sides: int = 1) -> list[Corner]:
        """If `sides` threads share the sample, each gets every so many taps of the last axis, from its `side` on."""
        count = TAPS[self._w.mode]
        *outer, last = (axis.taps(position.at) for axis, position in zip(self._axes, self.positions))
        taps = [[one.tap(number) for number in range(count)] for one in outer]
        taps.append([last.tap(side + number) for number in range(0, count, sides)])
        found = (corner_of(chosen, self._w.size) for chosen in itertools.product(*taps))
        return [one._replace(pixel=k.held(one.pixel), inside=k.held(one.inside)) for one in found]


class Place(NamedTuple):
    """A thread's work. One that has no sample gets another's, so that it can take part in shuffles."""

    exists: Expr
    image: Expr
    sample: Expr  # Within the image.
    side: Expr
    lane: Expr
    part: Expr


class Samplers:
    """A team of threads takes a sample: its `lanes` share out the channels, and its `sides` the taps along x.

    Those taps are neighbours in memory, so two sides reach both with one access. A block's samples are a tile of so
    many `rows`, whose pixels mostly lie together; with one row they are any run of the batch's samples.
    """

    def __init__(self, w: GridSampleWorkload, cfg: ConfigEntity, parts: int = 1) -> None:
        self.w, self.parts = w, parts
        self.threads, self.lanes, self.sides, rows = (cfg[name].val for name in ("threads", "lanes", "sides", "rows"))
        self.teams = self.threads // (self.lanes * self.sides)
        require(self.lanes * self.sides <= 32, "has a team wider than a warp")
        require(rows <= self.teams, "has more rows than samples in a block")
        slices = 1 << (rows.bit_length() - 1) // 2 if len(w.size) == 3 else 1
        self.tile = [slices, rows // slices, self.teams // rows][-len(w.size) :] if rows > 1 else []
        tiles = [w.batch, *map(k.ceil_div, w.out_size, self.tile)]
        self.grid = [parts, *(tiles if self.tile else [k.ceil_div(w.batch * w.samples, self.teams)])]

    @staticmethod
    def define_knobs(cfg: ConfigEntity, w: GridSampleWorkload, vectors: int) -> None:
        cfg.define_knob("threads", [256, 128, 512])
        cfg.define_knob("lanes", powers_of_two(min(vectors, 32)))
        cfg.define_knob("sides", [1] if w.mode == NEAREST else [1, 2])
        lines = w.samples // w.out_size[-1]
        cfg.define_knob("rows", [rows for rows in (1, 4, 8, 16) if rows <= lines])

    @staticmethod
    def usual_rows(w: GridSampleWorkload) -> int:
        """Tiles would leave many threads idle on a small or narrow grid."""
        return (8 if len(w.size) == 2 else 16) if min(w.out_size[-2:]) >= 32 else 1

    def features(self, target: Target, registers: int) -> dict[str, float]:
        blocks = math.prod(self.grid)
        require(blocks <= INT32_LIMIT, "needs too large a grid")
        use = self.parts * self.w.batch * self.w.samples / (blocks * self.teams)
        counted = min(blocks, INT32_LIMIT // self.threads)  # No thread needs its number within the whole launch.
        return {**launch_features(target, counted, self.threads, 0, registers), "thread_use": use}

    @contextlib.contextmanager
    def launch(self, resident: int = 0) -> Iterator[Place]:
        w = self.w
        with k.launch(math.prod(self.grid), self.threads, resident) as (block, thread):
            team, side, lane = k.unravel(thread, [self.teams, self.sides, self.lanes])
            part, *corner = k.unravel(block, self.grid)
            if self.tile:
                image, within = corner[0], k.unravel(team, self.tile)
                place = [k.held(tile * span + at) for tile, span, at in zip(corner[1:], self.tile, within)]
                exists = k.held(k.all_of(*(at < length for at, length in zip(place, w.out_size))))
                sample = k.select(exists, k.dot(place, k.row_major(w.out_size)), 0)
            else:
                number = k.held(corner[0] * self.teams + team)
                exists = k.held(number < w.batch * w.samples)
                image, sample = k.divide(k.held(k.select(exists, number, 0)), w.samples)
            yield Place(exists, k.held(image), k.held(sample), side, lane, k.held(part) if self.parts > 1 else 0)

    def sampled(self, grid: Array, place: Place) -> Sampled:
        return Sampled(self.w, grid, k.held(place.image * self.w.samples + place.sample))

    def columns(self, place: Place, images: Images) -> Iterator[tuple[Expr, Expr]]:
        """The first channel of each of a thread's vectors, and whether there is one."""
        width, step = images.channels.width, self.lanes * images.vector
        turns = k.ceil_div(width, step * self.parts)
        for turn in k.serial(turns):
            column = k.held((place.part * turns + turn) * step + place.lane * images.vector)
            yield column, k.all_of(place.exists, k.any_of(turns * step * self.parts == width, column < width))
