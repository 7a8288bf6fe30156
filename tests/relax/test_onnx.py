import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from ml_dtypes import bfloat16
from tvm import relax

import topi_ext.relax
from topi_ext.relax import from_onnx
from topi_ext.relax.extract import count_workloads

from .graphs import assert_close, boxes, compare, compiled, differentiated, doubles, normal

onnx = pytest.importorskip("onnx")
helper = onnx.helper


def declared(name, array, *lengths):
    """`lengths` take the place of the array's first ones."""
    shape = [*lengths, *array.shape[len(lengths) :]]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def model_of(nodes, inputs, opset=22, symbolic=None, **keywords):
    """From `inputs` to "y". `symbolic` has the first lengths of some inputs."""
    given = [declared(name, array, *(symbolic or {}).get(name, ())) for name, array in inputs.items()]
    result = declared("y", inputs["x"], *[None] * inputs["x"].ndim)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]
    return helper.make_model(helper.make_graph(nodes, "graph", given, [result]), opset_imports=opsets, **keywords)


def onnx_model(op_type, inputs, opset=22, symbolic=None, **attributes):
    """One node. An input that is None is left empty."""
    given = {name: array for name, array in inputs.items() if array is not None}
    node = helper.make_node(op_type, [name if name in given else "" for name in inputs], ["y"], **attributes)
    return model_of([node], given, opset, symbolic)


def check(model, inputs, reference):
    """The model is one of our operators, with the reference's value and gradients."""
    mod = from_onnx(model)
    assert len(count_workloads(mod)) == 1
    compare(compiled(differentiated(mod)), reference, [array for array in inputs.values() if array is not None])


def layer(*shapes, dtype="float32"):
    return dict(zip(("x", "w", "bias"), normal(*shapes, dtype=dtype)))


BATCH = {"x": ["batch"]}


@pytest.mark.parametrize(
    ("inputs", "opset", "symbolic", "attributes", "pads"),
    [
        (layer((2, 2, 6, 7), (3, 2, 3, 2), (3,)), 10, BATCH, dict(auto_pad="SAME_UPPER", strides=[2, 1]), (0, 1, 0, 1)),
        (
            layer((1, 2, 8), (4, 1, 2), dtype="float64"),
            11,
            None,
            dict(auto_pad="SAME_LOWER", dilations=[3], group=2),
            (2, 1),
        ),
        (
            layer((1, 2, 8), (2, 2, 1), (2,), dtype="float16"),
            22,
            None,
            dict(auto_pad="SAME_LOWER", strides=[3]),
            (0, 0),
        ),
        (layer((1, 1, 3, 4, 3), (2, 1, 2, 2, 1)), 22, None, dict(pads=[1, 0, 0, 0, 2, 1]), (0, 1, 0, 2, 1, 0)),
    ],
)
def test_conv(inputs, opset, symbolic, attributes, pads):
    convolve = getattr(F, f"conv{inputs['x'].ndim - 2}d")
    strides, dilations, groups = (attributes.get(name, 1) for name in ("strides", "dilations", "group"))

    def reference(x, w, bias=None):
        return convolve(F.pad(x, pads), w, bias, strides, 0, dilations, groups)

    check(onnx_model("Conv", inputs, opset, symbolic, **attributes), inputs, reference)


# The whole result has 9 pixels with a stride of 2, and 12 with 3. `cut` is taken from its start and its end.
@pytest.mark.parametrize(
    ("symbolic", "attributes", "cut"),
    [
        (None, dict(strides=[2], auto_pad="SAME_UPPER"), (0, 1)),
        (None, dict(strides=[2], auto_pad="SAME_LOWER", output_padding=[1]), (1, 0)),
        (None, dict(strides=[2], output_shape=[6], pads=[0, 0]), (2, 1)),
        (None, dict(strides=[3], output_shape=[2, 6, 9], auto_pad="SAME_UPPER"), (1, 2)),
        (BATCH, dict(strides=[2], output_shape=[12]), (0, -3)),
        (None, dict(strides=[5], auto_pad="SAME_UPPER"), (-1, -1)),
        (None, dict(strides=[6], dilations=[2], output_shape=[28], auto_pad="SAME_LOWER"), (-2, -3)),
        (None, dict(dilations=[3], output_padding=[2], pads=[1, 0]), (1, -2)),
    ],
)
def test_conv_transpose(symbolic, attributes, cut):
    inputs, strides, dilations = (
        layer((2, 4, 4), (4, 3, 3), (6,)),
        *(attributes.get(n, 1) for n in ("strides", "dilations")),
    )

    def reference(x, w, bias):
        whole = F.conv_transpose1d(x, w, None, strides, groups=2, dilation=dilations)
        return F.pad(whole, [-pixels for pixels in cut]) + bias[:, None]

    check(onnx_model("ConvTranspose", inputs, 11, symbolic, group=2, **attributes), inputs, reference)


