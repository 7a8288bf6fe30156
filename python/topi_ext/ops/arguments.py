"""Checks of user-supplied arguments. Every message starts with the argument's name."""

import contextlib
import numbers
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tvm import ir, te, tirx

from ..runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, FLOAT_DTYPES, INT32_LIMIT, TensorSpec, Workload

Item = TypeVar("Item")
SPATIAL_LETTERS = {1: "W", 2: "HW", 3: "DHW"}
# The order in memory of a kernel's output channels, input channels and taps.
KERNEL_LAYOUTS = ("OIK", "OKI", "KIO")
_LARGEST_REAL = 1e290  # Its product with any length is still finite.
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


@contextlib.contextmanager
def renamed(**names: str) -> Iterator[None]:
    """Workloads use PyTorch's names for arguments. This gives errors the caller's."""
    try:
        yield
    except (TypeError, ValueError) as error:
        name, _, rest = str(error).partition(" ")
        if name not in names:
            raise
        raise type(error)(f"{names[name]} {rest}") from None


def shown(value: Any) -> str:
    """A value for a message: quoted, on one line, and cut short if it is long."""
    text = _SHORT.repr(value)
    return text if len(text) <= _SHORT.maxstring else text[: _SHORT.maxstring] + "..."


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence | ir.Array) and not isinstance(value, str)


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, tirx.IntImm):
        value = value.value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {shown(value)}")
    if not least <= int(value) <= INT32_LIMIT:
        raise ValueError(
            f"{name} must be {f'at least {least}' if value < least else 'under 2^31'}, got {shown(int(value))}"
        )
    return int(value)


def integers(name: str, values: Any, least: int) -> tuple[int, ...]:
    if not is_sequence(values):
        raise TypeError(f"{name} must be a list of integers, got {shown(values)}")
    return tuple(integer(name, value, least) for value in values)


def repeated(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """One value for each spatial axis, from one for all or one each."""
    values = tuple(value) if is_sequence(value) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must have one value, or one for each of {rank} spatial axes, got {shown(value)}")
    return values * (rank // len(values))


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    return integers(name, repeated(name, value, rank), least)


def padding_pairs(padding: Any, reach: Sequence[int], odd_pixel_first: bool = False) -> tuple[tuple[int, int], ...]:
    """From a name, a number for all axes or each, a pair for each, or TOPI's all starts then all ends."""
    rank = len(reach)
    if isinstance(padding, str):
        same = one_of("padding", padding, ("valid", "same")) == "same"
        halves = [((span - 1) // 2 * same, span // 2 * same) for span in reach]
        return tuple((more, less) if odd_pixel_first else (less, more) for less, more in halves)
    if is_sequence(padding) and len(padding) == 2 * rank:
        padding = [(padding[axis], padding[rank + axis]) for axis in range(rank)]
    sides = [per_axis("padding", item, 2, 0) for item in repeated("padding", padding, rank)]
    return tuple((before, after) for before, after in sides)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {shown(value)}")
    if not -_LARGEST_REAL <= (value if isinstance(value, int) else float(value)) <= _LARGEST_REAL:
        raise ValueError(f"{name} must be finite, and within {_LARGEST_REAL:g} of 0, got {shown(value)}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be true or false, got {shown(value)}")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """The choice that `value` spells, in any letter case."""
    for choice in choices:
        if isinstance(value, str) and choice.lower() == value.strip().lower():
            return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}; got {shown(value)}")


def float_dtype(name: str, dtype: Any) -> str:
    if str(dtype) not in FLOAT_DTYPES:
        got = shown(str(dtype))[1:].removesuffix("'")
        raise TypeError(f"{name} must be {', '.join(FLOAT_DTYPES[:-1])} or {FLOAT_DTYPES[-1]}, got {got}")
    return str(dtype)


def other_dtype(out_dtype: Any, dtype: str) -> str | None:
    """`out_dtype`, or None if it says nothing new."""
    return None if out_dtype is None or str(out_dtype) in ("", dtype) else float_dtype("out_dtype", out_dtype)


def image_shape(name: str, shape: Any) -> tuple[int, ...]:
    """A batch, which may be empty, channels and one to three spatial axes."""
    lengths = integers(name, shape, 0)
    if not 3 <= len(lengths) <= 5:
        raise ValueError(f"{name} must have a batch, channels and 1 to 3 spatial axes, got shape {lengths}")
    if 0 in lengths[1:]:
        raise ValueError(f"{name} may be empty only in its batch, got shape {lengths}")
    return lengths


def layer_input(layer: Mapping[str, Any], rank: int) -> tuple[int, ...]:
    """The `input` of a workload file's layer."""
    shape = integers("input", layer["input"], 1)
    if len(shape) != rank + 2:
        raise ValueError(f"input must have {rank + 2} axes for {layer['op']}, got {layer['input']}")
    return shape


def float_tensor(name: str, tensor: Any, dimensions: Collection[int], also: str = "") -> TensorSpec:
    """`also` is a dtype that is allowed beside the float ones."""
    if not isinstance(tensor, te.Tensor):
        raise TypeError(f"{name} must be a te.Tensor, got {type(tensor).__name__}")
    if tensor.ndim not in dimensions:
        raise ValueError(f"{name} must have {' or '.join(map(str, dimensions))} axes, got shape {tensor.shape}")
    if not all(isinstance(length, tirx.IntImm) for length in tensor.shape):
        raise ValueError(f"{name} must have a static shape, got {tensor.shape}")
    dtype = also if str(tensor.dtype) == also else float_dtype(name, tensor.dtype)
    return TensorSpec(name, TensorSpec.of(tensor).shape, dtype)


def match_inputs(workload: Workload, tensors: Sequence[te.Tensor]) -> None:
    for want, got in zip(workload.inputs, map(TensorSpec.of, tensors), strict=True):
        if got.dtype != want.dtype:
            raise TypeError(f"{want.name} must be {want.dtype} to go with the other arguments, got {got.dtype}")
        if got.shape != want.shape:
            raise ValueError(
                f"{want.name} must have shape {want.shape} to go with the other arguments, got {got.shape}"
            )


def data_layout(value: Any, rank: int) -> str:
    """From TOPI's letters, or our own two names. None means channels first."""
    letters = SPATIAL_LETTERS[rank]
    names = {f"NC{letters}": CHANNELS_FIRST, f"N{letters}C": CHANNELS_LAST}
    names |= {CHANNELS_FIRST: CHANNELS_FIRST, CHANNELS_LAST: CHANNELS_LAST}
    return CHANNELS_FIRST if value is None else names[one_of("layout", value, names)]


def lay_out(layout: str, batch: Item, channels: Item, spatial: Sequence[Item]) -> tuple[Item, ...]:
    """Lengths or indices in the order of memory."""
    return (batch, channels, *spatial) if layout == CHANNELS_FIRST else (batch, *spatial, channels)


def take_apart(layout: str, axes: Sequence[Item]) -> tuple[Item, Item, tuple[Item, ...]]:
    """The inverse of `lay_out`."""
    if layout == CHANNELS_FIRST:
        return axes[0], axes[1], tuple(axes[2:])
    return axes[0], axes[-1], tuple(axes[1:-1])


def channels_first(layout: str, axes: Sequence[Item]) -> tuple[Item, ...]:
    """From the order of memory to PyTorch's."""
    return lay_out(CHANNELS_FIRST, *take_apart(layout, axes))
