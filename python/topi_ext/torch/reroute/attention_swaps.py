"""Swaps our deformable attention in for that of transformers, ultralytics and mmcv.

A function is known by its name and the names of its parameters. One with other parameters is left alone.
"""

import functools
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..routes import Route
from .imports import for_modules
from .libraries import swap_everywhere
from .overrides import Overrides, is_exporting

_MODULES = re.compile(
    r"transformers\.models\.\w+\.modeling_\w+|ultralytics\.nn\.modules\.utils|mmcv\.ops\.multi_scale_deform_attn"
)
_VALUE, _POINTS = ("value", "value_spatial_shapes"), ("sampling_locations", "attention_weights")
_KEPT_AS = "ms_deformable_attn_core"  # The attribute in which D-FINE's layers keep their function.
# By a function's name in its module, or a class's name and its method's.
_PARAMETERS = {
    "multi_scale_deformable_attention": (*_VALUE, *_POINTS),
    "multi_scale_deformable_attn_pytorch": (*_VALUE, *_POINTS),
    "multi_scale_deformable_attention_v2": (*_VALUE, *_POINTS, "num_points_list", "method"),
    "MultiScaleDeformableAttention.forward": (
        *("self", *_VALUE, "value_spatial_shapes_list", "level_start_index", *_POINTS, "im2col_step"),
    ),
    "MultiScaleDeformableAttnFunction.apply": (*_VALUE, "value_level_start_index", *_POINTS, "im2col_step"),
}


def install(overrides: Overrides, attend: Callable[..., Tensor]) -> None:
    """`attend` takes the value, the levels' sizes, the locations, the weights and any counts of points."""

    def change(module: ModuleType) -> None:
        swaps = {}
        for path, names in _PARAMETERS.items():
            name, _, method = path.partition(".")
            owner = vars(module).get(name)
            theirs = getattr(owner, method, None) if method else owner
            if not callable(theirs) or _parameters(owner, method) != names:
                continue
            if getattr(theirs, "swapped_on", None) == overrides.device:  # From another module.
                continue
            swapped = _either(attend, theirs, names, overrides.device, is_extension=method == "apply")
            if method:
                overrides.attribute(owner, method, staticmethod(swapped) if method == "apply" else swapped)
            else:
                swaps[id(theirs)] = swapped
        swap_everywhere(overrides, swaps)
        for kind in list(vars(module).values()) if swaps else ():
            if _keeps_its_function(kind):
                setattr(kind, _KEPT_AS, _swapping_attribute(module))
                overrides.callback(delattr, kind, _KEPT_AS)

    for_modules(overrides, _MODULES, change)


def _keeps_its_function(kind: Any) -> bool:
    code = getattr(vars(kind).get("__init__"), "__code__", None) if isinstance(kind, type) else None
    return code is not None and _KEPT_AS in code.co_names and not hasattr(kind, _KEPT_AS)


def _swapping_attribute(module: ModuleType) -> property:
    """Layers store the library's function, and get what stands in its place, whenever they were made."""

    def get(layer: Any) -> Any:
        stored = layer.__dict__[_KEPT_AS]
        current = getattr(module, getattr(stored, "__name__", ""), None)
        return current if _unswapped(current) is stored else stored

    def put(layer: Any, given: Any) -> None:
        layer.__dict__[_KEPT_AS] = _unswapped(given)

    return property(get, put)


def _unswapped(function: Any) -> Any:
    return _unswapped(function.__wrapped__) if hasattr(function, "swapped_on") else function


def _parameters(owner: Any, method: str) -> tuple[str, ...]:
    """An autograd function's `apply` takes those of its `forward`, but for the first."""
    try:
        names = tuple(inspect.signature(owner.forward if method else owner).parameters)
    except (AttributeError, TypeError, ValueError):
        return ()
    return names[1:] if method == "apply" else names


def _either(
    attend: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    names: tuple[str, ...],
    device: str,
    is_extension: bool,
) -> Callable[..., Tensor]:
    def swapped(*arguments: Any, **keywords: Any) -> Tensor:
        given = dict(zip(names, arguments)) | keywords
        value = given.get("value")
        # A module that took this function keeps it after `disable()`.
        is_served = Route.enabled and isinstance(value, Tensor) and value.device.type == device and not is_exporting()
        if is_served and given.get("method", "default") == "default":
            try:
                return _attended(attend, given, is_extension)
            except (KeyError, TypeError, ValueError):
                pass  # The library either takes what we do not, or has its own word for the fault.
        return theirs(*arguments, **keywords)

    functools.update_wrapper(swapped, theirs, updated=())
    vars(swapped)["swapped_on"] = device
    return swapped


def _attended(attend: Callable[..., Tensor], given: dict[str, Any], is_extension: bool) -> Tensor:
    value, locations, weights = given["value"], *(given[name] for name in _POINTS)
    if (sizes := given.get("value_spatial_shapes_list")) is None:
        sizes = given["value_spatial_shapes"]
    points = given.get("num_points_list")
    if points is None and len(getattr(locations, "shape", ())) == 5 and len(sizes):  # As later ultralytics has them.
        points = [locations.shape[3] // len(sizes)] * len(sizes)
    out = attend(value, sizes, locations, weights, points)
    if is_extension:
        return out
    # A loop of PyTorch's operators gives the widest of the dtypes, and autocast sums in float32.
    dtype = torch.promote_types(torch.promote_types(value.dtype, locations.dtype), weights.dtype)
    return out.to(torch.promote_types(dtype, torch.float32) if torch.is_autocast_enabled(value.device.type) else dtype)
