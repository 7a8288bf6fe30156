"""Multi-scale deformable attention as tensor expressions. Each point gives four terms, its corners."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tvm import te

from ...kernels import builder as k
from ...kernels.builder import Expr
from ...kernels.sampling import total
from ...kernels.taps import Corner, LinearTaps, choose, corner_of, unbound
from ...runtime.workload import TensorSpec, accumulator
from ..stages import stage_name
from ..weighted_pixels import WeightedPixels
from .geometry import Extent, extents_of, level_of, levels_are_valid, pick, pixels_per_unit, position_of

if TYPE_CHECKING:
    from .workload import AttentionWorkload

_CORNERS = 4


def forward(w: "AttentionWorkload", value: te.Tensor, *others: te.Tensor) -> list[te.Tensor]:
    sums, (out,) = _Points(w, *others).terms.sums(value), w.outputs

    def element(n: Expr, query: Expr, channel: Expr) -> Expr:
        return sums(n, query, channel // w.channels, channel % w.channels).astype(out.dtype)

    return [te.compute(out.shape, element, out.name)]


def backward(w: "AttentionWorkload", grad: te.Tensor, value: te.Tensor, *others: te.Tensor) -> list[te.Tensor]:
    def by_head(n: Expr, query: Expr, head: Expr, channel: Expr) -> Expr:
        return grad(n, query, head * w.channels + channel)

    points = _Points(w, *others)
    scattered, by_corner = points.terms.image_gradient(by_head, w.pixels), points.terms.weight_gradients(value, by_head)

    def blended(index: tuple[Expr, ...], factor: Callable[[Corner], Expr]) -> Expr:
        n, query, head, point = points.joined(index)
        corners = (
            (points.corner(n, query, head, point, number), point * _CORNERS + number) for number in range(_CORNERS)
        )
        return total(factor(corner) * by_corner(n, query, head, term) for corner, term in corners)

    def location_grad(*index: Expr) -> Expr:
        is_x, (*_, point) = k.equal(index[-1], 0), points.joined(index[:-1])
        extent, by_position = points.extent(point), blended(index[:-1], lambda one: choose(is_x, *one.slopes[::-1]))
        per_unit = pixels_per_unit(w, by_position, choose(is_x, extent.width, extent.height))
        return by_position * per_unit * points.weight(*points.joined(index[:-1]))

    def value_grad(n: Expr, pixel: Expr, head: Expr, channel: Expr) -> Expr:
        return scattered(n, head, channel, pixel)

    def weight_grad(*index: Expr) -> Expr:
        return blended(index, lambda one: one.weight)

    def output(spec: TensorSpec, element: Callable[..., Expr]) -> te.Tensor:
        return te.compute(spec.shape, lambda *index: element(*index).astype(spec.dtype), spec.name)

    elements: list[Callable[..., Expr]] = [value_grad, location_grad, weight_grad]
    return [output(spec, element) for spec, element in zip(w.outputs, elements)]


class _Points:
    """The checked levels and the positions are stages, which keeps the expressions that use them small."""

    def __init__(self, w: "AttentionWorkload", shapes: te.Tensor, locations: te.Tensor, weights: te.Tensor) -> None:
        self._w, self._weights, self._wide = w, weights, accumulator(w.dtype)
        self._are_valid = te.compute(
            (1,), lambda _: levels_are_valid(w, shapes, unbound).astype("int32"), stage_name(w, "are_valid")
        )

        def field(level: Expr, place: Expr) -> Expr:
            extent = pick(extents_of(w, shapes, self._are_valid(0) > 0, unbound), range(1, len(w.points)), level)
            return choose(place < 1, extent.height, choose(place < 2, extent.width, extent.first_pixel))

        self._levels = te.compute((len(w.points), len(Extent._fields)), field, stage_name(w, "levels"))
        items = w.batch, w.queries, w.heads

        def position(n: Expr, query: Expr, head: Expr, point: Expr, axis: Expr) -> Expr:
            location = locations(n, query, head, *self._split(point), 1 - axis).astype(self._wide)
            return position_of(w, location, self._levels(level_of(w, point), axis), self._are_valid(0) > 0)

        self._positions = te.compute((*items, w.all_points, 2), position, stage_name(w, "positions"))
        self.terms = WeightedPixels(w.op, (*items, w.all_points * _CORNERS), w.channels, self._wide, self._term)

    def _split(self, point: Expr) -> tuple[Expr, ...]:
        return (point,) if self._w.joins_levels else (point // self._w.points[0], point % self._w.points[0])

    def joined(self, index: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """An index of the weights, with one axis for all of a query's points."""
        return index if self._w.joins_levels else (*index[:3], index[3] * self._w.points[0] + index[4])

    def extent(self, point: Expr) -> Extent:
        return Extent(*(self._levels(level_of(self._w, point), place) for place in range(len(Extent._fields))))

    def weight(self, n: Expr, query: Expr, head: Expr, point: Expr) -> Expr:
        return self._weights(n, query, head, *self._split(point)).astype(self._wide)

    def corner(self, n: Expr, query: Expr, head: Expr, point: Expr, number: Expr) -> Corner:
        *size, first_pixel = self.extent(point)
        taps = [
            LinearTaps(self._positions(n, query, head, point, axis), size[axis], unbound).tap(side)
            for axis, side in enumerate((number // 2, number % 2))
        ]
        found = corner_of(taps, size)
        return found._replace(pixel=first_pixel + found.pixel)

    def _term(self, n: Expr, query: Expr, head: Expr, term: Expr) -> Corner:
        found = self.corner(n, query, head, term // _CORNERS, term % _CORNERS)
        return found._replace(weight=found.weight * self.weight(n, query, head, term // _CORNERS))
