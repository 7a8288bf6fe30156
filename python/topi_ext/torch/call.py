"""A call of an operator on PyTorch tensors, apart from their sizes, and each of its passes."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..ops.operator import FORWARD, Axis, Operator, Plain
from ..runtime.workload import CHANNELS_FIRST, Workload, freeze
from . import private, routes, tape
from .kernel import Kernel, Signature
from .tensors import Flags, Shape, current_flags, dtype_name, empty


class Slot(NamedTuple):
    """One tensor of a call. Its gradient has the same dtype and layout."""

    operand: str
    dtype: str
    layout: str


_BIAS = Plain("bias", Axis.WEIGHTS)


class Site(NamedTuple):
    """What a pass learns only when it runs."""

    pass_name: str
    shapes: dict[str, list[Shape]]  # By operand: of those that it reads, and those that it was told the shapes of.
    first: Tensor
    flags: Flags
    adds_bias: bool
    summed: str | None  # The operand whose sum for each channel, the gradient of a bias, it is to give as well.

    def shape(self, operand: str) -> tuple[int, ...]:
        return tuple(self.shapes[operand][0])


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """An operator's subclass adds its attributes, as plain data. It hashes by identity, so keep each one."""

    operator: ClassVar[Operator]
    when_empty: ClassVar[float] = 0.0  # The result where there is no image to read.
    stock_is_taped: ClassVar[bool] = False  # Whether `stock` keeps to tape.py, so that native code can repeat it.
    slots: tuple[Slot, ...]
    bias: str | None  # The dtype of a bias, which follows the tensors of the pass that adds it.
    rerouted: bool  # It takes the place of a stock call, whose kernel may then run instead.

    def workload(self, site: Site) -> Workload:
        """Raises TypeError or ValueError, naming the argument. It may take a bias last, or give its gradient last."""
        raise NotImplementedError

    def result_shape(self, site: Site) -> Shape:
        """That of the one pass that need not be told it. The sizes may be symbolic."""
        raise NotImplementedError

    def result_shapes(self, site: Site) -> Sequence[Shape]:
        """Of all that this pass gives. Those past the end, such as an index, are like the first."""
        return [self.result_shape(site)]

    def reads(self, pass_name: str) -> Sequence[str]:
        """The operands that a pass reads, where the call has them."""
        return self.operator.passes[pass_name].reads

    def gives(self, pass_name: str) -> Sequence[str]:
        """The operands that a pass gives, or whose gradients it does, where the call has them."""
        return self.operator.passes[pass_name].gives

    def wanting(self, operands: Collection[str]) -> Self:
        """The call whose backward passes are to give the gradients of these operands, and as few others as they can."""
        return self

    @property
    def updated(self) -> Sequence[str]:
        """The operands that the forward pass overwrites. They take its workload's last outputs, which have no slot."""
        return ()

    def reading(self, grad: Tensor) -> Self:
        """The call whose backward passes are to take this gradient of its result."""
        return self

    def differentiable_pass(self, site: Site, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A backward pass by PyTorch's operators, by operand. It gives a call that is not linear higher derivatives."""
        raise NotImplementedError(f"second derivatives of this {self.operator.title} are not supported")

    def stock(self, site: Site, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The pass by PyTorch's own kernels, in any dtype and layout."""
        raise NotImplementedError

    def stock_reason(self, workload: Any) -> str | None:
        """Why the stock kernel is likely to be the faster, where nothing was measured."""
        return None

    def stock_stands_in(self, workload: Any) -> bool:
        """Whether the stock kernel may make a direct call: it is one of our implementations, by another way."""
        return False

    def slot(self, operand: str) -> Slot:
        return next(slot for slot in self.slots if slot.operand == operand)

    @functools.cached_property
    def passes(self) -> dict[str, "Pass"]:
        return {name: Pass(self, name) for name in self.operator.passes}

    @functools.cached_property
    def text(self) -> str:
        """The call as the last argument of our `torch.library` operators."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return json.dumps(fields, default=repr)

    @classmethod
    @functools.lru_cache(4096)
    def parse(cls, text: str) -> Self:
        fields = {name: freeze(value) for name, value in json.loads(text).items()}
        return cls(tuple(Slot(*slot) for slot in fields.pop("slots")), **fields)


class Pass:
    """Its methods take the tensors that it reads, then any bias, and the `shapes` of those that it gives.

    Where `Call.result_shape` knows the result's, `shapes` may be empty, or hold only its last axes.
    With `summed`, as in `Site`, there is one more output.
    """

    def __init__(self, call: Call, name: str) -> None:
        self.call, self.name, operator = call, name, call.operator
        operands = [slot.operand for slot in call.slots]
        self.reads, self.gives = (
            [place for wanted in names for place, operand in enumerate(operands) if operand == wanted]
            for names in (call.reads(name), call.gives(name))
        )
        self.updated = tuple(self.reads.index(operands.index(one)) for one in call.updated if name == FORWARD)
        self.operands = [operator.operands[operand] for operand in operands]
        self.is_linear = operator.is_linear_with(operands)
        self.is_differentiable = name == FORWARD or self.is_linear
        self.has_gradient = (*(self.operands[place].differentiable for place in self.reads), True)  # As a bias has.
        self.op, self.gradients_op = (
            getattr(torch.ops.topi_ext, f"{operator.name}_{end}").default for end in (name, "gradients")
        )
        self._per_box = tuple(self.operands[place].first_axis is Axis.BOXES for place in self.reads + self.gives)
        self._boxes_at = self._per_box.index(True) if any(self._per_box) else None
        self._layouts = tuple(call.slots[place].layout for place in self.gives)

    def site(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], summed: str | None = None) -> Site:
        known: dict[str, list[Shape]] = {}
        for place, shape in [*zip(self.reads, (tensor.shape for tensor in tensors)), *zip(self.gives, shapes)]:
            known.setdefault(self.call.slots[place].operand, []).append(shape)
        return Site(self.name, known, tensors[0], Flags(*current_flags()), len(tensors) > len(self.reads), summed)

    def route(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], summed: str | None = None) -> routes.Route:
        if self._boxes_at is None:
            forms: list[Any] = [(tensor.shape, tensor.dtype, tensor.get_device()) for tensor in tensors]
        else:
            boxes = tensors[self._boxes_at].shape[:1]
            forms = [
                ((one.shape[:1] == boxes, one.shape[1:]) if per_box else one.shape, one.dtype, one.get_device())
                for one, per_box in zip(tensors, self._per_box)
            ]
        known, key = routes.known(), (self, summed, tensors[0].stride(), current_flags(), *shapes, *forms)
        return known.by_call.get(key) or known.add(
            key, self._new_route(tensors, shapes, self.site(tensors, shapes, summed))
        )

    def _new_route(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], site: Site) -> routes.Route:
        shown = tuple(tuple(shape) for operand in self.call.operator.operands for shape in site.shapes.get(operand, ()))
        try:
            signature: Signature | str = self.signature(tensors, shapes, site)
        except (TypeError, ValueError) as error:
            if not self.call.rerouted:
                raise
            signature = str(error)
        return routes.Route(self.call, site.flags, shown, tensors[0], signature)

    def signature(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], site: Site) -> Signature:
        """Checks that the tensors are those of the pass's workload."""
        fused, operands = self.call.workload(site), [self.operands[place] for place in self.reads + self.gives]
        workload, signature = fused.plain, self._signature_of(fused.plain, site)
        wanted = signature.shapes
        if self._boxes_at is not None:
            boxes = tensors[self._boxes_at].shape[:1]
            wanted = [(*boxes, *shape[1:]) if per_box else shape for shape, per_box in zip(wanted, self._per_box)]
        expected = [
            (one.keyword or spec.name, shape, spec.dtype) for one, shape, spec in zip(operands, wanted, workload.inputs)
        ]
        expected += [("bias", wanted[len(self.reads)][1:2], self.call.bias or "")] * (len(tensors) > len(self.reads))
        for (name, shape, dtype), tensor in zip(expected, tensors, strict=True):
            if (dtype_name(tensor.dtype), tensor.device) != (dtype, signature.device):
                raise TypeError(f"{name} must be {dtype} on {signature.device}, got {tensor.dtype} on {tensor.device}")
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        if any(shape[-len(told) :] != tuple(told) for shape, told in zip(wanted[len(self.reads) :], shapes)):
            raise ValueError(f"the results have the shapes {wanted[len(self.reads) :]}, not {list(shapes)}")
        return signature if fused is workload else self._signature_of(fused, site)._replace(plain=signature)

    def _signature_of(self, workload: Workload, site: Site) -> Signature:
        read, given = (
            [self.operands[place] for place in places] + [_BIAS] * (len(specs) - len(places))
            for places, specs in ((self.reads, workload.inputs), (self.gives, workload.outputs))
        )
        layouts, promised = tuple(one.layout(workload) for one in read + given), (*self._layouts, CHANNELS_FIRST)
        per_box = tuple(one.first_axis is Axis.BOXES for one in read + given)
        given = given[: len(given) - len(self.updated)]
        results = tuple(
            wanted if one.first_axis is Axis.WEIGHTS else one.layout(workload) for one, wanted in zip(given, promised)
        )
        extras, promised = (site.adds_bias, site.summed), promised[: len(given)]
        return Signature(workload, site.first.device, layouts, results, promised, extras, per_box, self.updated)

    def kernel(
        self,
        tensors: Sequence[Tensor],
        shapes: Sequence[Shape],
        summed: str | None = None,
        stock: Callable | None = None,
    ) -> Kernel | None:
        """Counts a call, and gives the kernel that is to make it. None stands for the stock one.

        `stock` makes the call for a trial, if the caller has a better way than `Call.stock`.
        """
        route = self.route(tensors, shapes, summed)
        if self._boxes_at is not None and not tensors[self._boxes_at].shape[0]:
            return None
        for_trials: list[Tensor] = []  # With copies of those that the pass overwrites.

        def trial(one: Kernel | None) -> Sequence[Tensor]:
            if not for_trials:
                for_trials.extend(one.clone() if at in self.updated else one for at, one in enumerate(tensors))
            return stock() if stock and not one else self.compute_with(one, for_trials, shapes, summed)

        return route.take_call(tensors[0], trial)

    def compute(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], summed: str | None = None) -> list[Tensor]:
        """The operator's kernel, below autograd."""
        return self.compute_with(self.kernel(tensors, shapes, summed), tensors, shapes, summed)

    def compute_with(
        self, kernel: Kernel | None, tensors: Sequence[Tensor], shapes: Sequence[Shape], summed: str | None = None
    ) -> list[Tensor]:
        """PyTorch does what the kernel leaves out: the bias, its gradient, or a change of layout."""
        inputs = tensors[: kernel.input_count if kernel else len(self.reads)]
        outputs = tape.launch(kernel, inputs) if kernel else self.without_kernel(inputs, shapes)
        is_laid_out = kernel is None or kernel.signature.results == kernel.signature.promised
        if len(tensors) > len(inputs):
            return [tape.with_bias(outputs[0], tensors[-1], None if is_laid_out else self._layouts[0])]
        if not is_laid_out:
            outputs = list(map(tape.laid_out, outputs, self._layouts))
        if summed and len(outputs) == len(self.gives):
            grad = tensors[self.call.operator.passes[self.name].reads.index(summed)]
            return [*outputs, tape.bias_gradient(grad, getattr(torch, str(self.call.bias)))]
        return outputs

    def without_kernel(self, inputs: Sequence[Tensor], shapes: Sequence[Shape]) -> list[Tensor]:
        is_empty = any(0 in shape for shape in (*(tensor.shape for tensor in inputs), *shapes))
        # A level of a feature pyramid often has no boxes. Other empty calls are rare, and their shapes may vary.
        has_no_boxes = self._boxes_at is not None and not inputs[self._boxes_at].shape[0]
        if not (has_no_boxes if is_empty else self.call.stock_is_taped):
            tape.abandon()
        if is_empty:
            value = self.call.when_empty if self.name == FORWARD else 0
            outputs = self.allocate(inputs, shapes, "meta")
            return [tape.filled(one, value if one.is_floating_point() else 0, inputs[0]) for one in outputs]
        with private.without_autocast():
            results = self.call.stock(self.site(inputs, shapes), inputs)
        slots = (self.call.slots[place] for place in self.gives)
        return [
            tape.laid_out(tape.converted(one, getattr(torch, slot.dtype)), slot.layout)
            for one, slot in zip(results, slots)
        ]

    def allocate(self, tensors: Sequence[Tensor], shapes: Sequence[Shape], device: str | None = None) -> list[Tensor]:
        """The outputs, with no values yet. By default they are on the tensors' device."""
        if not shapes or len(shapes[0]) != tensors[0].ndim:
            shapes = self.call.result_shapes(self.site(tensors, shapes))
        padded = [*shapes, *[shapes[0]] * len(self.gives)]
        slots = (self.call.slots[place] for place in self.gives)
        return [
            empty(shape, slot.layout, slot.dtype, device or tensors[0].device) for slot, shape in zip(slots, padded)
        ]
