"""Turns pooled values from channels first to channels last, through shared memory."""

import math

from tvm import te

from ...kernels import builder as k
from ...kernels.builder import Array
from ...kernels.memory import move, store, vector_width
from ...kernels.registers import cleared
from ...runtime.workload import TensorSpec, itemsize

_THREADS = 256
_ROW_BYTES = 128  # Of the channels that a block takes.
_MOST_BINS = 256


def to_channels_last(pooled: te.Tensor) -> te.Tensor:
    boxes, (channels, *size), dtype = pooled.shape[0], map(int, pooled.shape[1:]), str(pooled.dtype)
    bins = math.prod(size)
    run = min(bins, _MOST_BINS)
    width = vector_width(dtype, channels)
    depth = min(_ROW_BYTES // itemsize(dtype) * (2 if 2 * run <= _MOST_BINS else 1), channels)
    # Where a block takes all bins, its channels are one run of memory, and are copied as that.
    load = vector_width(dtype, width * bins) if run == bins else vector_width(dtype, run, bins)
    lanes, grid = depth // width, [1, k.ceil_div(channels, depth), k.ceil_div(bins, run)]
    # The channels of one store lie together, an odd number of loads from the next, against bank conflicts.
    group = width * run // load
    pitch, loads = (group | 1) * load, lanes * group

    def emit(source: Array, out: Array) -> None:
        blocks = k.cast(boxes, "int32") * math.prod(grid)
        with k.launch(blocks, _THREADS) as (block, thread), k.when(blocks > 0):
            (tile,) = k.shared((lanes * pitch, dtype))
            box, first_channel, first_bin = (k.let(at * n) for at, n in zip(k.unravel(block, grid), (1, depth, run)))
            start = k.let(source.offset([box, first_channel, first_bin], [channels * bins, bins, 1]))
            turns = k.ceil_div(loads, _THREADS)
            raw = cleared("raw", turns * load, dtype)
            for turn in k.unrolled(turns):
                item = k.let(turn * _THREADS + thread)
                channel, place = k.unravel(item * load, [depth, run])
                inside = k.all_of(
                    item < loads,
                    channels % depth == 0 or first_channel + channel < channels,
                    bins % run == 0 or first_bin + place < bins,
                )
                at = item * load if run == bins else k.cast(channel, "int64") * bins + place
                move(raw, turn * load, source, start + at, load, inside)
            for turn in k.unrolled(turns):
                lane, own = k.unravel(turn * _THREADS + thread, [lanes, group])
                with k.when(lane < lanes):
                    move(tile, lane * pitch + own * load, raw, turn * load, load)
            k.barrier()
            for item in k.shared_out(lanes * run, thread, _THREADS, unroll=True):
                place, lane = k.unravel(item, [run, lanes])
                channel, vector = k.let(first_channel + lane * width), k.local("vector", width, dtype)
                for v in k.unrolled(width):
                    vector[v] = tile[lane * pitch + v * run + place]
                with k.when(k.all_of(channel < channels, first_bin + place < bins)):
                    at = out.offset([box, first_bin + place, channel], [bins * channels, channels, 1])
                    store(out, at, vector, 0, width)

    spec = TensorSpec(f"{pooled.name}_channels_last", (boxes, *size, channels), dtype)
    return k.extern(spec.name, [pooled], [spec], emit)[0]
