"""Each pass as the `torch.library` operator `topi_ext::<operator>_<pass>`, with its rules for tracing and batching."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..ops.operator import Axis
from . import autograd, private
from .autograd import flatten, unflatten
from .call import Call, Pass

Function = TypeVar("Function", bound=Callable[..., Any])
Kind = TypeVar("Kind", bound=type[Call])

_library = torch.library.Library("topi_ext", "DEF")
_OLD_VMAP_LEVELS = range(8, 0, -1)  # From the innermost.


def traceable(function: Function) -> Function:
    """Makes a public function one node for `torch.fx`. The compiler runs it on fake tensors, to our operator."""

    @functools.wraps(function)
    def public(*arguments: Any, **keywords: Any) -> Any:
        if has_torch_function(values := (*arguments, *keywords.values())):
            return handle_torch_function(public, values, *arguments, **keywords)
        return function(*arguments, **keywords)

    return torch.compiler.allow_in_graph(public)


def register(kind: Kind) -> Kind:
    """Decorates an operator's `Call`."""
    for name in kind.operator.passes:
        _register_pass(kind, name)

    def gradients(name: str, tensors: list[Tensor | None], shapes: list[int], call: str, wanted: list[bool]) -> Any:
        return autograd.gradients(kind.parse(call).passes[name], tensors, unflatten(shapes), wanted)

    # For the autograd nodes that cannot call Python: native ones, and compiled ones.
    op = _library.define(
        f"{kind.operator.name}_gradients(str name, Tensor?[] tensors, SymInt[] shapes, str call, bool[] wanted)"
        " -> Tensor[]"
    )
    for key in ("CompositeImplicitAutograd", "Batched", "FuncTorchBatched"):
        _library.impl(op, private.never_compile(gradients), key)
    return kind


def _register_pass(kind: type[Call], name: str) -> None:
    op = _library.define(
        f"{kind.operator.name}_{name}(Tensor[] tensors, SymInt[] shapes, str call) -> Tensor[]",
        tags=(torch.Tag.pt2_compliant_tag,),
    )

    def rule(function: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(*arguments: Any) -> Any:
            *context, tensors, shapes, call = arguments
            return function(kind.parse(call).passes[name], *context, tensors, unflatten(shapes))

        return private.never_compile(kernel)

    _library.impl(op, rule(Pass.compute), "CompositeExplicitAutograd")
    _library.impl(op, rule(autograd.under_autograd), "Autograd", with_keyset=True)
    _library.impl(op, rule(_under_old_vmap), "Batched")
    torch.library.register_fake(f"topi_ext::{op}", rule(_fake), lib=_library)
    torch.library.register_vmap(f"topi_ext::{op}", rule(_under_vmap), lib=_library)


def _fake(one: Pass, tensors: Sequence[Tensor], shapes: Sequence[Any]) -> list[Tensor]:
    """Only fixed sizes are checked, since a check would tie a symbolic one down. The real call checks them all."""
    sizes = [length for shape in (*(tensor.shape for tensor in tensors), *shapes) for length in shape]
    if not one.call.rerouted and all(isinstance(length, int) for length in sizes):
        one.signature(tensors, shapes, one.site(tensors, shapes))
    return one.allocate(tensors, shapes)


def _under_vmap(one: Pass, info: Any, axes: Any, tensors: Sequence[Tensor], shapes: Sequence[Any]) -> Any:
    return _mapped(one, info.batch_size, axes[0], tensors, shapes), [0] * len(one.gives)


def _mapped(one: Pass, count: int, axes: Sequence[int | None], tensors: Sequence[Tensor], shapes: Any) -> list[Tensor]:
    """The pass on each of `count` slices along the tensors' `axes`, stacked. Slices of images join their batch."""
    firsts = [one.operands[place].first_axis for place in one.reads + one.gives]
    read = [*firsts[: len(one.reads)], Axis.WEIGHTS]  # A bias is like weights.
    stacks = [
        tensor.expand(count, *tensor.shape) if at is None else tensor.movedim(at, 0)
        for tensor, at in zip(tensors, axes)
    ]
    shares_weights = all(first is Axis.BATCH or (first is Axis.WEIGHTS and at is None) for first, at in zip(read, axes))
    if shares_weights and set(firsts[len(one.reads) :]) == {Axis.BATCH}:
        joined = [
            stack.flatten(0, 1) if first is Axis.BATCH else tensor
            for stack, tensor, first in zip(stacks, tensors, read)
        ]
        _, batch, *rest = stacks[0].shape
        shapes = [(count * batch, *shape[1:]) if len(shape) > len(rest) else shape for shape in shapes]
        return [output.unflatten(0, (count, batch)) for output in one.op(joined, flatten(shapes), one.call.text)]
    slices = [one.op(list(parts), flatten(shapes), one.call.text) for parts in zip(*stacks)]
    return [torch.stack(outputs) for outputs in zip(*slices)]


def _under_old_vmap(one: Pass, tensors: Sequence[Tensor], shapes: Sequence[Any]) -> list[Tensor]:
    """For `is_grads_batched`, whose own fallback takes no list of tensors. A tensor without a level comes out empty."""
    for level in _OLD_VMAP_LEVELS:
        stacks = [private.remove_batch_axis(tensor, level, 0, 0) for tensor in tensors]
        if count := max(map(len, stacks)):
            inputs = [stack if len(stack) else tensor for stack, tensor in zip(stacks, tensors)]
            outputs = _mapped(one, count, [0 if len(stack) else None for stack in stacks], inputs, shapes)
            return [private.add_batch_axis(output, 0, level) for output in outputs]
    raise NotImplementedError("is_grads_batched needs a batch that is not empty")
