"""The activations that may follow a normalisation, as expressions for the definition and the kernels alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

LEAK = 0.01  # PyTorch's default slope below zero.


class Activation(NamedTuple):
    value: Callable[[Any], Any]
    gradient: Callable[[Any, Any], Any]  # From its argument, and the gradient of its value.


def _like(value: Any, number: float) -> Any:
    return tirx.const(number, str(value.ty))


def _sigmoid(x: Any) -> Any:
    return _like(x, 1) / (_like(x, 1) + tirx.exp(-x))


def _silu_gradient(x: Any, grad: Any) -> Any:
    return grad * _sigmoid(x) * (_like(x, 1) + x * (_like(x, 1) - _sigmoid(x)))


# Each comparison lets a NaN through.
ACTIVATIONS = {
    "relu": Activation(
        lambda x: tirx.Select(x < _like(x, 0), _like(x, 0), x),
        lambda x, grad: tirx.Select(x <= _like(x, 0), _like(x, 0), grad),
    ),
    "leaky_relu": Activation(
        lambda x: tirx.Select(x < _like(x, 0), x * _like(x, LEAK), x),
        lambda x, grad: tirx.Select(x <= _like(x, 0), grad * _like(x, LEAK), grad),
    ),
    "silu": Activation(lambda x: x * _sigmoid(x), _silu_gradient),
}
