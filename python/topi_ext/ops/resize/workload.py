"""One resize or its gradient: its checks, shapes and cost."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...runtime.lengths import BATCH_BUCKETS, SIDE_BUCKETS, SIDES, Length, typical_in
from ...runtime.workload import CHANNELS_FIRST, TensorSpec, Workload
from .. import arguments
from . import compute, reference

FORWARD, BACKWARD = DIRECTIONS = ("forward", "backward")
METHODS = ("nearest", "linear", "cubic", "area")
COORDINATES = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")
# "truncate" is PyTorch's floor. Relax's "floor" and "ceil" first move the coordinate by 1e-5.
ROUNDINGS = ("truncate", "floor", "ceil", "round", "round_prefer_floor", "round_prefer_ceil")
# PyTorch's modes: the method, and the number of spatial axes that the name implies.
_MODES = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest", None),
    "area": ("area", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}
# With run-time sizes: sides whose float32 coordinates are right to a fraction of a pixel, and ratios up to 2^8.
_LONGEST_SIDE, _MOST_OCTAVES = 1 << 18, 8


@dataclasses.dataclass(frozen=True)
class ResizeWorkload(Workload):
    """Sizes are those of the forward pass, whatever the direction. Build one with `create`."""

    NEARNESS: ClassVar = {
        "batch": 0.2,
        "channels": 1.0,
        "size": 1.0,
        "out_size": 1.0,
        "method": 2.0,
        "dtype": 0.1,
        **dict.fromkeys(("coordinates", "rounding", "steps", "cubic_alpha", "cubic_exclude", "out_dtype"), 0.1),
        "antialias": 1.0,
    }
    direction: str
    batch: int
    channels: int
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    method: str
    layout: str
    dtype: str
    coordinates: str = "half_pixel"
    rounding: str = "truncate"
    steps: tuple[float, ...] | None = None  # Input pixels per output pixel, where the sizes do not give them.
    antialias: bool = False
    cubic_alpha: float = -0.75
    cubic_exclude: bool = False
    out_dtype: str | None = None  # None unless it differs from `dtype`.

    @classmethod
    def create(
        cls,
        input_shape: Sequence[int],
        size: Any,
        method: str,
        *,
        dtype: str,
        direction: str = FORWARD,
        layout: str = CHANNELS_FIRST,
        coordinates: str = "half_pixel",
        rounding: str = "truncate",
        steps: Sequence[float] | None = None,
        antialias: bool = False,
        cubic_alpha: float | None = None,
        cubic_exclude: bool = False,
        out_dtype: str | None = None,
    ) -> Self:
        """Checks a call, and drops the options that its method ignores. The shape is in PyTorch's order."""
        batch, channels, *in_size = arguments.image_shape("input", input_shape)
        out_size = arguments.per_axis("size", size, len(in_size))
        method = arguments.one_of("method", method, METHODS)
        coordinates = arguments.one_of("coordinate_transformation_mode", coordinates, COORDINATES)
        rounding = arguments.one_of("rounding_method", rounding, ROUNDINGS)
        if arguments.flag("antialias", antialias) and method not in ("linear", "cubic"):
            raise ValueError(f"antialias needs a linear or cubic method, got {method!r}")
        usual_alpha = -0.5 if antialias else -0.75
        alpha = usual_alpha if cubic_alpha is None else arguments.real("cubic_alpha", cubic_alpha)
        from_sizes = tuple(n / m for n, m in zip(in_size, out_size))
        unused = steps is None or tuple(steps) == from_sizes or coordinates == "align_corners" or method == "area"
        dtype = arguments.float_dtype("dtype", dtype)
        return cls(
            direction,
            batch,
            channels,
            tuple(in_size),
            out_size,
            method,
            layout,
            dtype,
            "half_pixel" if method == "area" else coordinates,
            rounding if method == "nearest" else "truncate",
            None if unused else tuple(steps or ()),
            bool(antialias),
            alpha if method == "cubic" else -0.75,
            arguments.flag("cubic_exclude", cubic_exclude) and method == "cubic",
            arguments.other_dtype(out_dtype, dtype),
        )

    @classmethod
    def from_interpolate(
        cls,
        input_shape: Sequence[int],
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
        **options: Any,
    ) -> Self:
        """From the arguments of `torch.nn.functional.interpolate`."""
        in_size = arguments.image_shape("input", input_shape)[2:]
        mode = arguments.one_of("mode", mode, _MODES)
        method, rank = _MODES[mode]
        if rank not in (None, len(in_size)):
            raise ValueError(f"mode {mode!r} needs an input with {rank} spatial axes, got {len(in_size)}")
        if align_corners is not None and rank is None:
            raise ValueError(f"align_corners applies only to the linear and cubic modes, got mode {mode!r}")
        if (size is None) == (scale_factor is None):
            raise ValueError("size or scale_factor must be given, and not both")
        if arguments.flag("recompute_scale_factor", recompute_scale_factor or False) and size is not None:
            raise ValueError("recompute_scale_factor has no meaning with a size")
        steps = None
        if scale_factor is not None:
            factors = [
                arguments.real("scale_factor", f)
                for f in arguments.repeated("scale_factor", scale_factor, len(in_size))
            ]
            size = [math.floor(n * factor) for n, factor in zip(in_size, factors)]
            if min(size) < 1:
                raise ValueError(f"scale_factor {scale_factor} leaves no pixel of an input of size {in_size}")
            if not recompute_scale_factor:
                # The ratios at which PyTorch takes a short cut, and so ignores the factor.
                exact = (1, 2) if mode == "nearest" else (1,) if method == "linear" or antialias else ()
                steps = [n / m if m / n in exact else 1 / factor for n, m, factor in zip(in_size, size, factors)]
        corners = align_corners is not None and arguments.flag("align_corners", align_corners)
        nearest = {"nearest": "asymmetric", "nearest-exact": "tf_half_pixel_for_nn"}
        coordinates = nearest.get(mode, "align_corners" if corners else "half_pixel")
        return cls.create(
            input_shape, size, method, coordinates=coordinates, steps=steps, antialias=antialias, **options
        )

    def transposed(self) -> Self:
        """The other pass of the same resize, which takes this one's result and gives its argument."""
        dtypes = (self.out_dtype, self.dtype) if self.out_dtype else (self.dtype, None)
        direction = BACKWARD if self.direction == FORWARD else FORWARD
        return dataclasses.replace(self, direction=direction, dtype=dtypes[0], out_dtype=dtypes[1])

    @property
    def op(self) -> str:
        return "resize" if self.direction == FORWARD else "resize_backward"

    @property
    def runtime_sizes(self) -> dict[str, int]:
        """A step that the sizes do not give is known by the bits of its float32."""
        axes = zip(SIDES[-len(self.size) :], self.size, self.out_size, self.steps or itertools.repeat(1.0))
        sizes = {"batch": self.batch}
        for name, n, m, step in axes:
            sizes |= {name: n, f"out_{name}": m, f"{name}_step": _bits(step)}
        return sizes

    def bucketed(self) -> Self:
        """An axis goes by its shorter side and its ratio's nearest power of two, and a row by whether 4 divides it."""
        octaves = [round(math.log2(m / n)) for n, m in zip(self.size, self.out_size)]
        if max(*self.size, *self.out_size) > _LONGEST_SIDE or max(map(abs, octaves)) > _MOST_OCTAVES:
            return self
        for n, m, step in zip(self.size, self.out_size, self.steps or ()):
            if self.dtype == "float64" or not n / (m + 1) * (1 - 1e-7) <= step <= n / m * (1 + 1e-7):
                return self  # Not a float32, or not the inverse of a factor that gives these sizes.
        by_rows = self.layout == CHANNELS_FIRST or self.channels % 8 != 0
        axes = []
        for name, n, m, octave in zip(SIDES[-len(self.size) :], self.size, self.out_size, octaves):
            shorter, alignment = typical_in(SIDE_BUCKETS, min(n, m)), 4 if by_rows and name == "width" else 1
            side, out = (
                Length.aligned(label, 1 if value % 4 else 4, shorter << max(0, shift), alignment)
                for label, value, shift in ((name, n, -octave), (f"out_{name}", m, octave))
            )
            axes.append((side, out, Length(f"{name}_step", _bits(side.typical / out.typical))))
        size, out_size, steps = zip(*axes)
        batch: Any = Length.bucketed("batch", self.batch, BATCH_BUCKETS)
        return dataclasses.replace(self, batch=batch, size=size, out_size=out_size, steps=self.steps and steps)

    def _with_lengths(self, change: Callable[[Length], int]) -> Self:
        exact = super()._with_lengths(change)
        return dataclasses.replace(exact, steps=exact.steps and tuple(map(_from_bits, exact.steps)))

    def serves(self, workload: Self) -> bool:
        if self.steps and workload.steps and self.typical is not self:
            workload = dataclasses.replace(workload, steps=tuple(_from_bits(_bits(step)) for step in workload.steps))
        return super().serves(workload)

    def _shape(self, of_input: bool) -> tuple[int, ...]:
        return arguments.lay_out(self.layout, self.batch, self.channels, self.size if of_input else self.out_size)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        forward = self.direction == FORWARD
        return (TensorSpec("data" if forward else "grad", self._shape(forward), self.dtype),)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec(self.op, self._shape(self.direction == BACKWARD), self.out_dtype or self.dtype),)

    @property
    def flops(self) -> int:
        """A multiply-add for each element of the larger image: memory, not arithmetic, sets the floor."""
        return 2 * max(self.inputs[0].size, self.outputs[0].size)

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        return [compute.resize(self, *inputs) if self.batch != 0 else self.outputs[0].zeros()]

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return [reference.resize(self, *inputs)]


def _bits(step: float) -> int:
    return int(np.float32(step).view(np.int32))


def _from_bits(bits: Any) -> float:
    return float(np.int32(bits).view(np.float32))