@pytest.mark.parametrize(("op_type", "function"), [("Conv", F.conv2d), ("ConvTranspose", F.conv_transpose2d)])
def test_bfloat16_stays(op_type, function):
    inputs = layer((1, 2, 4, 5), (2, 2, 2, 3), (2,), dtype=bfloat16)
    got = compiled(from_onnx(onnx_model(op_type, inputs)))(*inputs.values())
    assert got.dtype == bfloat16
    assert_close([got], [function(*doubles(inputs.values()))], "bfloat16")


@pytest.mark.parametrize(("op_type", "function"), [("Conv", F.conv2d), ("ConvTranspose", F.conv_transpose2d)])
def test_a_symbolic_size_runs_and_becomes_ours_once_bound(op_type, function):
    inputs = layer((1, 2, 4, 5), (2, 2, 3, 3), (2,), dtype="float16")
    mod = from_onnx(onnx_model(op_type, inputs, symbolic={"x": [1, 2, "height"]}, auto_pad="SAME_UPPER"))
    got = compiled(mod)(*inputs.values())
    assert got.dtype == np.float16
    assert_close([got], [function(*doubles(inputs.values()), padding=1)], "float16")
    assert len(count_workloads(relax.transform.BindSymbolicVars({"height": 4})(mod))) == 1


def deform_inputs(**left_out):
    arrays = normal((2, 4, 5, 4), (6, 2, 2, 3), (2, 24, 3, 4), (6,), (2, 12, 3, 4))
    return dict(zip(("x", "w", "offset", "bias", "mask"), arrays)) | left_out


DEFORM = dict(strides=[2, 1], pads=[1, 2, 0, 0], group=2, offset_group=2, kernel_shape=[2, 3])


@pytest.mark.parametrize(
    ("left_out", "symbolic"), [({"mask": None}, None), ({"bias": None}, {"x": "n", "offset": "m", "mask": "n"})]
)
def test_deform_conv(left_out, symbolic):
    inputs = deform_inputs(**left_out)
    x, w, offset, bias, mask = (None if array is None else torch.tensor(array) for array in inputs.values())
    want = torchvision.ops.deform_conv2d(F.pad(x, (2, 0, 1, 0)), offset, w, bias, (2, 1), mask=mask)
    run = compiled(from_onnx(onnx_model("DeformConv", inputs, 19, symbolic, **DEFORM)))
    assert_close([run(*(array for array in inputs.values() if array is not None))], [want])


def test_deform_conv_along_one_axis():
    def reference(x, w, offset, bias, mask):
        offset = torch.stack([torch.zeros_like(offset), offset], 2).flatten(1, 2)
        x, w, offset, mask = (one.unsqueeze(2) for one in (F.pad(x, (1, 0)), w, offset, mask))
        return torchvision.ops.deform_conv2d(x, offset, w, bias, (1, 2), mask=mask).squeeze(2)

    inputs = dict(zip(deform_inputs(), normal((1, 2, 6), (3, 2, 2), (1, 4, 3), (3,), (1, 4, 3))))
    symbolic = dict.fromkeys(("x", "offset", "mask"), "n")
    check(onnx_model("DeformConv", inputs, 22, symbolic, strides=[2], pads=[1, 0], offset_group=2), inputs, reference)


def test_deform_conv_along_three_axes_lists_depth_first():
    inputs = layer((1, 2, 3, 4, 5), (2, 2, 1, 1, 1)) | {"offset": np.zeros((1, 3, 3, 4, 5), "float32")}
    inputs["offset"][:, 0] = 1
    x, w, _ = doubles(inputs.values())
    got = compiled(from_onnx(onnx_model("DeformConv", inputs)))(*inputs.values())
    assert_close([got], [F.conv3d(F.pad(x, (0, 0, 0, 0, -1, 1)), w)])


def roi_inputs(dtype="float32"):
    (x,), rois = normal((2, 3, 5, 6), dtype=dtype), boxes(1, 0, 1, 0)
    return dict(x=x, rois=rois[:, 1:].astype(dtype), images=rois[:, 0].astype(np.int64))


BINS = dict(output_height=2, output_width=3, spatial_scale=0.25)


