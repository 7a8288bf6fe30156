"""Lowers a pass that takes an epilogue with the elementwise ops after it, and a weight gradient with its bias's.

Where the chosen implementation fuses nothing, as cuDNN does not, the ops stay, and TVM makes one kernel of them.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from tvm import relax

from ...ops.arguments import lay_out, take_apart
from ...runtime.workload import accumulator
from ..layer import OPS, Layer, resolve
from ..legalize import fuses, lowered, target_of
from ..views import as_dtype
from .activations import activation_of, cast_of
from .graph import Graph, dtype_of, number_in, op_name, reduced_axes, static_shape

_MOST_OPS = 24  # After one convolution. Each step's expression holds several copies of the one before.
_MOST_STEPS = 6


class _Step(NamedTuple):
    """One of epilogue.py's, or "affine": a run of ops with a number for each channel, each as (op, operand)."""

    name: str
    operand: Any = None


def fuse_epilogues(graph: Graph) -> None:
    """Of two convolutions whose results are added, the later takes the sum."""
    for var, call in graph.calls(backwards=True):
        if call.op.name in OPS and static_shape(var) is not None and call.ty.vdevice is None:
            layer = resolve(call)
            if layer.workload.takes_epilogue:
                _with_epilogue(graph, var, layer)
            elif layer.workload.takes_bias_gradient and not layer.is_chunked:
                _with_bias_gradient(graph, var, layer)


def _with_epilogue(graph: Graph, result: relax.Var, layer: Layer) -> None:
    chain = _Chain(graph, result, layer.workload.result_layout)
    last, steps = chain.longest()
    if not steps:
        return
    named = [one for step in steps for one in (chain.scale_and_bias(step.operand) if step.name == "affine" else [step])]
    fused = dataclasses.replace(layer.workload, epilogue=tuple(step.name for step in named))
    if fuses(fused, target := target_of(result.ty)):
        inputs = [*layer.inputs, *(step.operand for step in named if step.operand is not None)]
        graph.replace({last: lowered(graph.bb, layer._replace(workload=fused, inputs=inputs), target)})


