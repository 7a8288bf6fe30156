"""The nodes that become a normalisation. Those with a symbolic shape stay with TVM."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import relax

from ...ops.normalisation import OPERATOR
from ...ops.operator import FORWARD, RESULT
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, FLOAT_DTYPES, accumulator
from .. import gradients, op
from ..layer import plain, shape_of
from ..onnx_nodes import by_tvm
from ..translation import Translation, exported_arguments
from ..views import as_dtype


def _reshaped(bb: relax.BlockBuilder, tensor: relax.Expr, shape: Sequence[Any]) -> relax.Expr:
    tensor = bb.normalize(tensor)
    return tensor if shape_of("tensor", tensor.ty) == tuple(shape) else bb.emit(relax.op.reshape(tensor, list(shape)))


def _is_static(tensor: relax.Expr) -> bool:
    """And of floats, and not empty."""
    lengths = getattr(tensor.ty.shape, "values", None)
    is_known = lengths is not None and all(isinstance(length, int) and length for length in shape_of("data", tensor.ty))
    return is_known and str(tensor.ty.dtype) in FLOAT_DTYPES


def _around(shape: Sequence[int], start: int, stop: int) -> tuple[int, ...]:
    """The shape in which these axes are axis 1."""
    before, inside, after = (math.prod(part) for part in (shape[:start], shape[start:stop], shape[stop:]))
    return (before, inside) if after == 1 else (before, inside, after)


def _parameter_dtype(data: relax.Expr, *parameters: relax.Expr | None) -> str:
    dtype = str(data.ty.dtype)
    return dtype if all(one is None or str(one.ty.dtype) == dtype for one in parameters) else accumulator(dtype)


def _vectors(bb: relax.BlockBuilder, data: relax.Expr, *tensors: Any) -> list[Any]:
    """Flat, and in one dtype that goes with the data's."""
    tensors = tuple(None if one is None else bb.normalize(one) for one in tensors)
    dtype = _parameter_dtype(data, *tensors)
    return [
        None if one is None else as_dtype(bb, _reshaped(bb, one, [math.prod(shape_of("weight", one.ty))]), dtype)
        for one in tensors
    ]


def _fields(bb: relax.BlockBuilder, call: relax.Expr) -> list[relax.Expr]:
    made = bb.emit(call)
    return [bb.emit(relax.TupleGetItem(made, place)) for place in range(len(made.ty.fields))]


def _moved(bb: relax.BlockBuilder, old: Sequence[Any], found: Sequence[Any], momentum: float, length: int) -> list[Any]:
    """Relax's and ONNX's running statistics, which follow the biased variance, from the batch's unbiased ones."""
    new = []
    for before, value, share in zip(old, found, (momentum, momentum * (length - 1) / length)):
        wide = str(value.ty.dtype)
        kept = as_dtype(bb, bb.normalize(before), wide) * relax.const(1 - momentum, wide)
        new.append(as_dtype(bb, bb.emit(kept + value * relax.const(share, wide)), str(before.ty.dtype)))
    return new


# Relax's own ops.


class _Reshaped(NamedTuple):
    """In place of a `View`: a tensor of type `ty`, which our op takes in another shape or dtype."""

    ty: relax.TensorType
    shape: Sequence[int]
    dtype: str

    def our_shape(self, name: str) -> Sequence[int]:
        return self.shape

    def stand_in(self, name: str) -> relax.Var:
        return relax.Var(name, relax.TensorType(list(self.shape), self.dtype, self.ty.vdevice))

    def to_ours(self, bb: relax.BlockBuilder, tensor: relax.Expr) -> relax.Expr:
        return as_dtype(bb, _reshaped(bb, tensor, self.shape), self.dtype)

    def to_theirs(self, bb: relax.BlockBuilder, tensor: relax.Expr) -> relax.Expr:
        return as_dtype(bb, _reshaped(bb, bb.emit(tensor), shape_of("tensor", self.ty)), str(self.ty.dtype))


class _WithRunningStatistics(Translation):
    """Our call has a momentum of 1, and so gives the batch's own statistics."""

    def emit(self, bb: relax.BlockBuilder, stock: relax.Call) -> relax.Expr:
        result, _, _, *found = _fields(bb, self._call(bb, stock))
        length = math.prod(self.output.our_shape("result")) // shape_of("mean", found[0].ty)[0]
        running = _moved(bb, stock.args[3:], found, float(stock.attrs.momentum), length)
        return relax.Tuple([self.output.to_theirs(bb, result), *running])

    def partials(self, bb: relax.BlockBuilder, stock: relax.Call, grad: relax.Expr) -> gradients.Partials:
        return super().partials(bb, stock, bb.emit(relax.TupleGetItem(grad, 0)))


