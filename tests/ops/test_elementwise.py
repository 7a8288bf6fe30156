"""Elementwise stages after an operator join its kernel, or make one kernel together."""

import numpy as np
import pytest
import tvm
from support.cpu_run import CpuKernel
from tvm import te, topi

import topi_ext
from topi_ext import autotvm
from topi_ext.autotvm.registry import parameters
from topi_ext.runtime.build import cuda_source, expose_scratch
from topi_ext.runtime.target import cuda_target

TARGET = cuda_target(90)
IMAGE, VECTOR = (2, 8, 8, 8), (8, 1, 1)  # All axes alike, so that only the index tells the channel.


def masked(value, saved):
    return te.compute(value.shape, lambda *i: te.if_then_else(saved(*i) > 0, value(*i), te.const(0, value.dtype)))


# What follows the convolution `y` of `x`, given a vector, an image and a matrix; and the kernels that this adds.
TAILS = {
    "bias, residual, relu": (lambda y, x, v, z, m: topi.nn.relu(z + (y + v)), 0),
    "the input as residual": (lambda y, x, v, z, m: y + x, 0),
    "one vector twice": (lambda y, x, v, z, m: v * y + v, 0),
    "a computed operand": (lambda y, x, v, z, m: masked(y, z * z - 0.5), 2),
    "along the width": (lambda y, x, v, z, m: topi.nn.relu(y + m), 1),
    "read twice": (lambda y, x, v, z, m: topi.nn.relu(y + v) + y, 1),
    "a stencil": (lambda y, x, v, z, m: topi.flip(y + v, 3) * z, 1),
    "transposed": (lambda y, x, v, z, m: topi.transpose(y + v, (0, 2, 1, 3)) + z, 1),
    "no such step": (lambda y, x, v, z, m: topi.tanh(y + v) * z, 1),
    "a sum between": (lambda y, x, v, z, m: topi.sum(y + v, 3, keepdims=True) + z, 3),
}


def compiled(out, schedule=topi_ext.cuda.schedule_conv2d):
    with TARGET:
        program = expose_scratch(schedule([out]).mod["main"])
    return program, cuda_source(program.func, TARGET).count('extern "C" __global__') // 2


@pytest.mark.parametrize("tail", TAILS)
def test_stages_after_a_convolution(tail, tmp_path):
    function, added = TAILS[tail]
    shapes = {"x": IMAGE, "w": (8, 1, 3, 3), "v": VECTOR, "z": IMAGE, "m": (8,)}
    x, w, *others = (te.placeholder(shape, "float32", name) for name, shape in shapes.items())
    with TARGET:
        y = topi_ext.cuda.conv2d(x, w, 1, 1, 1, 8)
    out, defined = function(y, x, *others), function(topi_ext.conv2d(x, w, 1, 1, 1, 8), x, *others)
    program, kernels = compiled(out)
    assert kernels == compiled(y)[1] + added

    *inputs, _ = parameters([out])
    arrays = [np.random.default_rng(n).standard_normal(shapes[one.name], "float32") for n, one in enumerate(inputs)]
    want, got = tvm.runtime.empty(IMAGE), np.full(IMAGE, np.nan, "float32")
    tvm.compile(te.create_prim_func([*inputs, defined]), "llvm")["main"](*map(tvm.runtime.tensor, arrays), want)
    kernel = CpuKernel(tvm.IRModule({"main": program.func}), TARGET, tmp_path)
    kernel(*arrays, got, *(spec.poison() for spec in program.scratch), backwards=False)
    np.testing.assert_allclose(got, want.numpy(), atol=1e-4)


def test_a_stage_that_is_also_an_output_is_kept():
    x, w, v = (te.placeholder(shape) for shape in (IMAGE, (8, 1, 3, 3), VECTOR))
    with TARGET, autotvm.apply_history_best([]):
        biased = topi_ext.cuda.conv2d(x, w, 1, 1, 1, 8) + v
        s = topi_ext.cuda.schedule_conv2d([biased, topi.nn.relu(biased)])
    assert len(s.get_consumers(s.get_sblock(biased.op.name))) == 1


def test_stages_after_a_deformable_convolution_join_its_kernel():
    x, offset, w, v = (te.placeholder(shape) for shape in (IMAGE, (2, 18, 8, 8), (8, 8, 3, 3), VECTOR))
    with TARGET:
        y = topi_ext.cuda.deformable_conv2d(x, offset, w, 1, 1)
    schedule = topi_ext.cuda.schedule_deformable_conv2d
    assert compiled(topi.nn.relu(y + v + x), schedule)[1] == compiled(y, schedule)[1]
