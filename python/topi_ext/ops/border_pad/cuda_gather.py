"""Padding and its gradient as a gather, in which a thread finds its sources once and uses them in several planes.

Tensors are seen as [plane, D, H, W, C]; with channels first, each channel is a plane and C is 1. A thread's results
are one aligned vector of the plane, which may run over the end of a row.
"""

import math
from collections.abc import Iterator, Sequence

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import three_axes
from ...kernels.memory import move, store, vector_width
from ...kernels.resources import launch_features, set_default
from ...runtime.lengths import known_factor
from ...runtime.workload import CHANNELS_FIRST, INT32_ELEMENTS, accumulator, itemsize
from ..operator import FORWARD
from .geometry import Copies, PaddedAxis
from .workload import PadWorkload

_BYTES_IN_FLIGHT = 32  # For each thread, by default.


class _Geometry:
    def __init__(self, w: PadWorkload) -> None:
        self.w, self.axes = w, [*[PaddedAxis(w.mode)] * (3 - len(w.size)), *w.axes]
        self.planes, self.channels = (w.batch * w.channels, 1) if w.layout == CHANNELS_FIRST else (w.batch, w.channels)
        self.source, self.result = map(three_axes, (w.size, w.out_size)[:: 1 if w.direction == FORWARD else -1])
        self.source_volume, self.volume = (math.prod(size) * self.channels for size in (self.source, self.result))
        self.widest = vector_width(w.dtype, self.volume)