class _Chain:
    """The ops after a convolution, as far as each is all that reads the one before."""

    def __init__(self, graph: Graph, result: relax.Var, layout: str) -> None:
        self._graph, self._result, self._dtype, self._shape = (
            graph,
            result,
            dtype_of(result),
            static_shape(result) or (),
        )
        self._channels = take_apart(layout, self._shape)[1]
        self._along_channels = lay_out(layout, 1, self._channels, [1] * (len(self._shape) - 2))

    def longest(self) -> tuple[relax.Var, list[_Step]]:
        """The last value in the result's dtype, and the steps to it."""
        value, steps = self._result, list[_Step]()
        best = value, steps
        for _ in range(_MOST_OPS):
            if (cast := cast_of(self._graph, value, self._dtype)) is not None:
                value = cast
            elif (found := self._next(value)) and static_shape(found[1]) == self._shape:
                step, value = found
                joins = step.name == "affine" and steps and steps[-1].name == "affine"
                steps = [*steps[:-1], _Step("affine", steps[-1].operand + step.operand)] if joins else [*steps, step]
            else:
                break
            if dtype_of(value) == self._dtype and len(steps) <= _MOST_STEPS:
                best = value, steps
        return best

    def _next(self, value: relax.Var) -> tuple[_Step, relax.Var] | None:
        graph = self._graph
        if found := activation_of(graph, value):
            return _Step(f"{found[0]}_activation"), found[1]
        if (reader := graph.only_reader(value)) is None or not (name := op_name(call := graph.values[reader])):
            return None
        others = [one for one in call.args if not one.same_as(value)]
        if len(others) != len(call.args) - 1:
            return None
        if name == "where" and call.args[2].same_as(value) and number_in(call.args[1]) == 0:
            test = graph.value(call.args[0])
            is_relus = op_name(test) == "less_equal" and number_in(test.args[1]) == 0
            saved = self._image(test.args[0]) if is_relus else None
            return None if saved is None else (_Step("relu_gradient", saved), reader)
        is_affine = name in ("add", "multiply") or (name == "subtract" and call.args[0].same_as(value))
        if is_affine and self._is_per_channel(others[0]):
            return _Step("affine", [(name, others[0])]), reader
        if name == "add" and (image := self._image(others[0])) is not None:
            return _Step("add", image), reader
        return None

    def _image(self, tensor: relax.Expr) -> relax.Expr | None:
        """As a tensor of the result's own shape and dtype."""
        fitting = (one for one in (tensor, self._graph.unwidened(tensor)) if dtype_of(one) == self._dtype)
        return next(fitting, None) if static_shape(tensor) == self._shape else None

    def _is_per_channel(self, tensor: relax.Expr) -> bool:
        shape = static_shape(tensor)
        return shape is not None and all(own in (1, full) for own, full in zip(shape[::-1], self._along_channels[::-1]))

    def scale_and_bias(self, run: list[tuple[str, relax.Expr]]) -> list[_Step]:
        """The run as one of each. They are worked out in the dtype of the sums, where no 16-bit range clips them."""
        bb, wide = self._graph.bb, accumulator(self._dtype)
        if len(run) == 1 and run[0][0] != "subtract":
            vectors = {"bias" if run[0][0] == "add" else "scale": self._vector(self._graph.unwidened(run[0][1]))}
        else:
            scale = bias = None
            for name, operand in run:
                vector = as_dtype(bb, self._vector(operand), wide)
                if name == "multiply":
                    scale, bias = vector if scale is None else scale * vector, None if bias is None else bias * vector
                else:
                    vector = vector if name == "add" else relax.op.negative(vector)
                    bias = vector if bias is None else bias + vector
            vectors = {name: bb.emit(one) for name, one in (("scale", scale), ("bias", bias)) if one is not None}
        return [
            _Step(name, one) if dtype_of(one) == self._dtype else _Step(f"wide_{name}", as_dtype(bb, one, wide))
            for name, one in vectors.items()
        ]

    def _vector(self, tensor: relax.Expr) -> relax.Expr:
        while op_name(view := self._graph.value(tensor)) == "reshape":
            tensor = view.args[0]
        if static_shape(tensor) == (self._channels,):
            return tensor
        flat = relax.op.reshape(tensor, [-1])
        is_whole = math.prod(static_shape(tensor) or ()) == self._channels
        return self._graph.bb.emit(flat if is_whole else relax.op.broadcast_to(flat, [self._channels]))


def _with_bias_gradient(graph: Graph, result: relax.Var, layer: Layer) -> None:
    workload = layer.workload
    for name, image in zip(("grad", "data"), layer.inputs):  # A transposed layer's incoming gradient is the second.
        if (total := _channel_sums(graph, image, workload.layout, dtype_of(result))) is not None:
            fused = dataclasses.replace(workload, bias_gradient=name)
            if not graph.depends_on(result, total) and fuses(fused, target := target_of(result.ty)):
                weights, sums = lowered(graph.bb, layer._replace(workload=fused, gives_tuple=True), target).fields
                graph.replace({result: weights, total: relax.op.reshape(sums, total.ty.shape)})
            return


def _converted(graph: Graph, value: relax.Var, dtype: str) -> relax.Var | None:
    """The variable that holds it in `dtype`, if only views and one cast lead there."""
    while dtype_of(value) != dtype:
        reader = graph.only_reader(value)
        if reader is None or op_name(graph.values[reader]) not in ("astype", "reshape", "permute_dims"):
            return None
        if dtype_of(reader) not in (dtype_of(value), dtype):
            return None
        value = reader
    return value


def _channel_sums(graph: Graph, image: relax.Expr, layout: str, dtype: str) -> relax.Var | None:
    """The variable in `dtype` that holds the image's sum for each channel."""
    if not isinstance(image, relax.Var):
        return None
    shape, readers = static_shape(image) or (), graph.readers(image)
    batch, _, pixels = take_apart(layout, range(len(shape)))
    summed = [axis for axis in (batch, *pixels) if shape[axis] > 1]
    for copy in [image, *(one for one in readers if graph.unwidened(one).same_as(image))]:
        for total in graph.readers(copy):
            call = graph.values[total]
            if op_name(call) != "sum" or [axis for axis in reduced_axes(call) if shape[axis] > 1] != summed:
                continue
            if (converted := _converted(graph, total, dtype)) is not None:
                return converted
    return None
