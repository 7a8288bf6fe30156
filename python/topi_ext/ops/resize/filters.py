"""Which input pixels an output pixel reads along one axis, and with what weights.

The formulas run on tensor expressions and on NumPy arrays alike, so the host's tables agree with the definition.
"""

import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tvm import te, tirx

from ...kernels.builder import Expr, cast, ceil_div, maximum, minimum, select
from ...runtime.lengths import Length

if TYPE_CHECKING:
    from .workload import ResizeWorkload

ON_ARRAYS = SimpleNamespace(
    const=lambda value, dtype: np.dtype(dtype).type(value),
    **{name: getattr(np, name) for name in ("floor", "ceil", "rint", "abs", "where", "minimum", "maximum")},
)
ON_EXPRESSIONS = SimpleNamespace(
    const=tirx.const,
    floor=te.floor,
    ceil=te.ceil,
    rint=te.nearbyint,
    abs=te.abs,
    where=te.if_then_else,
    minimum=tirx.min,
    maximum=tirx.max,
)


class Filter(NamedTuple):
    """From `n` pixels to `m`. `xp` is `ON_ARRAYS` or `ON_EXPRESSIONS`, and integer arguments are int64."""

    n: Expr
    m: Expr
    step: Any  # With run-time sizes, a `Length` that holds its bits, or None if the sizes give it.
    method: str
    coordinates: str
    rounding: str
    antialias: bool
    alpha: float
    drops_outside: bool  # Outside taps are dropped and the rest renormalised, rather than clamped.
    real: str

    @property
    def is_copy(self) -> bool:
        shifted = self.coordinates == "tf_half_pixel_for_nn" and (self.method, self.rounding) != (
            "nearest",
            "truncate",
        )
        # Past 2^22, float32 cannot hold a half pixel.
        return self.n == self.m < 1 << 22 and self.step == 1 and not shifted

    @property
    def _ratio(self) -> tuple[Expr, Expr]:
        """The step that the sizes give, as a fraction. A run-time step is no longer."""
        return (self.n - 1, maximum(self.m - 1, 1)) if self.coordinates == "align_corners" else (self.n, self.m)

    def _step(self, xp: Any) -> Any:
        if isinstance(self.step, Length):
            return tirx.reinterpret("float32", self.step)
        if self.step is not None:
            return xp.const(self.step, self.real)
        pixels, outs = (cast(length, self.real) for length in self._ratio)
        return select(self.coordinates != "align_corners" or self.m > 1, pixels / outs, cast(0, self.real))

    def _narrowing(self, xp: Any) -> Any:
        one = xp.const(1, self.real)
        if not self.antialias:
            return one
        if isinstance(self.n, Length):
            return one / xp.maximum(self._step(xp), one)
        return xp.const(1 / max(self.step, 1.0), self.real)

    @property
    def _radius(self) -> Expr:
        plain = 2 if self.method == "cubic" else 1
        if not self.antialias:
            return plain
        if isinstance(self.n, Length):
            return maximum(ceil_div(plain * self._ratio[0], self._ratio[1]), plain)
        return math.ceil(plain * max(self.step, 1.0))

    def most_sources(self, results: Expr, transposed: bool) -> Expr:
        """A bound on the pixels that so many neighbouring results read, with one to spare for rounding."""
        pixels, outs = self._ratio
        if not transposed:
            return minimum((results - 1) * pixels // outs + self.taps + 2 * (results != 1), self.n)
        # Some roundings leave an edge pixel up to twice its share.
        plain = self.rounding == "truncate" and self.coordinates not in ("half_pixel", "pytorch_half_pixel")
        reach = results + self.taps - (self.method != "nearest" or plain)
        return minimum(reach * (outs + (self.step is not None)) // maximum(pixels, 1) + 2, self.m)

    @property
    def taps(self) -> Expr:
        if self.method == "area":
            return ceil_div(self.n, self.m) + minimum(self.n % self.m, 1)
        return 1 if self.method == "nearest" else 2 * self._radius

    def _centre(self, xp: Any, out: Any) -> Any:
        step, half, zero = self._step(xp), xp.const(0.5, self.real), xp.const(0.0, self.real)
        centred = self.coordinates not in ("asymmetric", "align_corners") or self.antialias
        # The maximum changes no value. It keeps compilers from fusing the product with a sum, which rounds otherwise.
        scaled = xp.maximum((out.astype(self.real) + (half if centred else zero)) * step, zero)
        if self.coordinates == "pytorch_half_pixel" and isinstance(self.m, Length):
            return xp.where(self.m > 1, scaled - half, zero)
        if self.coordinates == "pytorch_half_pixel" and self.m == 1:
            return scaled * zero
        return scaled - half if centred and self.coordinates != "tf_half_pixel_for_nn" else scaled

    def first(self, xp: Any, out: Any) -> Any:
        """The pixel of tap 0, before clamping."""
        if self.method == "area":
            return out * self.n // self.m
        centre = self._centre(xp, out)
        if self.method != "nearest":
            return xp.floor(centre).astype("int64") - (self._radius - 1)
        rounder, nudge = {
            "truncate": (xp.floor, 0.0),
            "floor": (xp.floor, 1e-5),
            "ceil": (xp.ceil, -1e-5),
            "round": (xp.rint, 0.0),
            "round_prefer_floor": (xp.ceil, -0.5),
            "round_prefer_ceil": (xp.floor, 0.5),
        }[self.rounding]
        return rounder(centre + xp.const(nudge, self.real)).astype("int64")

    def pixel(self, xp: Any, out: Any, tap: Any) -> Any:
        return xp.minimum(xp.maximum(self.first(xp, out) + tap, 0), self.n - 1)

    def weight(self, xp: Any, out: Any, tap: Any) -> Any:
        """Before renormalising."""
        zero, one, alpha = (xp.const(value, self.real) for value in (0.0, 1.0, self.alpha))
        pixel = self.first(xp, out) + tap
        if self.method == "nearest":
            return xp.where(tap == 0, one, zero)
        if self.method == "area":
            return xp.where(pixel * self.m < (out + 1) * self.n, one, zero)
        x = xp.abs(pixel.astype(self.real) - self._centre(xp, out)) * self._narrowing(xp)
        if self.method == "linear":
            value = xp.maximum(one - x, zero)
        else:
            far = xp.where(x < 2, (((x - 5) * x + 8) * x - 4) * alpha, zero)
            value = xp.where(x < 1, ((alpha + 2) * x - (alpha + 3)) * x * x + 1, far)
        return xp.where(pixel == self.pixel(xp, out, tap), value, zero) if self.drops_outside else value

    def on_host(self) -> tuple[np.ndarray, np.ndarray]:
        """Every output's pixels and final weights, as [m, taps]."""
        out, tap = np.indices((self.m, self.taps), np.int64)
        weights = self.weight(ON_ARRAYS, out, tap)
        if self.drops_outside:
            total = weights.sum(1, keepdims=True)
            weights = weights / np.where(total == 0, 1, total)
        return self.pixel(ON_ARRAYS, out, tap), weights


def filters(w: "ResizeWorkload") -> list[Filter]:
    """One for each spatial axis."""
    real = "float64" if w.dtype == "float64" and w.method != "nearest" else "float32"
    drops = w.antialias or w.cubic_exclude or w.method == "area"
    made = []
    for axis, (n, m) in enumerate(zip(w.size, w.out_size)):
        step = w.steps[axis] if w.steps else None if isinstance(n, Length) else n / m
        if w.coordinates == "align_corners" and step is not None:
            step = (n - 1) / (m - 1) if m > 1 else float(n == 1)
        made.append(Filter(n, m, step, w.method, w.coordinates, w.rounding, w.antialias, w.cubic_alpha, drops, real))
    return made
