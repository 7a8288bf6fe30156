"""One pass of one multi-scale deformable attention: its checks, shapes and cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...runtime.lengths import BATCH_BUCKETS, Length
from ...runtime.workload import CHANNELS_FIRST, INT32_ELEMENTS, TensorSpec, workload_key
from .. import arguments
from ..operator import BACKWARD, FORWARD, RESULT, PassWorkload
from ..positions import off_whole_pixels, pixel_centres, position_dtype
from . import compute, reference

NAME = "multi_scale_deformable_attention"
MOST_LEVELS = 16
_COUNT_BUCKETS = ((1, 100), (256, 900), (4096, 20_000))  # Of pixels and of queries.
_USUAL_SPREAD = 2.0


def level_sizes(name: str, shapes: Any) -> tuple[tuple[int, ...], ...]:
    """Each level's height and width, from lists."""
    if not arguments.is_sequence(shapes) or not all(arguments.is_sequence(one) and len(one) == 2 for one in shapes):
        raise TypeError(f"{name} must hold a height and a width for each level, got {arguments.shown(shapes)}")
    return tuple(arguments.integers(name, one, 1) for one in shapes)


@dataclasses.dataclass(frozen=True)
class AttentionWorkload(PassWorkload):
    """The sizes of the levels are an input, and no part of it. Build one with `create`."""

    NEARNESS: ClassVar = {
        **{"batch": 0.2, "pixels": 0.4, "queries": 0.4, "heads": 0.3, "channels": 3.0, "points": 0.5, "dtype": 0.1},
        **dict.fromkeys(("locations_dtype", "weights_dtype", "joins_levels", "in_pixels"), 0.05),
        **dict.fromkeys(("levels", "spread"), 0.001),
    }
    RUNTIME_FIELDS: ClassVar = ("levels", "spread")
    NONDETERMINISTIC: ClassVar = ("deformable_attention_atomic.cuda",)
    layout: ClassVar = CHANNELS_FIRST  # Its tensors have only one.
    pixels: int  # Of all levels.
    queries: int
    heads: int
    channels: int  # Of a head.
    points: tuple[int, ...]  # That a query's head reads in each level.
    dtype: str
    locations_dtype: str
    weights_dtype: str
    joins_levels: bool = False  # Whether the locations and weights have one axis for the levels and their points.
    in_pixels: bool = False  # Whether locations count pixels, and do not run from 0 to 1.
    deterministic: bool = False
    # To time on: the levels' sizes, and how many pixels the points lie from their query.
    levels: tuple[tuple[int, ...], ...] = ()
    spread: float | None = None

    @classmethod
    def create(
        cls,
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[str],
        points: Any = None,
        in_pixels: Any = False,
    ) -> Self:
        """Checks a call, and gives its forward pass.

        `shapes` are those of the value, the levels' sizes, the locations and the weights. `dtypes` skips the second.
        """
        value, sizes, locations, weights = map(tuple, shapes)
        if len(value) != 4:
            raise ValueError(f"value must have shape (batch, pixels, heads, channels), got {value}")
        if len(sizes) != 2 or sizes[1] != 2 or not 1 <= sizes[0] <= MOST_LEVELS:
            raise ValueError(f"shapes must have shape (levels, 2), with 1 to {MOST_LEVELS} levels, got {sizes}")
        (batch, pixels, heads, channels), levels = arguments.integers("value", value, 0), sizes[0]
        if not levels <= pixels <= INT32_ELEMENTS:
            raise ValueError(f"value must have a pixel for each of {levels} levels, and under 2^30, got {pixels:,}")
        counts = None if points is None else arguments.integers("points", points, 1)
        if counts is not None and len(counts) != levels:
            raise ValueError(f"points must have a count for each of {levels} levels, got {counts}")
        expected = (batch, "queries", heads, *((levels, "points") if counts is None else (sum(counts),)), 2)
        if len(locations) != len(expected) or any(
            isinstance(wanted, int) and wanted != got for wanted, got in zip(expected, locations)
        ):
            raise ValueError(f"locations must have shape ({', '.join(map(str, expected))}), got {locations}")
        if weights != locations[:-1]:
            raise ValueError(f"weights must have shape {locations[:-1]}, got {weights}")
        dtype = arguments.float_dtype("value", dtypes[0])
        return cls(
            *(FORWARD, batch, pixels, arguments.integer("locations", locations[1], 0), heads, channels),
            points=counts or (locations[-2],) * levels,
            dtype=dtype,
            locations_dtype=position_dtype("locations", dtypes[1], dtype),
            weights_dtype=position_dtype("weights", dtypes[2], dtype),
            joins_levels=counts is not None,
            in_pixels=arguments.flag("in_pixels", in_pixels),
        )

    def for_pass(self, direction: str, deterministic: bool = False) -> Self:
        deterministic = arguments.flag("deterministic", deterministic) and direction == BACKWARD
        return dataclasses.replace(self, direction=direction, deterministic=deterministic)

    @property
    def op(self) -> str:
        return NAME if self.direction == FORWARD else f"{NAME}_backward"

    @property
    def all_points(self) -> int:
        """Of one head of one query."""
        return sum(self.points)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.queries, self.heads, self.channels, self.all_points)

    def _specs(self) -> list[TensorSpec]:
        points = (self.all_points,) if self.joins_levels else (len(self.points), self.points[0])
        weights = (self.batch, self.queries, self.heads, *points)
        return [
            TensorSpec(RESULT, (self.batch, self.queries, self.heads * self.channels), self.dtype),
            TensorSpec("value", (self.batch, self.pixels, self.heads, self.channels), self.dtype),
            TensorSpec("shapes", (len(self.points), 2), "int64"),
            TensorSpec("locations", (*weights, 2), self.locations_dtype),
            TensorSpec("weights", weights, self.weights_dtype),
        ]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self._specs()[self.direction == FORWARD :])

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        result, value, _, *others = self._specs()
        if self.direction == FORWARD:
            return (result._replace(name=self.op),)
        return tuple(spec._replace(name=f"{spec.name}_grad") for spec in (value, *others))

    @property
    def flops(self) -> int:
        samples = self.batch * self.queries * self.heads * self.all_points
        return 8 * samples * self.channels * (1 if self.direction == FORWARD else 2)

    @property
    def runtime_sizes(self) -> dict[str, int]:
        return {"batch": self.batch, "pixels": self.pixels, "queries": self.queries}

    @property
    def layer_key(self) -> str:
        sizes = (*self.runtime_sizes, *self.RUNTIME_FIELDS)
        return workload_key({name: value for name, value in self.to_json().items() if name not in sizes})

    def bucketed(self) -> Self:
        changes: dict[str, Any] = {
            name: Length.bucketed(name, value, BATCH_BUCKETS if name == "batch" else _COUNT_BUCKETS)
            for name, value in self.runtime_sizes.items()
        }
        return dataclasses.replace(self, **changes, levels=(), spread=None)

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        if self.is_empty:
            return [spec.zeros() for spec in self.outputs]
        return getattr(compute, self.direction)(self, *inputs)

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return getattr(reference, self.direction)(self, *inputs)

    @property
    def usual_levels(self) -> tuple[tuple[int, ...], ...]:
        """Its `levels`, or else a pyramid of as many pixels, in which each has about a quarter of the one before."""
        found, left = list(self.levels), self.pixels
        for later in () if found else reversed(range(len(self.points))):
            share = max(1, min(left - later, int(left * 0.75 / (1 - 0.25 ** (later + 1)))))
            height = max(side for side in range(1, math.isqrt(share) + 1) if later or share % side == 0)
            found.append((height, share // height))
            left -= math.prod(found[-1])
        return tuple(found)

    def sample_inputs(self, rng: np.random.Generator) -> list[np.ndarray]:
        """With a query for each pixel, each looks round its own, as in an encoder. Other queries lie anywhere."""
        *dense, _, locations, weights = self.inputs
        levels, shape = self.usual_levels, (self.batch, self.queries, self.heads, self.all_points, 2)
        if self.queries == self.pixels:
            origins = np.concatenate([pixel_centres(size).reshape(-1, 2) for size in levels])[:, None, None]
        else:
            origins = rng.random((*shape[:2], 1, 1, 2), np.float32)
        sides = np.repeat(np.array(levels, np.float32)[:, ::-1], self.points, 0)
        noise = TensorSpec("", shape, "float32").random(rng, _USUAL_SPREAD if self.spread is None else self.spread)
        pixels = off_whole_pixels(origins * sides - 0.5 + noise)
        found = (pixels if self.in_pixels else (pixels + 0.5) / sides).astype(locations.dtype).reshape(locations.shape)
        sizes, scale = np.array(levels, np.int64), max(self.all_points, 1) ** -0.5
        return [*(spec.random(rng) for spec in dense), sizes, found, weights.random(rng, scale)]
