"""Grid sampling as tensor expressions, for any number of spatial axes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm import te

from ...kernels import builder as k
from ...kernels.builder import Expr
from ...kernels.taps import Corner, corner_of, is_finite
from ...runtime.workload import accumulator
from ..arguments import lay_out, take_apart
from ..stages import converted, stage_name
from ..weighted_pixels import Element, WeightedPixels
from .geometry import TAPS, Position

if TYPE_CHECKING:
    from .workload import GridSampleWorkload


def forward(w: "GridSampleWorkload", data: te.Tensor, grid: te.Tensor) -> te.Tensor:
    sums, (out,) = _Samples(w, grid).terms.sums(_by_pixel(data, w.layout, w.size)), w.outputs

    def element(*index: Expr) -> Expr:
        n, channel, place = take_apart(w.result_layout, index)
        return sums(n, _flattened(place, w.out_size), 0, channel).astype(out.dtype)

    return te.compute(out.shape, element, out.name)


def backward(w: "GridSampleWorkload", grad: te.Tensor, grid: te.Tensor) -> te.Tensor:
    sums = _Samples(w, grid).terms.image_gradient(_by_pixel(grad, w.result_layout, w.out_size), w.volume)
    (out,) = w.outputs

    def element(*index: Expr) -> Expr:
        n, channel, pixel = take_apart(w.layout, index)
        return sums(n, 0, channel, _flattened(pixel, w.size)).astype(out.dtype)

    return te.compute(out.shape, element, out.name)


def backward_grid(w: "GridSampleWorkload", grad: te.Tensor, data: te.Tensor, grid: te.Tensor) -> te.Tensor:
    samples, (out,), number = _Samples(w, grid), w.outputs, te.reduce_axis((0, w.corners), "corner")
    by_corner = samples.terms.weight_gradients(
        _by_pixel(data, w.layout, w.size), _by_pixel(grad, w.result_layout, w.out_size)
    )

    def element(*index: Expr) -> Expr:
        n, *place, coordinate = index
        sample = _flattened(place, w.out_size)
        slopes = zip(samples.corner(n, sample, 0, number.var).slopes, samples.positions(n, sample))
        slope, *others = (by_position * position.slope for by_position, position in reversed(list(slopes)))
        for at, other in enumerate(others, 1):
            slope = k.select(k.equal(coordinate, at), other, slope)
        return te.sum(slope * by_corner(n, sample, 0, number), number)

    return converted(te.compute(out.shape, element, stage_name(w, "sums")), out.dtype, out.name)


class _Samples:
    """Each axis's positions are a stage, which keeps the expressions that use them small."""

    def __init__(self, w: "GridSampleWorkload", grid: te.Tensor) -> None:
        self._w, self._grid, self._wide = w, grid, accumulator(w.dtype)
        self._at = [self._stage(axis) for axis in range(len(w.size))]
        self.terms = WeightedPixels(w.op, (w.batch, w.samples, 1, w.corners), w.channels, self._wide, self.corner)

    def _stage(self, axis: int) -> te.Tensor:
        shape, name = (self._w.batch, self._w.samples), stage_name(self._w, f"positions{axis}")
        return te.compute(shape, lambda n, sample: self.positions(n, sample)[axis].at, name)

    def _coordinates(self, n: Expr, sample: Expr) -> list[Expr]:
        """In the order of the image's axes, which is the reverse of the grid's."""
        place = _unflattened(sample, self._w.out_size)
        return [self._grid(n, *place, at).astype(self._wide) for at in reversed(range(len(place)))]

    def positions(self, n: Expr, sample: Expr) -> list[Position]:
        return [axis.position(one) for axis, one in zip(self._w.axes(), self._coordinates(n, sample))]

    def corner(self, n: Expr, sample: Expr, _: Expr, number: Expr) -> Corner:
        w = self._w
        sides = _unflattened(number, [TAPS[w.mode]] * len(w.size))
        found = corner_of(
            [axis.taps(at(n, sample)).tap(side) for axis, at, side in zip(w.axes(), self._at, sides)], w.size
        )
        return found._replace(takes_gradient=k.all_of(found.inside, *map(is_finite, self._coordinates(n, sample))))


def _by_pixel(image: te.Tensor, layout: str, size: Sequence[int]) -> Element:
    return lambda n, pixel, _, channel: image(*lay_out(layout, n, channel, _unflattened(pixel, size)))


def _flattened(coordinates: Sequence[Expr], size: Sequence[int]) -> Expr:
    return k.dot(coordinates, k.row_major(size))


def _unflattened(index: Expr, size: Sequence[int]) -> list[Expr]:
    return [index // stride % length for stride, length in zip(k.row_major(size), size)]
