"""Swaps `compat`'s functions in for other libraries', whose kernels never pass through the dispatcher."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from .. import compat
from ..routes import Route
from .overrides import Overrides, is_exporting


def install(overrides: Overrides) -> None:
    """Reaches the libraries that are imported by now, and every module that imported a function from them."""
    swaps = {
        id(theirs): _either(getattr(compat, name), theirs, overrides.device)
        for module, name in compat.ORIGINALS
        if (theirs := getattr(sys.modules.get(module), name, None))
    }
    swap_everywhere(overrides, swaps)


def swap_everywhere(overrides: Overrides, swaps: Mapping[int, Callable[..., Tensor]]) -> None:
    """`swaps` goes by the `id` of a library's function."""
    modules = [module for module in list(sys.modules.values()) if swaps and isinstance(module, ModuleType)]
    for module in modules:
        for name, value in list(vars(module).items()):
            if id(value) in swaps:
                overrides.attribute(module, name, swaps[id(value)])


def _either(ours: Callable[..., Tensor], theirs: Callable[..., Tensor], device: str) -> Callable[..., Tensor]:
    def swapped(*arguments: Any, **keywords: Any) -> Tensor:
        input = arguments[0] if arguments else keywords.get("input")
        # A module that is imported later keeps this function after `disable()`.
        if Route.enabled and isinstance(input, Tensor) and input.device.type == device and not is_exporting():
            try:
                return ours(*arguments, **keywords)
            except (TypeError, ValueError, RuntimeError, OSError):
                pass  # The library either takes what we do not, or has its own word for the fault.
        return theirs(*arguments, **keywords)

    return swapped
