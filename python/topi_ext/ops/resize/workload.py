"""One resize or its gradient: its checks, shapes and cost."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...runtime.lengths import BATCH_BUCKETS, SIDE_BUCKETS, SIDES, Length, typical_in
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, FLOAT_DTYPES, INT32_LIMIT, TensorSpec
from .. import arguments
from ..operator import BACKWARD, FORWARD, PassWorkload
from . import compute, pytorch_rules, reference
from .filters import CROP, SYMMETRIC, decode_step, encode_step

DIRECTIONS = (FORWARD, BACKWARD)
METHODS = ("nearest", "linear", "cubic", "area", "lanczos")
# Those that kernels for run-time sizes take.
PLAIN_COORDINATES = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")
COORDINATES = (*PLAIN_COORDINATES, SYMMETRIC, CROP)
LABEL_DTYPES = ("bool", *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")))
# "truncate" is PyTorch's floor. Relax's "floor" and "ceil" first move the coordinate by 1e-5.
ROUNDINGS = ("truncate", "floor", "ceil", "round", "round_prefer_floor", "round_prefer_ceil")
# With run-time sizes: sides whose float32 nearest positions are right to a fraction of a pixel, and ratios up to 2^8.
_LONGEST_SIDE, _MOST_OCTAVES = 1 << 18, 8
_FARTHEST_CROP = 1 << 20  # Keeps positions within an int64.


@dataclasses.dataclass(frozen=True)
class ResizeWorkload(PassWorkload):
    """Sizes are those of the forward pass, whatever the direction. Build one with `create`."""

    NEARNESS: ClassVar = {
        "batch": 0.2,
        "channels": 1.0,
        "size": 1.0,
        "out_size": 1.0,
        "method": 2.0,
        "dtype": 0.1,
        **dict.fromkeys(("coordinates", "rounding", "steps", "cubic_alpha", "cubic_exclude", "out_dtype"), 0.1),
        **dict.fromkeys(("roi", "extrapolation_value", "onnx_rules"), 0.1),
        "antialias": 1.0,
    }
    LONGEST_AXIS: ClassVar = 2**25  # Choosing a kernel takes time and memory in proportion to a side.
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
    roi: tuple[float, ...] | None = None  # A crop's start on each axis and then its ends, as fractions of the axis.
    extrapolation_value: float = 0.0  # What a crop gives outside the image.
    onnx_rules: bool = False  # ONNX's rounding and antialiasing, where they differ from Relax's and PyTorch's.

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
        roi: Sequence[float] | None = None,
        extrapolation_value: float = 0.0,
        onnx_rules: bool = False,
    ) -> Self:
        """Checks a call, and drops the options that its method ignores. The shape is in PyTorch's order."""
        batch, channels, *in_size = arguments.image_shape("input", input_shape)
        out_size = arguments.per_axis("size", size, len(in_size))
        method = arguments.one_of("method", method, METHODS)
        coordinates = arguments.one_of("coordinate_transformation_mode", coordinates, COORDINATES)
        rounding = arguments.one_of("rounding_method", rounding, ROUNDINGS)
        if arguments.flag("antialias", antialias) and method in ("nearest", "area"):
            raise ValueError(f"antialias needs a linear, cubic or lanczos method, got {method!r}")
        if method == "lanczos" and not antialias:
            raise ValueError("antialias must be true for lanczos")
        coordinates = "half_pixel" if method == "area" else coordinates
        onnx_rules = arguments.flag("onnx_rules", onnx_rules)
        onnx_rules &= method == "nearest" or antialias or coordinates == "tf_half_pixel_for_nn"
        usual_alpha = -0.5 if antialias else -0.75
        alpha = usual_alpha if cubic_alpha is None else arguments.real("cubic_alpha", cubic_alpha)
        from_sizes = tuple(n / m for n, m in zip(in_size, out_size))
        by_ends = coordinates in ("align_corners", CROP) and not (onnx_rules and antialias)
        unused = steps is None or tuple(steps) == from_sizes or by_ends or method == "area"
        if str(dtype) not in LABEL_DTYPES or (method, direction) != ("nearest", FORWARD):
            dtype = arguments.float_dtype("dtype", dtype)
        fill = arguments.real("extrapolation_value", extrapolation_value) if coordinates == CROP else 0.0
        return cls(
            direction,
            batch,
            channels,
            tuple(in_size),
            out_size,
            method,
            layout,
            str(dtype),
            coordinates,
            rounding if method == "nearest" else "truncate",
            None if unused else tuple(steps or ()),
            bool(antialias),
            alpha if method == "cubic" else -0.75,
            arguments.flag("cubic_exclude", cubic_exclude) and (method == "cubic" or (onnx_rules and antialias)),
            arguments.other_dtype(out_dtype, str(dtype)),
            _region(roi, len(in_size)) if coordinates == CROP else None,
            fill if direction == FORWARD else 0.0,
            bool(onnx_rules),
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
        *,
        on_gpu: bool = True,
        **options: Any,
    ) -> Self:
        """From the arguments of `torch.nn.functional.interpolate`, for a tensor on a GPU or on the CPU."""
        _, channels, *in_size = arguments.image_shape("input", input_shape)
        mode = arguments.one_of("mode", mode, pytorch_rules.MODES)
        method, rank = pytorch_rules.MODES[mode]
        if method != "nearest" and options.get("dtype") in LABEL_DTYPES:
            raise TypeError(f"input must be a float tensor in mode {mode!r}, got {options['dtype']}")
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
            if max(n * abs(factor) for n, factor in zip(in_size, factors)) > INT32_LIMIT:
                raise ValueError(f"scale_factor {scale_factor} must give sides under 2^31 from {tuple(in_size)}")
            size = [math.floor(n * factor) for n, factor in zip(in_size, factors)]
            if min(size) < 1:
                raise ValueError(f"scale_factor {scale_factor} leaves no pixel of an input of size {tuple(in_size)}")
            if not recompute_scale_factor:
                pixel_channels = channels if options.get("layout") == CHANNELS_LAST else 1
                ignored = pytorch_rules.shortcut_ratios(mode, antialias, in_size, size, on_gpu, pixel_channels)
                steps = [n / m if m / n in ignored else 1 / factor for n, m, factor in zip(in_size, size, factors)]
        corners = align_corners is not None and arguments.flag("align_corners", align_corners)
        coordinates = pytorch_rules.coordinates_of(mode, corners)
        return cls.create(
            input_shape, size, method, coordinates=coordinates, steps=steps, antialias=antialias, **options
        )

    def for_pass(self, direction: str) -> Self:
        return self if direction == self.direction else self.transposed()

    def transposed(self) -> Self:
        """The other pass of the same resize, which takes this one's result and gives its argument."""
        dtypes = (self.out_dtype, self.dtype) if self.out_dtype else (self.dtype, None)
        direction = BACKWARD if self.direction == FORWARD else FORWARD
        if self.has_labels:
            raise TypeError(f"dtype must be a float one for a resize to have a gradient, got {self.dtype}")
        changed = dataclasses.replace(self, direction=direction, extrapolation_value=0.0)
        return dataclasses.replace(changed, dtype=dtypes[0], out_dtype=dtypes[1])

    @property
    def has_labels(self) -> bool:
        """Whether the input holds integers, which only a forward nearest resize takes."""
        return self.dtype not in FLOAT_DTYPES

    @property
    def scale_factors(self) -> list[float] | None:
        """Those that give `steps` and `out_size`, or None if the sizes alone give the steps."""
        return [*map(_factor, self.steps, self.size, self.out_size)] if self.steps else None

    @property
    def op(self) -> str:
        return "resize" if self.direction == FORWARD else "resize_backward"

    @property
    def runtime_sizes(self) -> dict[str, int]:
        sizes = {"batch": self.batch}
        for axis, (name, n, m) in enumerate(zip(SIDES[-len(self.size) :], self.size, self.out_size)):
            step = self.steps[axis] if self.steps else n / m
            sizes |= {name: n, f"out_{name}": m, f"{name}_step": encode_step(step, n, m, self.method)}
        return sizes

    def bucketed(self) -> Self:
        """An axis goes by its shorter side and its ratio's nearest power of two, and a row by whether 4 divides it."""
        if self.has_labels or self.onnx_rules or self.coordinates not in PLAIN_COORDINATES:
            return self
        octaves = [round(math.log2(m / n)) for n, m in zip(self.size, self.out_size)]
        if max(*self.size, *self.out_size) > _LONGEST_SIDE or max(map(abs, octaves)) > _MOST_OCTAVES:
            return self
        for n, m, step in zip(self.size, self.out_size, self.steps or ()):
            if self.dtype == "float64" or not n / (m + 1) * (1 - 1e-7) <= step <= n / m * (1 + 1e-7):
                return self  # Its code would lose digits, or it is not the inverse of a factor that gives these sizes.
        by_rows = self.layout == CHANNELS_FIRST or self.channels % 8 != 0
        axes = []
        for name, n, m, octave in zip(SIDES[-len(self.size) :], self.size, self.out_size, octaves):
            shorter, alignment = typical_in(SIDE_BUCKETS, min(n, m)), 4 if by_rows and name == "width" else 1
            side, out = (
                Length.aligned(label, 1 if value % 4 else 4, shorter << max(0, shift), alignment)
                for label, value, shift in ((name, n, -octave), (f"out_{name}", m, octave))
            )
            code = encode_step(side.typical / out.typical, side.typical, out.typical, self.method)
            axes.append((side, out, Length(f"{name}_step", code)))
        size, out_size, steps = zip(*axes)
        batch: Any = Length.bucketed("batch", self.batch, BATCH_BUCKETS)
        return dataclasses.replace(self, batch=batch, size=size, out_size=out_size, steps=self.steps and steps)

    def _with_lengths(self, change: Callable[[Length], int]) -> Self:
        return super()._with_lengths(change)._with_steps(decode_step)

    def _with_steps(self, change: Callable[..., Any]) -> Self:
        axes = zip(self.steps or (), self.size, self.out_size)
        return dataclasses.replace(self, steps=tuple(change(*axis, self.method) for axis in axes) or None)

    def serves(self, workload: Self) -> bool:
        if self.steps and workload.steps and self.typical is not self:
            workload = workload._with_steps(encode_step)._with_steps(decode_step)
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


def _region(roi: Any, rank: int) -> tuple[float, ...]:
    if not arguments.is_sequence(roi) or len(roi) != 2 * rank:
        raise ValueError(f"roi must have {rank} starts and then {rank} ends for {CROP}, got {roi!r}")
    region = tuple(arguments.real("roi", value) for value in roi)
    if max(map(abs, region)) > _FARTHEST_CROP:
        raise ValueError(f"roi must lie within {_FARTHEST_CROP} image sizes of the image, got {region}")
    return region


def _factor(step: float, length: int, out_length: int) -> float:
    """A reciprocal can come out one bit off, and would then give another workload."""
    near = (1 / step, math.nextafter(1 / step, math.inf), math.nextafter(1 / step, 0))
    return max(near, key=lambda factor: (math.floor(length * factor) == out_length, 1 / factor == step))
