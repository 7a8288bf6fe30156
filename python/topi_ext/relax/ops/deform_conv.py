"""The nodes that become a deformable convolution. Relax has none of its own."""

import math
from typing import Any

from tvm import relax

from ...ops.deform_conv import OPERATOR
from ...ops.window import Window
from .. import op
from ..layer import shape_of
from ..translation import direct_arguments, size_and_taps, with_bias, with_length, without_axis


def _onnx_deform_conv(
    bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int
) -> relax.Expr:
    data, kernel, offset, bias, mask = inputs[:5]
    w, batch = Window.of_onnx(*size_and_taps(data, kernel), attrs), shape_of("X", data.ty)[0]
    offset, mask = with_length(bb, offset, batch), None if mask is None else with_length(bb, mask, batch)
    layer, groups = (w.strides, w.onnx_pads(attrs), w.dilation), (attrs.get("offset_group", 1), w.groups)
    if len(w.size) > 1:
        function = getattr(op, f"deformable_conv{len(w.size)}d")
        return with_bias(bb, function(data, offset, kernel, *layer, *groups, mask=mask), bias)
    # One axis is an image of one row, whose taps move only along it.
    taps = shape_of("offset", offset.ty)[1]
    in_pairs = relax.const([half * taps + tap for tap in range(taps) for half in (0, 1)], "int64")
    offset = relax.op.take(relax.op.concat([relax.op.zeros_like(offset), offset], 1), in_pairs, 1, "clip")
    data, kernel, offset, mask = (
        None if one is None else relax.op.expand_dims(one, 2) for one in (data, kernel, offset, mask)
    )
    of_row = [(first, *along) for first, along in zip((1, (0, 0), 1), layer)]
    row = op.deformable_conv2d(data, offset, kernel, *of_row, *groups, mask=mask)
    return with_bias(bb, without_axis(bb, bb.emit(row), 2), bias)


def _torch_deform_conv(node: Any, importer: Any) -> relax.Expr:
    data, kernel, offset, mask, bias, *numbers, groups, offset_groups, masked = importer.retrieve_args(node)
    layer = (numbers[0:2], numbers[2:4], numbers[4:6], offset_groups, groups)
    convolved = op.deformable_conv2d(data, offset, kernel, *layer, mask=mask if masked else None)
    return with_bias(importer.block_builder, convolved, bias)


def _direct(node: Any, importer: Any) -> relax.Expr:
    given = direct_arguments(OPERATOR, node, importer)
    tensors = given["input"], given["offset"], given["weight"]
    (_, channels, *size), (_, moves, *_), (_, in_channels, *taps) = (shape_of("input", one.ty) for one in tensors)
    groups = moves // (len(size) * math.prod(taps)), channels // in_channels
    layer = given["stride"], given["padding"], given["dilation"], *groups
    convolved = getattr(op, f"deformable_conv{len(size)}d")(*tensors, *layer, mask=given["mask"])
    return with_bias(importer.block_builder, convolved, given["bias"])


ONNX = {"DeformConv": _onnx_deform_conv}
EXPORTED = {"deform_conv2d.default": _torch_deform_conv, "deform_conv_forward.default": _direct}
