"""A workload: everything about one operator call except the tensors' contents."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from tvm import te, tirx

from .lengths import Length, evaluate, with_lengths

FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")
NARROW_DTYPES = ("float16", "bfloat16")
CHANNELS_FIRST, CHANNELS_LAST = LAYOUTS = ("channels_first", "channels_last")
INT32_LIMIT = 2**31 - 1
# The most elements that 32-bit indices serve. Halo coordinates lie outside an array, so their indices need headroom.
INT32_ELEMENTS = INT32_LIMIT // 2

_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 4e-3, "bfloat16": 2e-2}
TF32_TOLERANCE = 2e-3
# A prime, so that the repeats of a random block line up with no axis.
_RANDOM_BLOCK = 1_000_003


def itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def accumulator(dtype: str) -> str:
    """The dtype in which sums of `dtype` values are kept."""
    return {"float64": "float64", "int8": "int32"}.get(dtype, "float32")


class TensorSpec(NamedTuple):
    """A dense row-major tensor, as it lies in memory. Run-time lengths stay formulas or `Length`s until `sized`."""

    name: str
    shape: tuple[Any, ...]
    dtype: str

    @classmethod
    def of(cls, tensor: Any) -> Self:
        """Describes a `te.Tensor` or a buffer."""
        if not all(isinstance(length, tirx.IntImm) for length in tensor.shape):
            raise ValueError(f"{tensor.name} must have a static shape, got {list(tensor.shape)}")
        return cls(tensor.name, tuple(int(length) for length in tensor.shape), str(tensor.dtype))

    def sized(self, sizes: Mapping[str, int]) -> Self:
        return self._replace(shape=tuple(evaluate(length, sizes) for length in self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * itemsize(self.dtype)

    def placeholder(self) -> te.Tensor:
        return te.placeholder(self.shape, self.dtype, self.name)

    def zeros(self) -> te.Tensor:
        """An empty one has no loop, since TVM would launch a block for it."""
        if self.size == 0:
            return te.extern(self.shape, [], lambda *_: tirx.Evaluate(0), self.name, self.dtype)
        return te.compute(self.shape, lambda *_: tirx.const(0, self.dtype), self.name)

    def random(self, rng: np.random.Generator, scale: float = 1.0) -> np.ndarray:
        length = min(self.size, _RANDOM_BLOCK)
        if np.dtype(self.dtype).kind in "iub":
            return np.resize(rng.integers(2, size=length).astype(self.dtype), self.shape)
        return np.resize((rng.standard_normal(length) * scale).astype(self.dtype), self.shape)

    def poison(self) -> np.ndarray:
        """Contents that no right result has, to show what a kernel leaves unwritten."""
        kind = np.dtype(self.dtype).kind
        value = np.iinfo(self.dtype).max if kind in "iu" else np.nan
        return np.full(self.shape, np.array(value).astype(self.dtype))


@dataclasses.dataclass(frozen=True)
class Workload:
    """Subclasses add fields of plain data, which logs store. A new field needs a default."""

    # What a field adds to `distance`: per doubling of a number, or for a different name.
    # A field that is left out must match.
    NEARNESS: ClassVar[Mapping[str, float]] = {}
    # Past this distance, the default suits a layer better than a record does.
    FARTHEST_RECORD: ClassVar[float] = 12.0
    # Fields that only describe what to time on. Built code must not depend on them.
    RUNTIME_FIELDS: ClassVar[tuple[str, ...]] = ()
    # Fields for neighbouring work that a kernel may take on, such as a bias. Logs know only `plain` workloads.
    FUSED_FIELDS: ClassVar[tuple[str, ...]] = ()
    # The longest axis, the batch aside, that a workload file may ask for.
    LONGEST_AXIS: ClassVar[int] = 2**28
    # The implementations that decline a workload whose `deterministic` field is true.
    NONDETERMINISTIC: ClassVar[tuple[str, ...]] = ()

    @property
    def op(self) -> str:
        """The operator's name, such as "conv2d_backward_data"."""
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        raise NotImplementedError

    @property
    def flops(self) -> int:
        raise NotImplementedError

    def placeholders(self) -> list[te.Tensor]:
        """The built function's inputs. A length that is a run-time value is a variable named in `runtime_sizes`."""
        return [spec.placeholder() for spec in self.inputs]

    @property
    def runtime_sizes(self) -> dict[str, int]:
        """The values that `inputs` and `outputs` give to those variables, and to the sizes in `bucketed`."""
        return {}

    def bucketed(self) -> Self:
        """This workload with a `Length` for each size that may change between calls."""
        return self

    def stand_in(self) -> Self:
        """What all workloads of this one's bucket share, or itself if it is empty or too large for 32-bit indices."""
        fits = all(0 < spec.size <= INT32_ELEMENTS for spec in (*self.inputs, *self.outputs))
        return self.bucketed() if fits else self

    def unaligned(self) -> Self:
        """A workload of this one's layer, whose stand-in assumes no alignment and so serves every size."""
        stand_in = self.stand_in()
        return stand_in._with_lengths(lambda one: one.typical | (one.modulus > 1)) if stand_in is not self else self

    def serves(self, workload: Self) -> bool:
        """Whether a kernel built for this one, a stand-in or not, is right for an exact workload of any bucket."""
        if not self._lengths:
            return self.code_key == workload.code_key
        sizes = workload.runtime_sizes
        return (
            self.op == workload.op
            and workload.stand_in() is not workload
            and all(evaluate(length, sizes) % length.modulus == length.remainder for length in self._lengths)
            and self._with_lengths(lambda length: evaluate(length, sizes)).code_key == workload.code_key
        )

    @cached_property
    def typical(self) -> Self:
        """The exact workload for which a stand-in's config is chosen."""
        return self._with_lengths(lambda length: length.typical) if self._lengths else self

    @cached_property
    def plain(self) -> Self:
        """This workload with nothing fused into it."""
        fused = (field for field in dataclasses.fields(self) if field.name in self.FUSED_FIELDS)
        defaults = {field.name: field.default for field in fused if getattr(self, field.name) != field.default}
        return dataclasses.replace(self, **defaults) if defaults else self

    @property
    def _lengths(self) -> list[Length]:
        return [leaf for leaf in leaves(tuple(self._values().values())) if isinstance(leaf, Length)]

    def _values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _with_lengths(self, change: Callable[[Length], int]) -> Self:
        return type(self)(**{name: with_lengths(value, change) for name, value in self._values().items()})

    def define(self, *inputs: te.Tensor) -> list[te.Tensor]:
        """The operator as tensor expressions."""
        raise NotImplementedError

    def reference(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """The outputs in float64, by NumPy code that shares nothing with `define`."""
        raise NotImplementedError

    def sample_inputs(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [spec.random(rng) for spec in self.inputs]

    @property
    def nbytes(self) -> int:
        """The least memory traffic: each tensor once."""
        return sum(spec.nbytes for spec in (*self.inputs, *self.outputs))

    @property
    def tolerance(self) -> float:
        """The largest error of a right result, relative to the largest value of that output."""
        return max(_TOLERANCES.get(spec.dtype, 0.0) for spec in (*self.inputs, *self.outputs))

    def to_json(self) -> dict[str, Any]:
        return json.loads(self.key)

    @cached_property
    def key(self) -> str:
        # Defaults are left out, so that a field added later changes no logged key.
        changed = {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }
        return workload_key({"op": self.op, **changed})

    @property
    def code_key(self) -> str:
        """Workloads with the same one can share a built kernel."""
        return workload_key({name: value for name, value in self.to_json().items() if name not in self.RUNTIME_FIELDS})

    @property
    def layer_key(self) -> str:
        """What one layer's workloads share, at any batch and image size."""
        sizes = ("batch", "size", "sizes", "out_size", "steps", *self.RUNTIME_FIELDS)
        return workload_key({name: value for name, value in self.to_json().items() if name not in sizes})

    def like(self, logged: Mapping[str, Any]) -> Self:
        """The workload of this class that a log describes. Raises TypeError or ValueError if there is none."""
        return type(self)(**{name: freeze(value) for name, value in logged.items() if name != "op"})

    def twin(self) -> Self | None:
        """The same workload in the other mode, deterministic or not. None if the operator has only one."""
        values = self._values()
        if "deterministic" not in values:
            return None
        return type(self)(**values | {"deterministic": not values["deterministic"]})

    def distance(self, logged: Mapping[str, Any]) -> float:
        """How unlike this workload a logged one is. Infinite if its config says nothing about ours."""
        if logged["op"] != self.op:
            return math.inf
        total = 0.0
        for field in dataclasses.fields(self):
            ours, theirs = getattr(self.plain, field.name), freeze(logged.get(field.name, field.default))
            if ours != theirs:
                total += self.NEARNESS.get(field.name, math.inf) * _difference(ours, theirs)
        return total

    def features(self) -> dict[str, float]:
        """The fields as numbers, for the cost model."""
        found = {}
        for field in (field for field in dataclasses.fields(self) if field.name not in self.FUSED_FIELDS):
            for position, leaf in enumerate(leaves(getattr(self, field.name))):
                if isinstance(leaf, int | float):
                    found[f"{field.name}.{position}"] = float(leaf)
                else:
                    found[f"{field.name}={leaf}"] = 1.0
        return found


def workload_key(described: Mapping[str, Any]) -> str:
    return json.dumps(described, sort_keys=True, default=Length.__str__)


def freeze(value: Any) -> Any:
    """JSON's lists and objects as tuples."""
    if isinstance(value, dict):
        return freeze(list(value.items()))
    return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def _difference(ours: Any, theirs: Any) -> float:
    left, right = list(leaves(ours)), list(leaves(theirs))
    if len(left) != len(right):
        return 1.0
    total = 0.0
    for a, b in zip(left, right):
        if isinstance(a, int | float) and isinstance(b, int | float):
            total += abs(math.log2((abs(a) + 1) / (abs(b) + 1))) or float(a != b)
        elif a != b:
            # The two 16-bit formats run the same code; other dtypes need other vector widths.
            dtypes = a in FLOAT_DTYPES and b in FLOAT_DTYPES
            total += math.inf if dtypes and itemsize(a) != itemsize(b) else 1.0
    return total


def relative_error(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> float:
    """The measure that `Workload.tolerance` bounds. Infinite if a result holds a NaN."""
    errors = [
        np.abs(a.astype(np.float64) - b).max(initial=0) / (np.abs(b).max(initial=0) or 1.0)
        for a, b in zip(got, want, strict=True)
    ]
    return float(np.nan_to_num(np.max(errors), nan=math.inf, posinf=math.inf))
