"""One ROIAlign or its gradient, over one map or a pyramid: its checks, shapes and cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...runtime.lengths import BATCH_BUCKETS, SIDE_BUCKETS, Length, typical_in
from ...runtime.workload import CHANNELS_FIRST, INT32_LIMIT, TensorSpec, accumulator, itemsize
from .. import arguments
from ..operator import BACKWARD, FORWARD, PassWorkload
from . import compute, reference

DIRECTIONS = (FORWARD, BACKWARD)
MODES = ("avg", "max")
BORDERS = ("clamp", "zero")
_MOST_SAMPLES = 1024  # Along an axis of a bin, where the number is fixed: every one is visited.
_LONGEST_SIDE = 1 << 16  # With run-time sizes, where the lengths of a box's tables have 32 bits.


@dataclasses.dataclass(frozen=True)
class RoiAlignWorkload(PassWorkload):
    """Sizes are those of the forward pass, whatever the direction. Build one with `create`."""

    RUNTIME_FIELDS: ClassVar = ("rois", "box_pixels", "objects")
    NEARNESS: ClassVar = {
        "batch": 0.2,
        "channels": 1.0,
        "sizes": 0.5,
        "out_size": 1.5,
        "samples": 0.3,
        **dict.fromkeys(("dtype", "scales", "offset", "least_extent", "border", "level_areas"), 0.1),
        **dict.fromkeys(("narrow_boxes", *RUNTIME_FIELDS), 0.001),
    }
    channels: int
    sizes: tuple[tuple[int, ...], ...]  # Of each level.
    scales: tuple[float, ...]
    out_size: tuple[int, ...]
    samples: tuple[int, ...]  # Along each axis of a bin. Zeros mean as many as the bin has pixels.
    layout: str
    dtype: str
    mode: str = "avg"
    offset: float = 0.0
    least_extent: float | None = None
    border: str = "clamp"
    level_areas: tuple[float, ...] = ()  # A box's level is the number of these that its area reaches.
    narrow_boxes: bool = False  # The boxes have the features' 16-bit dtype.
    # The boxes to time on: how many, the range of their sides, and how many objects an image they crowd around.
    rois: int = 512
    box_pixels: tuple[float, ...] = (16.0, 256.0)
    objects: int = 0
    weighted_corners: bool = False  # ONNX's max mode: a sample's four terms compete, and not their sum.

    @classmethod
    def create(
        cls,
        input_shapes: Sequence[Sequence[int]],
        output_size: Any,
        spatial_scale: Any = 1.0,
        sampling_ratio: Any = -1,
        aligned: bool = False,
        mode: str = "avg",
        *,
        dtype: str,
        boxes_dtype: str | None = None,
        direction: str = FORWARD,
        layout: str = CHANNELS_FIRST,
        offset: float | None = None,
        least_extent: float | None = None,
        border: str = "clamp",
        canonical_scale: float = 224,
        canonical_level: int = 4,
        weighted_corners: bool = False,
    ) -> Self:
        """Checks a call. There is a shape for each level, in PyTorch's order."""
        shapes = map_shapes("input", input_shapes)
        scales = _scales(spatial_scale, len(shapes))
        dtype, aligned = arguments.float_dtype("dtype", dtype), arguments.flag("aligned", aligned)
        if boxes_dtype not in (None, dtype, accumulator(dtype)):
            allowed = " or ".join(sorted({dtype, accumulator(dtype)}))
            raise TypeError(f"rois must be {allowed} beside {dtype} features, got {boxes_dtype}")
        mode = arguments.one_of("mode", mode, MODES)
        if arguments.flag("weighted_corners", weighted_corners) and mode != "max":
            raise ValueError(f"weighted_corners needs mode 'max', got {mode!r}")
        usual_extent = None if aligned else 1.0
        return cls(
            direction,
            shapes[0][0],
            shapes[0][1],
            tuple(shape[2:] for shape in shapes),
            scales,
            arguments.per_axis("output_size", output_size, 2),
            _samples(sampling_ratio),
            layout,
            dtype,
            mode,
            0.5 * aligned if offset is None else arguments.real("offset", offset),
            usual_extent if least_extent is None else arguments.real("least_extent", least_extent),
            arguments.one_of("border", border, BORDERS),
            _level_areas(scales, canonical_scale, canonical_level),
            boxes_dtype == dtype and itemsize(dtype) == 2,
            weighted_corners=bool(weighted_corners),
        )

    def timed_on(self, rois: Any, box_pixels: Any, objects: Any = 0) -> Self:
        """The same code, with other boxes for `sample_inputs` to draw."""
        sides = tuple(arguments.real("box_pixels", side) for side in arguments.repeated("box_pixels", box_pixels, 2))
        if not 0 < sides[0] <= sides[1]:
            raise ValueError(f"box_pixels must be a least and a greatest side, both positive, got {box_pixels}")
        rois, objects = arguments.integer("rois", rois, 1), arguments.integer("objects", objects, 0)
        return dataclasses.replace(self, rois=rois, box_pixels=sides, objects=objects)

    def transposed(self) -> Self:
        return dataclasses.replace(self, direction=BACKWARD if self.direction == FORWARD else FORWARD)

    @property
    def op(self) -> str:
        return "roi_align" if self.direction == FORWARD else "roi_align_backward"

    @property
    def adaptive(self) -> bool:
        return self.samples[0] == 0

    @property
    def terms(self) -> int:
        """How many of max mode's candidates a sample gives along each axis."""
        return 2 if self.weighted_corners else 1

    @property
    def real(self) -> str:
        """The dtype of coordinates and sums."""
        return accumulator(self.dtype)

    def maps(self, name: str) -> tuple[TensorSpec, ...]:
        names = [name] if len(self.sizes) == 1 else [f"{name}{level}" for level in range(len(self.sizes))]
        shapes = (arguments.lay_out(self.layout, self.batch, self.channels, size) for size in self.sizes)
        return tuple(TensorSpec(name, shape, self.dtype) for name, shape in zip(names, shapes))

    def pooled(self, name: str, boxes: Any) -> tuple[TensorSpec, ...]:
        """The values for this many boxes and, in max mode, their index."""
        values = TensorSpec(name, arguments.lay_out(self.layout, boxes, self.channels, self.out_size), self.dtype)
        return (values, TensorSpec("index", values.shape, "int32")) if self.mode == "max" else (values,)

    def _inputs(self, boxes: Any) -> tuple[TensorSpec, ...]:
        rois = TensorSpec("rois", (boxes, 5), self.dtype if self.narrow_boxes else self.real)
        return (*(self.maps("data") if self.direction == FORWARD else self.pooled("grad", boxes)), rois)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._inputs(self.rois)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.pooled(self.op, self.rois) if self.direction == FORWARD else self.maps(self.op)

    def placeholders(self) -> list[te.Tensor]:
        # In 64 bits, since enough boxes take any output past 2^31 elements.
        return [spec.placeholder() for spec in self._inputs(te.var("boxes", "int64"))]

    @property
    def runtime_sizes(self) -> dict[str, int]:
        sizes = {"boxes": self.rois, "batch": self.batch}
        for level, (height, width) in enumerate(self.sizes):
            sizes |= {f"height{level}": height, f"width{level}": width}
        return sizes

    def bucketed(self) -> Self:
        """A pyramid goes by the bucket of its finest map, and all boxes are alike."""
        if max(map(max, self.sizes)) > _LONGEST_SIDE:
            return self
        finest, sizes = [typical_in(SIDE_BUCKETS, side) for side in self.sizes[0]], []
        for level, ((_, width), scale) in enumerate(zip(self.sizes, self.scales)):
            rows, columns = (math.ceil(side * scale / self.scales[0]) for side in finest)
            # The gradient stores runs of a row. Coarser maps have too few of them to deserve more kernels.
            by_rows = self.direction == BACKWARD and self.layout == CHANNELS_FIRST and level < 2
            across = Length.aligned(f"width{level}", width, columns, 4 if by_rows else 1)
            sizes.append((Length(f"height{level}", rows), across))
        changes: dict[str, Any] = {name: getattr(RoiAlignWorkload, name) for name in self.RUNTIME_FIELDS}
        changes |= {"batch": Length.bucketed("batch", self.batch, BATCH_BUCKETS), "sizes": tuple(sizes)}
        return dataclasses.replace(self, **changes)

    @property
    def flops(self) -> int:
        """Four multiply-adds for each pooled value: memory, not arithmetic, sets the floor."""
        return 8 * self.rois * self.channels * math.prod(self.out_size)

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        return (compute.pool if self.direction == FORWARD else compute.scatter)(self, inputs)

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return (reference.pool if self.direction == FORWARD else reference.scatter)(self, inputs)

    def sample_inputs(self, rng: np.random.Generator) -> list[np.ndarray]:
        *specs, rois = self.inputs
        return [*(spec.random(rng) for spec in specs), self.sample_boxes(rng).astype(rois.dtype)]

    def sample_boxes(self, rng: np.random.Generator) -> np.ndarray:
        """Sorted by image, with log-uniform sides."""
        (low, high), number = self.box_pixels, np.arange(self.rois)
        size = low * (high / low) ** rng.random((self.rois, 2))
        corner = rng.random((self.rois, 2)) * (np.array(self.sizes[0][::-1]) / self.scales[0] - size)
        image = number * self.batch // self.rois
        if self.objects:
            own = (image * self.objects + number % self.objects) % self.rois
            corner = corner[own] + size[own] * rng.uniform(-0.1, 0.1, size.shape)
            size = size[own] * rng.uniform(0.9, 1.1, size.shape)
        return np.column_stack([image, corner, corner + size])


