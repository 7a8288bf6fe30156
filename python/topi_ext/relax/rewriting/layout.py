"""Runs a channels-first network channels last. Its arguments and results keep their layout.

A variable keeps its type, and becomes a permutation of the new value. Readers that can take that value skip the
permutation, so it survives only at the network's edges.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from ...ops.arguments import SPATIAL_LETTERS
from ...ops.filter_layers import kernel_layout
from ...ops.operator import FORWARD, Plain, Weights
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, NARROW_DTYPES
from ..layer import OPS, SHAPE_OPERAND, attributes, plain, resolve
from .graph import ELEMENTWISE, Graph, is_tensor, op_name, reduced_axes, static_shape, with_arguments

_RANKS = (4, 5)
_MANY_LAYERS = 4
_REDUCTIONS = ("sum", "mean", "variance", "max", "min")


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    """Also each channels-first axis's place in a channels-last tensor."""
    return [0, rank - 1, *range(1, rank - 1)]


def _axes_of(permutation: relax.Call) -> list[int]:
    rank, axes = permutation.ty.ndim, permutation.attrs.axes
    return list(range(rank))[::-1] if axes is None else [axis % rank for axis in plain(axes)]


def _permuted(tensor: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    return tensor if list(axes) == sorted(axes) else relax.op.permute_dims(tensor, list(axes))


def _shape_last(shape: relax.Expr) -> relax.Expr:
    lengths = list(shape.ty.values)
    return relax.ShapeExpr([lengths[axis] for axis in _to_last(len(lengths))])


def to_channels_last(graph: Graph) -> None:
    layouts = _Layouts(graph)
    for var, call in graph.calls():
        if (value := layouts.ours(call) if call.op.name in OPS else layouts.stock(call)) is not None:
            graph.replace({var: value})


def _applies_filters(call: relax.Call) -> bool:
    op = OPS.get(call.op.name)
    kinds = op.operator.operands.values() if op and op.pass_name == FORWARD else ()
    return any(isinstance(kind, Weights) for kind in kinds)


def to_faster_layout(graph: Graph) -> None:
    """Tensor cores read 16-bit images channels last. A few layers would not repay the copies at the network's edges."""
    layers = (resolve(call).workload for _, call in graph.calls() if _applies_filters(call))
    if sum(w.groups == 1 and w.dtype in NARROW_DTYPES and w.layout == CHANNELS_FIRST for w in layers) >= _MANY_LAYERS:
        to_channels_last(graph)


class _Layouts:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._bb = graph, graph.bb
        self._copies: dict[tuple[relax.Expr, int], relax.Var] = {}

    def _is_last(self, tensor: relax.Expr) -> bool:
        """Whether it is a channels-first copy of a channels-last tensor."""
        value = self._graph.value(tensor)
        is_image = op_name(value) == "permute_dims" and value.ty.ndim in _RANKS
        return is_image and _axes_of(value) == _to_first(value.ty.ndim)

    def _last(self, tensor: relax.Expr, rank: int) -> relax.Expr:
        """A tensor of fewer axes is one that broadcasts to `rank` of them."""
        if not is_tensor(tensor) or tensor.ty.ndim == 0:
            return tensor
        if tensor.ty.ndim == rank and self._is_last(tensor):
            return self._graph.value(tensor).args[0]
        if op_name(value := self._graph.value(tensor)) == "broadcast_to" and len(static_shape(tensor) or ()) == rank:
            return relax.op.broadcast_to(self._last(value.args[0], rank), _shape_last(value.args[1]))
        if self._copies.get((tensor, rank)) not in self._graph.values:
            added = list(range(rank - tensor.ty.ndim))
            whole = relax.op.expand_dims(tensor, added) if added else tensor
            self._copies[tensor, rank] = self._bb.emit(relax.op.permute_dims(whole, _to_last(rank)))
        return self._copies[tensor, rank]

    def _first(self, result: relax.Expr, rank: int) -> relax.Expr:
        """Among several outputs, those of another rank are no images."""
        result = self._bb.emit(result)
        if isinstance(result.ty, relax.TupleType):
            return relax.Tuple([self._first(result[place], rank) for place in range(len(result.ty.fields))])
        return relax.op.permute_dims(result, _to_first(rank)) if result.ty.ndim == rank else result

    def ours(self, call: relax.Call) -> relax.Expr | None:
        """A forward pass with no filter, such as a resize, follows its input."""
        op, w = OPS[call.op.name], resolve(call).workload
        given, kinds = op.arguments_of(call), op.operator.operands
        if not all(name == SHAPE_OPERAND or is_tensor(one) for name, one in given.items()):
            return None  # A pyramid.
        rank = call.args[0].ty.ndim
        if rank not in _RANKS or w.layout != CHANNELS_FIRST or "out_layout" in attributes(call):
            return None
        if SHAPE_OPERAND in given and not isinstance(given[SHAPE_OPERAND].ty, relax.ShapeType):
            return None
        filters = [name for name, kind in kinds.items() if isinstance(kind, Weights)]
        images = [name for name in given if name in kinds and not isinstance(kinds[name], Weights | Plain)]
        if not filters and op.pass_name == FORWARD and not any(self._is_last(given[name]) for name in images):
            return None
        letters = SPATIAL_LETTERS[rank - 2]
        changes: dict[str, Any] = {name: self._last(given[name], rank) for name in images} | {"layout": f"N{letters}C"}
        if SHAPE_OPERAND in given:
            changes[SHAPE_OPERAND] = _shape_last(given[SHAPE_OPERAND])
        first_result = op.operator.passes[op.pass_name].gives[0]
        if isinstance(kinds[first_result], Plain):  # Such as a grid's gradient, which has the same axes in any layout.
            return op.changed(call, **changes)
        if filters:  # As PyTorch lays them out, which the shipped logs are of.
            shape = w.groups * w.out_channels, w.in_channels, *w.kernel
            order = kernel_layout(shape, CHANNELS_LAST) if w.kernel_layout == "OIK" else w.kernel_layout
            changes["kernel_layout"] = order.replace("K", letters)
            if order != w.kernel_layout:
                changes |= {name: self._last(given[name], rank) for name in filters if name in given}
            elif first_result in filters:
                return op.changed(call, **changes)
        return self._first(op.changed(call, **changes), rank)

    def stock(self, call: relax.Call) -> relax.Expr | None:
        name = op_name(call)
        if name in ELEMENTWISE:
            rank = call.ty.ndim
            follows = any(self._is_last(one) and one.ty.ndim == rank for one in call.args)
            return (
                self._first(with_arguments(call, *(self._last(one, rank) for one in call.args)), rank)
                if follows
                else None
            )
        if name == "concat":
            return self._concat(call)
        if not call.args or not self._is_last(call.args[0]):
            return None
        rank = call.args[0].ty.ndim
        x, places = self._last(call.args[0], rank), _to_first(rank)
        if name == "permute_dims":
            return _permuted(x, [places[axis] for axis in _axes_of(call)])
        if name in _REDUCTIONS:
            axes = reduced_axes(call)
            reduced = getattr(relax.op, name)(x, sorted(places[axis] for axis in axes), call.attrs.keepdims)
            kept = [places[axis] for axis in range(rank) if call.attrs.keepdims or axis not in axes]
            return _permuted(reduced, [sorted(kept).index(place) for place in kept])
        moved = _ALONG_AXES[name](call, x, places) if name in _ALONG_AXES else None
        return None if moved is None else self._first(moved, rank)

    def _concat(self, call: relax.Call) -> relax.Expr | None:
        parts, rank = self._graph.value(call.args[0]), call.ty.ndim
        if not isinstance(parts, relax.Tuple) or call.attrs.axis is None or not any(map(self._is_last, parts.fields)):
            return None
        joined = relax.op.concat([self._last(one, rank) for one in parts.fields], _to_first(rank)[call.attrs.axis])
        return self._first(joined, rank)


def _slice(call: relax.Call, x: relax.Expr, places: list[int]) -> relax.Expr | None:
    if not isinstance(call.args[1], relax.Tuple):
        return None
    axes = relax.Tuple([relax.prim_value(places[plain(axis)]) for axis in call.args[1].fields])
    return with_arguments(call, x, axes, *call.args[2:])


def _take(call: relax.Call, x: relax.Expr, places: list[int]) -> relax.Expr | None:
    keeps_rank = call.attrs.axis is not None and call.ty.ndim == len(places)
    return relax.op.take(x, call.args[1], places[call.attrs.axis], call.attrs.mode) if keeps_rank else None


def _pad(call: relax.Call, x: relax.Expr, places: list[int]) -> relax.Expr:
    widths = plain(call.attrs.pad_width)
    moved = [side for axis in _to_last(len(places)) for side in widths[2 * axis : 2 * axis + 2]]
    return relax.op.nn.pad(x, moved, call.attrs.pad_mode, call.attrs.pad_value)


# The same call on a channels-last tensor, from the place there of each axis.
_ALONG_AXES: dict[str, Callable[[relax.Call, relax.Expr, list[int]], relax.Expr | None]] = {
    "split": lambda call, x, places: relax.op.split(x, plain(call.attrs.indices_or_sections), places[call.attrs.axis]),
    "nn.softmax": lambda call, x, places: relax.op.nn.softmax(x, places[call.attrs.axis]),
    "nn.log_softmax": lambda call, x, places: relax.op.nn.log_softmax(x, places[call.attrs.axis]),
    "strided_slice": _slice,
    "take": _take,
    "nn.pad": _pad,
}
