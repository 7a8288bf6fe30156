"""The activations that may join the kernel before them, as expressions for definitions and kernels alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

LEAK = 0.01  # PyTorch's default slope below zero.


class Activation(NamedTuple):
    value: Callable[[Any], Any]
    gradient: Callable[[Any, Any], Any]  # From its argument, and the gradient of its value.
    reference: Callable[[np.ndarray], np.ndarray]
    reference_slope: Callable[[np.ndarray], np.ndarray]
    corners: tuple[float, ...]  # Where the slope jumps.


def _like(value: Any, number: float) -> Any:
    return tirx.const(number, str(value.ty))


def _sigmoid(x: Any) -> Any:
    return _like(x, 1) / (_like(x, 1) + tirx.exp(-x))


def _silu_gradient(x: Any, grad: Any) -> Any:
    return grad * _sigmoid(x) * (_like(x, 1) + x * (_like(x, 1) - _sigmoid(x)))


def _between(x: Any, low: float, high: float, below: Any, inside: Any, above: Any) -> Any:
    return tirx.Select(x <= _like(x, low), below, tirx.Select(x >= _like(x, high), above, inside))


def _reference_sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


# Each comparison lets a NaN through.
ACTIVATIONS = {
    "relu": Activation(
        lambda x: tirx.Select(x < _like(x, 0), _like(x, 0), x),
        lambda x, grad: tirx.Select(x <= _like(x, 0), _like(x, 0), grad),
        lambda x: np.maximum(x, 0),
        lambda x: np.where(x <= 0, 0.0, 1.0),
        corners=(0,),
    ),
    "leaky_relu": Activation(
        lambda x: tirx.Select(x < _like(x, 0), x * _like(x, LEAK), x),
        lambda x, grad: tirx.Select(x <= _like(x, 0), grad * _like(x, LEAK), grad),
        lambda x: np.maximum(x, x * LEAK),
        lambda x: np.where(x <= 0, LEAK, 1.0),
        corners=(0,),
    ),
    "silu": Activation(
        lambda x: x * _sigmoid(x),
        _silu_gradient,
        lambda x: x * _reference_sigmoid(x),
        lambda x: _reference_sigmoid(x) * (1 + x * _reference_sigmoid(-x)),
        corners=(),
    ),
    "relu6": Activation(
        lambda x: _between(x, 0, 6, _like(x, 0), x, _like(x, 6)),
        lambda x, grad: _between(x, 0, 6, _like(x, 0), grad, _like(x, 0)),
        lambda x: np.clip(x, 0, 6),
        lambda x: np.where(np.abs(x - 3) >= 3, 0.0, 1.0),
        corners=(0, 6),
    ),
    "hardswish": Activation(
        lambda x: x * _between(x, -3, 3, _like(x, 0), x * _like(x, 1 / 6) + _like(x, 0.5), _like(x, 1)),
        lambda x, grad: _between(x, -3, 3, _like(x, 0), grad * (x * _like(x, 1 / 3) + _like(x, 0.5)), grad),
        lambda x: x * np.clip(x + 3, 0, 6) / 6,
        lambda x: np.where(np.abs(x) >= 3, x > 0, (2 * x + 3) / 6),
        corners=(-3, 3),
    ),
}
