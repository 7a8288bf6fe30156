import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from support.cpu_run import CpuKernel
from torchvision.ops import deform_conv2d, roi_align
from tvm import relax, te

import topi_ext.relax
from topi_ext.relax import legalize, op
from topi_ext.relax.layer import resolve
from topi_ext.runtime.lengths import formula
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import TensorSpec

from .graphs import (
    SITES,
    assert_close,
    boxes,
    compare,
    compiled,
    doubles,
    kernel_names,
    module,
    normal,
    variables,
    with_gradients,
)


@pytest.fixture(autouse=True)
def small_chunks():
    with topi_ext.relax.options(chunk=2):
        yield


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_module_takes_any_batch(site, dtype):
    def function(x, w):
        convolved = relax.op.nn.conv2d(x.astype(dtype), w.astype(dtype), padding=1, groups=2)
        return relax.op.image.resize2d(convolved, (5, 6)).astype("float32")

    run = compiled(with_gradients(function, variables(normal((1, 2, 3, 5), (4, 1, 3, 3)), ["n", None])), site)
    for batch in (1, 4, 5):
        x, w, seed = normal((batch, 2, 3, 5), (4, 1, 3, 3), (batch, 4, 5, 6))
        leaves = [tensor.requires_grad_() for tensor in doubles([x, w])]
        want = F.interpolate(F.conv2d(*leaves, padding=1, groups=2), (5, 6), mode="bilinear")
        want.backward(*doubles([seed]))
        (_, value), gradients = run(x, w, seed)
        assert_close([value, *gradients], [want, *(leaf.grad for leaf in leaves)], dtype)


@pytest.mark.parametrize("site", SITES)
def test_deformable_convolution_takes_any_batch(site):
    arrays = normal((3, 2, 4, 4), (3, 8, 3, 3), (3, 2, 2, 2))
    run = compiled(with_gradients(op.deformable_conv2d, variables(arrays, ["n", "n", None])), site)
    compare(run, deform_conv2d, arrays)


@pytest.mark.parametrize("site", SITES)
def test_roi_align_takes_any_batch_and_any_number_of_boxes(site):
    params = variables([*normal((1, 2, 5, 6)), boxes(0)], ["n", "boxes"])
    run = compiled(with_gradients(lambda x, rois: op.roi_align(x, rois, 2, 0.25), params), site)
    for batch, rois in ((5, boxes(4, 0, 3, 2, 4, 1)), (1, boxes(0))):
        compare(run, lambda x, rois: roi_align(x, rois.detach(), 2, 0.25), [*normal((batch, 2, 5, 6)), rois])
    x, seed = normal((3, 2, 5, 6), (3, 2, 2, 2))
    (_, value), (gradient, _) = run(x, boxes(3, 2, -1), seed)
    assert np.isnan(value[[0, 2]]).all() and np.isfinite(value[1]).all()
    assert gradient[2].any() and not gradient[:2].any()


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("symbolic", [None, ["n", "n", "boxes", "boxes"]], ids=["static", "symbolic"])
def test_no_images_or_no_boxes_give_zero_gradients(site, symbolic):
    def function(grad, x, pooled, rois):
        return [op.conv1d_backward_weight(grad, x, 3), op.roi_align_backward(pooled, rois, (1, 2, 5, 6))]

    arrays = [*normal((0, 3, 5), (0, 2, 7), (0, 2, 2, 2)), boxes()]
    got = compiled(module(function, variables(arrays, symbolic)), site)(*arrays)
    assert_close(got, [np.zeros((3, 2, 3)), np.zeros((1, 2, 5, 6))])


def on_the_emulated_gpu(call, arrays, out_shape, folder):
    layer, target = resolve(call), cuda_target(90)
    func = legalize.choose_kernel(layer, target)
    count = {"boxes": len(arrays[-1])}
    written = [np.full(out_shape, np.nan, arrays[0].dtype)] + [
        TensorSpec(buffer.name, tuple(map(formula, buffer.shape)), str(buffer.dtype)).sized(count).poison()
        for buffer in func.params[len(arrays) + 1 :]
    ]
    CpuKernel(tvm.IRModule({"main": func}), target, folder)(*(array.copy() for array in arrays), *written)
    return written[0]


def test_the_cuda_loop_adds_up_a_weight_gradient(tmp_path):
    grad, x = normal((5, 4, 6), (5, 4, 8), dtype="float16")
    call = op.conv1d_backward_weight(*variables([grad, x], ["n", "n"]), 3, groups=4)
    want = torch.nn.grad.conv1d_weight(*doubles([x]), (4, 1, 3), *doubles([grad]), groups=4)
    assert_close([on_the_emulated_gpu(call, [grad, x], (4, 1, 3), tmp_path)], [want], "float16")


def test_the_cuda_loop_gives_each_chunk_its_boxes(tmp_path):
    (grad,), rois = normal((4, 2, 2, 2)), boxes(2, 0, 1, 2)
    call = op.roi_align_backward(*variables([grad, rois], ["boxes"] * 2), (te.var("n", "int64"), 2, 5, 6), 0.25)
    x = torch.zeros(3, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    roi_align(x, *doubles([rois]), 2, 0.25).backward(*doubles([grad]))
    assert_close([on_the_emulated_gpu(call, [grad, rois], x.shape, tmp_path)], [x.grad])


def test_a_symbolic_image_size_falls_to_tvms_lowering_and_has_no_gradient():
    x = relax.Var("x", relax.TensorType([1, 2, te.var("width", "int64")], "float32"))
    params = [x, *variables(normal((3, 2, 1)))]
    assert kernel_names(module(relax.op.nn.conv1d, params), "llvm") == ["conv1d"]
    with pytest.raises(
        ValueError, match="conv1d has no gradient here: data must have a static shape but for its batch"
    ):
        with_gradients(relax.op.nn.conv1d, params)
