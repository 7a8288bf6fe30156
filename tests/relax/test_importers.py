import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision

import topi_ext.relax

from .graphs import assert_close, boxes, compiled, normal

try:
    import onnx
except ModuleNotFoundError:
    onnx = None
needs_onnx = pytest.mark.skipif(onnx is None, reason="needs the onnx extra")


def onnx_model(op_type, inputs, opset, batch=None, **attributes):
    """One node. An input that is None is left out."""
    helper, given = onnx.helper, {name: array for name, array in inputs.items() if array is not None}
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [batch if batch and name in ("x", "offset", "mask") else len(array), *array.shape[1:]],
        )
        for name, array in given.items()
    ]
    node = helper.make_node(op_type, [name if name in given else "" for name in inputs], ["y"], **attributes)
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * 4)
    graph = helper.make_graph([node], "one_node", declared, [result])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def deform_inputs(**left_out):
    arrays = normal((2, 4, 5, 4), (6, 2, 2, 3), (2, 24, 3, 4), (6,), (2, 12, 3, 4))
    return dict(zip(("x", "w", "offset", "bias", "mask"), arrays)) | left_out


DEFORM = dict(strides=[2, 1], pads=[1, 2, 0, 0], group=2, offset_group=2, kernel_shape=[2, 3])


@needs_onnx
@pytest.mark.parametrize(("left_out", "batch"), [({"mask": None}, None), ({"bias": None}, "batch")])
def test_onnx_deform_conv(left_out, batch):
    inputs = deform_inputs(**left_out)
    x, w, offset, bias, mask = (None if array is None else torch.tensor(array) for array in inputs.values())
    want = torchvision.ops.deform_conv2d(F.pad(x, (2, 0, 1, 0)), offset, w, bias, (2, 1), mask=mask)
    run = compiled(topi_ext.relax.from_onnx(onnx_model("DeformConv", inputs, 19, batch, **DEFORM)))
    assert_close([run(*(array for array in inputs.values() if array is not None))], [want])


@needs_onnx
@pytest.mark.parametrize(("opset", "aligned"), [(10, False), (16, True)])
def test_onnx_roi_align_shifts_after_scaling(opset, aligned):
    (x,), rois = normal((2, 3, 5, 6)), boxes(1, 0, 1)
    inputs = dict(x=x, rois=rois[:, 1:].copy(), images=rois[:, 0].astype(np.int64))
    model = onnx_model("RoiAlign", inputs, opset, output_height=2, output_width=3, spatial_scale=0.25)
    want = torchvision.ops.roi_align(torch.tensor(x), torch.tensor(rois), (2, 3), 0.25, aligned=aligned)
    assert_close([compiled(topi_ext.relax.from_onnx(model))(*inputs.values())], [want])


@needs_onnx
def test_an_onnx_file_gives_its_workloads_and_their_gradients(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx_model("DeformConv", deform_inputs(), 19, **DEFORM), path)
    found = [(w.op, w.masked, count) for w, count in topi_ext.relax.workloads_in_file(path).items()]
    assert found == [(f"deformable_conv2d{suffix}", True, 1) for suffix in ("", "_backward_data", "_backward_weight")]
    onnx.save(onnx_model("DeformConv", deform_inputs(), 19, **DEFORM | {"kernel_shape": [3, 3]}), path)
    with pytest.raises(ValueError, match=r"model\.onnx: .*kernel_shape must be that of W"):
        topi_ext.relax.workloads_in_file(path)
    path.write_text("not a model")
    with pytest.raises(ValueError, match=r"model\.onnx: cannot be imported as an ONNX model"):
        topi_ext.relax.workloads_in_file(path)


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.deformable = torchvision.ops.DeformConv2d(4, 2, (1, 3), (1, 2), (0, 2), (1, 2), groups=2)

    def forward(self, x, offset, mask, rois):
        return (
            self.deformable(x, offset, mask),
            torchvision.ops.deform_conv2d(x, offset, self.deformable.weight, None, (1, 2), (0, 2), (1, 2)),
            torchvision.ops.roi_align(x, rois, (2, 3), 0.25, aligned=True),
            F.interpolate(x, (7, 11)),
            F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            F.interpolate(x, (4, 9), mode="bicubic", align_corners=True),
        )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchvision_and_interpolate():
    model, arrays = Detector(), [*normal((2, 4, 5, 6), (2, 12, 5, 3), (2, 6, 5, 3)), boxes(1, 0, 1)]
    tensors = tuple(map(torch.tensor, arrays))
    mod = topi_ext.relax.from_exported_program(torch.export.export(model, tensors))
    assert_close(compiled(mod)(*arrays), model(*tensors))
