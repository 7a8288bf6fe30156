import json

import pytest
import tvm
from tvm import relax, te

import topi_ext.relax
from topi_ext.autotvm.task import extract_from_program
from topi_ext.relax import op
from topi_ext.relax.files import is_model_file

from .graphs import boxes, module, normal, variables, with_gradients

nn = relax.op.nn
FORWARD = [("conv2d", 2), ("conv2d_backward_data", 1), ("resize", 1), ("deformable_conv2d", 1), ("roi_align", 1)]


def network(x, w, offset, rois):
    x = nn.conv2d(nn.relu(nn.conv2d(x, w, padding=1)), w, padding=1)
    x = relax.op.image.resize2d(nn.conv2d_transpose(x, w, strides=2), (6, 6))
    return relax.op.vision.roi_align(op.deformable_conv2d(x, offset, w), rois, 2, 0.25)


def params(symbolic=None):
    return variables([*normal((2, 4, 5, 5), (4, 4, 3, 3), (2, 18, 4, 4)), boxes(0, 1)], symbolic)


def counts(tasks):
    return {task.workload: task.count for task in tasks}


def test_each_workload_comes_once_with_its_count():
    tasks = extract_from_program(module(network, params()), target="llvm")
    assert [(task.name, task.count) for task in tasks] == FORWARD
    (only,) = extract_from_program(module(network, params())["main"], None, "sm_90", ops=["resize"])
    assert (only.workload, only.device) == (tasks[2].workload, "sm_90")


def test_backward_adds_what_the_gradient_pass_would():
    differentiated = with_gradients(network, params())
    want = counts(extract_from_program(differentiated, target="llvm"))
    assert sum(want.values()) == 16
    assert counts(extract_from_program(module(network, params()), target="llvm", backward=True)) == want
    assert counts(extract_from_program(differentiated, target="llvm", backward=True)) == want


def test_a_forward_pass_may_use_backward_operators():
    def autoencoder(x, w, rois):
        x = op.conv2d_backward_data(op.conv2d(x, w), w, (2, 4, 9, 9), strides=3)
        return op.roi_align_backward(op.resize_backward(x, (3, 3)), rois, (1, 4, 5, 5))

    given = variables([*normal((2, 4, 5, 5), (4, 4, 3, 3)), boxes(0, 0)])
    differentiated = with_gradients(autoencoder, given)
    want = counts(extract_from_program(differentiated, target="llvm"))
    assert len(want) == 10
    for mod in (module(autoencoder, given), differentiated):
        assert counts(extract_from_program(mod, target="llvm", backward=True)) == want


def test_backward_passes_over_what_has_no_gradient_or_has_its_own():
    mod = module(lambda *args: op.deformable_conv2d_backward_weight(*args, 3), [tensor(2, 4, 3, 3), X, OFFSET])
    assert len(extract_from_program(mod, target="llvm", backward=True)) == 1
    both = relax.transform.Gradient("main")(module(lambda *args: relax.op.sum(op.conv2d(*args)), [X, KERNEL]))
    assert sorted(counts(extract_from_program(both, target="llvm", backward=True)).values()) == [1, 1, 2]


def test_options_reach_the_workloads():
    mod = module(network, params(["n", None, "n", "boxes"]))
    with topi_ext.relax.options(chunk=4, allow_tf32=True), topi_ext.relax.options(deterministic=True):
        workloads = list(counts(extract_from_program(mod, target="llvm", backward=True)))
    assert {w.batch for w in workloads} == {4}
    assert all(w.tf32 for w in workloads if "conv" in w.op)
    assert all(w.deterministic for w in workloads if w.op.endswith("backward_data"))
    assert extract_from_program(mod, target="llvm")[0].workload.batch == 8


def test_params_fix_a_symbolic_length():
    mod = module(nn.conv1d, variables(normal((1, 2, 7), (3, 2, 3)), [None, "filters"]))
    assert extract_from_program(mod, target="llvm") == []
    (task,) = extract_from_program(mod, {"arg1": normal((5, 2, 3))[0]}, "llvm")
    assert task.workload.out_channels == 5


