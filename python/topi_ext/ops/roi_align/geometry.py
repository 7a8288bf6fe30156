"""Where a box's samples lie and what they read, as expressions that the definition and the kernels share.

`let` names a value. Without it, a value is repeated wherever it is used.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tvm import tirx

from ...kernels.builder import Expr, all_of, any_of, cast, equal, maximum, minimum, select

if TYPE_CHECKING:
    from .workload import RoiAlignWorkload

Let = Callable[[Expr], Expr]


def _inline(value: Expr) -> Expr:
    return value


def pick(index: Expr, options: Sequence[Expr]) -> Expr:
    """options[index], for an index that is known only on the device."""
    chosen = options[-1]
    for position in reversed(range(len(options) - 1)):
        if options[position] is not chosen:
            chosen = select(equal(index, position), options[position], chosen)
    return chosen


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return minimum(maximum(value, low), high)


class Span(NamedTuple):
    """A box or a bin along one axis of its map. The number of samples a bin is real, as it may pass any integer."""

    start: Expr
    bin_size: Expr
    samples: Expr
    map_length: Expr

    def bin(self, number: Expr, let: Let = _inline) -> "Span":
        return self._replace(start=let(self.start + let(number) * self.bin_size))

    def position(self, sample: Expr) -> Expr:
        # In torchvision's order of operations, so that a sample on the border falls on the same side.
        return self.start + (sample + 0.5) * self.bin_size / self.samples


class Box(NamedTuple):
    """An invalid box has harmless values. One that is not `sampled` reads nothing."""

    valid: Expr
    sampled: Expr
    image: Expr
    level: Expr
    spans: tuple[Span, ...]  # Height, then width.

    def along(self, axis: Expr, let: Let = _inline) -> Span:
        return Span(*(let(pick(axis, pair)) for pair in zip(*self.spans)))


def read_box(w: "RoiAlignWorkload", field: Callable[[int], Expr], let: Let = _inline) -> Box:
    """From the five fields of its row."""
    zero, one = cast(0, w.real), cast(1, w.real)
    image, x1, y1, x2, y2 = (cast(field(i), w.real) for i in range(5))
    level = let(sum(cast((x2 - x1) * (y2 - y1) >= cast(area, w.real), "int32") for area in w.level_areas))
    scale = let(pick(level, [cast(value, w.real) for value in w.scales]))
    checks, found = [image > -1.0, image < cast(w.batch, w.real)], []
    for low, high, bins in zip((y1, x1), (y2, x2), w.out_size):
        start = let(low * scale - cast(w.offset, w.real))
        extent = let(high * scale - cast(w.offset, w.real) - start)
        checks.append(tirx.abs(extent) <= cast(float(np.finfo(w.real).max), w.real))
        if w.least_extent is not None:
            extent = maximum(extent, cast(w.least_extent, w.real))
        found.append((start, let(extent / cast(bins, w.real))))
    if w.adaptive and w.mode == "max":
        rows, columns = (maximum(tirx.ceil(size), zero) for _, size in found)
        checks.append(rows * columns < cast(2.0**31 / w.terms**2, w.real))
    valid = let(all_of(*checks))
    sampled = let(all_of(valid, *(size > zero for _, size in found if w.adaptive)))
    fixed = {count: cast(count, w.real) for count in w.samples}
    spans = []
    for axis, (start, size) in enumerate(found):
        size = let(select(sampled, size, zero))
        samples = let(maximum(tirx.ceil(size), one)) if w.adaptive else fixed[w.samples[axis]]
        length = let(pick(level, [lengths[axis] for lengths in w.sizes]))
        spans.append(Span(let(select(sampled, start, zero)), size, samples, length))
    return Box(valid, sampled, let(cast(select(valid, image, zero), "int32")), level, tuple(spans))


class Window(NamedTuple):
    """The samples of a bin that need a visit: few, however large the bin is."""

    first: Expr
    visits: Expr

    def sample(self, visit: Expr, real: str) -> Expr:
        """Sample 0 stands in for all that lie before the map, since it wins their tie in max mode."""
        if isinstance(self.first, int):
            return cast(visit, real)
        return select(visit > 0, self.first + cast(visit, real), cast(0, real))


def window(w: "RoiAlignWorkload", span: Span, sampled: Expr, let: Let = _inline) -> Window:
    """Those inside the map, and at least one of those on either side."""
    if not w.adaptive:
        return Window(0, let(select(sampled, cast(span.samples, "int32"), 0)))
    length, one = cast(span.map_length, w.real), cast(1, w.real)
    density = let(one / maximum(span.bin_size / span.samples, one / 2))  # Only a lone sample has a shorter step.
    first = let(clamp(tirx.floor((-one - span.start) * density) - 2, cast(0, w.real), span.samples - one))
    end = minimum(tirx.ceil((length - span.start) * density) + 2, span.samples)
    return Window(first, let(select(sampled, cast(clamp(end - first, one, length * 2 + 10), "int32"), 0)))


class Taps(NamedTuple):
    """A sample's two neighbours along one axis. Both are in the map. It counts as zero unless it is `inside`."""

    inside: Expr
    pixels: tuple[Expr, Expr]
    weights: tuple[Expr, Expr]


