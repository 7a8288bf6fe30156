"""The input's gradient by vector atomics, into float32 rows of channels."""

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.atomics import FLOATS_AT_ONCE, add_floats, clear_elements
from ...kernels.builder import Array
from ...kernels.resources import set_default
from ...kernels.scratch import with_scratch
from .samplers import Images, Samplers, require_kernel_dtypes, widest_vector
from .workload import GridSampleWorkload


class Atomic(Template):
    name = "grid_sample_atomic.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target) -> None:
        require(not workload.deterministic, "adds with atomics, in no fixed order")
        require_kernel_dtypes(workload)
        images = Images.of_input(workload, widest_vector(workload, FLOATS_AT_ONCE))
        vectors = images.channels.width // images.vector
        require(images.can_be_repacked, "counts its vectors in 32 bits")
        Samplers.define_knobs(cfg, workload, vectors)
        # The L2 adds a sector at a time, so one instruction should fill it.
        wish = {"lanes": min(vectors, 4), "sides": 2 if vectors == 1 else 1, "rows": 1}
        set_default(self, cfg, workload, target, [wish])

    def features(self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target) -> dict[str, float]:
        return Samplers(workload, cfg).features(target, 32 + 2 * workload.corners)

    def compute(
        self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        w, samplers, vector = workload, Samplers(workload, cfg), widest_vector(workload, FLOATS_AT_ONCE)
        images = Images.of_input(w, vector)
        # A `plane` of all channels has the sums go through scratch, even where the result lies as they do.
        repacker = images.repacker._replace(
            dtype="float32", plane=None if w.dtype == "float32" else images.channels.width
        )

        def emit(grad: Array, grid: Array, out: Array, scratch: dict[str, Array]) -> None:
            sums, grads = scratch.get(repacker.name, out), Images.of_result(w, vector).in_place(grad)
            width = images.channels.width
            clear_elements(sums, w.batch * w.volume, width)
            with samplers.launch() as place:
                sampled = samplers.sampled(grid, place)
                corners = sampled.corners(place.side, samplers.sides)
                weights = [k.held(corner.weight) for corner in corners]
                for column, exists in samplers.columns(place, images):
                    values = grads.read(place.image, place.sample, column, vector, exists)
                    for corner, weight in zip(corners, weights):
                        with k.when(k.all_of(exists, sampled.is_finite, corner.inside, weight != 0.0)):
                            index = sums.offset([place.image * w.volume + corner.pixel, column], [width, 1])
                            terms = [weight * k.cast(values[v], "float32") for v in range(vector)]
                            add_floats(sums, index, terms, target)
            repacker.unpack(out, scratch, images.chunk)

        return with_scratch(w, inputs, repacker.scratch(w.batch), emit)
