"""An exported module as a function of its inputs, parameters and buffers, which also gives the new buffers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_aggregate

from .custom_gradients import refuse_custom_gradients
from .decompositions import DECOMPOSITIONS, without_gradient
from .importers import decomposed


class FlatProgram(NamedTuple):
    """`program` takes the inputs, the parameters and the buffers, and gives the loss and the new buffers."""

    program: Any
    inputs: dict[str, torch.Tensor]
    parameters: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]


def flattened(program: Any, dtype: str | None) -> FlatProgram:
    """Traced under autocast, if there is a `dtype`."""
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"program must come from torch.export.export, got {type(program).__name__}")
    refuse_custom_gradients(program)
    inputs = _example_inputs(program)
    parameters, buffers = _distinct(program.named_parameters()), _distinct(program.named_buffers())
    tensors = (*inputs.values(), *parameters.values(), *buffers.values())

    class Flat(torch.nn.Module):
        def forward(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
            new_buffers = [buffer.clone() for buffer in given[len(given) - len(buffers) :]]
            values = dict(zip(map(id, tensors), [*given[: len(given) - len(buffers)], *new_buffers]))
            narrow = getattr(torch, dtype) if dtype else None
            with torch.autocast(tensors[0].device.type, narrow, bool(dtype), cache_enabled=False):
                return _loss(program, inputs, values, new_buffers), *new_buffers

    flat = torch.export.export(Flat(), tuple(torch.empty_like(tensor) for tensor in tensors), strict=False)
    whole = decomposed(flat, DECOMPOSITIONS)
    return FlatProgram(whole, inputs, parameters, buffers)


def _distinct(named: Any) -> dict[str, torch.Tensor]:
    """A tensor that two layers share comes once, as in `Module.parameters()`."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _example_inputs(program: Any) -> dict[str, torch.Tensor]:
    found = {}
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in program.graph_signature.user_inputs and isinstance(like := node.meta["val"], torch.Tensor):
            if not all(isinstance(length, int) for length in like.shape):
                raise ValueError(f"input {node.name!r} must have a static shape, got {list(like.shape)}")
            found[node.name] = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    return found


def _loss(
    program: Any, inputs: dict[str, torch.Tensor], values: dict[int, torch.Tensor], buffers: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Runs the graph on `values`, which stand for the tensors with those ids. It updates the `buffers` among them."""
    known = {**program.constants, **dict(program.named_parameters()), **dict(program.named_buffers())}
    args = []
    for spec in program.graph_signature.input_specs:
        own = inputs.get(spec.arg.name) if spec.kind is InputKind.USER_INPUT else known[spec.target]
        args.append(values.get(id(own), own))
    results = []
    outputs = _Replay(program.graph_module, buffers).run(*args, enable_io_processing=False)
    for spec, value in zip(program.graph_signature.output_specs, outputs):
        if spec.kind is OutputKind.BUFFER_MUTATION:
            values[id(known[spec.target])].copy_(value)
        elif spec.kind in (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT):
            results.append(value)
    loss = results[0] if len(results) == 1 else None
    if not isinstance(loss, torch.Tensor) or loss.ndim or not loss.is_floating_point():
        shown = [f"{one.dtype} {list(one.shape)}" if isinstance(one, torch.Tensor) else repr(one) for one in results]
        raise ValueError(f"program must return just its loss, a float scalar, but returns {', '.join(shown)}")
    return loss


def _for_deform_conv(input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *others: Any) -> tuple[Any, ...]:
    moves = (offset, mask) if offset.dtype == mask.dtype == input.dtype else (_widened(offset), _widened(mask))
    return input, weight.to(input.dtype), *moves, bias.to(input.dtype), *others


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.get_autocast_dtype("cpu")) if tensor.dtype == torch.float32 else tensor


# These operators' arguments under autocast, as `enable()` has them. Torchvision would widen all, or refuse a mix.
_IN_FEATURES_DTYPE: dict[str, Callable[..., tuple[Any, ...]]] = {
    "deform_conv2d.default": _for_deform_conv,
    "roi_align.default": lambda input, rois, *others: (input, _widened(rois), *others),
}


class _Replay(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, buffers: Sequence[torch.Tensor]) -> None:
        super().__init__(module)
        self.buffers, self.extra_traceback = buffers, False

    def _cut(self, value: Any) -> Any:
        """A buffer stays itself, so that it can be updated."""
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return without_gradient(value) if is_float and not any(value is one for one in self.buffers) else value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name == "_assert_tensor_metadata.default":
            return None  # Autocast changes the dtypes that it asserts.
        if name == "detach.default":
            return self._cut(args[0])
        if name == "embedding.default" and args[2:] and args[2] >= 0:  # Its `padding_idx` gets no gradient.
            rows = target(*args, **kwargs)
            return torch.where(args[1].unsqueeze(-1) == args[2], self._cut(rows), rows)
        if name in _IN_FEATURES_DTYPE and torch.is_autocast_enabled(args[0].device.type):
            with torch.autocast(args[0].device.type, enabled=False):
                return target(*_IN_FEATURES_DTYPE[name](*args), **kwargs)
        if name == "einsum.default" and torch.is_autocast_enabled("cpu"):  # A trace misses its products' casts.
            args = args[0], [*map(_narrowed, args[1])]
        if name == "wrap_with_set_grad_enabled":
            enabled, body, *rest = args
            return _Replay(body, self.buffers).run(*(rest if enabled else map_aggregate(rest, self._cut)))
        if name == "wrap_with_autocast":
            with torch.autocast(*args[:4]):
                return _Replay(args[4], self.buffers).run(*args[5:])
        return super().call_function(target, args, kwargs)