def _translated(call: relax.Call, function: Callable[..., Any], shape: Sequence[int], **keywords: Any) -> Translation:
    data, weight, bias, *running = call.args
    if not (call.attrs.center and call.attrs.scale):
        raise ValueError("center and scale must be true")
    dtype, inputs = str(data.ty.dtype), {}
    inputs["data"] = _Reshaped(data.ty, shape, dtype)
    for name, tensor in zip(("weight", "bias", "running_mean", "running_var"), (weight, bias, *running)):
        own = accumulator(dtype) if name.startswith("running") else _parameter_dtype(data, weight, bias)
        inputs[name] = _Reshaped(tensor.ty, [math.prod(shape_of(name, tensor.ty))], own)
    kind: Any = _WithRunningStatistics if running else Translation
    keywords["eps"] = float(call.attrs.epsilon)
    return kind(function, inputs, inputs["data"], keywords, keywords.get("training") is False)


def _static_shape(call: relax.Call) -> tuple[int, ...]:
    if not _is_static(call.args[0]):
        raise ValueError(f"data must be floats with a static shape that is not empty, got {call.args[0].ty}")
    return shape_of("data", call.args[0].ty)


def _batch_norm(call: relax.Call) -> Translation:
    shape = _static_shape(call)
    axis = call.attrs.axis % len(shape)
    is_image = len(shape) > 1 and axis in (1, len(shape) - 1)
    layout = CHANNELS_LAST if is_image and axis > 1 else CHANNELS_FIRST
    shape = shape if is_image else _around(shape, axis, axis + 1)
    return _translated(call, op.batch_norm, shape, layout=layout, training=bool(call.attrs.training), momentum=1.0)


def _layer_norm(call: relax.Call) -> Translation:
    shape = _static_shape(call)
    axes = [axis % len(shape) for axis in plain(call.attrs.axes)]
    if axes != list(range(axes[0], axes[0] + len(axes))):
        raise ValueError(f"axes must follow each other, got {axes}")
    return _translated(call, op.layer_norm, _around(shape, axes[0], axes[-1] + 1), layout=CHANNELS_FIRST)


def _within_images(call: relax.Call) -> Translation:
    shape = _static_shape(call)
    channel, axes = call.attrs.channel_axis % len(shape), {axis % len(shape) for axis in plain(call.attrs.axes)}
    if channel not in (1, len(shape) - 1) or axes != set(range(1, len(shape))) - {channel}:
        raise ValueError("channel_axis must be the second or the last, and axes all but that one and the first")
    layout = CHANNELS_FIRST if channel == 1 else CHANNELS_LAST
    if call.op.name == "relax.nn.instance_norm":
        return _translated(call, op.instance_norm, shape, layout=layout)
    return _translated(call, op.group_norm, shape, layout=layout, num_groups=int(call.attrs.num_groups))


# ONNX's nodes.


