"""An index that PyTorch or ONNX refuses makes the result NaN, and nothing outside a tensor is touched."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from support.emulated_graph import run_emulated

from topi_ext.relax import from_exported_program, from_onnx, training_step
from topi_ext.runtime import nvrtc
from topi_ext.runtime.target import cuda_target

from . import graphs
from .test_exported import Call
from .test_exported_functions import imported
from .test_onnx import onnx, onnx_model
from .test_training import OfWeights, assert_same, compiled, pytorchs

TABLE = torch.arange(12.0).view(3, 4)
READERS = {
    "gather": (lambda x, i: x.gather(1, i[None]), range(4)),
    "index_select": (lambda x, i: x.index_select(-2, i.int()), range(3)),
    "embedding": (lambda x, i: F.embedding(i, x.bfloat16()), range(3)),
    "scatter": (lambda x, i: x.scatter(0, i[None], x[:1, :2]), range(3)),
    "scattered number": (lambda x, i: x.scatter(1, i[None], 7), range(4)),
    "index": (lambda x, i: x[:, i], range(-4, 4)),
    "one index twice": (lambda x, i: x.T[i, i], range(-3, 3)),
    "take": (lambda x, i: x.take(i), range(-12, 12)),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), range(-3, 3)),
    "weighted loss": (lambda x, i: F.cross_entropy(x[:2], i, x[2]), range(4)),
}


@pytest.mark.parametrize("name", READERS)
def test_the_range_is_pytorchs(name):
    function, allowed = READERS[name]
    ends = torch.tensor([allowed[0], allowed[-1]])
    run = compiled(imported(function, TABLE, ends))
    torch.testing.assert_close(run(TABLE, ends), [function(TABLE, ends)])
    for outside in (allowed[0] - 1, allowed[-1] + 1, 1 << 30):
        index = torch.tensor([0, outside])
        with pytest.raises((IndexError, RuntimeError)):
            function(TABLE, index)
        assert run(TABLE, index)[0].isnan().all()


def test_integers_become_their_lowest_number_and_an_index_is_not_cut_to_32_bits():
    run = compiled(imported(lambda x, i: F.embedding(i, x), TABLE.int(), torch.tensor([1])))
    assert run(TABLE.int(), torch.tensor([1 << 32]))[0].tolist() == [[-(1 << 31)] * 4]


def test_a_symbolic_length_is_the_bound():
    index, shapes = torch.tensor([2, 0]), [({0: torch.export.Dim("rows")}, None)]
    program = torch.export.export(Call(lambda x, i: x.index_select(0, i)), (TABLE, index), dynamic_shapes=shapes)
    run = compiled(from_exported_program(program))
    torch.testing.assert_close(run(TABLE, index), [TABLE[index]])
    assert run(TABLE[:2], index)[0].isnan().all()


@pytest.mark.parametrize("on_cuda", [False, True])
def test_a_void_label_gives_a_nan_loss_and_no_gradient_unless_it_is_ignored(on_cuda):
    model = OfWeights(lambda w, labels: F.cross_entropy(w, labels, ignore_index=255), (3, 4))
    mod = training_step(torch.export.export(model, (torch.tensor([0, 1, 2]),)))

    def step(*labels):
        tensors = torch.tensor(labels), model.weights.detach()
        return [*map(torch.tensor, run_emulated(mod, *(one.numpy() for one in tensors)))] if on_cuda else run(*tensors)

    run = None if on_cuda else compiled(mod)
    assert_same(step(3, 255, 0), pytorchs(model, torch.tensor([3, 255, 0])))
    loss, gradient = step(3, 254, 0)
    assert loss.isnan()
    assert not gradient.any()


@pytest.mark.parametrize("count", [0, "symbolic"])
def test_the_check_of_no_indices_or_of_any_number_compiles_for_cuda(count):
    index = torch.zeros(2 if count else 0, 2, dtype=torch.int64)
    shapes = [(None, {0: torch.export.Dim("count")})] if count else None
    function = Call(lambda x, i: x.index_put((i[:, 0],), x[0]) + (F.embedding(i, x).sum() if count else 0))
    mod = from_exported_program(torch.export.export(function, (TABLE, index), dynamic_shapes=shapes))
    source = tvm.compile(mod, cuda_target(90)).mod.imports[0].imports[0].inspect_source("cuda")
    assert nvrtc.compile_cubin(source, "sm_90a")


@pytest.mark.parametrize(
    ("node", "attributes", "inside", "outside"),
    [
        ("Gather", {"axis": -1}, [3, -4], [0, 4]),
        ("GatherElements", {}, [[2, -3]], [[-4, 0]]),
        ("GatherND", {}, [[2, 3], [-3, -4]], [[3, 2], [0, 0]]),
        ("GatherND", {"batch_dims": 1}, [[3], [-4], [0]], [[0], [4], [0]]),
        ("ScatterElements", {"axis": 1}, [[3, -4]], [[1 << 40, 0]]),
        ("ScatterND", {}, [[[2, 3], [-3, -4]]], [[[0, 0], [-4, 0]]]),
    ],
)
def test_the_range_is_onnxs(node, attributes, inside, outside):
    from onnx.reference import ReferenceEvaluator

    updates = {"updates": np.float32([[-1, -2]])} if "Scatter" in node else {}
    inputs = {"x": TABLE.numpy(), "indices": np.int64(inside), **updates}
    model = onnx_model(node, inputs, 18, {"x": ["rows"]} if node == "GatherElements" else None, **attributes)
    run = graphs.compiled(from_onnx(model))
    want = np.float32([[8, 1]]) if node == "GatherElements" else ReferenceEvaluator(model).run(None, inputs)[0]
    np.testing.assert_array_equal(run(*inputs.values()), want)
    assert np.isnan(run(*(inputs | {"indices": np.int64(outside)}).values())).all()


def test_a_constant_index_of_an_onnx_node_is_checked_at_import():
    model = onnx_model("Gather", {"x": TABLE.numpy(), "indices": np.int64([0, 3])})
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([0, 3]), model.graph.input.pop().name))
    with pytest.raises(ValueError, match=r"Gather: a constant index is out of range for data of shape \[3, 4\]"):
        from_onnx(model)
