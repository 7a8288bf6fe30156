"""The forward pass and the grid's gradient, in both of which a team of threads reads the corners of one sample."""

from collections.abc import Iterator
from typing import Any

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.butterfly import across_lanes, dealt_sums
from ...kernels.memory import store
from ...kernels.pixel_rows import InPlace
from ...kernels.registers import cleared
from ...kernels.resources import MULTIPROCESSORS, resident_blocks, set_default
from ...kernels.sampling import total
from ...kernels.scratch import with_scratch
from ...kernels.taps import Corner
from ...runtime.workload import CHANNELS_LAST, itemsize
from ..operator import FORWARD
from .samplers import Images, Place, Samplers, lanes_for, powers_of_two, require_kernel_dtypes, widest_vector
from .workload import GridSampleWorkload

_RESIDENT_THREADS = 2048 * MULTIPROCESSORS
_WAVES = 8  # Enough for the last one not to matter.


class Gather(Template):
    """With `copied` it reads a channels-last copy of the input. `parts` of the channels go to different blocks."""

    name = "grid_sample_gather.cuda"
    fuses = resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target) -> None:
        w = workload
        require_kernel_dtypes(w)
        widest = widest_vector(w, 16 // itemsize(w.dtype))
        images = Images.of_input(w, widest)
        vectors = images.channels.width // widest
        cfg.define_knob("vector", [widest, *[widest // 2] * (widest == 8)])
        cfg.define_knob("copied", [0, 1] if images.repacker.copies and images.can_be_repacked else [0])
        cfg.define_knob("parts", powers_of_two(min(vectors, 32)) if w.direction == FORWARD else [1])
        Samplers.define_knobs(cfg, w, vectors)
        set_default(self, cfg, w, target, [_usual_config(images), {"rows": 1}, {"parts": 1}])

    def features(self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target) -> dict[str, float]:
        kernel = _Kernel(workload, cfg, target)
        samplers, vectors = kernel.samplers, kernel.input.channels.width // kernel.vector
        require(samplers.parts == 1 or samplers.parts * samplers.lanes <= vectors, "has more threads than channels")
        require(workload.direction != FORWARD or samplers.sides <= kernel.vector, "has no channel for each side")
        return samplers.features(target, kernel.registers)

    def workspace_reductions(
        self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target
    ) -> Iterator[dict[str, Any]]:
        yield {"copied": 0}

    def compute(
        self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel = _Kernel(workload, cfg, target)
        scratch = kernel.input.repacker.scratch(workload.batch) if kernel.is_copied else []
        return with_scratch(workload, inputs, scratch, getattr(kernel, workload.direction))


def _copy_pays(images: Images) -> bool:
    """It moves the whole input twice, so each pixel must then be read several times."""
    w = images.w
    # A grid that is itself an image mostly warps one, and a tile then finds its float32 planes in the L1.
    stays_near = w.dtype == "float32" and Samplers.usual_rows(w) > 1 and images.layout != CHANNELS_LAST
    is_reread = w.channels >= 8 and w.samples * w.corners >= 3 * w.volume
    return images.repacker.copies and images.can_be_repacked and is_reread and not stays_near


def _usual_config(images: Images) -> dict[str, int]:
    w, vectors, copied = images.w, images.channels.width // images.vector, _copy_pays(images)
    if copied or not images.repacker.copies:
        lanes, sides = lanes_for(w.result_layout, w.dtype, vectors), 1
    else:
        lanes, sides = 1, 2 if w.channels >= 8 and w.corners > 1 else 1
    threads_a_lane = w.batch * w.samples * sides
    # The grid's gradient cannot go in parts, so with few samples only wider teams fill the chip.
    while w.direction != FORWARD and threads_a_lane * lanes < _RESIDENT_THREADS and lanes < min(8, vectors):
        lanes *= 2
    return {
        "vector": images.vector if sides == 1 and w.corners <= 4 else min(images.vector, 4),
        "copied": int(copied),
        "parts": min(k.ceil_div(vectors, 2 * lanes), k.ceil_div(_WAVES * _RESIDENT_THREADS, threads_a_lane * lanes)),
        "lanes": lanes,
        "sides": sides,
        "rows": Samplers.usual_rows(w),
    }


class _Kernel:
    def __init__(self, w: GridSampleWorkload, cfg: ConfigEntity, target: Target) -> None:
        self.w, self.vector, self.is_copied = w, cfg["vector"].val, cfg["copied"].val
        self.samplers = Samplers(w, cfg, cfg["parts"].val)
        self.input, self.result = Images.of_input(w, self.vector), Images.of_result(w, self.vector)
        corners, is_row = w.corners // self.samplers.sides, self.is_copied or not self.input.repacker.copies
        loaded = k.ceil_div(self.vector * itemsize(w.dtype), 4) if is_row else self.vector
        self.registers = min(128, 28 + 2 * self.vector + corners * (loaded + 3))
        self._resident = resident_blocks(target, self.samplers.threads, 0, self.registers)

    def _image(self, data: Array, scratch: dict[str, Array]) -> InPlace:
        return self.input.as_rows(data, scratch) if self.is_copied else self.input.in_place(data)

    def _read(self, image: InPlace, place: Place, corners: list[Corner], column: Expr, exists: Expr) -> list[Array]:
        return [
            image.read(place.image, one.pixel, column, self.vector, k.all_of(one.inside, exists)) for one in corners
        ]

    def forward(self, data: Array, grid: Array, out: Array, scratch: dict[str, Array]) -> None:
        image, result, samplers = self._image(data, scratch), self.result.in_place(out), self.samplers
        with samplers.launch(self._resident) as place:
            corners = samplers.sampled(grid, place).corners(place.side, samplers.sides)
            weights = [k.held(corner.weight) for corner in corners]
            for column, exists in samplers.columns(place, self.input):
                values = self._read(image, place, corners, column, exists)
                sums = [
                    k.held(total(weight * k.cast(one[v], "float32") for weight, one in zip(weights, values)))
                    for v in range(self.vector)
                ]
                sums = dealt_sums(sums, place.side, samplers.sides, samplers.lanes)
                with k.when(exists):
                    result.write(place.image, place.sample, column + place.side * len(sums), sums, store)

    def backward_grid(self, grad: Array, data: Array, grid: Array, out: Array, scratch: dict[str, Array]) -> None:
        image, samplers, rank = self._image(data, scratch), self.samplers, len(self.w.size)
        with samplers.launch(self._resident) as place:
            sampled = samplers.sampled(grid, place)
            corners = sampled.corners(place.side, samplers.sides)
            by_corner = cleared("by_corner", len(corners), "float32")
            for column, exists in samplers.columns(place, self.input):
                grads = self.result.in_place(grad).read(place.image, place.sample, column, self.vector, exists)
                for number, values in enumerate(self._read(image, place, corners, column, exists)):
                    for v in k.unrolled(self.vector):
                        by_corner[number] += k.cast(grads[v], "float32") * k.cast(values[v], "float32")
            done, together = k.local("done", rank, out.dtype), 2 if rank == 2 else 1
            for axis, position in enumerate(sampled.positions):
                own = total(corner.slopes[axis] * by_corner[number] for number, corner in enumerate(corners))
                done[rank - 1 - axis] = across_lanes(own, samplers.lanes * samplers.sides) * position.slope
            with k.when(k.all_of(place.exists, k.equal(place.lane + place.side, 0))):
                for at in range(0, rank, together):
                    index = out.offset([place.image * self.w.samples + place.sample, at], [rank, 1])
                    store(out, index, done, at, together)
