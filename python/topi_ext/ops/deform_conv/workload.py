"""One pass of one deformable convolution: its checks, shapes and cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tvm import te

from ...kernels.builder import round_up
from ...runtime.workload import INT32_ELEMENTS, TensorSpec
from .. import arguments
from ..arrays import from_channels_first, to_channels_first
from ..conv.workload import ConvWorkload
from ..epilogue import operand_specs
from ..epilogue import reference as epilogue_reference
from ..operator import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD
from . import compute, reference


@dataclasses.dataclass(frozen=True)
class DeformWorkload(ConvWorkload):
    """A convolution whose taps move. Build one with `create`, then `deformed`. Only forward fuses anything."""

    NEARNESS: ClassVar = {
        **ConvWorkload.NEARNESS,
        "stride": 3.0,
        "dilation": 1.0,
        "offset_groups": 4.0,
        "masked": 0.1,
        "offset_dtype": 0.1,
        "only": 0.1,
    }
    NONDETERMINISTIC: ClassVar = ("deform_atomic.cuda",)
    offset_groups: int = 1
    masked: bool = False
    offset_dtype: str | None = None  # Of the offsets, the mask and their gradients. None unless it differs.
    only: str | None = None  # Backward-data may give just the gradient of "data", or of "offset" and any mask.

    def deformed(self, offset_groups: Any, masked: Any, offset_dtype: str | None = None) -> Self:
        if len(self.size) not in (2, 3):
            raise ValueError(f"input must have 2 or 3 spatial axes, got {len(self.size)}")
        arguments.float_dtype("dtype", self.dtype)
        offset_groups = arguments.integer("offset_groups", offset_groups, 1)
        if self.channels % offset_groups:
            raise ValueError(f"offset_groups must divide the {self.channels} input channels, got {offset_groups}")
        if offset_dtype not in (None, self.dtype) and (offset_dtype != "float32" or self.dtype == "float64"):
            wider = " or float32" * (self.dtype not in ("float32", "float64"))
            raise TypeError(f"offset must be {self.dtype}{wider}, to go with the input, got {offset_dtype}")
        return dataclasses.replace(
            self,
            offset_groups=offset_groups,
            masked=arguments.flag("mask", masked),
            offset_dtype=None if offset_dtype == self.dtype else offset_dtype,
        )

    def fitted(self, offset_shape: Sequence[int], mask_shape: Sequence[int] | None, offset_dtype: str) -> Self:
        """`deformed`, with the offset groups that these shapes imply. They are in PyTorch's order."""
        per_group = len(self.size) * self.taps
        groups, rest = divmod(offset_shape[1] if len(offset_shape) > 1 else 0, per_group)
        if rest or not groups or self.channels % groups:
            expected = ", ".join(map(str, (self.batch, f"{per_group} x offset_groups", *self.out_size)))
            raise ValueError(
                f"offset must have shape ({expected}), where offset_groups divides the {self.channels} input "
                f"channels, got {tuple(offset_shape)}"
            )
        for name, shape, channels in (("offset", offset_shape, per_group), ("mask", mask_shape, self.taps)):
            wanted = (self.batch, groups * channels, *self.out_size)
            if shape is not None and tuple(shape) != wanted:
                raise ValueError(f"{name} must have shape {wanted}, got {tuple(shape)}")
        return self.deformed(groups, mask_shape is not None, offset_dtype)

    def for_pass(self, direction: str, deterministic: bool = False, only: str | None = None) -> Self:
        """Only backward-data has an algorithm that is not deterministic."""
        deterministic = arguments.flag("deterministic", deterministic) and direction == BACKWARD_DATA
        only = (
            arguments.one_of("only", only, ("data", "offset"))
            if only is not None and direction == BACKWARD_DATA
            else None
        )
        return dataclasses.replace(self, direction=direction, deterministic=deterministic, only=only)

    @property
    def gives_data(self) -> bool:
        return self.only != "offset"

    @property
    def gives_offsets(self) -> bool:
        return self.direction == BACKWARD_DATA and self.only != "data"

    @property
    def op(self) -> str:
        return f"deformable_{super().op}"

    @property
    def channels(self) -> int:
        return self.groups * self.in_channels

    @property
    def filters(self) -> int:
        return self.groups * self.out_channels

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def offset_and_mask(self) -> tuple[TensorSpec, ...]:
        """The offsets, and the mask if there is one."""
        samples, dtype = self.offset_groups * self.taps, self.offset_dtype or self.dtype
        channels = {"offset": len(self.size) * samples} | ({"mask": samples} if self.masked else {})
        return tuple(
            TensorSpec(name, arguments.lay_out(self.layout, self.batch, count, self.out_size), dtype)
            for name, count in channels.items()
        )

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        data, kernel, grad = self._specs()
        dense = {FORWARD: (data, kernel), BACKWARD_DATA: (grad, data, kernel), BACKWARD_WEIGHT: (grad, data)}
        operands = operand_specs(self.epilogue, grad._replace(dtype=self.out_dtype or self.dtype), self.result_layout)
        return (*dense[self.direction], *self.offset_and_mask, *operands)

    @property
    def takes_epilogue(self) -> bool:
        return self.direction == FORWARD and self.batch != 0

    @property
    def takes_bias_gradient(self) -> bool:
        return False

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Backward-data gives the gradients of the input, the offsets and the mask."""
        moved = self.offset_and_mask * self.gives_offsets
        return (*super().outputs * self.gives_data, *(spec._replace(name=f"{spec.name}_grad") for spec in moved))

    def bucketed(self) -> Self:
        """Shared kernels read two pixels an axis, at float32 positions, and index their scratch in 32 bits."""
        run = math.gcd(self.in_channels, self.channels // self.offset_groups)
        # Scratch pads each run of channels to a vector.
        channels, filters = self.channels // run * round_up(run, 8), self.groups * round_up(self.out_channels, 8)
        volume, pixels = math.prod(self.size), math.prod(self.out_size)
        longest = max(self.batch * volume * channels, self.batch * pixels * filters, pixels * self.taps * channels)
        fits = longest <= INT32_ELEMENTS and all(2 <= side <= 1 << 24 for side in self.size)
        if not fits:
            return self
        # One image has kernels of its own, which take the taps in parts.
        is_alone = self.batch == 1 and self.direction == BACKWARD_DATA
        return dataclasses.replace(super().bucketed(), batch=1) if is_alone else super().bucketed()

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        if self.batch == 0:
            return [spec.zeros() for spec in self.outputs]
        return getattr(compute, self.direction)(self, *inputs)

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        own = len(self.plain.inputs)
        outs = getattr(reference, self.direction)(self, *inputs[:own])
        if self.direction != FORWARD:
            return outs[:1] * self.gives_data + outs[1:] * self.gives_offsets
        out = from_channels_first(self.result_layout, to_channels_first(self.layout, outs[0]))
        return [epilogue_reference(self.epilogue, out, inputs[own:], self.result_layout)]

    def sample_inputs(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Offsets of a few pixels that keep off whole numbers, where their gradient jumps."""

        def sample(spec: TensorSpec) -> np.ndarray:
            if spec.name == "kernel":
                return spec.random(rng, (self.in_channels * self.taps) ** -0.5)
            if spec not in self.offset_and_mask:
                return spec.random(rng)
            normal = spec._replace(dtype="float32").random(rng)
            values = np.floor(normal * 128) / 64 + 1 / 128 if spec.name == "offset" else 1 / (1 + np.exp(-normal))
            return values.astype(spec.dtype)

        return [sample(spec) for spec in self.inputs]
