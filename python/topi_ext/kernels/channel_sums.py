"""The sum of each channel of a batch of images, in a fixed order and at the speed of memory."""

import math

from tvm import te

from ..runtime.workload import TensorSpec, accumulator, itemsize
from . import builder as k
from .builder import Array, Expr
from .images import Image
from .memory import move, vector_width
from .reduce import GridSum
from .resources import MULTIPROCESSORS

_THREADS, _RESIDENT = 256, 4
_LOADS_IN_FLIGHT = 4
_MOST_LANES = 32


def channel_sums(tensor: te.Tensor, image: Image, out: TensorSpec) -> te.Tensor:
    kernel = _Kernel(image)
    partial = k.extern(f"{out.name}_partial", [tensor], [kernel.total.partial], kernel.emit)
    return k.extern(out.name, partial, [out], kernel.finish)[0]


class _Kernel:
    """A load is a vector of channels at one pixel, or of one channel's pixels. A thread keeps to its channels."""

    def __init__(self, image: Image) -> None:
        self.image, volume = image, math.prod(image.size)
        self.vector = vector_width(image.dtype, image.channels if image.channels_last else volume)
        self.own_channels = self.vector if image.channels_last else 1
        self.loads = [image.batch, volume if image.channels_last else volume // self.vector]  # For each such owner.
        owners = image.channels // self.own_channels
        tiles = k.ceil_div(owners, _MOST_LANES) if image.channels_last else owners
        lanes = k.ceil_div(owners, tiles)
        self.total = GridSum(tiles, _THREADS // lanes, lanes, self.own_channels, accumulator(image.dtype))
        rounds = k.ceil_div(math.prod(self.loads), self.total.replicas * _LOADS_IN_FLIGHT)
        read = image.batch * volume * image.channels * itemsize(image.dtype)
        self.turns = self.total.split(rounds, MULTIPROCESSORS * _RESIDENT, read)

    def emit(self, source: Array, partial: Array) -> None:
        total, image = self.total, self.image
        with k.launch(total.splits * total.tiles, total.replicas * total.lanes, _RESIDENT) as (block, thread):
            split, tile = k.unravel(block, [total.splits, total.tiles])
            replica, lane = k.unravel(thread, [total.replicas, total.lanes])
            channel, sums = k.let(self._channel(tile, 0, lane)), k.local("sums", total.values, total.dtype)
            strides = [*image.strides[:2], image.channels if image.channels_last else self.vector]
            sums.clear()
            for turn in k.serial(self.turns):
                raw = k.local("raw", _LOADS_IN_FLIGHT * self.vector, source.dtype)
                for i in k.unrolled(_LOADS_IN_FLIGHT):
                    load = ((turn * total.splits + split) * _LOADS_IN_FLIGHT + i) * total.replicas + replica
                    n, place = k.unravel(load, self.loads)
                    exists = k.all_of(n < image.batch, channel < image.channels)
                    move(raw, i * self.vector, source, source.offset([n, channel, place], strides), self.vector, exists)
                for i in k.unrolled(raw.size):
                    sums[i % total.values] += k.cast(raw[i], total.dtype)
            total.write(sums, partial, block, thread)

    def _channel(self, tile: Expr, value: Expr, lane: Expr) -> Expr:
        return (tile * self.total.lanes + lane) * self.own_channels + value

    def finish(self, partial: Array, out: Array) -> None:
        def place(tile: Expr, value: Expr, lane: Expr) -> tuple[Expr, Expr]:
            channel = self._channel(tile, value, lane)
            return channel < self.image.channels, channel

        self.total.finish(partial, out, place)
