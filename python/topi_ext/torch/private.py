"""All that we use of PyTorch's private names. A later PyTorch may drop any of them, so each is found on first use."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_NAMES = {
    # The getters behind `torch.backends`, whose properties take several times as long.
    "deterministic_algorithms": "torch._C:_get_deterministic_algorithms",
    "cudnn_deterministic": "torch._C:_get_cudnn_deterministic",
    "cudnn_enabled": "torch._C:_get_cudnn_enabled",
    "cudnn_benchmark": "torch._C:_get_cudnn_benchmark",
    "float32_precision": "torch._C:_get_fp32_precision_getter",
    "is_tracing": "torch._C:_is_tracing",
    "sleep": "torch.cuda:_sleep",
    "current_device": "torch._C:_cuda_getDevice",
    "saved_tensor_hooks": "torch._C._autograd:_top_saved_tensors_default_hooks",
    # The dispatcher.
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "keys_of": "torch._C:_dispatch_keys",
    "keys_of_thread": "torch._C:_dispatch_tls_local_include_set",
    "keys_below_autograd": "torch._C:_after_autograd_keyset",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "exclude_key": "torch._C:_SetExcludeDispatchKeyGuard",
    "without_autocast": "torch._C:_DisableAutocast",
    "scoped_library": "torch.library:_scoped_library",
    # Function transforms, and the older vmap behind `is_grads_batched`.
    "transforms_are_active": "torch._C:_are_functorch_transforms_active",
    "OneTransformFunction": "torch.autograd.function:_SingleLevelFunction",
    "one_transform_at_a_time": "torch._functorch.utils:enable_single_level_autograd_function",
    "set_forward_gradients": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "forward_level": "torch.autograd.forward_ad:_current_level",
    "remove_batch_axis": "torch:_remove_batch_dim",
    "add_batch_axis": "torch:_add_batch_dim",
    # The compiler.
    "compile_context": "torch._guards:CompileContext.try_get",
    "set_frame_strategy": "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    "FrameStrategy": "torch._C._dynamo.eval_frame:_FrameExecStrategy",
    "SKIP_FRAME": "torch._C._dynamo.eval_frame:_FrameAction.SKIP",
    "GraphCacheKey": "torch._inductor.codecache:FxGraphHashDetails",
    "decompositions": "torch._decomp:decompositions",
    "decompositions_of": "torch._decomp:get_decompositions",
    "deterministic_linear_resize": "torch._decomp.decompositions:_upsample_linear_vec",
    # What stock kernels do.
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",  # Autograd takes its result for a tensor of its own.
    "alert_not_deterministic": "torch._prims_common:alert_not_deterministic",
    "stock_filter": "torch:_convolution",
    "stock_filter_backend": "torch._C:_select_conv_backend",
    "stock_filter_format": "torch._C:_conv_determine_backend_memory_format",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    try:
        found = globals()[name] = pkgutil.resolve_name(_NAMES[name])
    except (ImportError, AttributeError):
        raise RuntimeError(f"PyTorch {torch.__version__} lacks {_NAMES[name].replace(':', '.')}") from None
    return found


def require_all() -> None:
    """Raises RuntimeError, naming the first that is missing."""
    for name in _NAMES:
        __getattr__(name)


@functools.cache
def _plain_test() -> Callable[[Sequence[torch.Tensor | None]], bool]:
    keys_of, keys_of_thread, key, key_set = map(
        __getattr__, ("keys_of", "keys_of_thread", "DispatchKey", "DispatchKeySet")
    )
    layers = [f"{layer}{device}" for layer in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")]
    usual = [key_set(getattr(key, name)).raw_repr() for name in (*layers, "ADInplaceOrView", "BackendSelect")]
    others = ~functools.reduce(int.__or__, usual)

    def is_plain(tensors: Sequence[torch.Tensor | None]) -> bool:
        keys = keys_of_thread().raw_repr()
        for tensor in tensors:
            if tensor is not None:
                keys |= keys_of(tensor).raw_repr()
        return not keys & others

    return is_plain


def is_plain(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether the dispatcher would do no more than autograd and the kernel: no tracer, mode, transform or subclass."""
    return _plain_test()(tensors)


def has_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return torch.autograd.forward_ad._current_level >= 0


def with_autograd() -> contextlib.AbstractContextManager[None]:
    """Undoes `below_autograd`."""
    return __getattr__("exclude_key")(__getattr__("DispatchKey").AutogradFunctionality, False)


def never_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where compiled code falls back to eager calls, Dynamo would go on to trace a kernel's Python."""
    with contextlib.suppress(RuntimeError):  # `enable()` reports it.
        skip = __getattr__("SKIP_FRAME")
        __getattr__("set_frame_strategy")(function.__code__, __getattr__("FrameStrategy")(skip, skip))
    return function


@contextlib.contextmanager
def python_kernels(op: Any) -> Iterator[dict[Any, Any]]:
    """An operator's kernels in the Python dispatcher, to change. It remembers what it resolved, so that is cleared."""
    yield op.py_kernels
    op._dispatch_cache.clear()


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compile` takes the public function to be true."""
    return torch.compiler._is_exporting_flag
