"""What a convolution's kernel takes on besides: an epilogue, a change of layout, and the bias gradient."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
from support.running import CUDA_SITES, check, default_config, random_config, run, task_at
from support.workloads import ANY_GROUPS, WIDE_GROUPS, random_conv

from topi_ext import autotvm, strategy
from topi_ext.autotvm.dispatch import DispatchContext
from topi_ext.autotvm.task import Task
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import LAYOUTS

each_site = pytest.mark.parametrize("site", CUDA_SITES)
each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
EPILOGUES = [("bias",), ("scale", "bias", "add", "relu"), ("add", "mask")]
DENSE = [(24, 40), (72, 32), (34, 22)]


def fused(workload, seed):
    """Four seeds give every pair of layouts."""
    if workload.direction == "backward_weight":
        extra = dict(bias_gradient=["grad", "grad", "data"][seed % 3])
    else:
        extra = dict(epilogue=EPILOGUES[seed % 3])
    return dataclasses.replace(workload, mixed_layouts=seed % 4 < 2, **extra)


def name(family, direction):
    return f"conv_{family}{'_weight' * (direction == 'backward_weight')}.cuda"


def on_hopper(site, workload, implementation):
    task = task_at(site, workload)
    if task.declined.get(implementation) == "needs sm_90a":
        pytest.skip("needs Hopper")
    return task


@pytest.mark.parametrize(("site", "template"), [("cpu", "conv.cpu"), ("emulated", "conv_general.cuda")])
@each_direction
@pytest.mark.parametrize("seed", range(3))
def test_the_definition(site, template, direction, seed):
    task = task_at(site, fused(random_conv(seed, direction), seed))
    check(site, task, random_config(task, template, seed))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(4))
def test_direct(site, direction, seed):
    task = task_at(site, fused(random_conv(seed, direction, ANY_GROUPS), seed))
    check(site, task, random_config(task, name("direct", direction), seed))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(4))
def test_tensor_cores(site, direction, seed):
    dtype = ["float16", "bfloat16", "float32"][seed % 3]
    task = task_at(site, fused(random_conv(seed, direction, WIDE_GROUPS, [dtype], tf32=True), seed))
    check(site, task, random_config(task, name("mma", direction), seed))


@each_site
@each_direction
@pytest.mark.parametrize("seed", range(4))
def test_wgmma(site, direction, seed):
    (inputs, outputs), dtype = DENSE[seed % 3], random.Random(seed).choice(["float16", "bfloat16", "float32"])
    options = dict(direction=direction, layout=LAYOUTS[seed % 2], dtype=dtype, tf32=True)
    workload = ConvWorkload.create([3, inputs, 5, 12], [outputs, inputs, 3, 3], 1 + seed // 3, 1, **options)
    task = on_hopper(site, fused(workload, seed), name("wgmma", direction))
    check(site, task, random_config(task, name("wgmma", direction), seed))


@pytest.mark.parametrize(("site", "template"), [("cpu", "conv.cpu"), ("emulated", "conv_general.cuda")])
def test_the_definition_of_moments(site, template):
    task = task_at(site, dataclasses.replace(ConvWorkload.create([3, 2, 9], [5, 2, 3], dtype="float32"), moments=True))
    check(site, task, default_config(task, template))


@each_site
@pytest.mark.parametrize(
    ("template", "shape", "stride", "layout"),
    [("conv_wgmma.cuda", [70, 16, 11, 13], 1, LAYOUTS[1]), ("by_phase.conv_wgmma.cuda", [3, 3, 13, 17], 2, LAYOUTS[0])],
)
def test_moments_keep_a_small_variance_beside_a_large_mean(site, template, shape, stride, layout):
    workload = ConvWorkload.create(shape, [40, shape[1], 1, 1], stride, layout=layout, dtype="float16")
    task = on_hopper(site, dataclasses.replace(workload, moments=True), template)
    data, kernel = task.workload.sample_inputs(np.random.default_rng(0))
    kernel[7] = np.nan
    out, *got = run(site, task, default_config(task, template), [data + 1000, abs(kernel) / shape[1]])
    stored = np.moveaxis(out, -1 if layout == LAYOUTS[1] else 1, 0).reshape(40, -1).astype(np.float64)
    np.testing.assert_allclose(got, [stored.mean(1), stored.var(1)], rtol=1e-4)
    assert np.isnan(got).sum() == 2


@each_site
@pytest.mark.parametrize(("direction", "seed"), [("forward", 1), ("backward_weight", 0), ("backward_weight", 5)])
def test_by_phase(site, direction, seed):
    options = dict(direction=direction, layout=LAYOUTS[seed % 2], dtype="float16")
    task = task_at(site, fused(ConvWorkload.create([2, 3, 13, 17], [20, 3, 7, 4], (2, 3), (3, 1), **options), seed))
    check(site, task, default_config(task, f"by_phase.{name('mma', direction)}"))


@each_site
@pytest.mark.parametrize("seed", range(2))
def test_by_rows_copies_only_the_channels_first_image(site, seed):
    options = dict(direction="backward_weight", layout=LAYOUTS[seed], dtype="float16")
    workload = fused(ConvWorkload.create([3, 24, 7, 9], [40, 24, 3, 3], 1, 1, **options), seed)
    task = on_hopper(site, workload, "by_rows.conv_wgmma_weight.cuda")
    config = default_config(task, "by_rows.conv_wgmma_weight.cuda")
    assert sum(spec.name.endswith("_rows") for spec in task.program(config).scratch) == 1
    check(site, task, config)


@each_site
@pytest.mark.parametrize(("direction", "seed"), [("forward", 1), ("backward_data", 2)])
def test_by_rows_writes_the_result_in_its_own_layout(site, direction, seed):
    workload = ConvWorkload.create([2, 24, 7, 9], [40, 24, 3, 3], seed, 1, direction=direction, dtype="float16")
    task = on_hopper(site, fused(workload, seed), "by_rows.conv_wgmma.cuda")
    check(site, task, default_config(task, "by_rows.conv_wgmma.cuda"))


@each_site
@pytest.mark.parametrize(
    ("family", "direction"),
    [*itertools.product(["direct", "mma"], ["forward", "backward_weight"]), ("wgmma", "backward_weight")],
)
@pytest.mark.parametrize("seed", range(2))
def test_one_build_serves_other_sizes(site, family, direction, seed):
    def sized(batch, *size):
        options = dict(direction=direction, layout=LAYOUTS[seed], dtype="float16")
        return fused(ConvWorkload.create([batch, 8, *size], [24, 8, 3, 3], 1, 1, **options), seed)

    task = on_hopper(site, sized(2, 9, 12).stand_in(), name(family, direction))
    check(site, task, default_config(task, name(family, direction)), workloads=[sized(2, 9, 12), sized(5, 23, 44)])


@each_site
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_bias_gradient_over_many_blocks_and_channels(site, layout):
    options = dict(direction="backward_weight", layout=layout, dtype="bfloat16")
    workload = ConvWorkload.create([3, 328, 20, 28], [4, 328, 1, 1], **options)
    task = task_at(site, dataclasses.replace(workload, bias_gradient="data"))
    check(site, task, default_config(task, "conv_mma_weight.cuda"))


@each_site
@pytest.mark.parametrize(
    ("family", "layout", "dtype", "padding"),
    [
        ("wgmma", "channels_last", "bfloat16", 1),
        ("wgmma", "channels_first", "float16", 0),
        ("wgmma", "channels_last", "float32", 2),
        ("wgmma", "channels_last", "float16", 5),
        ("mma", "channels_last", "float16", 1),
    ],
)
def test_a_bias_gradient_that_blocks_of_the_weight_gradient_share(site, family, layout, dtype, padding):
    options = dict(direction="backward_weight", layout=layout, dtype=dtype, tf32=True)
    workload = ConvWorkload.create([2, 80, 7, 10], [72, 80, 3, 3], 1, padding, **options)
    task = on_hopper(site, dataclasses.replace(workload, bias_gradient="grad"), name(family, "backward_weight"))
    check(site, task, default_config(task, name(family, "backward_weight")))


@each_site
@pytest.mark.parametrize(
    ("family", "activation"), [("direct", "hardswish"), ("mma", "silu"), ("wgmma", "relu6"), ("wgmma", "leaky_relu")]
)
def test_float32_vectors_and_activations_on_a_16_bit_result(site, family, activation):
    options = dict(layout=LAYOUTS[len(activation) % 2], dtype="bfloat16")
    steps = "wide_scale", "wide_bias", "add", f"{activation}_activation", "relu_gradient"
    workload = dataclasses.replace(ConvWorkload.create([2, 24, 5, 6], [40, 24, 3, 3], 1, 1, **options), epilogue=steps)
    task = on_hopper(site, workload, name(family, "forward"))
    check(site, task, default_config(task, name(family, "forward")))


def test_the_steps_by_hand():
    workload = ConvWorkload.create([1, 1, 4], [1, 1, 1], dtype="float32")
    task = task_at("emulated", dataclasses.replace(workload, epilogue=("scale", "bias", "relu", "mask")))
    values = [[[1, 3, 4, 5]]], [[[1]]], [2], [-4], [[[1, 1, 1, 0]]]
    (out,) = run("emulated", task, default_config(task, "conv_direct.cuda"), [np.float32(one) for one in values])
    np.testing.assert_array_equal(out, [[[0, 2, 4, 0]]])


def test_the_plain_workloads_record_chooses_and_others_templates_get_that_workload():
    target, seen = cuda_target(90, "NVIDIA H100 80GB HBM3"), []
    plain = ConvWorkload.create([64, 192, 28, 28], [192, 1, 7, 7], 1, 3, 1, 192, dtype="float16")
    task = strategy.create_task(biased := dataclasses.replace(plain, epilogue=("bias",)), target)
    assert DispatchContext.current.choose(task) == strategy.select_implementation(plain, target)[1]
    assert DispatchContext.current.is_logged(target, biased)

    def compute(cfg, workload, data, kernel):
        seen.append(workload)
        return workload.define(data, kernel)

    ours = strategy.OpStrategy()
    ours.add_implementation(compute, lambda cfg, outs: autotvm.create_schedule(outs), "mine")
    task = Task(biased, target, [ours.implementations[0].template])
    assert len(task.instantiate(task.defaults()[0])[1]) == 3
    assert set(seen) == {plain}
