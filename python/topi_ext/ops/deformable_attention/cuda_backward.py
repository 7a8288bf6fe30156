"""The backward pass. Teams give the gradients of the locations and weights. The value's comes in two ways."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.atomics import FLOATS_AT_ONCE, add_floats, clear_elements
from ...kernels.builder import Array
from ...kernels.butterfly import across_lanes, dealt_sums
from ...kernels.memory import move, store, vector_width
from ...kernels.pixel_rows import Channels, Chunk, Repacker
from ...kernels.registers import cleared
from ...kernels.sampling import total
from ...kernels.scratch import with_scratch
from ...kernels.taps import choose, like
from ...runtime.workload import CHANNELS_LAST
from .geometry import pixels_per_unit
from .sorted_points import SortedPoints
from .teams import CORNERS, Operands, OwnPoint, Place, Teams
from .workload import AttentionWorkload


class Sorted(Template):
    """Sorts the points by cell, and then each pixel gathers its gradient, with no atomic sums."""

    name = "deformable_attention_sorted.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target) -> None:
        Teams.define_knobs(cfg, workload, vector_width(workload.dtype, 0))
        cfg.define_knob("pixel_vector", [math.gcd(workload.channels, one) for one in (8, 4)])  # The gather's.
        cfg.define_knob("in_flight", [4, 2])

    def features(self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target) -> dict[str, float]:
        require(SortedPoints(workload, cfg).fits, "indexes its records in 32 bits")
        return Teams(workload, cfg).features(target)

    def resizes(self, cfg: ConfigEntity, stand_in: AttentionWorkload, exact: AttentionWorkload) -> bool:
        return SortedPoints(exact, cfg).fits

    def compute(
        self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        teams, points = Teams(workload, cfg), SortedPoints(workload, cfg)

        def emit(grad: Array, *arrays: Any) -> None:
            operands, (to_value, *to_points, scratch) = Operands(*arrays[:4]), arrays[4:]
            points.sort(operands, scratch, functools.partial(_point_gradients, teams, grad, operands, to_points))
            points.gather(grad, to_value, scratch)

        return with_scratch(workload, inputs, points.scratch, emit)


class Atomic(Template):
    """Scatters the value's gradient with vector atomics, into float32."""

    name = "deformable_attention_atomic.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target) -> None:
        require(not workload.deterministic, "adds with atomics, in no fixed order")
        Teams.define_knobs(cfg, workload, FLOATS_AT_ONCE)  # Wider vectors half fill the sectors of each addition.

    def features(self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target) -> dict[str, float]:
        return Teams(workload, cfg).features(target)

    def compute(
        self, cfg: ConfigEntity, workload: AttentionWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        w, teams, width = workload, Teams(workload, cfg), workload.heads * workload.channels
        plane = None if w.dtype == "float32" else width  # With one, the sums go through scratch.
        repacker = Repacker("sums", CHANNELS_LAST, w.pixels, Channels(width, width, width), "float32", plane)

        def emit(grad: Array, *arrays: Any) -> None:
            operands, (to_value, *to_points, scratch) = Operands(*arrays[:4]), arrays[4:]
            sums = scratch.get(repacker.name, to_value)
            clear_elements(sums, w.batch * w.pixels, width)
            _point_gradients(teams, grad, operands, to_points, functools.partial(_scatter, teams, target, sums))
            repacker.unpack(to_value, scratch, Chunk(0, w.batch))

        return with_scratch(w, inputs, repacker.scratch(w.batch), emit)


def _scatter(teams: Teams, target: Target, sums: Array, place: Place, own: OwnPoint, count: int, grads: Array) -> None:
    weights = [k.held(choose(one.inside, one.weight * own.weight, like(own.weight, 0))) for one in own.corners]
    together = min(teams.vector, FLOATS_AT_ONCE)
    for member in k.unrolled(count):
        for index, weight in zip(teams.indices(place, own, member), weights):
            told = teams.told(weight, member)
            with k.when(k.all_of(place.has_item, place.has_channels, told != 0.0)):
                for first in range(0, teams.vector, together):
                    add_floats(sums, index + first, [told * grads[first + v] for v in range(together)], target)


def _point_gradients(
    teams: Teams,
    grad: Array,
    operands: Operands,
    outputs: Sequence[Array],
    scatter: Callable[[Place, OwnPoint, int, Array], None] | None = None,
) -> None:
    """Each corner's product with the gradient is summed over the team, and goes to the member whose point it is."""
    w, vector, (to_locations, to_weights) = teams.w, teams.vector, outputs
    with teams.launch() as place:
        raw, grads = k.local("raw", vector, grad.dtype), k.local("grads", vector, "float32")
        move(raw, 0, grad, place.item * w.channels + place.column, vector)
        for v in k.unrolled(vector):
            grads[v] = raw[v]
        for own, count in teams.rounds(operands, place):
            loaded = teams.load(operands.value, place, own, count)
            if scatter:
                scatter(place, own, count, grads)
            products = cleared("products", teams.round * CORNERS, "float32")
            for corner in k.unrolled(count * CORNERS):
                for v in k.unrolled(vector):
                    products[corner] += grads[v] * k.cast(loaded[corner * vector + v], "float32")
            shares = [choose(place.has_channels, products[i], like(own.weight, 0)) for i in range(products.size)]
            by_corner = [
                k.held(across_lanes(one, teams.lanes // teams.round, step=teams.round))
                for one in dealt_sums(shares, place.lane, teams.round)
            ]
            done = k.local("done", 2, to_locations.dtype)
            for axis, length in enumerate(own.extent[:2]):
                by_position = total(corner.slopes[axis] * one for corner, one in zip(own.corners, by_corner))
                done[1 - axis] = by_position * own.weight * pixels_per_unit(w, own.weight, length)
            with k.when(own.exists):
                store(to_locations, 2 * own.number, done, 0, 2)
                to_weights[own.number] = total(corner.weight * one for corner, one in zip(own.corners, by_corner))
