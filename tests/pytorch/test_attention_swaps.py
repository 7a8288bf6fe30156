"""`enable()` swaps the attention of the real transformers, and of stand-ins with mmcv's and ultralytics' signatures."""

import functools
import importlib
import json
import sys

import pytest
import torch
from support.rerouting import assert_same, at_once, ran_ours
from support.sampling import attention, attention_by_pytorch, attention_tensors
from support.tensors import output_and_gradients

import topi_ext.torch as ours

LEVELS = [(5, 6), (3, 2)]
PASSES = {"multi_scale_deformable_attention", "multi_scale_deformable_attention_backward"}
STAND_INS = {
    "mmcv/ops/multi_scale_deform_attn.py": """
import torch

class MultiScaleDeformableAttnFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights,
                im2col_step):
        raise RuntimeError("their kernel")

def multi_scale_deformable_attn_pytorch(value, value_spatial_shapes, sampling_locations, attention_weights, scale=2):
    return "their function"
""",
    "ultralytics/nn/modules/utils.py": """
def multi_scale_deformable_attn_pytorch(value, value_spatial_shapes, sampling_locations, attention_weights):
    return "their function"
""",
    "ultralytics/nn/modules/transformer.py": "from .utils import multi_scale_deformable_attn_pytorch",
}


def tensors(device, points=4):
    return attention_tensors(attention(LEVELS, 7, 2, 32, points, ["float32"] * 3), device)


def modeling(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def by_class(module, value, locations, weights):
    sizes = torch.tensor(LEVELS, device=value.device)
    return module.MultiScaleDeformableAttention()(value, sizes, LEVELS, None, locations, weights, 64)


def by_function(module, value, locations, weights):
    return module.multi_scale_deformable_attention(value, LEVELS, locations, weights)


def by_counts(module, value, locations, weights, **options):
    return module.multi_scale_deformable_attention_v2(value, LEVELS, locations, weights, [4, 4], **options)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    for name, text in STAND_INS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mmcv", "ultralytics")]:
        del sys.modules[name]


def test_transformers(device):
    for name, call in (("deformable_detr", by_class), ("mask2former", by_function), ("rt_detr_v2", by_counts)):
        function, inputs = functools.partial(call, modeling(name)), tensors(device, [4, 4] if call is by_counts else 4)
        want = output_and_gradients(function, inputs)
        with at_once():
            assert_same(output_and_gradients(function, inputs), want, 1e-5, strides=False)
        assert ran_ours() == PASSES
        output_and_gradients(function, inputs)
        assert not ran_ours()


def test_layers_that_keep_their_function(device):
    module = modeling("d_fine")
    make = functools.partial(module.DFineMultiscaleDeformableAttention, module.DFineConfig())
    before, (value, *others) = make(), tensors(device, [4, 4])
    with at_once():
        after = make()
        for layer in (before, after):
            layer.ms_deformable_attn_core(value, LEVELS, *others, [4, 4])
            assert ran_ours() == {"multi_scale_deformable_attention"}
    assert before.ms_deformable_attn_core is after.ms_deformable_attn_core is module.multi_scale_deformable_attention_v2


def test_transformers_keeps_what_we_do_not_have_and_its_own_errors(device):
    module, inputs = modeling("rt_detr_v2"), tensors(device, [4, 4])
    want = by_counts(module, *inputs, method="discrete")
    with at_once():
        assert torch.equal(by_counts(module, *inputs, method="discrete"), want)
        with pytest.raises(RuntimeError, match="split"):
            by_counts(module, inputs[0][:, 1:], *inputs[1:])
    assert not ran_ours()


def test_under_autocast_and_before_ours_is_built(device):
    function, (value, *others) = functools.partial(by_class, modeling("deformable_detr")), tensors(device)
    with torch.autocast(device, torch.bfloat16):
        want = output_and_gradients(function, [value.bfloat16(), *others])
        with ours.enable():
            got = output_and_gradients(function, [value.bfloat16(), *others])
    assert_same(got, want, 1e-2, strides=False)
    assert {row.op for row in ours.report()} == PASSES


def test_libraries_that_are_imported_before_or_after(device, stand_ins):
    user, sizes = importlib.import_module("ultralytics.nn.modules.transformer"), torch.tensor(LEVELS, device=device)
    value, locations, weights = tensors(device)
    want, finders = attention_by_pytorch(value, LEVELS, locations, weights), list(sys.meta_path)
    with at_once():
        mmcv = importlib.import_module("mmcv.ops.multi_scale_deform_attn")
        got = [
            user.multi_scale_deformable_attn_pytorch(value, LEVELS, locations, weights),
            user.multi_scale_deformable_attn_pytorch(value, LEVELS, locations.flatten(3, 4), weights.flatten(3)),
            mmcv.MultiScaleDeformableAttnFunction.apply(value, sizes, None, locations, weights, 64),
        ]
        assert mmcv.multi_scale_deformable_attn_pytorch(value, sizes, locations, weights) == "their function"
    assert_same(got, [want] * 3, 1e-5)
    assert user.multi_scale_deformable_attn_pytorch(value, LEVELS, locations, weights) == "their function"
    with pytest.raises(RuntimeError, match="their kernel"):
        mmcv.MultiScaleDeformableAttnFunction.apply(value, sizes, None, locations, weights, 64)
    assert sys.meta_path == finders


def test_a_compiled_model_is_one_graph_with_our_operator(serving_the_cpu):
    function, inputs = functools.partial(by_class, modeling("deformable_detr")), tensors("cpu")
    want = output_and_gradients(function, inputs)
    with at_once():
        got = output_and_gradients(torch.compile(function, backend="aot_eager", fullgraph=True), inputs)
    assert_same(got, want, 1e-5, strides=False)
    assert ran_ours() == PASSES


def test_record_writes_the_layer(tmp_path):
    function = functools.partial(by_function, modeling("mask2former"))
    with ours.record(tmp_path / "layers.json"):
        output_and_gradients(function, tensors("cpu"))
    (entry,) = json.loads((tmp_path / "layers.json").read_text())
    assert (entry["queries"], entry["points"], entry["passes"]) == (7, 4, ["forward", "backward"])
    assert sum(height * width for height, width in entry["levels"]) == 36
