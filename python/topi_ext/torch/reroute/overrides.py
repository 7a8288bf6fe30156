"""Changes to PyTorch for one type of device, all of which can be undone."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

_SKIP = eval_frame._FrameAction.SKIP


@functools.cache
def stock_kernel(name: str, key: str) -> Callable[..., Any]:
    """The dispatcher's kernel from before any override. Its first argument is the call's set of keys."""
    return torch.library.get_kernel(name, key).call_boxed


@functools.cache
def stock(name: str, device: str) -> Callable[..., Any]:
    """A device's own kernel, which takes just the operator's arguments."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device.upper()))
    return functools.partial(stock_kernel(name, device.upper()), keys)


def is_exporting() -> bool:
    """Whether a graph is being recorded that must run without us."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing. Strict export and AOTInductor share its machinery."""
    return torch._guards.CompileContext.try_get() is not None and not is_exporting()


class Overrides(contextlib.ExitStack):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        self._libraries: dict[str, torch.library.Library] = {}

    def kernel(self, name: str, function: Callable[..., Any], layer: str = "") -> None:
        """Overrides the device's kernel, or that of the `layer` "Autocast" or "Autograd". The last gets the keys."""
        key, (namespace, op) = layer + self.device.upper(), name.split("::")
        stock_kernel(name, key)
        if namespace not in self._libraries:
            self._libraries[namespace] = self.enter_context(torch.library._scoped_library(namespace, "IMPL"))
        # Where compiled code falls back to eager calls, Dynamo would go on to trace the kernel.
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._libraries[namespace].impl(op, function, key, with_keyset=layer == "Autograd", allow_override=True)
        self._forget_dispatch(getattr(getattr(torch.ops, namespace), op).default)

    def decomposition(self, op: Any, key: Any, function: Callable[..., Any]) -> None:
        """Overrides a kernel of the Python dispatcher, which runs only while a graph is traced."""
        self.callback(op.py_kernels.__setitem__, key, op.py_kernels[key])
        op.py_kernels[key] = function
        self._forget_dispatch(op)

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _forget_dispatch(self, op: Any) -> None:
        op._dispatch_cache.clear()
        self.callback(op._dispatch_cache.clear)
