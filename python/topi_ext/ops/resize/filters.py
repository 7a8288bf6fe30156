"""Which input pixels an output pixel reads along one axis, and with what weights.

The formulas run on tensor expressions and on NumPy arrays alike, so the host's tables agree with the definition.
Their argument `xp` is `ON_EXPRESSIONS` or `ON_ARRAYS`, and their integer arguments are int64.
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


def _by_bits(value: float) -> Any:
    """TVM writes only 15 decimals of a float64 into CUDA source. It would take the bits of zero for a null pointer."""
    bits = int(np.float64(value).view(np.int64))
    return tirx.reinterpret("float64", tirx.const(bits, "int64")) if bits else tirx.const(0, "float64")


ON_ARRAYS = SimpleNamespace(
    const=lambda value, dtype: np.dtype(dtype).type(value),
    exactly=np.float64,
    **{name: getattr(np, name) for name in ("floor", "ceil", "rint", "abs", "sin", "where", "minimum", "maximum")},
)
ON_EXPRESSIONS = SimpleNamespace(
    const=tirx.const,
    exactly=_by_bits,
    floor=te.floor,
    ceil=te.ceil,
    rint=te.nearbyint,
    abs=te.abs,
    sin=te.sin,
    where=te.if_then_else,
    minimum=tirx.min,
    maximum=tirx.max,
)

CROP, SYMMETRIC = "tf_crop_and_resize", "half_pixel_symmetric"
WHOLE_AXIS = (0.0, 1.0)
# Up to this length, a float32 position is right to about 1e-4 of a pixel. Longer axes get float64 ones.
LONGEST_FLOAT32_AXIS = 1024
# A float32 sum of more terms than this can drift.
MOST_FLOAT32_TERMS = 4096
_RADII = {"linear": 1, "cubic": 2, "lanczos": 3}
_FRACTION_UNIT = 1 << 29


def encode_step(step: float, n: int, m: int, method: str) -> int:
    """A step as the int32 that a kernel for run-time sizes is given.

    Nearest needs its exact float32. The others need more digits, and get the output length's fraction, n / step - m.
    """
    if method == "nearest":
        return int(np.float32(step).view(np.int32))
    return round((n / step - m + 1) * _FRACTION_UNIT)


def decode_step(code: int, n: int, m: int, method: str) -> float:
    return float(np.int32(code).view(np.float32)) if method == "nearest" else n / (m - 1 + code / _FRACTION_UNIT)


class Filter(NamedTuple):
    """From `n` pixels to `m`."""

    n: Expr
    m: Expr
    step: Any  # With run-time sizes, a `Length` that holds its code, or None if the sizes give it.
    method: str
    coordinates: str
    rounding: str
    antialias: bool
    alpha: float
    drops_outside: bool  # Outside taps are dropped, rather than clamped.
    dtype: str  # Of the weights.
    region: tuple[float, float]  # Where a crop starts and ends, as fractions of the axis.
    onnx_rules: bool

    @property
    def is_copy(self) -> bool:
        rounds_back = (self.method, self.rounding) == ("nearest", "truncate")
        shifted = (self.coordinates == "tf_half_pixel_for_nn" and not rounds_back) or self.region != WHOLE_AXIS
        return self.n == self.m and self.step == 1 and not shifted

    @property
    def normalises(self) -> bool:
        """Whether an output's weights are divided by their sum."""
        return self.drops_outside or self.antialias

    @property
    def _has_runtime_sizes(self) -> bool:
        return isinstance(self.n, Length)

    @property
    def _position_dtype(self) -> str:
        return "float64" if self._has_runtime_sizes and self.method != "nearest" else self.dtype

    @property
    def _ratio(self) -> tuple[Expr, Expr]:
        """The step that the sizes give, as a fraction. A run-time step is no longer."""
        return (self.n - 1, maximum(self.m - 1, 1)) if self.coordinates == "align_corners" else (self.n, self.m)

    def _step(self, xp: Any, dtype: str) -> Any:
        if isinstance(self.step, Length):
            if self.method == "nearest":
                return tirx.reinterpret("float32", self.step)
            n, m, code = (cast(length, "float64") for length in (self.n, self.m, self.step))
            return (n / (m - 1 + code / _FRACTION_UNIT)).astype(dtype)
        if self.step is not None:
            return xp.const(self.step, dtype)
        pixels, outs = (cast(length, dtype) for length in self._ratio)
        return select(self.coordinates != "align_corners" or self.m > 1, pixels / outs, cast(0, dtype))

    def _narrowing(self, xp: Any) -> Any:
        """What antialiasing multiplies distances by, to widen the filter."""
        one = xp.const(1, self.dtype)
        if not self.antialias:
            return one
        if self._has_runtime_sizes:
            return one / xp.maximum(self._step(xp, self.dtype), one)
        return xp.const(1 / max(self.step, 1.0), self.dtype)

    @property
    def _radius(self) -> Expr:
        plain = _RADII[self.method]
        if not self.antialias:
            return plain
        if self._has_runtime_sizes:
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

    def _position(self, xp: Any, out: Any) -> Any:
        """Where an output lies in the input."""
        if self.onnx_rules or self.coordinates in (CROP, SYMMETRIC):
            return self._position_by_division(xp, out.astype("float64"))
        if self._position_dtype == self.dtype:
            return self._position_by_step(xp, out, self.dtype)
        short, long = (self._position_by_step(xp, out, dtype).astype("float64") for dtype in ("float32", "float64"))
        return xp.where(maximum(self.n, self.m) > LONGEST_FLOAT32_AXIS, long, short)

    def _position_by_step(self, xp: Any, out: Any, dtype: str) -> Any:
        step, half, zero = self._step(xp, dtype), xp.const(0.5, dtype), xp.const(0.0, dtype)
        centred = self.coordinates not in ("asymmetric", "align_corners") or self.antialias
        # The maximum changes no value. It keeps compilers from fusing the product with a sum, which rounds otherwise.
        scaled = xp.maximum((out.astype(dtype) + (half if centred else zero)) * step, zero)
        if self.coordinates == "pytorch_half_pixel" and self._has_runtime_sizes:
            return xp.where(self.m > 1, scaled - half, zero)
        if self.coordinates == "pytorch_half_pixel" and self.m == 1:
            return scaled * zero
        return scaled - half if centred and self.coordinates != "tf_half_pixel_for_nn" else scaled

    def _position_by_division(self, xp: Any, out: Any) -> Any:
        """ONNX's formulas. A product with the step would put some ties on the other side."""
        n, m, half, number = self.n, self.m, xp.const(0.5, "float64"), xp.exactly
        if self.coordinates in ("align_corners", CROP):
            start, end = (fraction * (n - 1) for fraction in self.region)
            if m == 1:
                return out + number((start + end) / 2 if self.coordinates == CROP else 0)
            return number(start) + out * number(end - start) / number(m - 1)
        if self.coordinates == "pytorch_half_pixel" and m == 1:
            return out
        factor = m / n if math.isclose(self.step * m, n, rel_tol=1e-15) else 1 / self.step
        if self.coordinates == "asymmetric":
            return out / number(factor)
        centre = (out + half) / number(factor)
        if self.coordinates == SYMMETRIC:
            centre = centre + number((n - m / factor) / 2)
        return centre if self.coordinates == "tf_half_pixel_for_nn" else centre - half

    def is_inside(self, xp: Any, out: Any) -> Any:
        """Whether an output of a crop lies in the image. The margin forgives the rounding of a position on its edge."""
        middle, margin = (self.n - 1) / 2, self.n * 1e-12
        return xp.abs(self._position(xp, out) - xp.const(middle, "float64")) <= xp.const(middle + margin, "float64")

    def first(self, xp: Any, out: Any) -> Any:
        """The pixel of tap 0, before clamping."""
        if self.method == "area":
            return out * self.n // self.m
        position = self._position(xp, out)
        if self.method != "nearest":
            return xp.floor(position).astype("int64") - (self._radius - 1)
        rounder, nudge = {
            "truncate": (xp.floor, 0.0),
            "floor": (xp.floor, 0.0 if self.onnx_rules else 1e-5),
            "ceil": (xp.ceil, 0.0 if self.onnx_rules else -1e-5),
            "round": (xp.rint, 0.0),
            "round_prefer_floor": (xp.ceil, -0.5),
            "round_prefer_ceil": (xp.floor, 0.5),
        }[self.rounding]
        return rounder(position + xp.const(nudge, self.dtype)).astype("int64")

    def pixel(self, xp: Any, out: Any, tap: Any) -> Any:
        return xp.minimum(xp.maximum(self.first(xp, out) + tap, 0), self.n - 1)

    def weight(self, xp: Any, out: Any, tap: Any) -> Any:
        """Before normalising."""
        zero, one = xp.const(0.0, self.dtype), xp.const(1.0, self.dtype)
        pixel = self.first(xp, out) + tap
        if self.method == "area":
            return xp.where(pixel * self.m < (out + 1) * self.n, one, zero)
        if self.method == "nearest":
            value = xp.where(tap == 0, one, zero)
        else:
            distance = xp.abs(pixel.astype(self._position_dtype) - self._position(xp, out)).astype(self.dtype)
            value = self._kernel(xp, distance * self._narrowing(xp))
        if self.drops_outside:
            value = xp.where(pixel == self.pixel(xp, out, tap), value, zero)
        return xp.where(self.is_inside(xp, out), value, zero) if self.coordinates == CROP else value

    def _kernel(self, xp: Any, x: Any) -> Any:
        zero, one, alpha, pi = (xp.const(value, self.dtype) for value in (0.0, 1.0, self.alpha, math.pi))
        if self.method == "linear":
            return xp.maximum(one - x, zero)
        if self.method == "cubic":
            far = xp.where(x < 2, (((x - 5) * x + 8) * x - 4) * alpha, zero)
            return xp.where(x < 1, ((alpha + 2) * x - (alpha + 3)) * x * x + 1, far)
        angle = xp.maximum(x * pi, xp.const(1e-12, self.dtype))
        # In float64, since a GPU's quick float32 sine is far off near zero, where it is divided by a tiny angle.
        sines = (xp.sin(angle.astype("float64")) * xp.sin(angle.astype("float64") / 3)).astype(self.dtype)
        # A rounded multiple of pi has no sine of zero, and a zero weight must not spread a NaN.
        lobes = xp.where(x == xp.floor(x), xp.where(x < 1, one, zero), 3 * sines / (angle * angle))
        return xp.where(x < 3, lobes, zero)

    def on_host(self) -> tuple[np.ndarray, np.ndarray]:
        """Every output's pixels and final weights, as [m, taps]."""
        out, tap = np.indices((self.m, self.taps), np.int64)
        weights = self.weight(ON_ARRAYS, out, tap)
        if self.normalises:
            total = weights.sum(1, keepdims=True)
            weights = weights / np.where(total == 0, 1, total)
        return self.pixel(ON_ARRAYS, out, tap), weights