def map_shapes(name: str, shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """The checked shapes of a pyramid's levels, in PyTorch's order."""
    if not shapes:
        raise ValueError(f"{name} must hold at least one map")
    for shape in shapes:
        if len(arguments.integers(name, shape, 0)) != 4:
            raise ValueError(f"{name} must have a batch, channels, height and width, got shape {tuple(shape)}")
    checked = [arguments.image_shape(name, shape) for shape in shapes]
    if len({shape[:2] for shape in checked}) > 1:
        raise ValueError(f"{name} must have the same batch and channels at every level, got shapes {checked}")
    if max(max(shape[2:]) for shape in checked) > 1 << 24:
        raise ValueError(f"{name} must have sides of at most 2^24, which float32 coordinates can tell apart")
    return checked


def _scales(spatial_scale: Any, levels: int) -> tuple[float, ...]:
    given = spatial_scale if arguments.is_sequence(spatial_scale) else [spatial_scale]
    scales = tuple(arguments.real("spatial_scale", scale) for scale in given)
    if len(scales) != levels or not all(1e-30 < scale < 1e30 for scale in scales):
        raise ValueError(f"spatial_scale must be one positive number for each of {levels} maps, got {spatial_scale}")
    if list(scales) != sorted(scales, reverse=True):
        raise ValueError(f"spatial_scale must go from the finest map to the coarsest, got {scales}")
    return scales


def _samples(sampling_ratio: Any) -> tuple[int, ...]:
    counts = arguments.per_axis("sampling_ratio", sampling_ratio, 2, -INT32_LIMIT)
    if max(counts) > _MOST_SAMPLES or min(counts) <= 0 < max(counts):
        raise ValueError(
            f"sampling_ratio must be 1 to {_MOST_SAMPLES} on both axes, or 0 or less on both, got {sampling_ratio}"
        )
    return tuple(max(count, 0) for count in counts)


def _level_areas(scales: Sequence[float], canonical_scale: Any, canonical_level: Any) -> tuple[float, ...]:
    """The FPN paper's floor(canonical_level + log2(sqrt(area) / canonical_scale)), with torchvision's 1e-6."""
    side = arguments.real("canonical_scale", canonical_scale)
    level = arguments.integer("canonical_level", canonical_level, -INT32_LIMIT)
    if not 0 < side <= 1e9:
        raise ValueError(f"canonical_scale must be positive and at most 1e9, got {canonical_scale}")
    if abs(level) > 24:
        raise ValueError(f"canonical_level must be between -24 and 24, got {level}")
    finest, coarsest = (int(-math.log2(scale)) for scale in (scales[0], scales[-1]))
    above = range(finest + 1, min(coarsest + 1, finest + len(scales)))
    return tuple(min((side * 2 ** (number - level - 1e-6)) ** 2, 3e38) for number in above)
