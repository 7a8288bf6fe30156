"""One pass of one grid sampling: its checks, shapes and cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...kernels.builder import round_up
from ...kernels.taps import Bind, unbound
from ...runtime.lengths import BATCH_BUCKETS, SIDE_BUCKETS, SIDES, Length
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, INT32_ELEMENTS, TensorSpec
from .. import arguments
from ..operator import BACKWARD, FORWARD, RESULT, PassWorkload
from ..positions import off_whole_pixels, pixel_centres, position_dtype
from . import compute, reference
from .geometry import BICUBIC, BILINEAR, MODES, PADDINGS, TAPS, ZEROS, SampledAxis

BACKWARD_GRID = "backward_grid"
_OUT_SIDES = tuple(f"out_{name}" for name in SIDES)
_NARROW = 48  # A grid with fewer samples across is a list of points, which may be far longer than an image's side.
_LIST_BUCKETS = (*SIDE_BUCKETS, (2048, 10_000), (32_768, 100_000))


@dataclasses.dataclass(frozen=True)
class GridSampleWorkload(PassWorkload):
    """`size` is the input's and `out_size` the grid's, whatever the direction. Build one with `create`."""

    NEARNESS: ClassVar = {
        **{"batch": 0.2, "channels": 2.0, "size": 0.4, "out_size": 0.4, "dtype": 0.1, "mixed_layouts": 1.5},
        **dict.fromkeys(("grid_dtype", "padding_mode", "align_corners"), 0.1),
        "spread": 0.001,
    }
    RUNTIME_FIELDS: ClassVar = ("spread",)
    FUSED_FIELDS: ClassVar = ("drops_nan",)
    NONDETERMINISTIC: ClassVar = ("grid_sample_atomic.cuda",)
    channels: int
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    layout: str
    dtype: str
    grid_dtype: str
    mode: str = BILINEAR
    padding_mode: str = ZEROS
    align_corners: bool = False
    mixed_layouts: bool = False  # The result, or its gradient, is in the other layout.
    deterministic: bool = False
    spread: float | None = None  # To time on: positions lie about so many pixels from a regular grid, or anywhere.
    drops_nan: bool = False  # As in PyTorch's CUDA kernels, a NaN position reads zero, or with other paddings pixel 0.

    @classmethod
    def create(
        cls,
        input_shape: Sequence[int],
        grid_shape: Sequence[int],
        mode: Any = BILINEAR,
        padding_mode: Any = ZEROS,
        align_corners: Any = False,
        *,
        dtype: str,
        grid_dtype: str | None = None,
        layout: str = CHANNELS_FIRST,
        result_layout: str | None = None,
    ) -> Self:
        """Checks a call, and gives its forward pass. The shapes are in PyTorch's order."""
        shape, grid = arguments.integers("input", input_shape, 0), arguments.integers("grid", grid_shape, 0)
        if len(shape) not in (4, 5) or 0 in shape[2:]:
            raise ValueError(f"input must have a batch, channels and 2 or 3 spatial axes, none empty; got {shape}")
        (batch, channels, *size), rank = shape, len(shape) - 2
        if len(grid) != len(shape) or (grid[0], grid[-1]) != (batch, rank):
            expected = ", ".join(map(str, (batch, *SIDES[-rank:], rank)))
            raise ValueError(f"grid must have shape ({expected}) to go with an input of {shape}, got {grid}")
        for name, sides in (("input", size), ("grid", grid[1:-1])):
            if math.prod(sides) > INT32_ELEMENTS:
                raise ValueError(f"{name} must have under 2^30 pixels an image, got {math.prod(sides):,}")
        mode, dtype = arguments.one_of("mode", mode, MODES), arguments.float_dtype("input", dtype)
        if mode == BICUBIC and rank != 2:
            raise ValueError(f"mode 'bicubic' takes only 2-D images, got an input of {shape}")
        return cls(
            *(FORWARD, batch, channels, tuple(size), grid[1:-1], layout, dtype),
            grid_dtype=position_dtype("grid", grid_dtype, dtype),
            mode=mode,
            padding_mode=arguments.one_of("padding_mode", padding_mode, PADDINGS),
            align_corners=arguments.flag("align_corners", align_corners),
            mixed_layouts=result_layout not in (None, layout),
        )

    def for_pass(self, direction: str, deterministic: bool = False) -> Self:
        """Only the input's gradient has an algorithm that is not deterministic."""
        deterministic = arguments.flag("deterministic", deterministic) and direction == BACKWARD
        return dataclasses.replace(self, direction=direction, deterministic=deterministic)

    @property
    def op(self) -> str:
        return "grid_sample" if self.direction == FORWARD else f"grid_sample_{self.direction}"

    @property
    def result_layout(self) -> str:
        return CHANNELS_LAST if (self.layout == CHANNELS_LAST) != self.mixed_layouts else CHANNELS_FIRST

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    @property
    def samples(self) -> int:
        """Of one image."""
        return math.prod(self.out_size)

    @property
    def corners(self) -> int:
        """The pixels that a sample reads."""
        return TAPS[self.mode] ** len(self.size)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.channels, self.samples)

    def axes(self, bind: Bind = unbound) -> list[SampledAxis]:
        options = self.mode, self.padding_mode, self.align_corners, self.drops_nan
        return [SampledAxis(length, *options, bind) for length in self.size]

    def _specs(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        return (
            TensorSpec("data", arguments.lay_out(self.layout, self.batch, self.channels, self.size), self.dtype),
            TensorSpec("grid", (self.batch, *self.out_size, len(self.size)), self.grid_dtype),
            TensorSpec(
                RESULT, arguments.lay_out(self.result_layout, self.batch, self.channels, self.out_size), self.dtype
            ),
        )

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        data, grid, grad = self._specs()
        return {FORWARD: (data, grid), BACKWARD: (grad, grid), BACKWARD_GRID: (grad, data, grid)}[self.direction]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        given = dict(zip((BACKWARD, BACKWARD_GRID, FORWARD), self._specs()))[self.direction]
        return (given._replace(name=self.op if self.direction == FORWARD else f"{given.name}_grad"),)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.channels * self.samples * self.corners

    @property
    def runtime_sizes(self) -> dict[str, int]:
        rank = len(self.size)
        return {"batch": self.batch, **dict(zip(SIDES[-rank:] + _OUT_SIDES[-rank:], self.size + self.out_size))}

    def bucketed(self) -> Self:
        """Shared kernels index their scratch in 32 bits, and that pads the channels."""
        if self.batch * round_up(max(self.volume, self.samples), 16) * round_up(self.channels, 8) > INT32_ELEMENTS:
            return self
        rank, is_list = len(self.size), self.samples < _NARROW * max(self.out_size)
        size = (Length.bucketed(name, side, SIDE_BUCKETS) for name, side in zip(SIDES[-rank:], self.size))
        out_size = (
            Length.bucketed(name, side, _LIST_BUCKETS if is_list else SIDE_BUCKETS)
            for name, side in zip(_OUT_SIDES[-rank:], self.out_size)
        )
        changes: dict[str, Any] = {"size": tuple(size), "out_size": tuple(out_size), "spread": None}
        changes["batch"] = Length.bucketed("batch", self.batch, BATCH_BUCKETS)
        return dataclasses.replace(self, **changes)

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        return [self.outputs[0].zeros() if self.is_empty else getattr(compute, self.direction)(self, *inputs)]

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return [getattr(reference, self.direction)(self, *inputs)]

    def sample_inputs(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Some positions lie outside the image. With no `spread`, those of a small one go far enough to reflect."""
        *images, grid = self.inputs
        sides = np.array(self.size[::-1], np.float32)
        if self.spread is None:
            pixels = rng.random(grid.shape, np.float32) * (sides + 6) - 3.5
        else:
            noise = grid._replace(dtype="float32").random(rng, self.spread)
            pixels = pixel_centres(self.out_size) * sides - 0.5 + noise
        pixels = off_whole_pixels(pixels)
        unit = pixels / np.maximum(sides - 1, 1) if self.align_corners else (pixels + 0.5) / sides
        return [*(spec.random(rng) for spec in images), (unit * 2 - 1).astype(grid.dtype)]