class Gather(Template):
    name = "pad_gather.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: PadWorkload, target: Target) -> None:
        shape = _Geometry(workload)
        require(workload.batch != 0, "takes no empty batch")
        require(max(shape.source_volume, shape.volume) <= INT32_ELEMENTS, "indexes a plane in 32 bits")
        cfg.define_knob("vector", [n for n in (8, 4, 2, 1) if n <= shape.widest])
        cfg.define_knob("planes", [n for n in (1, 2, 4, 8, 16) if n <= shape.planes])
        cfg.define_knob("threads", [256, 128])
        vector = shape.widest if shape.channels % shape.widest == 0 else min(shape.widest, 4)
        first = {"vector": vector, "planes": _BYTES_IN_FLIGHT / (vector * itemsize(workload.dtype))}
        set_default(self, cfg, workload, target, [first, {"planes": 16}])

    def features(self, cfg: ConfigEntity, workload: PadWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(workload, cfg)
        elements = kernel.own_planes * kernel.vector
        return {
            **launch_features(target, kernel.blocks, kernel.threads, 0, 24 + elements),
            "load_bytes": kernel.together * itemsize(workload.dtype),
            "bytes_in_flight": elements * itemsize(workload.dtype),
        }

    def compute(self, cfg: ConfigEntity, workload: PadWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        return k.extern(workload.op, inputs, workload.outputs, _Kernel(workload, cfg).emit)


class _Kernel(_Geometry):
    def __init__(self, w: PadWorkload, cfg: ConfigEntity) -> None:
        super().__init__(w)
        self.vector, self.own_planes = min(cfg["vector"].val, self.widest), cfg["planes"].val
        self.together = math.gcd(self.vector, self.channels)  # Elements that share a pixel, and so a load.
        self.threads, self.grid = cfg["threads"].val, [k.ceil_div(self.planes, self.own_planes)]
        self.grid.append(self.volume // self.vector)
        self.blocks = k.ceil_div(math.prod(self.grid), self.threads)

    def emit(self, source: Array, result: Array) -> None:
        with k.launch(self.blocks, self.threads) as (block, thread):
            item = k.let(block * self.threads + thread)
            with k.when(item < math.prod(self.grid)):
                group, vector = map(k.held, k.unravel(item, self.grid))
                self.first_plane = group * self.own_planes
                gather = self._copy if self.w.direction == FORWARD else self._sum
                found = gather(source, self._elements(vector))
                for plane, exists in self._own_planes():
                    with k.when(exists):
                        at = result.offset([self.first_plane + plane, vector], [self.volume, self.vector])
                        store(result, at, found, plane * self.vector, self.vector)

    def _own_planes(self) -> Iterator[tuple[Expr, Expr]]:
        for plane in k.unrolled(self.own_planes):
            yield plane, k.any_of(self.planes % self.own_planes == 0, self.first_plane + plane < self.planes)

    def _elements(self, vector: Expr) -> list[list[Expr]]:
        """The depth, height, width and channel at which each of the vector's loads begins."""
        starts, row = range(0, self.vector, self.together), self.result[2] * self.channels
        if known_factor(row) % self.vector:
            return [k.unravel(vector * self.vector + start, [*self.result, self.channels]) for start in starts]
        depth, height, run = k.unravel(vector, [*self.result[:2], row // self.vector])
        return [[depth, height, *k.unravel(run * self.vector + start, [1, self.channels])] for start in starts]

    def _load(self, to: Array, load: int, source: Array, element: Sequence[Expr], valid: Expr = True) -> None:
        """One of the vector's loads, in each of the thread's planes."""
        offset = k.held(k.dot(element, k.row_major([*self.source, self.channels])))
        for plane, exists in self._own_planes():
            at = source.offset([self.first_plane + plane, offset], [self.source_volume, 1])
            move(to, plane * self.vector + load * self.together, source, at, self.together, k.all_of(valid, exists))

    def _copy(self, source: Array, elements: list[list[Expr]]) -> Array:
        found = k.local("found", self.own_planes * self.vector, source.dtype)
        for load, (*positions, channel) in enumerate(elements):
            self._load(found, load, source, [*map(PaddedAxis.source, self.axes, positions), channel])
        return found

    def _sum(self, source: Array, elements: list[list[Expr]]) -> Array:
        """Most pixels have one copy. All of those loads come first, so that they overlap."""
        found = k.local("found", self.own_planes * self.vector, source.dtype)
        copies = [[axis.copies(at, k.held) for axis, at in zip(self.axes, element)] for element in elements]
        for load, (own, element) in enumerate(zip(copies, elements)):
            first = [*(one.position(0) for one in own), element[-1]]
            self._load(found, load, source, first, k.all_of(*(one.total > 0 for one in own)))
        for load, (own, element) in enumerate(zip(copies, elements)):
            with k.when(math.prod(one.total for one in own) > 1):
                self._add_other_copies(found, load, source, own, element[-1])
        return found

    def _add_other_copies(self, found: Array, load: int, source: Array, copies: list[Copies], channel: Expr) -> None:
        def each_element() -> Iterator[Expr]:
            for plane in k.unrolled(self.own_planes):
                for i in k.unrolled(self.together):
                    yield plane * self.vector + load * self.together + i

        sums, terms = k.local("sums", found.size, accumulator(found.dtype)), k.local("terms", found.size, found.dtype)
        for i in each_element():
            sums[i] = found[i]
        for numbers in _all_but_the_first([one.total for one in copies]):
            self._load(terms, load, source, [*(one.position(n) for one, n in zip(copies, numbers)), channel])
            for i in each_element():
                sums[i] += k.cast(terms[i], sums.dtype)
        for i in each_element():
            found[i] = sums[i]


def _all_but_the_first(counts: Sequence[Expr]) -> Iterator[list[Expr]]:
    """Counts through a box in row-major order, in one loop."""
    digits = k.local("digits", len(counts), "int32")
    digits.clear()
    is_single = [isinstance(count, int) and count == 1 for count in counts]
    for _ in k.serial(math.prod(counts) - 1):
        carry: Expr = 1
        for axis, count in reversed(list(enumerate(counts))):
            if not is_single[axis]:
                raised = k.held(digits[axis] + carry)
                digits[axis], carry = k.select(raised < count, raised, 0), k.select(raised < count, 0, 1)
        yield [0 if single else digits[axis] for axis, single in enumerate(is_single)]
