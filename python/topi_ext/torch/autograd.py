"""The derivatives of every pass, from its operator's description."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.operator import FORWARD, Axis, Plain
from . import private, tape
from .call import Pass
from .pull_back import pull_back
from .tensors import Shape


def flatten(shapes: Sequence[Shape]) -> list[int]:
    """As an operator's argument: each shape's number of axes, and then its lengths."""
    return [number for shape in shapes for number in (len(shape), *shape)]


def unflatten(numbers: Sequence[int]) -> list[Shape]:
    end = 1 + int(numbers[0]) if numbers else 0
    return [tuple(numbers[1:end]), *unflatten(numbers[end:])] if numbers else []


def run(one: Pass, tensors: Sequence[Tensor], shapes: Sequence[Shape] = ()) -> Sequence[Tensor]:
    """Calls the pass's operator. Where the dispatcher has nothing to add, it takes a much shorter way."""
    if private.is_plain(tensors):
        return _apply(one, shapes, None, *tensors)
    tape.abandon()
    return one.op(tensors, flatten(shapes), one.call.text)


def run_unless_empty(forward: Pass, tensors: Sequence[Tensor]) -> Tensor:
    """The one result of a forward pass. If a tensor is empty it is all zeros, and so are the gradients."""
    if all(tensor.numel() for tensor in tensors):
        return run(forward, tensors)[0]
    forward.signature(tensors, (), forward.site(tensors, ()))
    (out,) = forward.allocate(tensors, ())
    return out.zero_() + sum(tensor.flatten()[:0].sum().to(out.dtype) for tensor in tensors)


