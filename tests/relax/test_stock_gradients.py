import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from tvm import relax
from tvm.relax import op

from .graphs import check, compare, compiled, module, normal, variables, with_gradients

INDEX = np.array([[[2, 0], [2, 2], [1, 3]]], "int64")
X = (2, 3, 4)
CASES = {
    "erf": (op.erf, torch.erf, X),
    "rsqrt": (lambda x: op.rsqrt(op.exp(x)), lambda x: x.exp().rsqrt(), X),
    "square": (op.square, torch.square, X),
    "trigonometry": (
        lambda x: op.tan(op.tanh(x)) * op.atan(x) + op.asin(op.sin(x) * op.cos(x)) * op.acos(op.sigmoid(x)),
        lambda x: x.tanh().tan() * x.atan() + (x.sin() * x.cos()).asin() * x.sigmoid().acos(),
        X,
    ),
    "hyperbolic": (lambda x: op.sinh(x) * op.cosh(x), lambda x: x.sinh() * x.cosh(), X),
    "atan2": (op.atan2, torch.atan2, X, (3, 1)),
    "through integers": (lambda x: x * op.astype(op.astype(x * x, "int32"), "float32"), lambda x: x * (x * x).int(), X),
    "cumsum": (
        lambda x: op.cumsum(x, 1) * op.cumsum(x, -1, exclusive=True),
        lambda x: x.cumsum(1) * (x.cumsum(2) - x),
        X,
    ),
    "flat cumsum": (op.cumsum, lambda x: x.flatten().cumsum(0), X),
    "gelu": (op.nn.gelu, F.gelu, X),
    "gelu_tanh": (op.nn.gelu_tanh, lambda x: F.gelu(x, approximate="tanh"), X),
    "softplus": (lambda x: op.nn.softplus(x, 2.0, 1.5), lambda x: F.softplus(x, 2, 1.5), X),
    "leakyrelu": (lambda x: op.nn.leakyrelu(x, 0.2), lambda x: F.leaky_relu(x, 0.2), X),
    "prelu": (op.nn.prelu, F.prelu, X, (3,)),
    "floor": (lambda x: op.floor(x) * x, lambda x: x.floor() * x, X),
    "clip": (lambda x: op.clip(x, -0.5, 1.0), lambda x: x.clamp(-0.5, 1), X),
    "where": (lambda x, y: op.where(op.greater(x, y), x * x, y), lambda x, y: torch.where(x > y, x * x, y), X, (3, 1)),
    "dropout": (lambda x: op.nn.dropout(x)[0], lambda x: x, X),
    "mean": (lambda x: op.mean(x, [0, -1]), lambda x: x.mean((0, -1)), X),
    "whole mean": (op.mean, torch.mean, X),
    "variance": (lambda x: op.variance(x, 1, True), lambda x: x.var(1, correction=0, keepdim=True), X),
    "max": (lambda x: op.max(x, [1]), lambda x: x.amax(1), X),
    "min": (op.min, torch.amin, X),
    "squeeze": (op.squeeze, torch.squeeze, (2, 1, 4)),
    "flatten": (op.flatten, torch.flatten, X),
    "flip": (lambda x: op.flip(x, 1), lambda x: x.flip(1), X),
    "concat": (lambda x, y: op.concat([op.concat([x]), y]), lambda x, y: torch.cat([x, y]), X, X),
    "stack": (lambda x, y: op.stack([x, y], 1), lambda x, y: torch.stack([x, y], 1), X, X),
    "tile": (lambda x: op.tile(x, [2, 1, 3]), lambda x: x.tile(2, 1, 3), (3, 4)),
    "slice": (
        lambda x: op.strided_slice(x, [1, 2], [1, -7], [9, -1], [1, 3]),
        lambda x: x[:, 1:, -7:-1:3],
        (2, 3, 9),
    ),
    "reversed slice": (lambda x: op.strided_slice(x, [0], [5], [0], [-2]), lambda x: x[[5, 3, 1]], (7, 2)),
    "pad": (lambda x: op.nn.pad(x, [0, 0, 1, 0, 2, 3], pad_value=2.0), lambda x: F.pad(x, (2, 3, 1, 0), value=2), X),
    "gather": (lambda x: op.gather_elements(x, relax.const(INDEX), 2), lambda x: x.gather(2, torch.tensor(INDEX)), X),
    "max_pool1d": (lambda x: op.nn.max_pool1d(x, 2, 3, 1, 2), lambda x: F.max_pool1d(x, 2, 3, 1, 2), (2, 3, 11)),
    "max_pool2d": (
        lambda x: op.nn.max_pool2d(x, (3, 2), 2, (1, 0), ceil_mode=True, layout="NHWC"),
        lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), (3, 2), 2, (1, 0), ceil_mode=True).permute(0, 2, 3, 1),
        (2, 6, 7, 3),
    ),
    "max_pool3d": (lambda x: op.nn.max_pool3d(x, 3, 1, 1), lambda x: F.max_pool3d(x, 3, 1, 1), (1, 2, 3, 4, 5)),
    "select": (lambda x: op.take(x, relax.const(2, "int64"), 1), lambda x: x[:, 2], X),
    "take": (lambda x: op.take(x, relax.const(INDEX[0, 1]), 1), lambda x: x[:, [2, 2]], X),
}
KINKS = {
    "relu": (op.nn.relu, F.relu),
    "abs": (op.abs, torch.abs),
    "leakyrelu": (lambda x: op.nn.leakyrelu(x, 0.25), lambda x: F.leaky_relu(x, 0.25)),
    "clip": (lambda x: op.clip(x, 0.0, 1.0), lambda x: F.hardtanh(x, 0, 1)),
    "maximum": (lambda x: op.maximum(x, op.flip(x, 0)), lambda x: torch.maximum(x, x.flip(0))),
    "minimum": (lambda x: op.minimum(x, relax.const(1.0)), lambda x: torch.minimum(x, torch.ones(()))),
    "max": (op.max, torch.amax),
    "max_pool": (
        lambda x: op.nn.max_pool1d(op.reshape(x, (1, 1, 5)), 5, 1, 2),
        lambda x: F.max_pool1d(x[None, None], 5, 1, 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_is_pytorchs(name):
    function, reference, *shapes = CASES[name]
    check("llvm", function, reference, normal(*shapes))


@pytest.mark.parametrize("name", KINKS)
def test_a_gradient_is_pytorchs_at_a_kink_too(name):
    check("llvm", *KINKS[name], [np.array([1, 0, -1, 0.5, 1], "float32")])


@pytest.mark.parametrize("name", ["gelu", "mean", "slice", "select", "squeeze"])
def test_a_batch_may_be_symbolic(name):
    function, reference, *shapes = CASES[name]
    function = (lambda x: op.squeeze(x, 1)) if name == "squeeze" else function
    compare(compiled(with_gradients(function, variables(arrays := normal(*shapes), ["n"]))), reference, arrays)


def test_one_error_names_every_op_that_lacks_a_gradient():
    with pytest.raises(ValueError, match=r"have no gradient: relax.acosh, relax.asinh, relax.atanh$"):
        with_gradients(lambda x: op.asinh(op.acosh(x)) + op.atanh(op.asinh(x)), variables(normal(X)))


def test_an_op_that_needs_no_gradient_may_lack_one_and_the_function_is_kept():
    x, w = params = variables(arrays := normal(X, X))
    mod = module(lambda x, w: op.sum(op.asinh(x) * w * op.astype(op.greater(op.asinh(w), x), "float32")), params)
    result = relax.transform.Gradient("main", w)(mod)
    tvm.ir.assert_structural_equal(result["main"], mod["main"])
    adjoint = result["main_adjoint"].with_attr("global_symbol", "main")
    _, (gradient,) = compiled(tvm.IRModule({"main": adjoint}))(*arrays)
    np.testing.assert_allclose(gradient, np.arcsinh(arrays[0]) * (np.arcsinh(arrays[1]) > arrays[0]), rtol=1e-5)
    with pytest.raises(ValueError, match=r"no gradient: relax.asinh$"):
        relax.transform.Gradient("main", x)(mod)