def taps(w: "RoiAlignWorkload", span: Span, sample: Expr, let: Let = _inline) -> Taps:
    at, last = let(span.position(let(sample))), span.map_length - 1
    zero, one, length = (cast(value, w.real) for value in (0, 1, span.map_length))
    if w.border == "clamp":
        inside, at = let(all_of(at >= -one, at <= length)), let(clamp(at, zero, length - one))
    else:
        inside, at = let(all_of(at > -one, at < length)), let(clamp(at, -one, length))
    low, fraction = let(cast(tirx.floor(at), "int32")), let(at - tirx.floor(at))
    has_low, has_high = (any_of(w.border == "clamp", exists) for exists in (low >= 0, low < last))
    return Taps(
        inside,
        (let(low if w.border == "clamp" else clamp(low, 0, last)), let(minimum(low + 1, last))),
        (let(select(has_low, one - fraction, zero)), let(select(has_high, fraction, zero))),
    )


def blend(rows: Taps, columns: Taps, corners: Sequence[Expr], real: str) -> Expr:
    """A sample's value, from its four neighbours in row-major order."""
    top, bottom = (columns.weights[0] * corners[i] + columns.weights[1] * corners[i + 1] for i in (0, 2))
    return select(all_of(rows.inside, columns.inside), rows.weights[0] * top + rows.weights[1] * bottom, cast(0, real))


def one_neighbour(both: Taps, side: Expr) -> tuple[Expr, Expr]:
    """The pixel and the weight of the first (0) or the second (1)."""
    return pick(side, both.pixels), pick(side, both.weights)


def beats(value: Expr, best: Expr) -> Expr:
    """Whether a later sample takes the maximum from an earlier one. A NaN does, once."""
    return any_of(value > best, all_of(tirx.isnan(value), tirx.Not(tirx.isnan(best))))


def sample_index(spans: Sequence[Span], samples: Sequence[Expr]) -> Expr:
    """The number that max mode records for a sample."""
    rows, columns = (cast(span.samples, "int32") for span in spans)
    row, column = (cast(sample, "int32") for sample in samples)
    return minimum(row, rows - 1) * columns + minimum(column, columns - 1)  # A large real may have rounded up.


def corner_index(spans: Sequence[Span], samples: Sequence[Expr], sides: Sequence[Expr]) -> Expr:
    """The same for a weighted corner. A bin's corners form a grid with two rows and two columns for each sample."""
    counts = [cast(span.samples, "int32") for span in spans]
    row, column = (2 * minimum(cast(at, "int32"), n - 1) + side for at, n, side in zip(samples, counts, sides))
    return row * 2 * counts[1] + column


def indexed_corner(w: "RoiAlignWorkload", columns: Span, index: Expr) -> tuple[list[Expr], list[Expr]]:
    """The inverse of `corner_index`: the samples and the sides."""
    places = [part(index, 2 * cast(columns.samples, "int32")) for part in (tirx.truncdiv, tirx.truncmod)]
    return [cast(place // 2, w.real) for place in places], [place % 2 for place in places]


def indexed_sample(w: "RoiAlignWorkload", columns: Span, index: Expr) -> list[Expr]:
    """The inverse of `sample_index`."""
    count = cast(columns.samples, "int32")
    return [cast(part(index, count), w.real) for part in (tirx.truncdiv, tirx.truncmod)]
