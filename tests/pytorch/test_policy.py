"""How a call on the GPU gets its kernel: the stock one, a shared one of ours, or its own."""

import dataclasses
import gc
import weakref

import pytest
import torch
from support.deform import layer

from topi_ext import autotvm, strategy
from topi_ext.autotvm.record import MeasureInput, MeasureResult
from topi_ext.autotvm.space import ConfigEntity
from topi_ext.ops.conv import ConvWorkload
from topi_ext.runtime.target import cuda_target
from topi_ext.torch import builds, launch
from topi_ext.torch.reroute.policy import objection_to_workload

DEVICE = "A GPU with no shipped log"
TARGET = cuda_target(90, DEVICE)
DENSE = ConvWorkload.create((8, 64, 28, 28), (64, 64, 3, 3), 1, 1, 1, 1, dtype="float16")
UNPROVEN = "dense convolution, with no record of ours winning"


@pytest.mark.parametrize(
    ("winner", "change", "objection"),
    [
        ("ours", {}, None),
        ("ours", {"batch": 12}, None),
        ("ours", {"in_channels": 72}, UNPROVEN),
        ("ours", {"in_channels": 1, "out_channels": 1, "groups": 64}, None),
        ("cuDNN", {"batch": 12}, "cuDNN won in the logs"),
    ],
)
def test_a_dense_layer_needs_a_close_record_of_ours_winning(winner, change, objection):
    ours = strategy.create_task(DENSE, TARGET).config_space.spaces["conv_mma.cuda"].default
    config = ours if winner == "ours" else ConfigEntity({}, "conv_cudnn.cuda")
    with autotvm.apply_history_best([(MeasureInput(DEVICE, DENSE.to_json(), config), MeasureResult.now([1e-5]))]):
        assert objection_to_workload(dataclasses.replace(DENSE, **change), TARGET, False) == objection


@pytest.mark.parametrize("workload", [DENSE, layer([2, 8, 5, 6], [8, 8, 3, 3], 1, 1, 1, 1, dtype="float16")])
def test_choosing_a_kernel_leaves_no_hold_on_the_callers_tensors(workload):
    def forward():
        activation = torch.ones(1)
        strategy.select_kernel(workload, TARGET)
        return weakref.ref(activation)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_first_shape_gets_its_own_kernel_while_the_shared_one_is_built(deterministic, monkeypatch):
    submitted = []
    monkeypatch.setattr(builds, "submit", lambda task, config: submitted.append((task.workload, config)))
    first = dataclasses.replace(DENSE, in_channels=1, out_channels=1, groups=64)
    second = dataclasses.replace(first, batch=9, size=(30, 36))
    with autotvm.apply_history_best([]), torch.backends.cudnn.flags(deterministic=deterministic):
        chosen = [launch.choose(workload, TARGET) for workload in (first, second)]
    shared = first.stand_in()
    assert [task.workload for task, _ in chosen] == [shared if deterministic else first, shared]
    assert submitted == ([] if deterministic else [(shared, chosen[1][1].config)])
