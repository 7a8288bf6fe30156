"""The input's gradient with no atomic sums: sorts the samples by cell, and then each pixel gathers its own."""

import functools

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.cell_sort import Record
from ...kernels.memory import store
from ...kernels.point_gather import POINTS_PER_SPLIT, THREADS, PointGather, Slots, Teams
from ...kernels.point_sort import POINTS_PER_BUCKET, Level, Point, PointSort
from ...kernels.resources import launch_features, set_default
from ...kernels.scratch import with_scratch
from ...kernels.taps import choose, corner_of, like
from ...runtime.workload import INT32_ELEMENTS
from .geometry import BILINEAR, TAPS
from .samplers import Images, Sampled, lanes_for, powers_of_two, require_kernel_dtypes, widest_vector
from .workload import GridSampleWorkload

_OUTSIDE = -2.0  # A position that the sort leaves out.


class Sorted(Template):
    """A bilinear sample is one point. In the other modes each tap is one, which lies on its pixel."""

    name = "grid_sample_sorted.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target) -> None:
        w = workload
        require_kernel_dtypes(w)
        widest = widest_vector(w, 8)
        vectors = k.ceil_div(w.channels, widest)
        cfg.define_knob("vector", [widest, *[widest // 2] * (widest == 8)])
        cfg.define_knob("lanes", powers_of_two(min(vectors, 32)))
        cfg.define_knob("in_flight", [4, 2])
        wish = {"lanes": lanes_for(w.layout, w.dtype, vectors), "in_flight": 4 if w.samples >= w.volume else 2}
        set_default(self, cfg, w, target, [wish])

    def features(self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(workload, cfg, workload)
        require(kernel.fits, "indexes its records and the gradients in 32 bits")
        teams = kernel.teams
        threads = workload.batch * kernel.slots_per_slab * teams.parts * teams.lanes
        return launch_features(target, k.ceil_div(threads, THREADS), THREADS, 0, teams.registers)

    def resizes(self, cfg: ConfigEntity, stand_in: GridSampleWorkload, exact: GridSampleWorkload) -> bool:
        """A shared kernel keeps its number of buckets, which must not dwarf the tensors."""
        kernel = _Kernel(exact, cfg, stand_in.typical)
        return kernel.fits and kernel.slots.level.buckets * exact.volume <= 16 * (
            exact.volume + exact.samples * kernel.points
        )

    def compute(
        self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = _Kernel(workload, cfg, workload.typical)
        scratch = [*kernel.sort.scratch, *kernel.grads.repacker.scratch(workload.batch)]
        return with_scratch(workload, inputs, scratch, kernel.emit)


class _Kernel:
    def __init__(self, w: GridSampleWorkload, cfg: ConfigEntity, usual: GridSampleWorkload) -> None:
        """It shares out its work as suits the sizes of `usual`."""
        self.w, vector = w, cfg["vector"].val
        self.input, self.grads = Images.of_input(w, vector), Images.of_result(w, vector)
        self.teams = Teams(self.grads.channels.width, vector, cfg["lanes"].val, cfg["in_flight"].val)
        self.points = 1 if w.mode == BILINEAR else w.corners  # Of a sample.
        density = usual.samples * self.points // usual.volume
        buckets = 1 << max(1, density // POINTS_PER_BUCKET).bit_length() - 1
        split_bits = min(max(1, density // POINTS_PER_SPLIT), self.teams.per_warp).bit_length() - 1
        self.slots, self.slots_per_slab = Slots(Level(w.size, buckets), split_bits), w.volume * 2**split_bits
        points = w.batch * w.samples * self.points
        self.sort = PointSort(points, w.batch, w.volume * buckets, len(w.size), ranked=w.deterministic)

    @property
    def fits(self) -> bool:
        w, teams = self.w, self.teams
        threads = w.batch * k.round_up(self.slots_per_slab, teams.per_warp) * teams.parts * teams.lanes
        sizes = [spec.size for spec in self.sort.scratch]
        return max(*sizes, w.batch * w.samples * teams.channels, threads) <= INT32_ELEMENTS

    def _point(self, grid: Array, number: Expr) -> Point:
        w = self.w
        sample, corner = map(k.held, k.divide(number, self.points))
        sampled, scale = Sampled(w, grid, sample), k.cast(1, "float32")
        position, is_kept = [one.at for one in sampled.positions], sampled.is_finite
        if w.mode != BILINEAR:
            sides = k.unravel(corner, [TAPS[w.mode]] * len(w.size))
            taps = [axis.taps(at).tap(side) for axis, at, side in zip(w.axes(k.held), position, sides)]
            found = corner_of(taps, w.size)
            position, scale = [k.cast(tap.pixel, "float32") for tap in taps], k.held(found.weight)
            is_kept = k.all_of(is_kept, found.inside)
        position[0] = k.held(choose(is_kept, position[0], like(scale, _OUTSIDE)))
        record = Record(sample * self.teams.channels, scale, position)
        return Point(k.divide(sample, w.samples)[0], self.slots.level, sample, record)

    def emit(self, grad: Array, grid: Array, out: Array, scratch: dict[str, Array]) -> None:
        repacker, result = self.grads.repacker, self.input.in_place(out)
        pack = functools.partial(repacker.pack, grad, scratch, self.grads.chunk)
        self.sort.run(functools.partial(self._point, grid), scratch, last=pack)
        rows, write = scratch.get(repacker.name, grad), functools.partial(result.write, put=store)
        PointGather(self.sort, self.teams, self.slots_per_slab, lambda _: self.slots, scratch, rows, write).launch()
