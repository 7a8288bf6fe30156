"""The nodes that become a max or an average pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from ...ops import arguments
from ...ops.pooling import OPERATOR
from ...ops.pooling.workload import AVERAGE, MAX, MODES, PIXEL, PYTORCH_OPTIONS, smallest_index
from ...ops.window import Window
from ...runtime.workload import FLOAT_DTYPES, itemsize
from .. import op
from ..layer import plain, shape_of
from ..onnx_nodes import by_tvm
from ..translation import Translation, direct_arguments, dtype_of, exported_arguments, image_layout, spatial_rank
from ..views import View, as_dtype

_OPS: dict[str, Callable[..., relax.Call]] = {MAX: op.max_pool, AVERAGE: op.avg_pool}


def _stock(mode: str, call: relax.Call) -> Translation:
    attrs, (data,), dtype = call.attrs, call.args, str(call.ty.dtype)
    layout = image_layout(attrs.layout, spatial_rank(attrs.layout))
    keywords = {name: plain(getattr(attrs, name)) for name in ("padding", "dilation", "ceil_mode")}
    keywords |= dict(kernel_size=plain(attrs.pool_size), stride=plain(attrs.strides), layout=layout)
    keywords |= {"count_include_pad": attrs.count_include_pad} if mode == AVERAGE else {}
    inputs = {"data": View(data.ty, attrs.layout, layout, dtype)}
    return Translation(_OPS[mode], inputs, View(call.ty, attrs.out_layout, layout, dtype), keywords)


def _is_ours(image: relax.Expr, mode: str, wants_indices: bool) -> bool:
    """Otherwise TVM's op may do, but that gives no indices."""
    is_static = all(isinstance(length, int) for length in shape_of("input", image.ty)[1:])
    if wants_indices and not is_static:
        raise ValueError(f"indices need a static shape but for its batch, got {image.ty.shape}")
    dtype = str(image.ty.dtype)
    return is_static and (dtype in FLOAT_DTYPES or wants_indices or (mode == MAX and itemsize(dtype) <= 2))


def _pool(bb: relax.BlockBuilder, mode: str, image: relax.Expr, **keywords: Any) -> list[relax.Expr]:
    """The result and any index. Integers are compared as floats."""
    dtype = str(image.ty.dtype)
    image = image if dtype in FLOAT_DTYPES else as_dtype(bb, image, "float32" if itemsize(dtype) <= 2 else "float64")
    pooled = bb.emit(_OPS[mode](image, **keywords))
    values, *index = (bb.emit(pooled[at]) for at in (0, 1)) if keywords.get("with_index") else [pooled]
    return [as_dtype(bb, values, dtype), *index]


