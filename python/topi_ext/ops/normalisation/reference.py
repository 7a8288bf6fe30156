"""Normalisation in NumPy, in float64."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..activations import ACTIVATIONS
from ..arrays import from_channels_first, to_channels_first

if TYPE_CHECKING:
    from .workload import NormWorkload

Arrays = Mapping[str, np.ndarray]


class _View:
    """Every array with the axes (image, group, channel in the group, pixel), or broadcast along them."""

    def __init__(self, w: "NormWorkload", arrays: Arrays) -> None:
        groups = {"group": w.groups, "layer": 1}.get(w.kind, w.channels)
        self.w, self.arrays, self.shape = w, arrays, (w.batch, groups, w.channels // groups, w.pixels)
        self.axes = (0, 2, 3) if w.kind == "batch" or not w.training else (2,) if w.kind == "layer" else (2, 3)
        self.data = to_channels_first(w.layout, arrays["data"]).reshape(self.shape)

    def like_result(self, name: str) -> np.ndarray:
        return to_channels_first(self.w.result_layout, self.arrays[name]).reshape(self.shape)

    def per_channel(self, name: str, missing: float = 0.0) -> np.ndarray:
        given = self.arrays.get(name, np.full(self.w.channels, missing))
        return given.astype(np.float64).reshape(1, *self.shape[1:3], 1)

    def given_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        shape = [1 if axis in self.axes else length for axis, length in enumerate(self.shape)]
        mean, rstd = (self.arrays[name].astype(np.float64).reshape(shape) for name in ("mean", "rstd"))
        return mean, rstd

    def before_activation(self, mean: np.ndarray, rstd: np.ndarray) -> np.ndarray:
        value = (self.data - mean) * rstd * self.per_channel("weight", 1.0) + self.per_channel("bias")
        return value + self.like_result("residual") if "residual" in self.arrays else value

    def image(self, values: np.ndarray, layout: str) -> np.ndarray:
        return from_channels_first(layout, values.reshape(self.w.batch, self.w.channels, *self.w.size))


def forward(w: "NormWorkload", arrays: Arrays) -> list[np.ndarray]:
    view = _View(w, arrays)
    if w.training:
        mean, variance = view.data.mean(view.axes, keepdims=True), view.data.var(view.axes, keepdims=True)
    else:
        mean, variance = view.per_channel("running_mean"), view.per_channel("running_var")
    rstd = (variance + w.eps) ** -0.5
    others = [mean.reshape(w.statistics_shape), rstd.reshape(w.statistics_shape)]
    if w.momentum is not None:
        found = {"running_mean": mean, "running_var": view.data.var(view.axes, ddof=1, keepdims=True)}
        others += [
            ((1 - w.momentum) * view.per_channel(name) + w.momentum * values.mean(0)).ravel()
            for name, values in found.items()
        ]
    x = view.before_activation(mean, rstd)
    result = ACTIVATIONS[w.activation].reference(x) if w.activation else x
    return [view.image(result, w.result_layout), *others]


def backward(w: "NormWorkload", arrays: Arrays) -> list[np.ndarray]:
    view = _View(w, arrays)
    (mean, rstd), grad = view.given_statistics(), view.like_result("grad")
    x, standardised = view.before_activation(mean, rstd), (view.data - mean) * rstd
    if w.activation:
        grad = grad * ACTIVATIONS[w.activation].reference_slope(x)
    inner = grad * view.per_channel("weight", 1.0)
    if w.training:
        along = (inner * standardised).mean(view.axes, keepdims=True)
        inner = inner - inner.mean(view.axes, keepdims=True) - standardised * along
    return [
        view.image(inner * rstd, w.layout),
        *[(grad * standardised).sum((0, 3)).ravel()] * w.weight,
        *[grad.sum((0, 3)).ravel()] * w.bias,
        *[view.image(grad, w.result_layout)] * w.residual,
    ]


def is_near_corner(w: "NormWorkload", arrays: Arrays) -> np.ndarray:
    """Where rounding might give the activation, in a backward pass, the slope of a corner's other side."""
    view, corners = _View(w, arrays), ACTIVATIONS[w.activation].corners if w.activation else ()
    distances = np.abs(view.before_activation(*view.given_statistics())[..., None] - corners)
    return view.image((distances < 1e-4).any(-1), w.result_layout)
