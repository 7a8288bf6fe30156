"""The nodes that become a deformable convolution. Relax has none of its own."""

from typing import Any

from tvm import relax

from .. import op
from ..layer import shape_of
from ..translation import with_bias


def _onnx_deform_conv(
    bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int
) -> relax.Expr:
    data, kernel, offset = inputs[0], inputs[1], inputs[2]
    bias, mask = (inputs[at] if at < len(inputs) else None for at in (3, 4))
    if data.ty.ndim not in (4, 5):
        raise ValueError(f"DeformConv must have 2 or 3 spatial axes, got an input of {data.ty.ndim} axes")
    taps = shape_of("W", kernel.ty)[2:]
    if tuple(attrs.get("kernel_shape", taps)) != taps:
        raise ValueError(f"kernel_shape must be that of W, {taps}, got {attrs['kernel_shape']}")
    layer = [attrs.get(name, 0 if name == "pads" else 1) for name in ("strides", "pads", "dilations")]
    groups = (attrs.get("offset_group", 1), attrs.get("group", 1))
    function = op.deformable_conv2d if data.ty.ndim == 4 else op.deformable_conv3d
    return with_bias(bb, function(data, offset, kernel, *layer, *groups, mask=mask), bias)


def _torch_deform_conv(node: Any, importer: Any) -> relax.Expr:
    data, kernel, offset, mask, bias, *numbers, groups, offset_groups, masked = importer.retrieve_args(node)
    layer = (numbers[0:2], numbers[2:4], numbers[4:6], offset_groups, groups)
    convolved = op.deformable_conv2d(data, offset, kernel, *layer, mask=mask if masked else None)
    return with_bias(importer.block_builder, convolved, bias)


ONNX = {"DeformConv": _onnx_deform_conv}
EXPORTED = {"deform_conv2d.default": _torch_deform_conv}
