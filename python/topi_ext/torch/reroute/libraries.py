"""Swaps `compat`'s functions in for mmcv's and detectron2's, whose kernels never pass through the dispatcher."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from .. import compat
from .overrides import Overrides, is_exporting
from .route import Route

# The module that defines each function of that name. Detectron2's ROIAlign is torchvision's.
_FUNCTIONS = (
    ("mmcv.ops.deform_conv", "deform_conv2d"),
    ("mmcv.ops.modulated_deform_conv", "modulated_deform_conv2d"),
    ("mmcv.ops.roi_align", "roi_align"),
    ("detectron2.layers.deform_conv", "deform_conv"),
    ("detectron2.layers.deform_conv", "modulated_deform_conv"),
)


def install(overrides: Overrides) -> None:
    """Reaches the libraries that are imported by now, and every module that imported a function from them."""
    swaps = {
        id(theirs): _either(getattr(compat, name), theirs, overrides.device)
        for module, name in _FUNCTIONS
        if (theirs := getattr(sys.modules.get(module), name, None))
    }
    modules = [module for module in list(sys.modules.values()) if swaps and isinstance(module, ModuleType)]
    for module in modules:
        for name, value in list(vars(module).items()):
            if id(value) in swaps:
                overrides.attribute(module, name, swaps[id(value)])


def _either(ours: Callable[..., Tensor], theirs: Callable[..., Tensor], device: str) -> Callable[..., Tensor]:
    def swapped(input: Tensor, *others: Any) -> Tensor:
        # A module that is imported later keeps this function after `disable()`.
        is_ours = Route.enabled and input.device.type == device and not is_exporting()
        return (ours if is_ours else theirs)(input, *others)

    return swapped
