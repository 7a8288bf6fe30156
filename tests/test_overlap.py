import re

import pytest
from support.deform import layer
from tvm import te

from topi_ext import strategy
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.runtime.build import cuda_source, expose_scratch
from topi_ext.runtime.target import cuda_target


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
