import numpy as np
import pytest
import tvm
from tvm import te

import topi_ext
from topi_ext.ops.catalog import OPERATORS
from topi_ext.runtime.build import cuda_source, expose_scratch
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import TensorSpec, relative_error

FUNCTIONS = {function.name: function for operator in OPERATORS for function in operator.functions}


def tensor(*shape, dtype="float32"):
    return te.placeholder(shape, dtype)


def operands():
    """Channels last, with 2 groups and 2 offset groups."""
    return tensor(1, 4, 3, 6), tensor(1, 5, 4, 4), tensor(1, 4, 3, 16), tensor(2, 2, 2, 6), tensor(1, 4, 3, 8)


def arguments_of(direction):
    grad, data, offset, kernel, mask = operands()
    given = {"": (data, offset, kernel), "_backward_data": (grad, data, offset, kernel)}
    options = dict(deformable_groups=2, groups=2, mask=mask, layout="NHWC")
    return FUNCTIONS[f"deformable_conv2d{direction}"], given.get(direction, (grad, data, offset, 2)), options


@pytest.mark.parametrize("direction", ["", "_backward_data", "_backward_weight"])
def test_the_definition_builds_as_it_is(direction):
    operator, given, options = arguments_of(direction)
    (workload, inputs, _), result = operator.describe(*given, **options), operator.define(*given, **options)
    outs = result if isinstance(result, list) else [result]
    function = tvm.compile(te.create_prim_func([*inputs, *outs]), "llvm")
    arrays = workload.sample_inputs(np.random.default_rng(0))
    written = [tvm.runtime.tensor(TensorSpec.of(out).poison()) for out in outs]
    function(*map(tvm.runtime.tensor, arrays), *written)
    assert relative_error([out.numpy() for out in written], workload.reference(*arrays)) < 1e-5


def test_the_tuned_pair_gives_cuda_kernels():
    _, given, options = arguments_of("_backward_data")
    with cuda_target(90) as target:
        outs = topi_ext.cuda.deformable_conv2d_backward_data(*given, **options)
        program = expose_scratch(topi_ext.cuda.schedule_deformable_conv2d_backward_data(outs).mod["main"])
    assert [TensorSpec.of(out).shape for out in outs] == [(1, 5, 4, 4), (1, 4, 3, 16), (1, 4, 3, 8)]
    assert "red.global" in cuda_source(program.func, target)


def test_three_axes():
    out = topi_ext.deformable_conv3d(tensor(1, 2, 4, 5, 6), tensor(1, 24, 3, 4, 5), tensor(3, 2, 2, 2, 2))
    assert TensorSpec.of(out).shape == (1, 3, 3, 4, 5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(offset=tensor(1, 4, 3, 8)), ValueError, r"offset must have shape \(1, 4, 3, 16\)"),
        (dict(mask=tensor(1, 4, 4, 8)), ValueError, r"mask must have shape \(1, 4, 3, 8\)"),
        (dict(offset=tensor(1, 4, 3, 16, dtype="float16")), TypeError, "offset "),
        (dict(mask=np.ones((1, 4, 3, 8))), TypeError, "mask "),
        (dict(deformable_groups=3), ValueError, "deformable_groups "),
        (dict(groups=3), ValueError, "groups "),
        (dict(kernel_layout="WHIO"), ValueError, "kernel_layout "),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    operator, given, options = arguments_of("")
    with pytest.raises(error, match=f"^{message}"):
        operator.define(**{**dict(zip(("data", "offset", "kernel"), given)), **options, **change})
