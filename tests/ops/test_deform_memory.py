"""The memory that the chosen kernels take on an H100, counted from their scratch."""

import math

import pytest
from support.deform import REAL_LAYERS, layer

from topi_ext import strategy
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import itemsize


@pytest.mark.parametrize(("layout", "kernel_layout"), [("channels_first", "OIK"), ("channels_last", "OKI")])
@pytest.mark.parametrize(("dtype", "tf32"), [("float16", False), ("float32", False), ("float32", True)])
@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("name", REAL_LAYERS)
def test_the_choices_take_less_than_torchvisions_algorithm(name, is_alone, dtype, tf32, layout, kernel_layout):
    shape, weight, offset_groups, masked = REAL_LAYERS[name]
    options = dict(dtype=dtype, layout=layout, kernel_layout=kernel_layout, offset_groups=offset_groups, masked=masked)
    shape, scratch, results = [1 if is_alone else shape[0], *shape[1:]], [], []
    for direction in DIRECTIONS:
        workload = layer(shape, weight, 1, 1, 1, shape[1] // weight[1], direction=direction, tf32=tf32, **options)
        task, (config, _) = strategy.select_implementation(workload, cuda_target(90, "NVIDIA H100 80GB HBM3"))
        assert "general" not in config.implementation
        scratch.append(task.workspace(config))
        results.append(sum(spec.nbytes for spec in workload.outputs))
    (forward, to_data, to_weight), (output, data_grads, weight_grad) = scratch, results
    # It holds the whole batch's columns, and a copy of the output or its gradient, and of a channels-last input.
    columns = math.prod([*shape, *weight[2:]]) * itemsize(dtype)
    theirs = columns + output + math.prod(shape) * itemsize(dtype) * (layout == "channels_last")
    assert forward < theirs + output + is_alone  # Adding the bias makes one more. One image's columns may tie.
    theirs -= output * (is_alone and layout == "channels_first")  # One image's gradient already lies as it needs.
    assert max(to_weight, to_data + data_grads) + weight_grad < theirs + data_grads + weight_grad


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_one_strided_image_takes_less_than_its_columns(dtype):
    """Its gradient is nearly half as large as they are, so float32 sums of it leave little room."""
    workload = layer([1, 128, 200, 336], [128, 128, 3, 3], 2, 1, direction="backward_data", dtype=dtype)
    task, (config, _) = strategy.select_implementation(workload, cuda_target(90, "NVIDIA H100 80GB HBM3"))
    assert task.workspace(config) < 128 * 9 * 100 * 168 * itemsize(dtype)
