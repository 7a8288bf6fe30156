"""The nodes that become a reflect, replicate or circular padding. Constant padding stays with TVM."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from tvm import relax

from ...ops.arguments import SPATIAL_LETTERS
from ...ops.border_pad import OPERATOR
from ...ops.border_pad.geometry import CIRCULAR, REFLECT, REPLICATE
from ...runtime.workload import FLOAT_DTYPES
from .. import op
from ..layer import plain, resolve, shape_of
from ..onnx_nodes import by_tvm, known_values
from ..translation import Translation, direct_arguments, dtype_of, exported_arguments
from ..views import View, as_dtype

_ONNX_MODES = {"reflect": REFLECT, "edge": REPLICATE, "wrap": CIRCULAR}


def _as_image(sides: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Our `pad` and `layout`, from a pair for each axis of a tensor."""
    if len(sides) - 2 not in SPATIAL_LETTERS or any(sides[0]) or (any(sides[1]) and any(sides[-1])):
        raise ValueError("pad_width must be for 3 to 5 axes, and leave alone the first and either the second or last")
    letters = SPATIAL_LETTERS[len(sides) - 2]
    layout, spatial = (f"N{letters}C", sides[1:-1]) if any(sides[1]) else (f"NC{letters}", sides[2:])
    return {"pad": [side for pair in reversed(spatial) for side in pair], "layout": layout}


def _stock(call: relax.Call) -> Translation:
    (data,), widths, dtype = call.args, plain(call.attrs.pad_width), str(call.ty.dtype)
    keywords = _as_image(list(zip(widths[::2], widths[1::2]))) | {"mode": str(call.attrs.pad_mode)}
    views = [View(ty, keywords["layout"], keywords["layout"], dtype) for ty in (data.ty, call.ty)]
    return Translation(op.pad, {"data": views[0]}, views[1], keywords)


def _onnx(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> relax.Expr:
    data, mode = bb.normalize(inputs[0]), _ONNX_MODES.get(attrs.get("mode", ""))
    if not mode or not isinstance(data.ty, relax.TensorType):
        return by_tvm("Pad", bb, inputs, attrs, params, opset)
    widths = attrs.get("pads") or known_values("pads", inputs[1], params)
    axes = known_values("axes", inputs[3], params) or range(data.ty.ndim)
    if len(widths) != 2 * len(axes) or not all(-data.ty.ndim <= axis < data.ty.ndim for axis in axes):
        raise ValueError(f"pads must have two numbers for each of the axes {list(axes)} of data, got {list(widths)}")
    sides = [(0, 0)] * data.ty.ndim
    for axis, before, after in zip(axes, widths, widths[len(axes) :]):
        sides[axis] = max(before, 0), max(after, 0)
        if min(before, after) < 0:  # Unlike PyTorch, ONNX crops first.
            end = shape_of("data", data.ty)[axis] + min(after, 0)
            data = bb.emit(relax.op.strided_slice(data, [axis], [max(-before, 0)], [end]))
    for added in ([], [0, 1]):  # If it is no image, it may be one channel of one.
        with contextlib.suppress(TypeError, ValueError):
            image = bb.normalize(relax.op.expand_dims(data, added)) if added else data
            resolve(padded := op.pad(image, mode=mode, **_as_image([(0, 0)] * len(added) + sides)))
            return bb.emit(relax.op.squeeze(padded, added) if added else padded)
    all_axes = relax.const([side for half in zip(*sides) for side in half], "int64")
    return by_tvm("Pad", bb, type(inputs)([data, all_axes]), attrs, params, max(opset, 11))


def _from_pytorch(bb: relax.BlockBuilder, x: relax.Expr, pad: Sequence[int], mode: str, value: Any) -> relax.Expr:
    rank, shape = len(pad) // 2, shape_of("input", x.ty)
    is_static = all(isinstance(length, int) for length in shape[-rank - 1 :])
    if mode == "constant" or not is_static or str(x.ty.dtype) not in FLOAT_DTYPES:
        widths = [side for pair in reversed(list(zip(pad[::2], pad[1::2]))) for side in pair]
        return bb.emit(relax.op.nn.pad(x, [0] * (2 * len(shape) - len(pad)) + widths, mode, value or 0.0))
    if len(shape) == rank + 2:
        return bb.emit(op.pad(x, pad, mode))
    return bb.emit(relax.op.squeeze(op.pad(bb.emit(relax.op.expand_dims(x, 0)), pad, mode), 0))


def _exported(mode: str | None, node: Any, importer: Any) -> relax.Expr:
    bb, given = importer.block_builder, exported_arguments(node, importer)
    x, pad = as_dtype(bb, given["input"], dtype_of(node)), plain(given["pad" if "pad" in given else "padding"])
    return _from_pytorch(bb, x, pad, mode or given["mode"], given.get("value"))


def _direct(node: Any, importer: Any) -> relax.Expr:
    given = direct_arguments(OPERATOR, node, importer)
    return _from_pytorch(importer.block_builder, given["input"], given["pad"], given["mode"], None)


STOCK = {"relax.nn.pad": _stock}
ONNX = {"Pad": _onnx}
EXPORTED = {
    "border_pad_forward.default": _direct,
    "pad.default": functools.partial(_exported, None),
    **{f"reflection_pad{n}d.default": functools.partial(_exported, REFLECT) for n in (1, 2, 3)},
    **{f"replication_pad{n}d.default": functools.partial(_exported, REPLICATE) for n in (1, 2, 3)},
}
