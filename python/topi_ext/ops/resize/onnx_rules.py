"""What the attributes and inputs of ONNX's Resize ask of each axis, and the arguments of `resize` that do it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import arguments
from .filters import CROP, WHOLE_AXIS

_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


class Axis(NamedTuple):
    """From `n` pixels to `m`. Either may be symbolic, and `m` is then `n` itself if the length stays."""

    n: Any
    m: Any
    factor: float | None = None  # None if the lengths give it.
    region: tuple[float, float] = WHOLE_AXIS

    @property
    def is_static(self) -> bool:
        return isinstance(self.n, int) and isinstance(self.m, int)

    @property
    def changes(self) -> bool:
        keeps_length = self.m == self.n if self.is_static else self.m is self.n
        return not (keeps_length and self.factor in (None, 1) and self.region == WHOLE_AXIS)


def named_axes(rank: int, attrs: Mapping[str, Any]) -> list[int]:
    """Those that `roi`, `scales` and `sizes` speak of."""
    given = list(attrs.get("axes", range(rank)))
    if not all(-rank <= at < rank for at in given) or len({at % rank for at in given}) < len(given):
        raise ValueError(f"axes must be different axes of a tensor that has {rank}, got {given}")
    return [at % rank for at in given]


def axes_of(
    shape: Sequence[Any], attrs: Mapping[str, Any], roi: Sequence[float], scales: Sequence[float], sizes: Sequence[Any]
) -> list[Axis]:
    """One for each axis of the tensor. An input that the node lacks is empty."""
    named = named_axes(len(shape), attrs)
    if bool(scales) == bool(sizes):
        raise ValueError("scales or sizes must be given, and not both")
    if len(scales or sizes) != len(named):
        raise ValueError(f"{'scales' if scales else 'sizes'} must have {len(named)} values, got {scales or sizes}")
    if roi and len(roi) != 2 * len(named):
        raise ValueError(f"roi must have {2 * len(named)} values, got {roi}")
    lengths = [shape[at] for at in named]
    policy = arguments.one_of("keep_aspect_ratio_policy", attrs.get("keep_aspect_ratio_policy", "stretch"), _POLICIES)
    if scales:
        axes = [*map(_scaled, lengths, scales)]
    else:
        axes = [*map(Axis, lengths, sizes)]
        if choose := _POLICIES[policy]:
            if not all(axis.is_static for axis in axes):
                raise ValueError(f"keep_aspect_ratio_policy {policy} needs static lengths, got {lengths} to {sizes}")
            factor = choose(m / arguments.integer("a resized length", n, 1) for n, m in zip(lengths, sizes))
            axes = [Axis(n, int(n * factor + 0.5), factor) for n in lengths]
    if roi:
        axes = [axis._replace(region=ends) for axis, ends in zip(axes, zip(roi, roi[len(named) :]))]
    return [axes[named.index(at)] if at in named else Axis(n, n) for at, n in enumerate(shape)]


def _scaled(n: Any, factor: float) -> Axis:
    if arguments.real("scales", factor) <= 0:
        raise ValueError(f"scales must be positive, got {factor}")
    if isinstance(n, int):
        return Axis(n, math.floor(n * factor), factor)
    if factor % 1:
        raise ValueError(f"scales must be whole on the symbolic length {n}, got {factor}: fix it in shape_dict")
    return Axis(n, n if factor == 1 else n * int(factor))


def rounding_of(axis: Axis, attrs: Mapping[str, Any], opset: int) -> str:
    """Opset 10 has no `nearest_mode`. It rounds up on an axis that shrinks, and else down."""
    if opset <= 10:
        return "ceil" if axis.is_static and axis.m < axis.n else "floor"
    return arguments.one_of("nearest_mode", attrs.get("nearest_mode", _ROUNDINGS[0]), _ROUNDINGS)


def filter_options(attrs: Mapping[str, Any], rounding: str, opset: int) -> dict[str, Any]:
    """Under the names that Relax's resize and ours share."""
    mode = arguments.one_of("mode", attrs.get("mode", "nearest"), ("nearest", "linear", "cubic"))
    usual_coordinates = "asymmetric" if opset <= 10 else "half_pixel"
    return dict(
        method="nearest_neighbor" if mode == "nearest" else mode,
        coordinate_transformation_mode=attrs.get("coordinate_transformation_mode", usual_coordinates),
        rounding_method=rounding,
        cubic_alpha=attrs.get("cubic_coeff_a", -0.75),
        cubic_exclude=bool(attrs.get("exclude_outside", 0)),
        extrapolation_value=attrs.get("extrapolation_value", 0.0),
    )


def resize_arguments(spatial: Sequence[Axis], attrs: Mapping[str, Any], rounding: str, opset: int) -> dict[str, Any]:
    """Those of `resize`, for static axes."""
    options = filter_options(attrs, rounding, opset)
    sizes = [arguments.integer("a resized length", axis.m, 1) for axis in spatial]
    factors = [axis.factor or m / arguments.integer("a resized length", axis.n, 1) for axis, m in zip(spatial, sizes)]
    coordinates, antialias = options["coordinate_transformation_mode"], bool(attrs.get("antialias", 0))
    # Small powers of two round nothing, so the rules agree. Such a layer shares the records of Relax's own resize.
    is_exact = all(math.log2(factor) in range(-8, 9) and axis.n < 1 << 12 for axis, factor in zip(spatial, factors))
    rules_agree = is_exact and coordinates in ("half_pixel", "asymmetric") and not antialias
    options |= dict(size=sizes, antialias=antialias, onnx_rules=not rules_agree)
    if any(factor != axis.m / axis.n for axis, factor in zip(spatial, factors)):
        options["scale_factor"] = factors
    if coordinates == CROP:
        options["roi"] = [axis.region[end] for end in (0, 1) for axis in spatial]
    return options