def filters(w: "ResizeWorkload") -> list[Filter]:
    """One for each spatial axis."""
    drops = w.cubic_exclude or w.method == "area" or (w.antialias and not w.onnx_rules)
    made = []
    for axis, (n, m) in enumerate(zip(w.size, w.out_size)):
        step = w.steps[axis] if w.steps else None if isinstance(n, Length) else n / m
        if w.coordinates == "align_corners" and step is not None and not w.onnx_rules:
            step = (n - 1) / (m - 1) if m > 1 else float(n == 1)
        is_long = not isinstance(n, Length) and max(n, m) > LONGEST_FLOAT32_AXIS
        is_wide = w.onnx_rules or w.coordinates in (CROP, SYMMETRIC)
        dtype = "float64" if is_wide or (w.method != "nearest" and (is_long or w.dtype == "float64")) else "float32"
        region = (w.roi[axis], w.roi[axis + len(w.size)]) if w.roi else WHOLE_AXIS
        # ONNX leaves an axis alone whose factor is 1, even in the mode that shifts it.
        is_kept = w.onnx_rules and w.coordinates != CROP and n == m and step == 1
        options = (w.method, "half_pixel" if is_kept else w.coordinates, w.rounding, w.antialias, w.cubic_alpha)
        made.append(Filter(n, m, step, *options, drops, dtype, region, w.onnx_rules))
    return made
