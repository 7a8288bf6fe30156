"""Which input pixels an output pixel reads along one axis, and with what weights.

The formulas run on tensor expressions and on NumPy arrays alike, so the host's tables agree with the definition.
"""

import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tvm import te, tirx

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

    n: int
    m: int
    step: float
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
    def _widening(self) -> float:
        return max(self.step, 1.0) if self.antialias else 1.0

    @property
    def _radius(self) -> int:
        return math.ceil((2 if self.method == "cubic" else 1) * self._widening)

    @property
    def taps(self) -> int:
        if self.method == "area":
            return -(-self.n // self.m) + (self.n % self.m != 0)
        return 1 if self.method == "nearest" else 2 * self._radius

    def _centre(self, xp: Any, out: Any) -> Any:
        step, half, zero = (xp.const(value, self.real) for value in (self.step, 0.5, 0.0))
        centred = self.coordinates not in ("asymmetric", "align_corners") or self.antialias
        # The maximum changes no value. It keeps compilers from fusing the product with a sum, which rounds otherwise.
        scaled = xp.maximum((out.astype(self.real) + (half if centred else zero)) * step, zero)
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
        x = xp.abs(pixel.astype(self.real) - self._centre(xp, out)) * xp.const(1 / self._widening, self.real)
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
        step = w.steps[axis] if w.steps else n / m
        if w.coordinates == "align_corners":
            step = (n - 1) / (m - 1) if m > 1 else float(n == 1)
        made.append(Filter(n, m, step, w.method, w.coordinates, w.rounding, w.antialias, w.cubic_alpha, drops, real))
    return made
