"""ONNX's RoiAlign in our terms."""

from collections.abc import Mapping
from typing import Any


def roi_align_arguments(attrs: Mapping[str, Any], opset: int) -> dict[str, Any]:
    """Those of the TE function, after its tensors."""
    coordinates = attrs.get("coordinate_transformation_mode", "half_pixel" if opset >= 16 else "output_half_pixel")
    if coordinates not in ("half_pixel", "output_half_pixel"):
        raise ValueError(f"coordinate_transformation_mode must be half_pixel or output_half_pixel: {coordinates!r}")
    mode = attrs.get("mode", "avg").lower()
    return dict(
        output_size=(attrs.get("output_height", 1), attrs.get("output_width", 1)),
        spatial_scale=attrs.get("spatial_scale", 1.0),
        mode=mode,
        sampling_ratio=attrs.get("sampling_ratio", 0),
        aligned=coordinates == "half_pixel",
        weighted_corners=mode == "max",
    )