def _onnx(mode: str, bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> Any:
    image, wants_indices = inputs[0], attrs["tvm_custom"]["num_outputs"] > 1
    if not _is_ours(image, mode, wants_indices):
        return by_tvm("MaxPool" if mode == MAX else "AveragePool", bb, inputs, attrs, params, opset)
    _, _, *size = shape_of("X", image.ty)
    kernel = arguments.integers("kernel_shape", attrs.get("kernel_shape"), 1)
    w = Window.of_onnx(tuple(size), kernel, attrs)
    keywords: dict[str, Any] = dict(
        kernel_size=kernel, stride=w.strides, padding=w.onnx_padding(attrs), dilation=w.dilation
    )
    keywords["ceil_mode"] = bool(attrs.get("ceil_mode")) and attrs.get("auto_pad", "NOTSET") == "NOTSET"
    if mode == AVERAGE:
        keywords["count_include_pad"] = bool(attrs.get("count_include_pad"))
        if keywords["count_include_pad"] and "pads" not in attrs:  # ONNX's reference then counts an overhang too.
            keywords["divisor_override"] = math.prod(kernel)
        return _pool(bb, mode, image, **keywords)[0]
    values, *index = _pool(bb, mode, image, **keywords, with_index=PIXEL if wants_indices else None)
    return relax.Tuple([values, _onnx_indices(bb, index[0], size, attrs)]) if wants_indices else values


def _onnx_indices(bb: relax.BlockBuilder, pixels: relax.Expr, size: list[int], attrs: dict[str, Any]) -> relax.Expr:
    """ONNX counts through the whole tensor, and with `storage_order` through each image by columns."""
    if attrs.get("storage_order"):
        by_columns = np.arange(math.prod(size)).reshape(size[::-1]).transpose().ravel()
        pixels = relax.op.take(relax.const(by_columns, "int64"), pixels, 0, mode="clip")
    batch, channels, *_ = shape_of("Indices", bb.normalize(pixels).ty)
    planes = relax.op.reshape(relax.op.arange(batch * channels, dtype="int64"), [batch, channels, *[1] * len(size)])
    return bb.emit(relax.op.add(pixels, relax.op.multiply(planes, relax.const(math.prod(size), "int64"))))


def _from_pytorch(
    bb: relax.BlockBuilder, mode: str, rank: int, x: relax.Expr, given: dict[str, Any], index: str | None
) -> list[relax.Expr]:
    image = x if x.ty.ndim == rank + 2 else bb.emit(relax.op.expand_dims(x, 0))
    keywords = {name: plain(given[name]) for name in PYTORCH_OPTIONS[mode]}
    keywords["stride"] = keywords["stride"] or keywords["kernel_size"]
    keywords |= {name: arguments.repeated(name, keywords.get(name, 1), rank) for name in PYTORCH_OPTIONS[MAX][:4]}
    if _is_ours(image, mode, index == PIXEL):
        found = _pool(bb, mode, image, **keywords, **({"with_index": index} if index else {}))
    elif keywords.pop("divisor_override", None):
        raise ValueError(f"divisor_override needs floats, and a static shape but for the batch; got {x.ty}")
    else:
        window = keywords.pop("kernel_size"), keywords.pop("stride")
        found = [bb.emit(getattr(relax.op.nn, f"{mode}_pool{rank}d")(image, *window, **keywords))]
    return [one if image is x else bb.emit(relax.op.squeeze(one, 0)) for one in found]


def _index_for(node: Any, importer: Any, kernel_size: Any, rank: int) -> str | None:
    """A training step, which alone marks where gradients stop, keeps the winners so as not to find them twice."""
    if any(user.args[1] == 1 and user.users for user in node.users):
        return PIXEL
    is_training = "without_gradient.default" in importer.convert_map
    return smallest_index(arguments.per_axis("kernel_size", kernel_size, rank)) if is_training else None


def _exported(mode: str, rank: int, node: Any, importer: Any) -> relax.Expr:
    bb, given = importer.block_builder, exported_arguments(node, importer)
    if mode == AVERAGE:
        return _from_pytorch(bb, mode, rank, as_dtype(bb, given["input"], dtype_of(node)), given, None)[0]
    index = _index_for(node, importer, given["kernel_size"], rank)
    return relax.Tuple(_from_pytorch(bb, mode, rank, given["input"], given, index))


def _direct(node: Any, importer: Any) -> relax.Expr:
    given = direct_arguments(OPERATOR, node, importer)
    mode, rank = given["mode"], given["rank"]
    options = dict(zip(PYTORCH_OPTIONS[mode], given["options"]))
    index = _index_for(node, importer, options["kernel_size"], rank) if mode == MAX else None
    found = _from_pytorch(importer.block_builder, mode, rank, given["input"], options, index)
    return relax.Tuple(found + found[:1] * (len(node.meta["val"]) - len(found)))  # An unread index is still named.


STOCK = {f"relax.nn.{mode}_pool{n}d": functools.partial(_stock, mode) for mode in MODES for n in (1, 2, 3)}
ONNX = {"MaxPool": functools.partial(_onnx, MAX), "AveragePool": functools.partial(_onnx, AVERAGE)}
EXPORTED = {
    "pooling_forward.default": _direct,
    **{f"avg_pool{n}d.default": functools.partial(_exported, AVERAGE, n) for n in (2, 3)},
    **{f"max_pool{n}d_with_indices.default": functools.partial(_exported, MAX, n) for n in (2, 3)},
}