def under_autograd(one: Pass, keys: Any, tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
    if not private.transforms_are_active():
        return list(_apply(one, shapes, keys, *tensors))
    with private.one_transform_at_a_time():
        return list(_node_of_one_transform().apply(one, shapes, keys, *tensors))


@functools.cache
def _node_of_one_transform() -> Any:
    """The dispatcher brings a call here once for each transform, as it does for PyTorch's own operators."""
    methods = {name: vars(_Node)[name] for name in ("forward", "backward", "jvp")}
    return type("_Node", (private.OneTransformFunction,), methods)


class _Recipe(NamedTuple):
    """How a pass's gradients are computed from its outputs' gradients, followed by its inputs and outputs."""

    wanted: tuple[bool, ...]  # For each of the pass's tensors, whether it gets a gradient.
    steps: list[tuple[Pass, list[int], list[int]]]  # A pass, where its inputs are, and whose gradients it gives.
    kept: list[bool]  # For each of the inputs and outputs, whether a step reads it.
    shared: list[int]  # Where those images are that several steps read.
    wants_bias: bool
    summed: str | None  # What the first step calls the incoming gradient, if it gives the weights' and so may sum it.


@functools.lru_cache(4096)
def _recipe(one: Pass, needed: tuple[bool, ...]) -> _Recipe:
    wanted = tuple(map(bool.__and__, one.has_gradient, needed))
    places = {place for place, is_wanted in zip(one.reads, wanted) if is_wanted}
    call = one.call.wanting({one.call.slots[place].operand for place in places})
    others = (call.passes[name] for name in one.call.operator.gradient_passes(one.name))
    where = {place: at for at, place in enumerate(one.reads + one.gives, len(one.gives))}
    where |= {place: at for at, place in enumerate(one.gives) if one.operands[place].differentiable}
    steps = [
        (other, [where[place] for place in other.reads], [one.reads.index(place) for place in other.gives])
        for other in others
        if one.is_differentiable and places & set(other.gives)
    ]
    read = collections.Counter(at for _, inputs, _ in steps for at in inputs)
    kept = [len(one.gives) + at in read for at in range(len(one.reads + one.gives))]
    if places and not one.is_differentiable:  # Its formula reads all that it does.
        kept[: len(one.reads)] = [True] * len(one.reads)
    wants_bias = any(wanted[len(one.reads) :])
    sums = wants_bias and steps and one.operands[steps[0][0].gives[0]].first_axis is Axis.WEIGHTS
    summed = one.call.slots[one.gives[0]].operand if sums else None
    shared = [at for place, at in where.items() if read[at] > 1 and not isinstance(one.operands[place], Plain)]
    return _Recipe(wanted, steps, kept, shared, wants_bias, summed)


def gradients(one: Pass, tensors: list[Any], shapes: Sequence[Shape], wanted: Sequence[bool]) -> list[Tensor]:
    """The wanted ones among those of the pass's tensors. `tensors` are its outputs' gradients, then what it kept."""
    found = _follow(_recipe(one, tuple(wanted)), one, tensors, shapes)
    return [grad for grad in found if grad is not None]


def _follow(recipe: _Recipe, one: Pass, tensors: list[Any], shapes: Sequence[Shape]) -> list[Tensor | None]:
    if not one.is_differentiable:
        return _formula_gradients(one, recipe.wanted, tensors, shapes)
    found: list[Tensor | None] = [None] * len(recipe.wanted)
    is_plain = private.is_plain(tensors)
    for at in recipe.shared if is_plain else ():  # Copied here if need be, and not for each pass.
        tensors[at] = tape.laid_out(tensors[at], one.call.slots[one.reads[0]].layout)
    is_last_derivative = is_plain and not (torch.is_grad_enabled() or private.has_tangents())
    summed = recipe.summed if is_last_derivative else None
    if recipe.wants_bias and not summed:
        found[-1] = tape.bias_gradient(tensors[0], getattr(torch, str(one.call.bias)))
    for other, inputs, outputs in recipe.steps:
        arguments = [tensors[at] for at in inputs], [shapes[at] for at in outputs]
        if is_last_derivative:
            grads: Sequence[Tensor] = other.call.reading(tensors[0]).passes[other.name].compute(*arguments, summed)
        elif private.has_tangents() and not other.is_differentiable:
            grads = _by_formula(other, *arguments)
        else:
            grads = run(other, *arguments)
        if summed:
            found[-1], summed = grads[-1], None
        for at, grad in zip(outputs, grads):
            found[at] = grad if recipe.wanted[at] else None
    return found


def _by_formula(one: Pass, tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
    """A backward pass by PyTorch's operators, for the derivatives that no kernel of ours gives."""
    tape.abandon()
    slots = one.call.slots
    read = {slots[at].operand: tensor for at, tensor in zip(one.reads, tensors)}
    with private.without_autocast():
        found = one.call.differentiable_pass(one.site(tensors, shapes), read)
    return [found[slots[at].operand].to(getattr(torch, slots[at].dtype)) for at in one.gives]


def _formula_gradients(
    one: Pass, wanted: Sequence[bool], tensors: Sequence[Any], shapes: Sequence[Shape]
) -> list[Tensor | None]:
    """The gradients of a backward pass's own tensors. Its kernel ran, so only a second derivative costs the formula."""
    grads, inputs = tensors[: len(one.gives)], tensors[len(one.gives) :][: len(one.reads)]
    moving = [at for at, is_wanted in enumerate(wanted) if is_wanted]

    def formula(*values: Tensor) -> list[Tensor]:
        given = dict(zip(moving, values))
        return _by_formula(one, [given.get(at, tensor) for at, tensor in enumerate(inputs)], shapes)

    found = dict(zip(moving, pull_back(formula, [inputs[at] for at in moving], grads)))
    return [found.get(at) for at in range(len(wanted))]


@contextlib.contextmanager
def _for_outer_transforms() -> Iterator[None]:
    """A node's `forward` runs with gradients off, but a transform around this one has yet to see the call."""
    with torch.enable_grad(), private.set_forward_gradients(True):
        yield


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one: Pass, shapes: Sequence[Shape], keys: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        noted = tape.thread.tape
        start = len(noted.steps) if noted else 0
        if keys is None:
            outputs = one.compute(tensors, shapes)
        else:
            outer = _for_outer_transforms() if private.transforms_are_active() else contextlib.nullcontext()
            with outer, private.below_autograd():
                arguments = list(tensors), flatten(shapes), one.call.text
                outputs = one.op.redispatch(keys & private.keys_below_autograd, *arguments)
        inputs, recipe = tensors[: len(one.reads)], _recipe(one, ctx.needs_input_grad[3:])
        saved: Sequence[Tensor | None] = ()
        constant = [output for output, at in zip(outputs, one.gives) if not one.operands[at].differentiable]
        ctx.mark_non_differentiable(*constant)
        if any(recipe.kept):
            saved = [tensor if is_kept else None for tensor, is_kept in zip((*inputs, *outputs), recipe.kept)]
            ctx.save_for_backward(*saved)
        if keys is not None or private.has_tangents():
            ctx.save_for_forward(*inputs)
        ctx.set_materialize_grads(False)
        sizes = [tensor.shape if has else () for tensor, has in zip(inputs, one.has_gradient)]
        ctx.kept = one, recipe, shapes, sizes if one.is_differentiable else shapes
        if noted:
            noted.is_final &= one.name == FORWARD  # The shapes of another's inputs may hold a number of boxes.
            constants = dict(name=one.name, shapes=flatten(sizes), call=one.call.text, wanted=recipe.wanted)
            node = tape.Node(noted.steps[start:], saved, constant, {"operator": one.gradients_op.name(), **constants})
            noted.steps[start:] = [tape.Step("node", node, tensors, {}, outputs)]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        one, recipe, told, sizes = ctx.kept
        tensors = [grad for grad in grads if grad is not None]
        if not tensors or not any(recipe.wanted):
            return (None,) * (3 + len(recipe.wanted))
        if len(tensors) < len(told):  # Some levels of a pyramid, or some gradients, were not used.
            grads = tuple(tensors[0].new_zeros(shape) if grad is None else grad for grad, shape in zip(grads, told))
        tensors = [*grads, *ctx.saved_tensors]
        if not torch.compiler.is_dynamo_compiling():  # Compiled autograd traces this method.
            return None, None, None, *_follow(recipe, one, tensors, sizes)
        found = iter(one.gradients_op(one.name, tensors, flatten(sizes), one.call.text, list(recipe.wanted)))
        return None, None, None, *[next(found) if is_wanted else None for is_wanted in recipe.wanted]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        """A linear pass moves by a term for each operand: itself, with that operand's tangent in its place."""
        (one, _, told, _), inputs, tangents = ctx.kept, ctx.saved_tensors, tangents[3:]
        if not one.is_linear:
            raise NotImplementedError(f"forward-mode derivatives of this {one.call.operator.title} are not supported")
        operands, terms = [one.call.slots[place].operand for place in one.reads], []
        moving = (
            operand
            for operand, tangent, has in zip(operands, tangents, one.has_gradient)
            if has and tangent is not None
        )
        with private.set_forward_gradients(True):  # For the transforms around this one.
            inputs = [torch.autograd.forward_ad.unpack_dual(tensor).primal for tensor in inputs]
            for name in dict.fromkeys(moving):
                swapped = [
                    tensor if operand != name else torch.zeros_like(tensor) if tangent is None else tangent
                    for tensor, operand, tangent in zip(inputs, operands, tangents)
                ]
                terms.append(run(one, swapped, told))
            terms = terms or [[like.zero_() for like in one.allocate(inputs, told)]]
            first, *others = (functools.reduce(torch.add, parts) for parts in zip(*terms))
            if len(tangents) > len(inputs) and tangents[-1] is not None:
                first = first + tangents[-1].view(-1, *[1] * (first.ndim - 2))
        return first, *others


# The `apply` that this passes over only serves function transforms, and is slow.
_apply = super(torch.autograd.Function, _Node).apply


def transposed(linear: Callable[[Tensor], Tensor], shape: Shape, grad: Tensor) -> Tensor:
    """The gradient of a linear function's argument, by autograd. It works inside a kernel, where that is off."""
    with private.with_autograd(), torch.enable_grad():
        argument = grad.new_zeros(shape).requires_grad_()
        return torch.autograd.grad(linear(argument), argument, grad)[0]
