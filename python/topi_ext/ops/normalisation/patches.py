"""How threads share the images of a normalisation, in either layout or a mix of the two.

A patch is a few neighbouring channels of a few neighbouring pixels: as many of each as make one access to the images
in which they are contiguous. So a thread changes the layout in its registers.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move, move_once, store, store_once, vector_width
from ...runtime.workload import CHANNELS_LAST, itemsize
from ..activations import ACTIVATIONS
from ..operator import FORWARD, RESULT
from .workload import NormWorkload

_MOST_IN_PATCH = 32
_IMAGES = "data", RESULT, "residual", "data_grad", "residual_grad"


def lies_last(w: NormWorkload, name: str) -> bool:
    """Whether an image's channels are contiguous."""
    layout = w.layout if name.startswith("data") else w.result_layout
    return w.pixels == 1 or (layout == CHANNELS_LAST and w.channels > 1)


class Patch(NamedTuple):
    channels: int
    pixels: int
    any_last: bool  # Whether some image has contiguous channels.
    any_first: bool

    @classmethod
    def of(cls, w: NormWorkload) -> "Patch":
        dtypes = [(lies_last(w, name), w.spec(name).dtype) for name in ("data", RESULT)]
        channels = [vector_width(dtype, w.channels) for is_last, dtype in dtypes if is_last]
        pixels = [vector_width(dtype, w.pixels) for is_last, dtype in dtypes if not is_last]
        length = min(pixels, default=1)
        return cls(min(*channels or [1], _MOST_IN_PATCH // length), length, bool(channels), bool(pixels))

    @property
    def size(self) -> int:
        return self.channels * self.pixels

    def positions(self, w: NormWorkload) -> Expr:
        """The patches that follow each other along the pixels of one slice."""
        return w.pixels // self.pixels * (w.batch if w.spans_batch else 1)

    def nbytes(self, w: NormWorkload) -> int:
        """Of one patch of every image that the pass reads."""
        return sum(self.size * itemsize(spec.dtype) for spec in w.inputs if spec.name in _IMAGES)

    def registers(self, w: NormWorkload) -> int:
        """That hold those."""
        return sum(k.ceil_div(self.size * itemsize(spec.dtype), 4) for spec in w.inputs if spec.name in _IMAGES)


class Team(NamedTuple):
    """A block's threads. Lanes take different channels, and replicas different pixels."""

    lanes: int
    replicas: int
    lanes_first: bool  # Whether neighbouring threads are lanes.

    @property
    def threads(self) -> int:
        return self.lanes * self.replicas

    def place(self, thread: Expr) -> tuple[Expr, Expr]:
        """Its lane and its replica."""
        major, minor = k.unravel(thread, [0, self.lanes if self.lanes_first else self.replicas])
        return (minor, major) if self.lanes_first else (major, minor)


class Corner(NamedTuple):
    """Where a patch begins."""

    image: Expr
    channel: Expr
    pixel: Expr
    exists: Expr


def batch_corner(w: NormWorkload, patch: Patch, position: Expr, channel: Expr, exists: Expr) -> Corner:
    """Of the patch at this position among all pixels of the batch."""
    if not patch.any_first:  # The images follow each other like rows.
        return Corner(0, channel, position, exists)
    image, place = k.divide(position, w.pixels // patch.pixels)
    return Corner(image, channel, place * patch.pixels, exists)


class Images:
    """The images among a kernel's arrays, with registers for `slots` patches of each that it reads."""

    def __init__(self, w: NormWorkload, patch: Patch, arrays: Mapping[str, Array], slots: int) -> None:
        self.w, self.patch, self._arrays = w, patch, arrays
        read = [spec.name for spec in w.inputs if spec.name in _IMAGES and spec.name in arrays]
        self._raw = {name: k.local(f"{name}_raw", slots * patch.size, arrays[name].dtype) for name in read}

    def index(self, name: str, image: Expr, channel: Expr, pixel: Expr) -> Expr:
        w = self.w
        strides = [1, w.channels] if lies_last(w, name) else [w.pixels, 1]
        return self._arrays[name].offset([image, channel, pixel], [w.channels * w.pixels, *strides])

    def _accesses(self, name: str, corner: Corner) -> Iterator[tuple[Expr, Expr, int]]:
        """Each one's place in the patch's registers and in the image, and its length."""
        patch, is_last = self.patch, lies_last(self.w, name)
        count, length = (patch.pixels, patch.channels) if is_last else (patch.channels, patch.pixels)
        start = k.held(self.index(name, *corner[:3]))
        for i in k.unrolled(count):
            yield i * length, start + self.index(name, 0, *((0, i) if is_last else (i, 0))), length

    def _element(self, name: str, channel: Expr, pixel: Expr) -> Expr:
        patch = self.patch
        return pixel * patch.channels + channel if lies_last(self.w, name) else channel * patch.pixels + pixel

    def load(self, slot: Expr, corner: Corner, is_last_use: bool = False) -> None:
        """A patch that does not exist is all zeros."""
        for name, raw in self._raw.items():
            for at, index, length in self._accesses(name, corner):
                copy = move_once if is_last_use else move
                copy(raw, slot * self.patch.size + at, self._arrays[name], index, length, corner.exists)

    def value(self, name: str, slot: Expr, channel: Expr, pixel: Expr) -> Expr:
        return k.cast(self._raw[name][slot * self.patch.size + self._element(name, channel, pixel)], self.w.wide)

    def elements(self) -> Iterator[tuple[Expr, Expr]]:
        """The channel and the pixel of each in a patch."""
        for channel in k.unrolled(self.patch.channels):
            for pixel in k.unrolled(self.patch.pixels):
                yield channel, pixel

    def results(self, corner: Corner, streams: bool = False) -> Iterator[tuple[Expr, Expr, dict[str, Expr]]]:
        """As `elements`, with a table for the caller to put each output's value in. Then it stores the patch."""
        names = [RESULT] if self.w.direction == FORWARD else ["data_grad", *["residual_grad"] * self.w.residual]
        staged = {name: k.local(f"{name}_staged", self.patch.size, self._arrays[name].dtype) for name in names}
        for channel, pixel in self.elements():
            values: dict[str, Expr] = {}
            yield channel, pixel, values
            for name in names:
                staged[name][self._element(name, channel, pixel)] = values[name]
        with k.when(corner.exists):
            for name in names:
                for at, index, length in self._accesses(name, corner):
                    (store_once if streams else store)(self._arrays[name], index, staged[name], at, length)

    def _before_activation(self, normalised: Expr, at: tuple[Expr, ...]) -> Expr:
        return k.held(normalised + self.value("residual", *at) if self.w.residual else normalised)

    def result(self, normalised: Expr, *at: Expr) -> Expr:
        """The epilogue of the element `at` a slot, a channel and a pixel."""
        value = self._before_activation(normalised, at)
        return ACTIVATIONS[self.w.activation].value(value) if self.w.activation else value

    def gradient(self, normalised: Expr, *at: Expr) -> Expr:
        """That of the normalised value, from that of the result."""
        grad = self.value(RESULT, *at)
        if self.w.activation:
            grad = ACTIVATIONS[self.w.activation].gradient(self._before_activation(normalised, at), grad)
        return k.held(grad)


def reciprocal_root(value: Expr) -> Expr:
    if str(value.ty) == "float32":
        return tirx.call_pure_extern("float32", "rsqrtf", value)
    return k.cast(1, "float64") / tirx.sqrt(value)


def power_of_two_below(limit: int) -> int:
    """The largest that is at most `limit`, or 1."""
    return 1 << int(math.log2(max(1, limit)))
