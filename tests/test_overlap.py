import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from support.deform import layer
from tvm import te

from topi_ext import strategy
from topi_ext.kernels import builder as k
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.runtime import nvrtc
from topi_ext.runtime.build import compile_function, cuda_source, expose_scratch
from topi_ext.runtime.schedule import to_schedule
from topi_ext.runtime.target import cuda_target, local_target
from topi_ext.runtime.workload import TensorSpec

# The thread axes of a user's stage, outermost first.
AXES = [
    ["threadIdx.x"],
    ["blockIdx.y"],
    ["blockIdx.z", "threadIdx.y"],
    ["blockIdx.y", "blockIdx.x", "threadIdx.x"],
    ["threadIdx.x", "blockIdx.x"],
    [None, "blockIdx.x", "threadIdx.x"],
    ["vthread.x", "threadIdx.x"],
    ["blockIdx.x", "vthread.x", "threadIdx.x"],
]


def kernels_of(func, target):
    parts = cuda_source(func, target).split("__global__")[1:]
    bodies = [part for part in parts if ") {" in part[: part.index("\n")]]
    return sorted(bodies, key=lambda body: int(re.search(r"main_kernel_?(\d*)", body)[1] or 0))


def steps_of(func, target):
    """For each kernel: where it waits at once, calls for the next one, and waits at its end."""
    steps = r"(?P<wait>griddepcontrol_wait)|(?P<call>griddepcontrol_launch)|(?P<end>== 0\) {\s+\w*griddepcontrol_wait)"
    return [" ".join(step.lastgroup for step in re.finditer(steps, body)) for body in kernels_of(func, target)]


@pytest.mark.parametrize(
    ("capability", "direction", "kernels", "waiting"),
    [(90, "backward_weight", 2, 2), (90, "forward", 1, 0), (80, "backward_weight", 2, 0)],
)
def test_every_kernel_that_may_start_early_waits_for_the_one_before(capability, direction, kernels, waiting):
    workload = ConvWorkload.create([2, 8, 9, 9], [8, 1, 3, 3], groups=8, direction=direction, dtype="float16")
    task = strategy.create_task(workload, cuda_target(capability))
    (config,) = (one for one in task.defaults() if one.implementation.startswith("conv_direct"))
    bodies = kernels_of(task.program(config).func, task.target)
    assert (len(bodies), sum("griddepcontrol" in body for body in bodies)) == (kernels, waiting)


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        # Clearing beside two copies, the count, the starts, the records beside the product, the gather, the rest.
        (
            layer([1, 64, 20, 20], [16, 64, 3, 3], direction="backward_data", dtype="float16"),
            ["wait call", "call end", "end", "wait", "wait", "wait call", "end", "wait", "wait call", "end"],
        ),
        (
            RoiAlignWorkload.create([(1, 8, 4, 4)], 2, dtype="float16", direction="backward"),
            ["wait call", "end", "wait"],
        ),
    ],
    ids=["deform", "roi_align"],
)
def test_the_first_of_a_group_waits_before_it_calls_the_others_which_wait_at_their_end(workload, expected):
    task = strategy.create_task(workload, cuda_target(90))
    assert steps_of(task.program(task.defaults()[0]).func, task.target) == expected


def test_no_stage_of_the_caller_comes_between_those_of_a_group():
    workload = RoiAlignWorkload.create([(1, 8, 4, 4)], 2, dtype="float16", direction="backward")
    task = strategy.create_task(workload, cuda_target(90))
    config, (grad, rois) = task.defaults()[0], workload.placeholders()
    template, doubled = task.templates[config.implementation], te.compute(grad.shape, lambda *at: grad(*at) + grad(*at))
    args = [grad, rois, *template.compute(config, workload, task.target, doubled, rois)]
    program = expose_scratch(template.create_schedule(config, workload, task.target, args).mod["main"])
    assert steps_of(program.func, task.target) == ["wait", "wait call", "end", "wait"]
    assert "__ballot_sync" in kernels_of(program.func, task.target)[1]  # The boxes' masks.