@pytest.mark.parametrize(("opset", "aligned", "dtype"), [(10, False, "float16"), (16, True, "float32")])
def test_roi_align_shifts_after_scaling(opset, aligned, dtype):
    inputs = roi_inputs(dtype)
    x, corners, images = doubles(inputs.values())
    want = torchvision.ops.roi_align(x, torch.column_stack([images, corners]), (2, 3), 0.25, aligned=aligned)
    model = onnx_model("RoiAlign", inputs, opset, {"rois": "k", "images": "j"}, **BINS)
    got = compiled(from_onnx(model))(*inputs.values())
    assert got.dtype == dtype
    assert_close([got], [want], dtype)


@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align_takes_the_largest_weighted_corner(samples):
    from onnx.reference import ReferenceEvaluator

    inputs = roi_inputs("float64")
    model = onnx_model("RoiAlign", inputs, 22, BATCH, mode="max", sampling_ratio=samples, **BINS)
    x, (step, seed) = inputs["x"], normal(inputs["x"].shape, (4, 3, 2, 3), dtype="float64")
    want, moved = (ReferenceEvaluator(model).run(None, inputs | {"x": one})[0] for one in (x, x + 1e-7 * step))
    (_, got), (gradient,) = compiled(differentiated(from_onnx(model), 1))(*inputs.values(), seed)
    assert_close([got], [want], "float64")
    assert np.sum(gradient * step) == pytest.approx(np.sum((moved - want) * seed) / 1e-7, rel=1e-5)


def test_branches_and_local_functions():
    inputs = layer((1, 2, 6), (2, 2, 2)) | {"flag": np.array(True)}

    def branch(node):
        return helper.make_graph([node], node.output[0], [], [declared(node.output[0], inputs["x"])])

    body = [helper.make_node("Conv", ["a", "b"], ["c"], auto_pad="SAME_UPPER")]
    function = helper.make_function("own", "Layer", ["a", "b"], ["c"], body, [helper.make_opsetid("", 22)])
    branches = dict(
        then_branch=branch(helper.make_node("Layer", ["x", "w"], ["first"], domain="own")),
        else_branch=branch(helper.make_node("ConvTranspose", ["x", "w"], ["second"], auto_pad="SAME_LOWER")),
    )
    mod = from_onnx(model_of([helper.make_node("If", ["flag"], ["y"], **branches)], inputs, functions=[function]))
    assert sorted(workload.op for workload in count_workloads(mod)) == ["conv1d", "conv1d_backward_data"]
    run, (x, w, _) = compiled(mod), doubles(inputs.values())
    got = [run(inputs["x"], inputs["w"], np.array(flag)) for flag in (True, False)]
    assert_close(got, [F.conv1d(F.pad(x, (0, 1)), w), F.conv_transpose1d(x, w)[..., 1:]])


LINE = layer((1, 2, 6), (2, 2, 3))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Of ONNX's checker.
@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("Conv", LINE, dict(auto_pad="SAME"), "Conv: auto_pad must be"),
        ("Conv", LINE, dict(auto_pad="VALID", pads=[1, 1]), "pads cannot be given with auto_pad"),
        ("Conv", LINE, dict(auto_pad="SAME_UPPER", strides=[2], symbolic={"x": [1, 2, "w"]}), "static image size"),
        ("Conv", LINE, dict(domain="own"), "Conv of the domain 'own'"),
        ("Conv", layer((1, 1, 2, 2, 2, 2), (1,) * 6), {}, "1, 2 or 3 spatial axes"),
        ("ConvTranspose", LINE, dict(pads=[4, 4]), "ConvTranspose: pads .* leave no pixel"),
        ("ConvTranspose", LINE, dict(strides=[0]), "strides must be at least 1"),
        ("RoiAlign", roi_inputs(), dict(mode="min"), "RoiAlign: mode must be"),
    ],
)
def test_what_cannot_be_converted_is_named(op_type, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(onnx_model(op_type, inputs, **options))


def test_an_onnx_file_gives_its_workloads_and_their_gradients(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx_model("DeformConv", deform_inputs(), 19, **DEFORM), path)
    found = sorted((w.op, w.masked, count) for w, count in topi_ext.relax.workloads_in_file(path).items())
    assert found == [(f"deformable_conv2d{suffix}", True, 1) for suffix in ("", "_backward_data", "_backward_weight")]
    onnx.save(onnx_model("DeformConv", deform_inputs(), 19, **DEFORM | {"kernel_shape": [3, 3]}), path)
    with pytest.raises(ValueError, match=r"model\.onnx: .*kernel_shape must be that of W"):
        topi_ext.relax.workloads_in_file(path)
    path.write_text("not a model")
    with pytest.raises(ValueError, match=r"model\.onnx: cannot be imported as an ONNX model"):
        topi_ext.relax.workloads_in_file(path)
