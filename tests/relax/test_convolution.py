import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm import relax

from topi_ext.relax import op

from .graphs import SITES, assert_close, check, compiled, kernel_names, module, normal, variables, with_gradients

nn = relax.op.nn
pytestmark = pytest.mark.parametrize("site", SITES)


def between(old, new):
    return lambda tensor: tensor.permute([old.index(axis) for axis in new])


@pytest.mark.parametrize(
    ("layout", "kernel_layout", "out_layout", "stride", "dilation", "groups", "dtype"),
    [
        ("NCW", "OIW", "NCW", 2, 1, 1, "float64"),
        ("NWC", "WOI", "NCW", 1, 2, 2, "float32"),
        ("NCHW", "OIHW", "NCHW", 3, 2, 2, "float32"),
        ("NHWC", "HWIO", "NHWC", 2, 1, 4, "float16"),
        ("CWHN", "IHWO", "HWNC", 1, 1, 2, "float32"),
        ("NDHWC", "ODHWI", "NDHWC", 2, 1, 2, "float32"),
    ],
)
def test_convolution(site, layout, kernel_layout, out_layout, stride, dilation, groups, dtype):
    rank = len(layout) - 2
    spatial, padding = "DHW"[-rank:], [1, 0, 2][:rank] + [2, 1, 0][:rank]
    sizes, taps = dict(N=2, C=4, D=4, H=9, W=8), dict(O=8, I=4 // groups, D=2, H=3, W=2)
    arrays = normal([sizes[axis] for axis in layout], [taps[axis] for axis in kernel_layout], dtype=dtype)

    def reference(x, w):
        sides = [side for axis in reversed(range(rank)) for side in (padding[axis], padding[rank + axis])]
        x, w = F.pad(between(layout, f"NC{spatial}")(x), sides), between(kernel_layout, f"OI{spatial}")(w)
        return between(f"NC{spatial}", out_layout)(getattr(F, f"conv{rank}d")(x, w, None, stride, 0, dilation, groups))

    layer = (stride, padding, dilation, groups, layout, kernel_layout, out_layout)
    check(site, lambda x, w: getattr(nn, f"conv{rank}d")(x, w, *layer), reference, arrays)


@pytest.mark.parametrize(
    ("layout", "kernel_layout", "dilation", "groups"),
    [("NCW", "IOW", 2, 1), ("NHWC", "HWOI", 1, 2), ("NCDHW", "OIDHW", 1, 4)],
)
def test_transposed_convolution(site, layout, kernel_layout, dilation, groups):
    rank = len(layout) - 2
    spatial, name = "DHW"[-rank:], f"conv{rank}d_transpose"
    sizes, taps = dict(N=2, C=4, D=2, H=3, W=4), dict(O=3, I=4, D=2, H=3, W=3)
    arrays = normal([sizes[axis] for axis in layout], [taps[axis] for axis in kernel_layout])

    def reference(x, w):
        x, w = between(layout, f"NC{spatial}")(x), between(kernel_layout, f"IO{spatial}")(w)
        out = getattr(F, f"conv_transpose{rank}d")(x, w, None, 2, 1, 1, groups, dilation)
        return between(f"NC{spatial}", layout)(out)

    check(
        site, lambda x, w: getattr(nn, name)(x, w, 2, 1, 1, dilation, groups, layout, kernel_layout), reference, arrays
    )


def test_packed_layouts(site):
    def reference(x, w):
        x, w = x.permute(0, 1, 4, 2, 3).reshape(1, 8, 5, 6), w.permute(0, 5, 1, 4, 2, 3).reshape(6, 8, 3, 3)
        return F.conv2d(x, w).reshape(1, 3, 2, 3, 4).permute(0, 1, 3, 4, 2)

    layouts = dict(data_layout="NCHW4c", kernel_layout="OIHW4i2o", out_layout="NCHW2c")
    check(site, lambda x, w: nn.conv2d(x, w, **layouts), reference, normal((1, 2, 5, 6, 4), (3, 2, 3, 3, 4, 2)))


@pytest.mark.parametrize("kernel_dtype", ["float16", "float32"])
def test_half_input_with_a_wider_result(site, kernel_dtype):
    arrays = [*normal((1, 2, 7), dtype="float16"), *normal((3, 2, 3), dtype=kernel_dtype)]
    check(site, lambda x, w: nn.conv1d(x, w, out_dtype="float32"), F.conv1d, arrays, "float32")


def test_the_weight_gradient_has_gradients_too(site):
    def reference(grad, x):
        return torch.nn.grad.conv1d_weight(x, (4, 1, 3), grad, 2, 1, 1, 2).flip(2)

    arrays = normal((2, 4, 4), (2, 2, 8))
    check(site, lambda grad, x: op.conv1d_backward_weight(grad, x, 3, 2, 1, 1, 2, flip=True), reference, arrays)


def test_integers_fall_to_tvms_lowering_and_have_no_gradient(site):
    x, w = (np.rint(array * 4).astype("int32") for array in normal((1, 2, 5, 5), (3, 2, 3, 3)))
    mod = module(nn.conv2d, variables([x, w]))
    assert kernel_names(mod, "llvm") == ["conv2d"]
    assert_close([compiled(mod, site)(x, w)], [F.conv2d(torch.tensor(x).double(), torch.tensor(w).double())])

    def quantised(x, w):
        return nn.conv2d(x.astype("int32"), w.astype("int32")).astype("float32")

    with pytest.raises(ValueError, match=r"relax\.nn\.conv2d has no gradient here: data must be float32.* got int32"):
        with_gradients(quantised, variables(normal(x.shape, w.shape)))


def test_constant_operands(site):
    """The gradient of a sum is constant, and TVM folds calls on constants by running them on the host."""
    x, w, y = normal((1, 2, 7), (3, 2, 3), (1, 3, 5))
    mod = module(lambda y: y + nn.conv1d(relax.const(x), relax.const(w)), variables([y]))
    assert_close([compiled(mod, site)(y)], [torch.tensor(y) + F.conv1d(torch.tensor(x), torch.tensor(w))])
