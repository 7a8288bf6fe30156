"""What torchvision's operators share.

They are rerouted above autograd as well as below it: torchvision's autocast rule widens everything to float32, and
its derivatives refuse to run in deterministic mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.operator import FORWARD, Operator
from .. import autograd, private, tape
from ..call import Call
from ..routes import Route
from .overrides import Overrides, is_compiling, is_exporting, stock, stock_kernel

# From the arguments of torchvision's operator to our call and its tensors.
Mapping = Callable[..., tuple[Call, list[Tensor]]]


def override(
    overrides: Overrides,
    name: str,
    operator: Operator,
    as_ours: Mapping,
    autocast: Callable[..., tuple],
    boxes_at: int | None = None,
) -> None:
    """`autocast` casts the arguments to dtypes that ours takes."""
    key, op = overrides.device.upper(), getattr(torch.ops.torchvision, name.partition("::")[2]).default

    def below_autograd(*arguments: Any) -> Tensor:
        call, tensors = as_ours(*arguments)
        return call.passes[FORWARD].compute(tensors, ())[0]

    def ours_or_none(*arguments: Any) -> Tensor | None:
        if not Route.enabled or _must_be_stock(arguments):
            return None
        call, tensors = as_ours(*arguments)
        forward = call.passes[FORWARD]
        if private.is_plain(tensors) and not forward.route(tensors, ()).signature:
            return None  # Stock takes it whole, or says what is wrong with it.
        return autograd.run(forward, tensors)[0]

    def under_autograd(keys: Any, *arguments: Any) -> Tensor:
        result = ours_or_none(*arguments)
        return stock_kernel(name, f"Autograd{key}")(keys, *arguments) if result is None else result

    def under_autocast(*arguments: Any) -> Tensor:
        if Route.enabled and not is_exporting() and (result := ours_or_none(*autocast(*arguments))) is not None:
            return result
        # Torchvision's rule. For traced tensors PyTorch runs the latest Python kernel that a key ever had, so calling
        # torchvision's would lead back here, as it does after `disable()`.
        with private.without_autocast():
            return op(*_all_widened(arguments)).to(arguments[0].dtype)

    overrides.kernel(name, below_autograd, "", boxes_at)
    overrides.kernel(name, under_autograd, "Autograd", boxes_at)
    if private.has_kernel(name, f"Autocast{key}"):
        overrides.kernel(name, under_autocast, "Autocast", boxes_at)
    overrides.gradients(operator.name, boxes_at and 1)


def _must_be_stock(arguments: Sequence[Any]) -> bool:
    """Exporters, and subclasses with their own kernels, know only torchvision's operator."""
    has_own_kernels = any(private.keys_of(tensor).has(private.DispatchKey.Python) for tensor in arguments[:2])
    return is_exporting() or (has_own_kernels and not is_compiling())


def run_stock(name: str, *arguments: Any) -> Any:
    """Torchvision's kernel, on tensors widened to float32 as its autocast rule has them."""
    device = "cuda" if any(isinstance(one, Tensor) and one.is_cuda for one in arguments) else "cpu"
    if not name.endswith("_backward"):
        return tape.call_stock(stock(name, device), *_all_widened(arguments), of=f"{name} {device.upper()}")
    tape.abandon()
    if device == "cuda":
        private.alert_not_deterministic(name)
    return stock(name, device)(*_all_widened(arguments))


def _all_widened(arguments: Sequence[Any]) -> list[Any]:
    return [widened(one) if isinstance(one, Tensor) else one for one in arguments]


def widened(tensor: Tensor) -> Tensor:
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tape.converted(tensor, torch.float32) if is_narrow else tensor
