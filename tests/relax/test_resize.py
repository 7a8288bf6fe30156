import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from tvm import relax, te, topi

from topi_ext.relax import op

from .graphs import SITES, assert_close, check, compiled, kernel_names, module, normal, variables

image = relax.op.image
CROP = "tf_crop_and_resize"


def as_tvm_resizes(size, out_size, method, coordinates, rounding, alpha, exclude, region=None, outside=0.0):
    """A reference in channels-first order: for each axis, the matrix of TOPI's own 1-D resize."""
    matrices = []
    for n, m, ends in zip(size, out_size, region or [(0.0, 0.0)] * 3):
        rows = te.placeholder((1, n, n))
        reads = topi.image.resize1d(rows, ends, [m], "NCW", method, coordinates, rounding, alpha, exclude)
        out = tvm.runtime.empty((1, n, m))
        tvm.compile(te.create_prim_func([rows, reads]))(tvm.runtime.tensor(np.eye(n, dtype="float32")[None]), out)
        matrices.append(torch.tensor(out.numpy()[0]).double())

    def resize(x):
        for matrix in matrices:
            x = x.movedim(2, -1) @ matrix
        return x

    return lambda x: resize(x) + outside * (resize(torch.ones_like(x)) == 0)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize(
    ("out_size", "filter_options"),
    [
        ((7, 4), ("nearest_neighbor", "half_pixel", "round", -0.75, 0)),
        ((9, 11), ("nearest_neighbor", "align_corners", "", -0.75, 0)),
        ((3, 12), ("nearest_neighbor", "asymmetric", "ceil", -0.75, 0)),
        ((1, 9), ("linear", "pytorch_half_pixel", "round", -0.75, 0)),
        ((8, 9), ("cubic", "tf_half_pixel_for_nn", "round", -0.5, 0)),
        ((7, 4, 5), ("cubic", "half_pixel", "", -0.6, 1)),
    ],
)
def test_resize(site, out_size, filter_options):
    size = (5, 6, 3)[: len(out_size)]
    function, layout = (image.resize2d, "NCHW") if len(size) == 2 else (image.resize3d, "NCDHW")
    reference = as_tvm_resizes(size, out_size, *filter_options)
    check(site, lambda x: function(x, out_size, None, layout, *filter_options), reference, normal((2, 2, *size)))


@pytest.mark.parametrize("site", SITES)
def test_a_packed_layout_with_another_out_dtype(site):
    def reference(x):
        planes = F.interpolate(x.movedim(4, 2).reshape(1, 4, 3, 5), (6, 4), mode="bilinear")
        return planes.reshape(1, 2, 2, 6, 4).movedim(2, 4)

    arrays = normal((1, 2, 3, 5, 2), dtype="float16")
    check(site, lambda x: image.resize2d(x, (6, 4), layout="NCHW2c", out_dtype="float32"), reference, arrays, "float32")


@pytest.mark.parametrize("site", SITES)
def test_crop_and_resize_in_2d(site):
    resize = as_tvm_resizes((5, 6), (4, 7), "linear", CROP, "", -0.75, 0, [(0.1, 0.8), (-0.2, 0.9)], 3.0)

    def function(x):
        return image.resize2d(x, (4, 7), (0.1, -0.2, 0.8, 0.9), "NHWC", "linear", CROP, "", -0.75, 0, 3.0, "float32")

    arrays = normal((2, 5, 6, 3), dtype="float16")
    check(site, function, lambda x: resize(x.movedim(3, 1)).movedim(1, 3), arrays, "float32")


@pytest.mark.parametrize("site", SITES)
def test_crop_and_resize_in_3d_lists_the_width_first(site):
    filter_options = ("nearest_neighbor", CROP, "floor", -0.75, 0)
    reference = as_tvm_resizes((3, 4, 5), (4, 2, 3), *filter_options, [(0.0, 0.7), (0.4, 1.3), (0.3, 0.9)])
    region = (0.3, 0.4, 0.0, 0.9, 1.3, 0.7)
    check(
        site,
        lambda x: image.resize3d(x, (4, 2, 3), region, "NCDHW", *filter_options),
        reference,
        normal((1, 2, 3, 4, 5)),
    )


@pytest.mark.parametrize("site", SITES)
def test_our_resize_has_antialiasing(site):
    def reference(x):
        return F.interpolate(x, (3, 4), mode="bilinear", antialias=True)

    check(site, lambda x: op.resize(x, (3, 4), antialias=True), reference, normal((1, 2, 8, 9)))


def test_the_gradient_of_a_resizes_gradient_is_the_resize():
    def reference(grad):
        x = torch.zeros(1, 2, 4, dtype=grad.dtype, requires_grad=True)
        return torch.autograd.grad(F.interpolate(x, 7, mode="linear"), x, grad, create_graph=True)[0]

    check("llvm", lambda grad: op.resize_backward(grad, 4), reference, normal((1, 2, 7)))


def test_bytes_become_floats_in_our_kernel_and_stay_bytes_in_tvms():
    x = np.arange(12, dtype="uint8").reshape(1, 1, 3, 4)
    to_floats = module(lambda x: image.resize2d(x, (5, 7), out_dtype="float32"), variables([x]))
    assert "topi_ext_resize" in kernel_names(to_floats, "llvm")
    assert_close([compiled(to_floats)(x)], [F.interpolate(torch.tensor(x).double(), (5, 7), mode="bilinear")])
    assert kernel_names(module(lambda x: image.resize2d(x, (5, 7)), variables([x])), "llvm") == ["resize2d"]


def test_a_lowering_that_tvm_gets_wrong_is_refused():
    def function(x):
        return image.resize3d(x, (4, 4, 4), None, "NCDHW", "cubic", cubic_exclude=1)

    with pytest.raises(ValueError, match=r"int32.*cubic_exclude"):
        kernel_names(module(function, variables([np.zeros((1, 1, 3, 3, 3), "int32")])), "llvm")


@pytest.mark.parametrize("site", SITES)
def test_nearest_keeps_labels_that_no_float_holds(site):
    x = 2**62 + np.arange(12).reshape(1, 1, 3, 4)
    mod = module(lambda x: image.resize2d(x, (6, 8), method="nearest_neighbor"), variables([x]))
    assert np.array_equal(compiled(mod, site)(x), x.repeat(2, 2).repeat(2, 3))


def test_a_flipped_crops_gradient_has_a_gradient():
    resize = as_tvm_resizes((5,), (7,), "linear", CROP, "", -0.75, 0, [(1.2, -0.1)])

    def reference(grad):
        x = torch.zeros(1, 2, 5, dtype=grad.dtype, requires_grad=True)
        return torch.autograd.grad(resize(x), x, grad, create_graph=True)[0]

    options = dict(coordinate_transformation_mode=CROP, roi=(1.2, -0.1))
    check("llvm", lambda grad: op.resize_backward(grad, 5, **options), reference, normal((1, 2, 7)))
