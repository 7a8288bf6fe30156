"""Pooling and padding from Relax's own ops, ONNX's nodes and exported programs."""

import copy
import importlib
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm import relax

import topi_ext.relax
import topi_ext.torch as ours
from topi_ext.relax.extract import count_workloads

from .graphs import SITES, check, compare, compiled, differentiated, module, normal, variables, with_gradients
from .test_exported import Call, imported

nn, op = relax.op.nn, topi_ext.relax.op


def channels_last(function):
    return lambda x: function(x.movedim(-1, 1)).movedim(1, -1)


OPS = {
    "max_pool": (
        lambda x: nn.max_pool2d(x, 3, 2, (1, 0, 0, 1), layout="NHWC"),
        channels_last(lambda x: F.max_pool2d(F.pad(x, (0, 1, 1, 0), value=-torch.inf), 3, 2)),
    ),
    "avg_pool": (
        lambda x: nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "resize": (lambda x: nn.adaptive_avg_pool2d(x, (2, 3)), lambda x: F.adaptive_avg_pool2d(x, (2, 3))),
    "pad": (
        lambda x: nn.pad(x, [0, 0, 2, 1, 0, 3, 0, 0], "circular"),
        channels_last(lambda x: F.pad(x, (0, 3, 2, 1), "circular")),
    ),
}


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("name", OPS)
def test_relaxs_own_ops_become_ours_with_their_gradients(site, name):
    arrays = normal((2, 5, 6, 4))
    found = count_workloads(module(OPS[name][0], variables(arrays)), backward=True)
    assert {workload.op for workload in found} == {name, f"{name}_backward"}
    check(site, *OPS[name], arrays)


@pytest.mark.parametrize("index", [None, "pixel"])
def test_our_max_pooling_has_a_gradient_with_or_without_an_index_at_any_batch(index):
    def pooled(x):
        result = op.max_pool(x, 2, 1, with_index=index)
        return relax.TupleGetItem(result, 0) if index else result

    arrays = normal((3, 2, 7))
    compare(compiled(with_gradients(pooled, variables(arrays, ["n"]))), lambda x: F.max_pool1d(x, 2, 1), arrays)


def test_what_is_no_image_of_floats_stays_with_tvm():
    (matrix,), labels = normal((3, 4)), np.arange(16, dtype="int32").reshape(1, 1, 4, 4)
    padded = module(lambda x: nn.pad(x, [1, 1, 2, 0], "reflect"), variables([matrix]))
    np.testing.assert_array_equal(compiled(padded)(matrix), np.pad(matrix, [(1, 1), (2, 0)], "reflect"))
    pooled = module(lambda x: nn.max_pool2d(x, 2, 2), variables([labels]))
    np.testing.assert_array_equal(compiled(pooled)(labels), labels[..., 1::2, 1::2])
    with pytest.raises(ValueError, match=r"nn.pad has no gradient here: pad_width must be for 3 to 5 axes"):
        with_gradients(lambda x: nn.pad(x, [1, 1, 2, 0], "reflect"), variables([matrix]))


def chain(m, x):
    return m.avg_pool2d(m.max_pool2d(m.pad(x, (2, -1, 1, 1), "reflect"), 2, 1), 2, padding=1, ceil_mode=True)


def unbatched(m, x):
    return m.avg_pool3d(m.pad(x, (1, 2, 0, 1, 1, 0), "circular"), 2, 1, divisor_override=3)


@pytest.mark.parametrize(
    ("function", "library", "count", "options"),
    [(chain, F, 3, {"dynamic_batch": True}), (chain, ours, 3, {}), (unbatched, F, 2, {})],
)
def test_exported_calls_are_ours_with_their_gradients(function, library, count, options):
    arrays = normal((2, 3, 5, 6))
    mod = imported(partial(function, library), arrays, **options)
    assert len(found := count_workloads(mod)) == count and not any(getattr(one, "index", None) for one in found)
    compare(compiled(differentiated(mod)), partial(function, F), arrays)


def test_a_symbolic_size_stays_with_tvm():
    (x,), function = normal((2, 3, 9, 8)), partial(chain, F)
    program = torch.export.export(Call(function), (torch.tensor(x),), dynamic_shapes=(({2: torch.export.Dim.AUTO},),))
    mod = topi_ext.relax.from_exported_program(program, unwrap_unit_return_tuple=True)
    assert not count_workloads(mod)
    np.testing.assert_allclose(compiled(mod)(x[:, :, 2:].copy()), function(torch.tensor(x[:, :, 2:])), atol=1e-6)


def test_a_training_step_finds_each_winner_once():
    class Loss(torch.nn.Conv1d):
        def forward(self, x):
            return F.max_pool1d(super().forward(x), 2).sum()

    step = topi_ext.relax.training_step(torch.export.export(Loss(2, 2, 1), (torch.ones(1, 2, 6),)))
    found = {(w.op, w.index): count for w, count in count_workloads(step).items() if "pool" in w.op}
    assert found == {("max_pool", "place"): 1, ("max_pool_backward", "place"): 1}


def node_cases():
    registry = importlib.import_module("onnx.backend.test.case.node")
    for name in ("maxpool", "averagepool", "pad"):
        importlib.import_module(f"{registry.__name__}.{name}")
    return [
        one for one in registry._NodeTestCases if one.model.graph.node[0].op_type in ("MaxPool", "AveragePool", "Pad")
    ]


onnx = pytest.importorskip("onnx")


@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_onnxs_own_node_tests(case):
    ((inputs, wanted),), model = case.data_sets, copy.deepcopy(case.model)
    for declared, array in zip(model.graph.input[1:], inputs[1:]):  # A Pad's must be constants.
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), declared.name))
    del model.graph.input[1:]
    data, is_ours = inputs[0], "constant" not in case.name
    if model.graph.node[0].op_type == "Pad" and data.dtype == "int32" and is_ours:  # Integers stay with TVM.
        data, wanted = data.astype("float32"), [wanted[0].astype("float32")]
        for value in (model.graph.input[0], model.graph.output[0]):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    mod = topi_ext.relax.from_onnx(model)
    assert len(count_workloads(mod)) == (is_ours and data.dtype != "int64")
    found = compiled(mod)(data)
    for got, want in zip(found if wanted[1:] else [found], wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, case.rtol, max(case.atol, 1e-6))
