"""Changes to PyTorch for one type of device, all of which can be undone."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import private
from ..routes import SERVED_DEVICES
from . import shortcuts


@functools.cache
def stock_kernel(name: str, key: str) -> Callable[..., Any]:
    """The dispatcher's kernel from before any override. Its first argument is the call's set of keys."""
    return torch.library.get_kernel(name, key).call_boxed


@functools.cache
def stock(name: str, device: str) -> Callable[..., Any]:
    """A device's own kernel, which takes just the operator's arguments."""
    keys = private.DispatchKeySet(getattr(private.DispatchKey, device.upper()))
    return functools.partial(stock_kernel(name, device.upper()), keys)


def is_exporting() -> bool:
    """Whether a graph is being recorded that must run without us."""
    return private.is_exporting() or torch.jit.is_tracing()


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing. Strict export and AOTInductor share its machinery."""
    return private.compile_context() is not None and not is_exporting()


def needs_deterministic_stock(tensor: torch.Tensor) -> bool:
    """Whether stock would leave its kernel, whose gradient adds atomically, for a slow decomposition."""
    return tensor.device.type in SERVED_DEVICES and private.deterministic_algorithms()


class Overrides(contextlib.ExitStack):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        self._libraries: dict[str, torch.library.Library] = {}

    def kernel(self, name: str, function: Callable[..., Any], layer: str = "", boxes_at: int | None = None) -> None:
        """Overrides the device's kernel, or that of the `layer` "Autocast" or "Autograd". The last gets the keys.

        Native code repeats its calls for any number of boxes in the argument `boxes_at`.
        """
        key, (namespace, op) = layer + self.device.upper(), name.split("::")
        stock_kernel(name, key)
        if namespace not in self._libraries:
            self._libraries[namespace] = self.enter_context(private.scoped_library(namespace, "IMPL"))
        overload = getattr(getattr(torch.ops, namespace), op).default
        self.callback(self._set_python_kernels, overload, {})
        with shortcuts.in_front(self, name, key, boxes_at, self.device in SERVED_DEVICES) as taped:
            kernel = private.never_compile(taped(private.never_compile(function)))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self._libraries[namespace].impl(op, kernel, key, with_keyset=layer == "Autograd", allow_override=True)
        self._set_python_kernels(overload, {})

    def gradients(self, operator: str, boxes_at: int | None = None) -> None:
        """Has native code repeat the backward passes of an operator that is rerouted above autograd."""
        name = f"topi_ext::{operator}_gradients"
        composite = stock_kernel(name, f"Autograd{self.device.upper()}")
        self.kernel(name, lambda *arguments: composite(*arguments), "Autograd", boxes_at)

    def decomposition(self, op: Any, key: Any, function: Callable[..., Any]) -> None:
        """Overrides a kernel of the Python dispatcher, which runs only while a graph is traced, and passes it first."""
        with private.python_kernels(op) as kernels:
            self.callback(self._set_python_kernels, op, {key: kernels[key]})
            kernels[key] = functools.partial(function, kernels[key])

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    @staticmethod
    def _set_python_kernels(op: Any, changed: dict[Any, Any]) -> None:
        with private.python_kernels(op) as kernels:
            kernels.update(changed)
