"""Reroutes a stock operator that PyTorch makes of others, where one autograd node of ours does better than those."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...choosing.request import BEING_BUILT
from ...ops.operator import FORWARD, Operator
from .. import autograd, private, tape
from ..call import Call
from ..routes import SERVED_DEVICES, Route
from .overrides import Overrides, stock_kernel


def override_composites(overrides: Overrides, operator: Operator, calls: dict[str, Callable[..., Call | None]]) -> None:
    """`calls` has a function for each stock operator, from its arguments to our call on the first of them.

    Only plain eager calls are taken. Tracers, transforms and forward-mode derivatives see PyTorch's own parts.
    """
    key = f"Autograd{overrides.device.upper()}"
    for name, as_ours in calls.items():
        parts = functools.partial(stock_kernel(name, key), private.DispatchKeySet(getattr(private.DispatchKey, key)))
        kernel = functools.partial(_run, as_ours, parts)
        overrides.kernel(name, lambda _, *arguments, kernel=kernel: kernel(*arguments), "Autograd")
        overrides.kernel(name, lambda *arguments, kernel=kernel: kernel(*arguments))  # For inference mode.
    overrides.gradients(operator.name)


def _run(as_ours: Callable[..., Call | None], parts: Callable[..., Tensor], input: Tensor, *others: Any) -> Tensor:
    by_stock = functools.partial(tape.call_stock, parts, input, *others)
    if not (Route.enabled and private.is_plain([input])) or private.has_tangents():
        tape.abandon()
        return by_stock()
    # A checkpoint must save like tensors when it runs again, though a verdict may come in between.
    if private.saved_tensor_hooks(True) or not (call := as_ours(input, *others)):
        return by_stock()
    forward = call.passes[FORWARD]
    route = forward.route([input], ())
    # Our node also runs on stock kernels, so that the layer's passes are the same ones before its build has ended.
    is_only_recorded = route.signature and input.device.type not in SERVED_DEVICES
    if not ((running := route.running()).kernel or running == BEING_BUILT or is_only_recorded):
        if not forward.kernel([input], (), None, lambda: [parts(input.detach(), *others)]):
            return by_stock()
        tape.abandon()  # This call is counted twice.
    return autograd.run(forward, [input])[0]
