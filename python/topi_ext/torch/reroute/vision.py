"""What torchvision's two operators share.

They are rerouted above autograd as well as below it: torchvision's autocast rule widens everything to float32, and
its derivative refuses to run in deterministic mode.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import shortcuts
from .overrides import Overrides, is_compiling, is_exporting, stock, stock_kernel
from .route import Route

_PLAIN = (Tensor, torch.nn.Parameter)


class Differentiable:
    """A function as the operator `topi_ext::<name>`. A call that nothing is tracing takes a much shorter way to it."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        save: Callable[..., None],
        backward: Callable[..., Any],
    ) -> None:
        self.function = function
        self._op = torch.library.custom_op(f"topi_ext::{name}", function, mutates_args=())
        self._op.register_fake(fake)
        self._op.register_autograd(backward, setup_context=save)

        def forward(ctx: Any, *arguments: Any) -> Any:
            save(ctx, arguments, None)
            result = function(*arguments)
            return tuple(result) if isinstance(result, list) else result  # Autograd looks into tuples only.

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        node: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        # The `apply` that this passes over only serves function transforms, and is slow.
        self._apply = super(torch.autograd.Function, node).apply  # type: ignore[misc]

    def __call__(self, first: Tensor, *others: Any) -> Any:
        # Dynamo gets here from a derivative, under compiled autograd.
        if torch.compiler.is_dynamo_compiling() or type(first) not in _PLAIN or torch._C._len_torch_dispatch_stack():
            return self._op(first, *others)
        return (self._apply if torch.is_grad_enabled() else self.function)(first, *others)


def override(overrides: Overrides, name: str, ours: Differentiable, autocast: Callable[..., tuple]) -> None:
    """`ours` has the arguments of torchvision's operator, and `autocast` casts them to dtypes that it takes."""
    key, short_name = overrides.device.upper(), name.partition("::")[2]
    op = getattr(torch.ops.torchvision, short_name).default

    def under_autocast(*arguments: Any) -> Tensor:
        if Route.enabled and not _must_be_stock(arguments):
            return ours(*autocast(*arguments))
        # Torchvision's rule. For traced tensors PyTorch runs the latest Python kernel that a key ever had, so calling
        # torchvision's would lead back here, as it does after `disable()`.
        with torch._C._DisableAutocast():
            return op(*_all_widened(arguments)).to(arguments[0].dtype)

    def under_autograd(keys: Any, *arguments: Any) -> Tensor:
        if _must_be_stock(arguments):
            return stock_kernel(name, f"Autograd{key}")(keys, *arguments)
        return ours(*arguments)

    kernels: dict[str, Callable[..., Any]] = {"": ours.function, "Autograd": under_autograd}
    if torch._C._dispatch_has_kernel_for_dispatch_key(name, f"Autocast{key}"):
        kernels["Autocast"] = under_autocast
    for layer, kernel in kernels.items():
        overrides.kernel(name, kernel, layer)
        shortcuts.offer(overrides, name, overrides.device, layer)
    shortcuts.offer(overrides, f"topi_ext::{short_name}_backward", overrides.device, "Autograd")


def _must_be_stock(arguments: tuple) -> bool:
    """Exporters, function transforms and subclasses with their own kernels know only torchvision's operator."""
    if is_exporting() or torch._C._are_functorch_transforms_active():
        return True
    first, second = arguments[:2]
    return (_dispatches_itself(first) or _dispatches_itself(second)) and not is_compiling()


def _dispatches_itself(tensor: Tensor) -> bool:
    return type(tensor) not in _PLAIN and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def run_stock(name: str, *arguments: Any) -> Any:
    """Torchvision's kernel, on tensors widened to float32 as its autocast rule has them."""
    device = "cuda" if any(isinstance(one, Tensor) and one.is_cuda for one in arguments) else "cpu"
    if device == "cuda" and name.endswith("_backward"):
        torch._prims_common.alert_not_deterministic(name)
    return stock(name, device)(*_all_widened(arguments))


def _all_widened(arguments: tuple) -> list[Any]:
    return [widened(one) if isinstance(one, Tensor) else one for one in arguments]


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
