"""Relax's own normalisations, ONNX's and an exported program's, against PyTorch's and ONNX's reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from tvm import relax

import topi_ext.torch as ours
from topi_ext.relax import from_onnx, op, training_step
from topi_ext.relax.extract import count_workloads

from .graphs import SITES, assert_close, check, compare, compiled, differentiated, doubles, module, variables
from .test_exported import imported
from .test_training import WithLoss, assert_same, pytorchs
from .test_training import compiled as on_tensors

IMAGE, VECTOR = (3, 4, 2, 5), (4,)


def normal(*shapes):
    """Unlike the seed of a gradient, which would give a normalised input none."""
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def last(function):
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def stock_batch_norm(x, weight, bias, training=True):
    running = relax.const(np.full(4, 0.5, "float32")), relax.const(np.full(4, 2, "float32"))
    return relax.op.nn.batch_norm(x, weight, bias, *running, axis=1, momentum=0.3, training=training)


STOCK = {
    "batch": (lambda *a: stock_batch_norm(*a)[0], lambda x, *a: F.batch_norm(x, None, None, *a, True), IMAGE, VECTOR),
    "batch in evaluation": (
        lambda *a: stock_batch_norm(*a, training=False)[0],
        lambda x, *a: F.batch_norm(x, x.new_full(VECTOR, 0.5), x.new_full(VECTOR, 2), *a),
        *(IMAGE, VECTOR),
    ),
    "layer": (
        lambda *a: relax.op.nn.layer_norm(*a, [-2, -1]),
        lambda x, *a: F.layer_norm(x, (2, 5), *a),
        IMAGE,
        (2, 5),
    ),
    "group": (
        lambda *a: relax.op.nn.group_norm(*a, 2, -1, [1]),
        last(lambda x, *a: F.group_norm(x, 2, *a)),
        *((3, 5, 4), VECTOR),
    ),
}


@pytest.mark.parametrize("name", STOCK)
def test_relaxs_own_ops_get_our_kernels_and_a_gradient(name):
    function, reference, shape, parameters = STOCK[name]
    arrays = normal(shape, parameters, parameters)
    assert len(count_workloads(module(function, variables(arrays)))) == ("evaluation" not in name)
    check("llvm", function, reference, arrays)


def test_relaxs_running_variance_stays_the_biased_one():
    arrays = normal(IMAGE, VECTOR, VECTOR)
    _, *got = compiled(module(stock_batch_norm, variables(arrays)))(*arrays)
    assert_close(got, [0.35 + 0.3 * arrays[0].mean((0, 2, 3)), 1.4 + 0.3 * arrays[0].var((0, 2, 3))])


@pytest.mark.parametrize("site", SITES)
def test_our_op_takes_an_epilogue_and_may_skip_an_operand(site):
    def function(x, bias, residual):
        return op.instance_norm(x, bias=bias, residual=residual, activation="silu", layout="NHWC")[0]

    def reference(x, bias, residual):
        return F.silu(last(F.instance_norm)(x) + bias + residual)

    check(site, function, reference, normal((2, 3, 5, 8), (8,), (2, 3, 5, 8)))


def test_a_symbolic_batch_stays_with_tvm_and_our_op_refuses_it():
    x, weight, bias = arrays = normal(IMAGE, (5,), (5,))
    params = variables(arrays, ["n", None, None])
    got = compiled(module(lambda *a: relax.op.nn.layer_norm(*a, [-1]), params))(*arrays)
    assert_close([got], [F.layer_norm(*doubles([x]), (5,), *doubles([weight, bias]))])
    with pytest.raises(ValueError, match="data must have a static batch"):
        module(op.layer_norm, params)


ONNX = {
    "BatchNormalization": (22, [VECTOR] * 4, 3, {"training_mode": 1, "momentum": 0.8}),
    "InstanceNormalization": (22, [VECTOR] * 2, 1, {"epsilon": 0.1}),
    "GroupNormalization": (21, [VECTOR] * 2, 1, {"num_groups": 2}),
    "GroupNormalization, with a scale for each group": (18, [(2,)] * 2, 1, {"num_groups": 2}),
    "LayerNormalization": (22, [(2, 5)] * 2, 3, {"axis": 2}),
    "LayerNormalization, with a scale that broadcasts": (22, [(5,)], 1, {"axis": -2}),
}


@pytest.mark.parametrize("name", ONNX)
def test_an_onnx_node_gives_what_onnxs_reference_does(name):
    helper, reference = (pytest.importorskip(f"onnx.{part}") for part in ("helper", "reference"))
    opset, shapes, count, attributes = ONNX[name]
    inputs = {f"in{place}": np.abs(array) for place, array in enumerate(normal(IMAGE, *shapes))}
    outputs = [f"out{place}" for place in range(count)]
    graph = helper.make_graph(
        [helper.make_node(name.partition(",")[0], list(inputs), outputs, **attributes)],
        "graph",
        [helper.make_tensor_value_info(one, 1, array.shape) for one, array in inputs.items()],
        [helper.make_tensor_value_info(one, 1, None) for one in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    mod = from_onnx(model)
    got = compiled(mod)(*inputs.values())
    assert len(count_workloads(mod)) == 1
    assert_close(got if count > 1 else [got], reference.ReferenceEvaluator(model).run(None, inputs))


def test_an_exported_direct_call_keeps_its_epilogue():
    arrays = normal(IMAGE, VECTOR, IMAGE)
    mod = imported(lambda x, bias, other: ours.group_norm(x, 2, None, bias, residual=other, activation="relu"), arrays)
    compare(
        compiled(differentiated(mod)),
        lambda x, bias, other: (F.group_norm(x, 2) + bias[:, None, None] + other).relu(),
        arrays,
    )


def test_an_exported_program_with_a_symbolic_batch_still_runs():
    def function(x):
        return F.layer_norm(F.batch_norm(x, None, None, training=True), (5,))

    (x,) = normal((5, *IMAGE[1:]))
    assert_close([compiled(imported(function, normal(IMAGE), dynamic_batch=True))(x)], [function(*doubles([x]))])


class Block(nn.Module):
    """As in ResNet, two norms' results are added. The third's has two readers."""

    def __init__(self):
        super().__init__()
        self.main, self.shortcut, self.shared = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.GroupNorm(1, 4)

    def forward(self, x):
        x = self.shared((self.main(x) + self.shortcut(x)).relu())
        return (x.relu() + x).flatten(1)


def test_a_training_step_fuses_the_addition_and_activation_that_nothing_else_reads():
    model, inputs = WithLoss(Block()), (torch.randn(IMAGE), torch.randint(3, (3,)))
    mod = training_step(torch.export.export(model, inputs))
    fused = [(one.op, one.residual, one.activation) for one in count_workloads(mod) if one.activation or one.residual]
    assert fused == [("group_norm", True, "relu"), ("group_norm_backward", True, "relu")]
    assert_same(on_tensors(mod)(*inputs, *model.parameters(), *model.buffers()), pytorchs(model, *inputs))