def test_a_saved_module_gives_the_same_workloads(tmp_path):
    mod, path = module(network, params()), tmp_path / "model.json"
    path.write_text(tvm.ir.save_json(mod))
    assert is_model_file(path)
    assert topi_ext.relax.workloads_in_file(path) == counts(extract_from_program(mod, target="llvm", backward=True))
    assert [(w.op, count) for w, count in topi_ext.relax.workloads_in_file(path, backward=False).items()] == FORWARD
    path.write_text(json.dumps([{"op": "conv2d"}]))
    assert not is_model_file(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.py", "import tvm", "is neither an .onnx or .pt2 file nor a module"),
        ("model.PT2", "import torch", "cannot be read by torch.export.load: .* not a ZIP archive"),
        ("model.json", "[]", "it has no root_index and nodes"),
        ("model.json", '{"root_index": 0, "nodes": [{"type": "unheard.Of"}]}', "unheard.Of"),
        ("model.json", tvm.ir.save_json(relax.ShapeExpr([1])), "must hold an IRModule, got ShapeExpr"),
        ("model.json", tvm.ir.save_json(module(nn.relu, variables(normal((2,))))), "has none of topi_ext's operators"),
    ],
    ids=["code", "no archive", "list", "damaged", "other object", "no workload"],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        topi_ext.relax.workloads_in_file(tmp_path / name)


def tensor(*shape, dtype="float32"):
    lengths = [te.var(length, "int64") if isinstance(length, str) else length for length in shape]
    return relax.Var("tensor", relax.TensorType(lengths, dtype))


def infer(call):
    return relax.BlockBuilder().normalize(call)


X, OFFSET, KERNEL = tensor(2, 4, 5, 5), tensor(2, 18, 3, 3), tensor(4, 4, 3, 3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: infer(op.deformable_conv2d(X, tensor(2, 16, 3, 3), KERNEL)),
            r"offset must have shape \(2, 18, 3, 3\)",
        ),
        (lambda: infer(op.deformable_conv2d(X, tensor("n", 18, 3, 3), KERNEL)), "offset must have the other .* batch"),
        (lambda: infer(op.deformable_conv2d(X, OFFSET, KERNEL, strides=0)), "strides must be at least 1"),
        (lambda: infer(op.resize(tensor(1, 2, "h", 4), 8)), "data must have a static shape but for its batch"),
        (lambda: infer(op.resize(relax.Var("x", relax.TensorType(ndim=4)), 8)), "data must have a known shape"),
        (lambda: infer(op.resize(relax.ShapeExpr([1]), 8)), "data must be a tensor"),
        (lambda: infer(op.conv2d(X, tensor(1, 4, 4, 3, 3))), "kernel_layout may have no axis of groups"),
        (lambda: infer(op.roi_align(X, tensor(3, 4), 2)), r"rois must have shape \[boxes, 5\]"),
        (lambda: op.resize(normal((1, 2, 3))[0], 8), "data must be a Relax expression, got ndarray"),
        (lambda: op.deformable_conv2d(X, None, KERNEL), "offset must be given"),
        (lambda: op.deformable_conv2d(X, OFFSET, KERNEL, stride=2), "stride"),
        (lambda: topi_ext.relax.options(chunk=0).__enter__(), "chunk must be at least 1"),
        (lambda: extract_from_program("model.onnx"), "mod must be an IRModule"),
        (lambda: extract_from_program(module(nn.conv2d, [X, KERNEL]), "llvm"), "the target comes after it"),
        (lambda: extract_from_program(module(nn.conv2d, [X, KERNEL]), ops=["conv"]), "ops must be a list of some of"),
        (
            lambda: with_gradients(
                lambda *args: op.deformable_conv2d_backward_weight(*args, 3), [tensor(2, 4, 3, 3), X, OFFSET]
            ),
            "differentiable once",
        ),
    ],
)
def test_bad_arguments_are_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
