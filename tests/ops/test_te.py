"""The TOPI-style functions, compiled as a TVM user would."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from support.cpu_run import CpuKernel
from support.running import run, task_at
from support.workloads import random_conv, random_resize
from tvm import te, topi

import topi_ext
from topi_ext import autotvm
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.runtime.build import expose_scratch
from topi_ext.runtime.target import cuda_target, local_target

rng = np.random.default_rng(0)


def tensor(*shape, dtype="float32"):
    return te.placeholder(shape, dtype)


def evaluate(build, *arrays):
    inputs = [tensor(*array.shape, dtype=str(array.dtype)) for array in arrays]
    out = build(*inputs)
    result = tvm.runtime.empty([int(n) for n in out.shape], str(out.dtype))
    tvm.compile(te.create_prim_func([*inputs, out]), "llvm")["main"](*map(tvm.runtime.tensor, arrays), result)
    return result.numpy()


def normal(*shape):
    return rng.standard_normal(shape, "float32")


def test_same_padding_and_hwio_kernels_are_topis():
    x, w = normal(2, 7, 6, 3), normal(2, 4, 3, 5)
    got = evaluate(lambda x, w: topi_ext.conv2d(x, w, 2, "SAME", layout="NHWC"), x, w)
    np.testing.assert_allclose(got, evaluate(lambda x, w: topi.nn.conv2d_nhwc(x, w, 2, "SAME", 1), x, w), atol=1e-5)


def test_padding_per_side_is_in_topis_order():
    x, w = normal(1, 2, 5, 6), normal(3, 2, 3, 3)
    got = evaluate(lambda x, w: topi_ext.conv2d(x, w, 1, (0, 1, 2, 3)), x, w)
    np.testing.assert_allclose(
        got, evaluate(lambda x, w: topi.nn.conv2d_nchw(x, w, 1, (0, 1, 2, 3), 1), x, w), atol=1e-5
    )


def test_flipped_and_grouped_kernels():
    x, w, grad = normal(2, 4, 9), normal(2, 3, 2, 3), normal(2, 6, 7)
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    out = F.conv1d(leaves[0], leaves[1].flatten(0, 1).flip(-1), groups=2)
    out.backward(torch.tensor(grad))
    options = dict(groups=2, flip=True)
    got = [
        evaluate(lambda x, w: topi_ext.conv1d(x, w, **options), x, w),
        evaluate(lambda g, w: topi_ext.conv1d_backward_data(g, w, x.shape, **options), grad, w),
        evaluate(lambda g, x: topi_ext.conv1d_backward_weight(g, x, 3, kernel_layout="GOIW", **options), grad, x),
    ]
    for mine, theirs in zip(got, (out.detach(), *(leaf.grad for leaf in leaves))):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


def test_half_inputs_are_summed_in_float32():
    ones = np.ones((1, 4100, 1), "float16")
    assert evaluate(lambda x, w: topi_ext.conv1d(x, w, out_dtype="float32"), ones, ones).item() == 4100


@pytest.mark.parametrize(
    "options",
    [
        dict(method="linear", coordinate_transformation_mode="asymmetric"),
        dict(method="linear", coordinate_transformation_mode="tf_half_pixel_for_nn"),
        dict(method="cubic", bicubic_alpha=-0.5, bicubic_exclude=1),
        dict(method="nearest_neighbor"),
        dict(method="nearest_neighbor", coordinate_transformation_mode="align_corners"),
        *(
            dict(method="nearest_neighbor", rounding_method=name)
            for name in ("ceil", "round_prefer_floor", "round_prefer_ceil")
        ),
    ],
)
def test_resize_options_are_topis(options):
    x = normal(1, 2, 6, 8)
    ours = {name.replace("bicubic", "cubic"): value for name, value in options.items()}
    want = evaluate(lambda x: topi.image.resize2d(x, (0.0,) * 4, (9, 4), **options), x)
    np.testing.assert_allclose(evaluate(lambda x: topi_ext.resize(x, (9, 4), **ours), x), want, atol=1e-5)


def test_relax_rounds_ties_to_even():
    options = dict(method="nearest", coordinate_transformation_mode="asymmetric", rounding_method="round")
    got = evaluate(lambda x: topi_ext.resize(x, 8, **options), np.arange(4, dtype="float32").reshape(1, 1, 4))
    assert got.ravel().tolist() == [0, 0, 1, 2, 2, 2, 3, 3]


def test_resize_backward_is_the_transpose():
    x, grad = normal(2, 5, 7, 3), normal(2, 8, 4, 3)
    options = dict(layout="NHWC", method="cubic", antialias=True, scale_factor=(1.7, 0.6))
    out = evaluate(lambda x: topi_ext.resize(x, (8, 4), **options), x)
    dx = evaluate(lambda g: topi_ext.resize_backward(g, (5, 7), **options), grad)
    assert np.vdot(out, grad) == pytest.approx(np.vdot(x, dx), abs=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_the_references_gradients_are_the_transpose_of_their_forward(seed):
    conv, resize = random_conv(seed, "forward", dtypes=["float64"]), random_resize(seed, "forward", ["float64"])
    x, w = conv.sample_inputs(rng)
    grad = rng.standard_normal(conv.outputs[0].shape)
    product = np.vdot(conv.reference(x, w)[0], grad)
    assert np.vdot(conv.for_pass("backward_data").reference(grad, w)[0], x) == pytest.approx(product)
    assert np.vdot(conv.for_pass("backward_weight").reference(grad, x)[0], w) == pytest.approx(product)
    resize = dataclasses.replace(resize, out_dtype=None)
    (x,), grad = resize.sample_inputs(rng), rng.standard_normal(resize.outputs[0].shape)
    assert np.vdot(resize.transposed().reference(grad)[0], x) == pytest.approx(np.vdot(resize.reference(x)[0], grad))


def test_a_cuda_pair_schedules_the_stages_around_it(tmp_path):
    x, w = normal(1, 6, 7, 4), normal(3, 3, 4, 4)
    data, kernel, target = tensor(*x.shape), tensor(*w.shape), cuda_target(90)
    with target:
        out = topi.nn.relu(topi_ext.cuda.conv2d_nhwc(topi.negative(data), kernel, 1, 1, 1))
        s = topi_ext.cuda.schedule_conv2d_nhwc([out])
    program = expose_scratch(s.mod["main"])
    got = np.full_like(x, np.nan)
    CpuKernel(tvm.IRModule({"main": program.func}), target, tmp_path)(
        x, w, got, *(spec.poison() for spec in program.scratch)
    )
    want = evaluate(lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1), -x, w).clip(0)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cuda_pairs_compile_with_tvms_own_compiler(dtype):
    x, grad = normal(2, 16, 9, 8).astype(dtype), normal(2, 16, 9, 8).astype(dtype)
    for op, build, arrays in [
        ("conv2d_backward_weight", lambda f, g, x: f(g, x, 3, 1, 1, 1, 4), (grad, x)),
        ("resize_backward", lambda f, g: f(g, (4, 5)), (grad,)),
    ]:
        with (target := tvm.target.Target.from_device("cuda")):
            out = build(getattr(topi_ext.cuda, op), *(tensor(*x.shape, dtype=dtype) for _ in arrays))
            module = tvm.compile(getattr(topi_ext.cuda, f"schedule_{op}")(out).mod, target)
        got = tvm.runtime.empty([int(n) for n in out.shape], dtype, tvm.cuda())
        module["main"](*(tvm.runtime.tensor(array, tvm.cuda()) for array in arrays), got)
        want = evaluate(partial(build, getattr(topi_ext, op)), *arrays)
        np.testing.assert_allclose(got.numpy(), want, rtol=4e-3, atol=1e-3)


@pytest.mark.parametrize("site", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_empty_batch_gives_a_zero_weight_gradient(site):
    workload = ConvWorkload.create([0, 2, 5], [3, 2, 2], dtype="float32", direction="backward_weight")
    task = task_at(site, workload)
    (got,) = run(site, task, task.defaults()[0], workload.sample_inputs(rng))
    assert got.tolist() == np.zeros((3, 2, 2)).tolist()
    for empty in (workload.for_pass("forward"), ResizeWorkload.create([0, 2, 5], 7, "linear", dtype="float32")):
        task = task_at(site, empty)
        assert run(site, task, task.defaults()[0], empty.sample_inputs(rng))[0].shape[0] == 0


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: topi_ext.conv2d(tensor(4, 5, 5), tensor(2, 4, 3, 3)), ValueError, "data"),
        (lambda: topi_ext.conv2d(np.zeros((1, 4, 5, 5)), tensor(2, 4, 3, 3)), TypeError, "data"),
        (lambda: topi_ext.conv2d(tensor(1, 4, 5, 5, dtype="int32"), tensor(2, 4, 3, 3)), TypeError, "data"),
        (lambda: topi_ext.conv2d(tensor(te.var("n"), 4, 5, 5), tensor(2, 4, 3, 3)), ValueError, "data"),
        (lambda: topi_ext.conv2d(tensor(1, 4, 5, 5), tensor(2, 4, 3, 3, dtype="float16")), TypeError, "kernel"),
        (lambda: topi_ext.conv2d(tensor(1, 4, 5, 5), tensor(2, 3, 3, 3)), ValueError, "kernel"),
        (lambda: topi_ext.conv2d(tensor(1, 4, 5, 5), tensor(2, 4, 3, 3), 0), ValueError, "strides"),
        (lambda: topi_ext.conv2d(tensor(1, 4, 5, 5), tensor(2, 4, 3, 3), layout="HWCN"), ValueError, "layout"),
        (lambda: topi_ext.conv2d(tensor(1, 4, 5, 5), tensor(2, 4, 3, 3), out_dtype="int8"), TypeError, "out_dtype"),
        (lambda: topi_ext.conv1d_backward_data(tensor(1, 2, 4), tensor(2, 4, 3), (1, 4, 5)), ValueError, "grad"),
        (lambda: topi_ext.conv1d_backward_data(tensor(1, 2, 3), tensor(2, 4, 3), (4, 5)), ValueError, "input_shape"),
        (lambda: topi_ext.conv1d_backward_weight(tensor(1, 2, 3), tensor(1, 4, 5), 0), ValueError, "kernel_size"),
        (lambda: topi_ext.resize(tensor(1, 2, 3), 4, method="sinc"), ValueError, "method"),
        (lambda: topi_ext.resize(tensor(1, 2, 3), 4, rounding_method="up"), ValueError, "rounding_method"),
        (lambda: topi_ext.resize(tensor(1, 2, 3), 4, scale_factor=3), ValueError, "scale_factor"),
        (lambda: topi_ext.resize_backward(tensor(1, 2, 3), (4, 4)), ValueError, "input_size"),
        (lambda: topi_ext.cuda.schedule_resize(tensor(1, 2, 3)), ValueError, "outs"),
        (lambda: autotvm.task.create("conv4d", (), local_target("llvm")), ValueError, "task_name"),
    ],
)
def test_bad_arguments_are_named(call, error, named):
    with pytest.raises(error, match=f"^{named} "):
        call()


def test_transposed_convolution_takes_output_padding():
    x, w = normal(1, 4, 3, 5), normal(4, 3, 3, 2)
    want = F.conv_transpose2d(torch.tensor(x), torch.tensor(w), None, (2, 3), 1, (1, 2), groups=2)
    got = evaluate(lambda x, w: topi_ext.conv2d_transpose(x, w, (2, 3), 1, (1, 2), groups=2), x, w)
    np.testing.assert_allclose(got, want, atol=1e-5)
