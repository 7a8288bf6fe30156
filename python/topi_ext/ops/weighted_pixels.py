"""Results that are weighted sums of an image's pixels, as tensor expressions: what sampling at points comes down to.

A query is one result of each channel. The channels of a group share its terms, each a pixel and a weight.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import te, tirx

from ..kernels import builder as k
from ..kernels.atomics import clear_elements, raise_to, take
from ..kernels.builder import Array, Expr
from ..kernels.taps import Corner, is_finite
from ..runtime.workload import TensorSpec
from .scatter import in_parallel, is_for_gpu

Element = Callable[[Expr, Expr, Expr, Expr], Expr]  # From the image, the pixel or query, the group and its channel.
_MOST_IN_ANY_ORDER = 1 << 28  # Elements, each of which takes 20 bytes of scratch.


class WeightedPixels(NamedTuple):
    name: str  # That begins the names of its stages.
    shape: tuple[int, int, int, int]  # Images, queries, groups and terms.
    channels: int  # Of a group.
    dtype: str  # Of the weights and the sums.
    term: Callable[[Expr, Expr, Expr, Expr], Corner]

    def _pixels(self, is_kept: Callable[[Corner], Expr] = lambda term: term.inside) -> te.Tensor:
        """-1 for a term that has none."""

        def pixel(*index: Expr) -> Expr:
            term = self.term(*index)
            return k.select(is_kept(term), k.cast(term.pixel, "int32"), -1)

        return te.compute(self.shape, pixel, f"{self.name}_pixels")

    def _weights(self) -> te.Tensor:
        return te.compute(self.shape, lambda *index: self.term(*index).weight, f"{self.name}_weights")

    def _read(self, image: Element, n: Expr, pixel: Expr, group: Expr, channel: Expr) -> Expr:
        return k.select(pixel >= 0, image(n, pixel, group, channel).astype(self.dtype), k.cast(0, self.dtype))

    def sums(self, image: Element) -> te.Tensor:
        """The results, as [image, query, group, channel]."""
        pixels, weights, term = self._pixels(), self._weights(), te.reduce_axis((0, self.shape[-1]), "term")

        def element(n: Expr, query: Expr, group: Expr, channel: Expr) -> Expr:
            value = self._read(image, n, pixels(n, query, group, term), group, channel)
            return te.sum(weights(n, query, group, term) * value, term)

        return te.compute((*self.shape[:-1], self.channels), element, f"{self.name}_sums")

    def weight_gradients(self, image: Element, grad: Element) -> te.Tensor:
        """Of each term."""
        pixels, channel = self._pixels(), te.reduce_axis((0, self.channels), "channel")

        def element(n: Expr, query: Expr, group: Expr, term: Expr) -> Expr:
            value = self._read(image, n, pixels(n, query, group, term), group, channel)
            return te.sum(grad(n, query, group, channel).astype(self.dtype) * value, channel)

        return te.compute(self.shape, element, f"{self.name}_weight_gradients")

    def image_gradient(self, grad: Element, volume: int) -> te.Tensor:
        """As [image, group, channel, pixel], with the same bits on every run."""
        images, queries, groups, _ = self.shape
        by_plane = te.compute(
            (images, groups, self.channels, queries),
            lambda n, group, channel, query: grad(n, query, group, channel).astype(self.dtype),
            f"{self.name}_grads",
        )
        inputs = [self._pixels(lambda term: term.takes_gradient), self._weights(), by_plane]
        spec = TensorSpec(f"{self.name}_scattered", (images, groups, self.channels, volume), self.dtype)
        is_in_any_order = is_for_gpu() and self._planes * max(queries, volume) <= _MOST_IN_ANY_ORDER
        return (self._in_any_order if is_in_any_order else self._in_order)(inputs, spec)

    @property
    def _planes(self) -> int:
        return self.shape[0] * self.shape[2] * self.channels

    def _terms(self, inputs: Sequence[Array], plane: Expr, query: Expr) -> Iterator[tuple[Expr, Expr]]:
        """What a query adds to one plane of the image's gradient: each pixel, and its term."""
        (pixels, weights, grads), (images, queries, groups, terms) = inputs, self.shape
        n, group, _ = k.unravel(plane, [images, groups, self.channels])
        value = k.let(grads[grads.offset([plane, query], [queries, 1])])
        for term in k.serial(terms):
            at = k.let(pixels.offset([n, query, group, term], k.row_major(self.shape)))
            with k.when(pixels[at] >= 0):
                yield k.let(pixels[at]), k.let(weights[at] * value)

    def _in_order(self, inputs: list[te.Tensor], spec: TensorSpec) -> te.Tensor:
        """One thread adds up each plane."""
        (_, queries, _, terms), volume, on_gpu = self.shape, spec.shape[-1], is_for_gpu()

        def emit(*arrays: Array) -> None:
            *given, out = arrays
            with in_parallel(self._planes, self._planes * queries * terms, on_gpu) as plane:
                for pixel in k.serial(volume):
                    out[out.offset([plane, pixel], [volume, 1])] = 0
                for query in k.serial(queries):
                    for pixel, term in self._terms(given, plane, query):
                        out[out.offset([plane, pixel], [volume, 1])] += term

        return k.extern(spec.name, inputs, [spec], emit)[0]

    def _in_any_order(self, inputs: list[te.Tensor], spec: TensorSpec) -> te.Tensor:
        """A few planes would leave a GPU idle, so here every query has a thread.

        One kernel finds each element's largest term and how many it has. The next rounds the terms to whole units, so
        small that float64 only just adds them exactly. The order of its atomics then makes no difference.
        """
        queries, volume = self.shape[1], spec.shape[-1]

        def each_term(given: Sequence[Array]) -> Iterator[tuple[Expr, Expr]]:
            count = self._planes * queries
            with k.launch(k.ceil_div(count, 256), 256) as (block, thread), k.when(block * 256 + thread < count):
                plane, query = map(k.held, k.divide(block * 256 + thread, queries))
                for pixel, term in self._terms(given, plane, query):
                    yield k.held(plane * volume + pixel), k.held(k.cast(term, "float64"))

        def scale(largest_bits: Expr, count: Expr) -> tuple[Expr, Expr]:
            """The largest term, and how many units that has."""
            largest = tirx.reinterpret("float64", k.maximum(largest_bits, 1))  # Never zero.
            return largest, k.cast(2.0**52, "float64") / k.cast(k.maximum(count, 1), "float64")

        def emit(*arrays: Array) -> None:
            *given, sums, largest_bits, counts = arrays
            for array in (sums, largest_bits, counts):
                clear_elements(array, self._planes, volume)
            for at, term in each_term(given):
                with k.when(is_finite(term)):  # An infinity or a NaN needs no units.
                    raise_to(largest_bits, at, tirx.reinterpret("int64", tirx.abs(term)))
                    take(counts, at)
            for at, term in each_term(given):
                largest, units = scale(largest_bits[at], counts[at])
                take(sums, at, tirx.nearbyint(term / largest * units))

        dtypes = {"sums": "float64", "largest": "int64", "counts": "int32"}
        specs = [TensorSpec(f"{spec.name}_{role}", spec.shape, dtype) for role, dtype in dtypes.items()]
        sums, largest_bits, counts = k.extern(f"{spec.name}_in_units", inputs, specs, emit)

        def element(*index: Expr) -> Expr:
            largest, units = scale(largest_bits(*index), counts(*index))
            return (sums(*index) / units * largest).astype(spec.dtype)

        return te.compute(spec.shape, element, spec.name)
