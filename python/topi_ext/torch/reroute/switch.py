"""Turns rerouting on and off."""

import contextlib
import importlib
import warnings
from typing import Any

from ..._version import VERSION
from ...autotvm.workers import last_line
from ...choosing import builds
from ...ops.catalog import OPERATORS
from .. import private
from ..routes import SERVED_DEVICES, Route
from . import libraries, shortcuts
from .overrides import Overrides

_installed = contextlib.ExitStack()


def override(device: str) -> contextlib.ExitStack:
    """Overrides every operator on a type of device, until the result is closed."""
    with contextlib.ExitStack() as undo:
        overrides = undo.enter_context(Overrides(device))
        for operator in OPERATORS:
            importlib.import_module(f"..ops.{operator.name}", __package__).install(overrides)
        libraries.install(overrides)
        _mark_compiled_graphs(overrides)
        return undo.pop_all()


def _mark_compiled_graphs(overrides: Overrides) -> None:
    """The compiler's disk cache cannot see that the same model now gives another graph.

    Its own `cache_key_tag` will not do, as that holds for one thread only.
    """
    describe = private.GraphCacheKey.__init__

    def with_mark(key: Any, *arguments: Any, **keywords: Any) -> None:
        describe(key, *arguments, **keywords)
        key.topi_ext = VERSION

    overrides.attribute(private.GraphCacheKey, "__init__", with_mark)


class _Restorer:
    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        (enable if self._was_enabled else disable)()


def enable() -> contextlib.AbstractContextManager[None]:
    """Reroutes PyTorch's and torchvision's forms of our operators on CUDA tensors, in every thread.

    It takes effect at once. Used in a `with` statement, it lasts to the end of the block.
    """
    restorer = _Restorer(Route.enabled)
    if not Route.enabled:
        _install()
    return restorer


def _install() -> None:
    shortcuts.load()
    _installed.close()
    try:
        private.require_all()
        for device in SERVED_DEVICES:
            _installed.enter_context(override(device))
        Route.enabled = True
    except Exception as error:  # Such as from a PyTorch that has changed what we override.
        disable()
        warnings.warn(f"topi_ext leaves PyTorch's own kernels running: {last_line(error)}", stacklevel=3)


def disable() -> None:
    """Gives PyTorch its own kernels back."""
    Route.enabled = False
    _installed.close()


def wait() -> None:
    """Blocks until the kernels that are being built in the background are ready, or have failed."""
    builds.wait()
    if Route.enabled and shortcuts.load():
        _install()  # Like any change to the dispatcher, this must not race with calls, so none of them does it.
