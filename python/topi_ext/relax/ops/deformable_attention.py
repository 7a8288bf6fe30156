"""The node that becomes a multi-scale deformable attention. Relax, ONNX and PyTorch have none of their own."""

from typing import Any

from tvm import relax

from ...ops.deformable_attention import OPERATOR
from .. import op
from ..translation import direct_arguments


def _direct(node: Any, importer: Any) -> relax.Expr:
    given = direct_arguments(OPERATOR, node, importer)
    names = "value", "shapes", "locations", "weights", "points", "in_pixels"
    return importer.block_builder.emit(op.multi_scale_deformable_attention(*(given[name] for name in names)))


EXPORTED = {"deformable_attention_forward.default": _direct}