def _onnx(name: str, convert: Callable[..., relax.Expr | None]) -> Callable[..., relax.Expr]:
    """`convert` gives None for a node that TVM's converter is to take."""

    def converter(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
        data, eps = bb.normalize(inputs[0]), attrs.get("epsilon", 1e-5)
        tensors = [None if one is None else bb.normalize(one) for one in inputs[1:]]
        if _is_static(data) and (result := convert(bb, data, tensors, eps, attrs, opset)) is not None:
            return result
        attrs = attrs | {"momentum": 1 - attrs.get("momentum", 0.9)}  # TVM would pass it on as it is.
        return by_tvm(name, bb, inputs, attrs, params, opset)

    return converter


def _onnx_batch(bb: relax.BlockBuilder, data: Any, tensors: Any, eps: float, attrs: Any, opset: int) -> Any:
    shape, wide = shape_of("X", data.ty), accumulator(str(data.ty.dtype))
    if not attrs.get("training_mode") or len(shape) < 2 or (length := math.prod(shape) // shape[1]) == 1:
        return None
    running = (as_dtype(bb, one, wide) for one in tensors[2:])
    result, _, _, *found = _fields(bb, op.batch_norm(data, *_vectors(bb, data, *tensors[:2]), *running, True, 1.0, eps))
    return relax.Tuple([result, *_moved(bb, tensors[2:], found, 1 - attrs.get("momentum", 0.9), length)])


def _onnx_instance(bb: relax.BlockBuilder, data: Any, tensors: Any, eps: float, attrs: Any, opset: int) -> Any:
    if math.prod(shape_of("input", data.ty)[2:]) == 1:
        return None
    return _fields(bb, op.instance_norm(data, *_vectors(bb, data, *tensors), eps=eps))[0]


def _onnx_group(bb: relax.BlockBuilder, data: Any, tensors: Any, eps: float, attrs: Any, opset: int) -> Any:
    groups, channels = attrs["num_groups"], shape_of("X", data.ty)[1]
    if opset < 21 and 0 < groups < channels:  # A group's channels shared their scale and bias.
        tensors = [
            relax.op.broadcast_to(_reshaped(bb, one, [groups, 1]), [groups, channels // groups]) for one in tensors
        ]
    return _fields(bb, op.group_norm(data, groups, *_vectors(bb, data, *tensors), eps))[0]


def _onnx_layer(bb: relax.BlockBuilder, data: Any, tensors: Any, eps: float, attrs: Any, opset: int) -> Any:
    shape = shape_of("X", data.ty)
    axis = attrs.get("axis", -1) % len(shape)
    fits = all(one is None or shape_of("Scale", one.ty) == shape[axis:] for one in tensors)
    result, *statistics = _over_last_axes(bb, data, len(shape) - axis, tensors if fits else [], eps)
    for apply, tensor in zip((relax.op.multiply, relax.op.add), () if fits else tensors):  # They broadcast.
        result = result if tensor is None else bb.emit(apply(result, tensor))
    return relax.Tuple([result, *(as_dtype(bb, one, "float32") for one in statistics)])


def _over_last_axes(bb: relax.BlockBuilder, data: Any, axes: int, parameters: Any, eps: float) -> list[relax.Expr]:
    """The statistics keep those axes, with length 1."""
    shape = shape_of("input", data.ty)
    rows = _reshaped(bb, data, _around(shape, len(shape) - axes, len(shape)))
    result, *statistics = _fields(bb, op.layer_norm(rows, *_vectors(bb, data, *parameters), eps=eps))
    return [_reshaped(bb, result, shape), *(_reshaped(bb, one, [*shape[:-axes], *[1] * axes]) for one in statistics)]


# The nodes of an exported program.


def _exported(convert: Callable[..., list[relax.Expr] | None]) -> Callable[..., relax.Expr]:
    """`convert` gives None for a node that TVM's converter is to take."""

    def converter(node: Any, importer: Any) -> relax.Expr:
        bb, given = importer.block_builder, exported_arguments(node, importer)
        if (results := convert(bb, bb.normalize(given["input"]), given, node)) is None:
            return importer.create_convert_map()[node.target.__name__](node)
        dtypes = (str(like.dtype).removeprefix("torch.") for like in node.meta["val"])
        return bb.emit(relax.Tuple([as_dtype(bb, bb.normalize(one), dtype) for one, dtype in zip(results, dtypes)]))

    return converter


def _torch_batch(bb: relax.BlockBuilder, data: Any, given: dict[str, Any], node: Any) -> list[relax.Expr]:
    """In evaluation it is elementwise, and TVM can fuse it with its neighbours."""
    running = [given.get("running_mean"), given.get("running_var")]
    if given.get("training") and _is_static(data):
        vectors = *_vectors(bb, data, given["weight"], given["bias"]), *_vectors(bb, data, *running)
        return _fields(bb, op.batch_norm(data, *vectors, True, given["momentum"], given["eps"]))
    wide, axes = accumulator(str(data.ty.dtype)), [0, *range(2, data.ty.ndim)]
    x = as_dtype(bb, data, wide)
    old: list[Any] = [None if one is None else as_dtype(bb, bb.normalize(one), wide) for one in running]

    def spread(vector: Any) -> Any:
        return bb.emit(relax.op.reshape(as_dtype(bb, bb.normalize(vector), wide), [-1, *[1] * (data.ty.ndim - 2)]))

    mean, variance = (relax.op.mean(x, axes), relax.op.variance(x, axes)) if given.get("training") else old
    rstd = bb.emit(relax.op.rsqrt(relax.op.add(variance, relax.const(given["eps"], wide))))
    result = (x - spread(mean)) * spread(rstd)
    result = result if given["weight"] is None else result * spread(given["weight"])
    results = [result if given["bias"] is None else result + spread(given["bias"]), mean, rstd]
    if given.get("training") and old[0] is not None:
        length = relax.op.sum(relax.op.ones_like(x), axes)
        found = mean, variance * length / (length - relax.const(1, wide))
        share = relax.const(given["momentum"], wide)
        return [*results, *(before + (value - before) * share for before, value in zip(old, found))]
    return [*results, *old]


def _torch_group(bb: relax.BlockBuilder, data: Any, given: dict[str, Any], node: Any) -> list[relax.Expr] | None:
    if not _is_static(data):
        return None
    parameters = _vectors(bb, data, given["weight"], given["bias"])
    result, mean, rstd = _fields(bb, op.group_norm(data, given["group"], *parameters, given["eps"]))
    if any(user.args[1] and user.users for user in node.users):  # In PyTorch, these statistics have a gradient.
        x = as_dtype(bb, bb.emit(relax.op.reshape(data, [given["N"], given["group"], -1])), str(mean.ty.dtype))
        mean, eps = relax.op.mean(x, 2), relax.const(given["eps"], str(mean.ty.dtype))
        rstd = relax.op.rsqrt(relax.op.variance(x, 2) + eps)
    return [result, mean, rstd]


def _torch_layer(bb: relax.BlockBuilder, data: Any, given: dict[str, Any], node: Any) -> list[relax.Expr] | None:
    axes, parameters = len(given["normalized_shape"]), (given["weight"], given["bias"])
    return _over_last_axes(bb, data, axes, parameters, given["eps"]) if _is_static(data) else None


def _is_plain_instance_norm(x: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, *_: Any) -> bool:
    """PyTorch splits the others into reshapes around a batch norm, which hide it from what follows."""
    is_static = all(isinstance(length, int) and length for length in x.shape)
    return is_static and math.prod(x.shape[2:]) > 1 and running_mean is None and running_var is None


def _torch_instance(node: Any, importer: Any) -> relax.Expr:
    bb, given = importer.block_builder, exported_arguments(node, importer)
    data = bb.normalize(given["input"])
    return _fields(bb, op.instance_norm(data, *_vectors(bb, data, given["weight"], given["bias"]), eps=given["eps"]))[0]


def _direct(node: Any, importer: Any) -> relax.Expr:
    tensors, _, text = importer.retrieve_args(node)
    fields = json.loads(text)
    dtypes = {operand: dtype for operand, dtype, _ in fields["slots"]}
    given = dict(zip((name for name in OPERATOR.passes[FORWARD].reads if name in dtypes), tensors))
    given |= {name: fields[name] for name in ("eps", "activation")}
    if fields["kind"] in ("batch", "instance"):
        given |= {name: fields[name] for name in ("training", "momentum")}
    given |= {"num_groups": fields["groups"]} if fields["groups"] else {}
    call = getattr(op, f"{fields['kind']}_norm")(**given, layout=CHANNELS_FIRST, out_dtype=dtypes[RESULT])
    return importer.block_builder.emit(call)


STOCK = {
    "relax.nn.batch_norm": _batch_norm,
    "relax.nn.layer_norm": _layer_norm,
    "relax.nn.group_norm": _within_images,
    "relax.nn.instance_norm": _within_images,
}
_ONNX = {"Batch": _onnx_batch, "Instance": _onnx_instance, "Group": _onnx_group, "Layer": _onnx_layer}
ONNX = {f"{kind}Normalization": _onnx(f"{kind}Normalization", convert) for kind, convert in _ONNX.items()}
EXPORTED = {
    "_native_batch_norm_legit_functional.default": _exported(_torch_batch),
    "_native_batch_norm_legit_no_training.default": _exported(_torch_batch),
    "_native_batch_norm_legit.no_stats": _exported(_torch_batch),
    "instance_norm.default": _torch_instance,
    "native_group_norm.default": _exported(_torch_group),
    "native_layer_norm.default": _exported(_torch_layer),
    "normalisation_forward.default": _direct,
}
WHOLE_ONLY_IF = {"instance_norm.default": _is_plain_instance_norm}
