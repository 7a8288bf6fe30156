"""What the converters of ONNX nodes share."""

from typing import Any

from tvm import ir, relax

from .layer import plain, shape_of


def known_values(name: str, value: relax.Expr | None, params: Any) -> list[Any]:
    """Those of an input that has to be constant. A missing one has none."""
    if value is None or (isinstance(value.ty, relax.TensorType) and plain(value.ty.shape) == (0,)):
        return []
    if isinstance(value, relax.Var) and value.name in params[1]:
        return params[1][value.name][1].numpy().ravel().tolist()
    if isinstance(value, ir.GenericConst):
        return value.value.numpy().ravel().tolist()
    if isinstance(value.ty, relax.ShapeType):
        return list(shape_of(name, value.ty))
    raise ValueError(f"{name} must be a constant or follow from shapes, but is known only at run time")


def by_tvm(name: str, bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any, opset: int) -> Any:
    """TVM's own conversion of a node."""
    from tvm.relax.frontend.onnx import onnx_frontend

    encoded = {key: value.encode() if isinstance(value, str) else value for key, value in attrs.items()}
    return getattr(onnx_frontend, name).get_converter(opset)(bb, inputs, encoded, params)
