"""One pass of one normalisation: its checks, shapes and cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...runtime.lengths import BATCH_BUCKETS, SIDE_BUCKETS, SIDES, Length
from ...runtime.workload import CHANNELS_FIRST, TensorSpec, accumulator, itemsize
from .. import arguments
from ..activations import ACTIVATIONS
from ..operator import BACKWARD, FORWARD, RESULT, PassWorkload
from . import compute, reference

BATCH, INSTANCE, GROUP, LAYER = KINDS = "batch", "instance", "group", "layer"


@dataclasses.dataclass(frozen=True)
class NormWorkload(PassWorkload):
    """The values that share a mean and a variance are a slice. By `kind`, that is a channel of the whole batch, a
    channel of one image, a group of channels of one image, or all channels of one pixel.
    """

    NEARNESS: ClassVar = {
        **{"batch": 1.0, "channels": 1.5, "size": 1.0, "groups": 1.5, "dtype": 0.1, "activation": 1.0, "residual": 2.0},
        **dict.fromkeys(("weight", "bias", "parameter_dtype", "running_dtype", "momentum", "eps"), 0.1),
    }
    FARTHEST_RECORD: ClassVar = 1.0  # The defaults follow the shape closely.
    kind: str
    channels: int
    size: tuple[int, ...]  # Any number of axes, or none.
    layout: str
    dtype: str
    groups: int = 0  # Of group norm alone.
    training: bool = True  # Else the running statistics take the place of the slices' own.
    weight: bool = True
    bias: bool = True
    parameter_dtype: str | None = None  # Of those two. Like the dtypes and the layout below, None unless it differs.
    momentum: float | None = None  # None unless the pass updates running statistics.
    running_dtype: str | None = None
    eps: float = 1e-5
    residual: bool = False  # A tensor that is added before the activation.
    activation: str | None = None
    out_dtype: str | None = None
    out_layout: str | None = None

    @classmethod
    def create(
        cls,
        kind: str,
        input_shape: Any,
        dtype: str,
        layout: str,
        *,
        groups: Any = None,
        weight_dtype: str | None = None,
        bias_dtype: str | None = None,
        running_dtype: str | None = None,
        training: Any = True,
        momentum: Any = 0.1,
        eps: Any = 1e-5,
        residual: Any = False,
        activation: Any = None,
        out_dtype: str | None = None,
        out_layout: str | None = None,
    ) -> Self:
        """The forward pass. The shape is in PyTorch's order, and a tensor whose dtype is None is left out."""
        shape, dtype = arguments.integers("input", input_shape, 0), arguments.float_dtype("input", dtype)
        if len(shape) < (least := 3 if kind == INSTANCE else 2):
            raise ValueError(f"input must have at least {least} axes, got shape {shape}")
        if 0 in shape[1:]:
            raise ValueError(f"input may be empty only in its batch, got shape {shape}")
        batch, channels, *size = shape
        if kind == GROUP and channels % arguments.integer("num_groups", groups, 1):
            raise ValueError(f"num_groups must divide the {channels} channels, got {groups}")
        if not (training := arguments.flag("training", training)) and running_dtype is None:
            raise ValueError("running_mean and running_var must be given in evaluation")
        if training and kind in (BATCH, INSTANCE) and math.prod(size) * (batch if kind == BATCH else 1) == 1:
            raise ValueError(f"input must have more than 1 value per channel in training, got shape {shape}")
        if weight_dtype and bias_dtype not in (None, weight_dtype):
            raise TypeError(f"bias must be {weight_dtype}, as weight is, got {bias_dtype}")
        return cls(
            *(FORWARD, batch, kind, channels, tuple(size), layout if size else CHANNELS_FIRST, dtype),
            groups=int(groups) if kind == GROUP else 0,
            training=training,
            weight=weight_dtype is not None,
            bias=bias_dtype is not None,
            parameter_dtype=_wider("weight" if weight_dtype else "bias", weight_dtype or bias_dtype, dtype),
            momentum=arguments.real("momentum", momentum) if training and running_dtype else None,
            running_dtype=_wider("running_mean", running_dtype, dtype),
            eps=arguments.real("eps", eps),
            residual=arguments.flag("residual", residual),
            activation=None if activation is None else arguments.one_of("activation", activation, ACTIVATIONS),
            out_dtype=arguments.other_dtype(out_dtype, dtype),
            out_layout=out_layout if size and out_layout != layout else None,
        )

    def for_pass(self, direction: str) -> Self:
        """The gradient knows only the mean and the reciprocal deviation that the forward pass gave."""
        if direction == BACKWARD:
            return dataclasses.replace(self, direction=direction, momentum=None, running_dtype=None, eps=type(self).eps)
        return dataclasses.replace(self, direction=direction)

    @property
    def op(self) -> str:
        return f"{self.kind}_norm" + "_backward" * (self.direction == BACKWARD)

    @property
    def result_layout(self) -> str:
        return self.out_layout or self.layout

    @property
    def wide(self) -> str:
        """The dtype of all arithmetic."""
        return accumulator(self.dtype)

    @property
    def pixels(self) -> int:
        return math.prod(self.size)

    @property
    def spans_batch(self) -> bool:
        """Whether all images share their statistics."""
        return self.kind == BATCH or not self.training

    @property
    def slice_channels(self) -> int:
        return self.channels // self.groups if self.kind == GROUP else self.channels if self.kind == LAYER else 1

    @property
    def slice_length(self) -> int:
        pixels = 1 if self.kind == LAYER else self.pixels
        return self.slice_channels * pixels * (self.batch if self.spans_batch else 1)

    @property
    def statistics_shape(self) -> tuple[int, ...]:
        if self.kind == LAYER:
            return self.batch, *self.size
        return (self.channels,) if self.spans_batch else (self.batch, self.channels // self.slice_channels)

    def spec(self, name: str) -> TensorSpec:
        """Of any operand."""
        if name in ("data", RESULT, "residual"):
            layout, dtype = (self.layout, None) if name == "data" else (self.result_layout, self.out_dtype)
            shape = arguments.lay_out(layout, self.batch, self.channels, self.size)
            return TensorSpec(name, shape, dtype or self.dtype)
        if name in ("mean", "rstd"):
            return TensorSpec(name, self.statistics_shape, self.wide)
        dtype = self.parameter_dtype if name in ("weight", "bias") else self.running_dtype
        return TensorSpec(name, (self.channels,), dtype or self.dtype)

    def _specs(self, *choices: tuple[Sequence[str], Any]) -> tuple[TensorSpec, ...]:
        return tuple(self.spec(name) for names, is_there in choices if is_there for name in names)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Backward reads the bias and the residual only to find the activation's slope."""
        is_backward = self.direction == BACKWARD
        finds_sum = not is_backward or self.activation
        return self._specs(
            ([RESULT], is_backward),
            (["data"], True),
            (["mean", "rstd"], is_backward),
            (["weight"], self.weight),
            (["bias"], self.bias and finds_sum),
            (["running_mean", "running_var"], self.momentum is not None or not (self.training or is_backward)),
            (["residual"], self.residual and finds_sum),
        )

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        if self.direction == FORWARD:
            return self._specs(([RESULT, "mean", "rstd"], True), (["new_mean", "new_var"], self.momentum is not None))
        names = ["data", *(name for name in ("weight", "bias", "residual") if getattr(self, name))]
        return tuple(self.spec(name)._replace(name=f"{name}_grad") for name in names)

    @property
    def flops(self) -> int:
        return self.spec("data").size * (7 if self.direction == FORWARD else 11)

    @property
    def runtime_sizes(self) -> dict[str, int]:
        return {"batch": self.batch, **dict(zip(reversed(SIDES), reversed(self.size)))}

    def bucketed(self) -> Self:
        """A side of 1 stays as it is, since it may make the two layouts one."""
        if len(self.size) > len(SIDES):
            return self
        # Where pixels are contiguous, kernels rely on the alignment of their number.
        alignment = 16 // itemsize(self.dtype) if CHANNELS_FIRST in (self.layout, self.out_layout) else 1
        size: list[Any] = []
        for name, side in zip(reversed(SIDES), reversed(self.size)):
            size.insert(0, 1 if side == 1 else Length.bucketed(name, side, SIDE_BUCKETS, alignment))
            alignment //= math.gcd(side, alignment)
        buckets = BATCH_BUCKETS if self.pixels > 1 else _ROW_BUCKETS
        batch: Any = Length.bucketed("batch", self.batch, buckets)
        return dataclasses.replace(self, batch=batch, size=tuple(size))

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        tensors = {spec.name: tensor for spec, tensor in zip(self.inputs, inputs, strict=True)}
        return (
            compute.without_images(self, tensors)
            if self.batch == 0
            else getattr(compute, self.direction)(self, tensors)
        )

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return getattr(reference, self.direction)(self, dict(zip((spec.name for spec in self.inputs), inputs)))

    def sample_inputs(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Spreads are positive, and nothing lies where the activation's slope jumps."""
        arrays = {spec.name: spec.random(rng) for spec in self.inputs}
        for name in {"running_var", "rstd"} & arrays.keys():
            arrays[name] = (np.abs(arrays[name]) + 0.5).astype(arrays[name].dtype)
        if self.direction == BACKWARD and self.activation:
            arrays[RESULT][reference.is_near_corner(self, arrays)] = 0
        return list(arrays.values())


# With no pixels, the batch counts rows, such as a transformer's tokens.
_ROW_BUCKETS = ((1, 32), (256, 1000), (4096, 20_000))


def _wider(name: str, given: str | None, dtype: str) -> str | None:
    """None if it is the input's dtype, or missing."""
    if given not in (None, dtype, accumulator(dtype)):
        allowed = " or ".join(dict.fromkeys((dtype, accumulator(dtype))))
        raise TypeError(f"{name} must be {allowed}, to go with the input, got {given}")
    return None if given == dtype else given