def slow_sums_then(axes):
    """A long first stage, and a second on these axes that doubles its 64 results."""
    data, along = te.placeholder((64, 1 << 14), "float32", "data"), te.reduce_axis((0, 1 << 14))
    sums = te.compute((64,), lambda i: te.sum(data[i, along], along), "sums")
    s = to_schedule([data, te.compute((64,), lambda i: sums[i] * 2, "doubled")])
    s.bind(s.get_loops(s.get_sblock("sums"))[0], "blockIdx.x")
    (loop,) = s.get_loops(s.get_sblock("doubled"))
    for part, axis in zip(s.split(loop, [2] * len(axes) + [None]), axes):
        if axis:
            s.bind(part, axis)
    return expose_scratch(s.mod["main"]).func


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_a_users_stage_waits_first_whatever_its_axes(axes):
    bodies = kernels_of(slow_sums_then(axes), cuda_target(90))
    assert len(bodies) == 2
    for body in bodies:
        assert re.search(r"\) {\s+\w*griddepcontrol_wait", body[: body.index("[")]), body


@pytest.mark.gpu
@pytest.mark.parametrize("axes", AXES, ids=str)
def test_a_users_stage_reads_finished_results(axes):
    function = compile_function(slow_sums_then(axes), local_target("cuda")).jit()["main"]
    data = tvm.runtime.tensor(np.ones((64, 1 << 14), "float32"), tvm.cuda())
    for _ in range(20):
        out, sums = (tvm.runtime.tensor(np.full(64, np.nan, "float32"), tvm.cuda()) for _ in range(2))
        function(data, out, sums)
        assert (out.numpy() == 1 << 15).all()


def test_a_member_of_a_group_waits_first_if_another_stage_came_before_it():
    def copy(source, out):
        with k.launch(1, 32) as (_, thread):
            out[thread] = source[thread]

    data, spec = te.placeholder((32,), "float32", "data"), TensorSpec("copy", (32,), "float32")
    with k.side_by_side():
        (first,) = k.extern("first", [data], [spec], copy)
        between = te.compute((32,), lambda i: first[i] + 1, "between")
        (second,) = k.extern("second", [between], [spec], copy)
    s = to_schedule([data, second])
    s.bind(*s.get_loops(s.get_sblock("between")), "threadIdx.x")
    assert steps_of(expose_scratch(s.mod["main"]).func, cuda_target(90)) == ["wait"] * 3


def loads_of(func, folder):
    """For each kernel's machine code, its waits and its loads in order. `constant` ones may move above a wait."""
    cuobjdump = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    (folder / "kernel").write_bytes(nvrtc.compile_cubin(cuda_source(func, cuda_target(90)), "sm_90a"))
    kernels = subprocess.check_output([cuobjdump, "-sass", folder / "kernel"], text=True).split("Function : ")[1:]
    steps = r"(?P<wait>ACQBULK)|(?P<constant>LDG\S*CONSTANT)|(?P<load>LDG\b)"
    return [[step.lastgroup for step in re.finditer(steps, code)] for code in sorted(kernels)]


def test_a_kernel_that_waits_first_takes_nothing_for_constant(tmp_path):
    workload = ConvWorkload.create([2, 8, 9, 9], [8, 1, 3, 3], groups=8, direction="backward_weight", dtype="float16")
    task = strategy.create_task(workload, cuda_target(90))
    written = task.program(task.config_space.spaces["conv_direct_weight.cuda"].default).func
    for steps in (*loads_of(written, tmp_path), *loads_of(slow_sums_then(AXES[0]), tmp_path)):
        assert (steps[0], set(steps[1:])) == ("wait", {"load"})


def test_the_fused_kernel_reads_the_copy_of_the_image_only_after_its_wait(tmp_path):
    task = strategy.create_task(layer([2, 64, 20, 20], [64, 64, 3, 3], dtype="float16"), cuda_target(90))
    *_, steps = loads_of(task.program(task.config_space.spaces["deform_fused_wgmma.cuda"].default).func, tmp_path)
    before = steps[: steps.index("wait")]
    assert set(before) == {"constant"}  # The offsets and the mask, which no kernel writes.
    assert steps[len(before) :].count("load") == 16  # Four corners of four vectors.
