"""The configs that a front end is given to time, on known cards and others."""

import ctypes
from types import SimpleNamespace

import pytest
from support.running import check
from support.unknown_card import unknown_card

from topi_ext import autotvm, strategy
from topi_ext.autotvm import floor, shipped
from topi_ext.autotvm.candidates import candidates, floor_seconds, recorded_choice
from topi_ext.autotvm.dispatch import DispatchContext
from topi_ext.choosing import guess
from topi_ext.contrib import cudnn
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime import target as targets
from topi_ext.runtime.faults import MachineError
from topi_ext.runtime.gpu import Card, local_card
from topi_ext.runtime.measuring import measuring_is_on
from topi_ext.runtime.target import cuda_target, local_target

NAME = "NVIDIA H100 80GB HBM3"
H100 = cuda_target(90, NAME)
DENSE = ConvWorkload.create([16, 128, 128, 128], [64, 128, 3, 3], 1, 1, dtype="float16")
RECORDED = ConvWorkload.create([64, 64, 56, 56], [64, 64, 3, 3], 1, 1, dtype="float16")
DEPTHWISE = ConvWorkload.create([64, 512, 14, 14], [512, 1, 3, 3], 1, 1, 1, 512, dtype="float16")


def configs(workload, target=H100, most=6):
    return [choice.config for choice in candidates(strategy.create_task(workload, target, externs=False), most)]


@pytest.mark.parametrize("workload", [DENSE, DENSE.for_pass("backward_weight"), RECORDED, DEPTHWISE])
def test_the_list_starts_with_the_look_ups_choice_and_is_legal_distinct_and_repeatable(workload, monkeypatch):
    monkeypatch.setattr(cudnn, "why_unavailable", lambda target: pytest.fail("asked cuDNN"))
    task, choice = strategy.select_implementation(workload, H100, externs=False)
    found = configs(workload)
    assert found[0] == choice.config
    assert len(set(found)) == 6
    assert all(task.is_legal(config) and "general" not in config.implementation for config in found)
    assert configs(workload, most=3) == found[:3]


def test_a_dense_layer_gets_more_than_one_implementation():
    assert {"conv_mma.cuda", "conv_wgmma.cuda"} <= {config.implementation for config in configs(DENSE)}


@pytest.mark.parametrize("target", [H100, cuda_target(80)], ids=["sm_90", "sm_80"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "layer",
    [
        ([64, 64, 56, 56], [64, 64, 3, 3], 1, 1),
        ([32, 128, 56, 56], [128, 4, 3, 3], 1, 1, 1, 32),
        ([8, 32, 28, 28], [128, 1, 5, 5], 1, 2, 1, 32),
        ([4, 64, 4096], [64, 64, 3], 1, 512, 512),  # The direct templates decline it.
    ],
)
def test_split_float32_changes_no_choice_until_it_is_timed(layer, direction, target):
    workload = ConvWorkload.create(*layer, dtype="float32", direction=direction)
    task, choice = strategy.select_implementation(workload, target, externs=False)
    plain = task.only(lambda template: "mma" not in template.name and "regions" not in template.name)
    assert choice == DispatchContext.current.choose(plain)
    assert strategy.select_kernel(workload, target, externs=False)[1].config.implementation in plain.templates
    request = SimpleNamespace(workload=workload, target=target)
    assert guess.is_catch_all(request, plain.defaults()[-1])
    assert bool(guess.library_reason(request)) == (workload.groups == 1)


@pytest.mark.parametrize(
    ("layer", "direction", "target", "name"),
    [
        (([16, 128, 28, 28], [128, 128, 3, 3], 1, 1), "forward", H100, "conv_wgmma"),
        (([16, 128, 28, 28], [128, 128, 3, 3], 1, 1), "backward_data", cuda_target(80), "conv_mma"),
        (([16, 128, 28, 28], [128, 16, 3, 3], 1, 1, 1, 8), "backward_weight", H100, "conv_mma_weight"),
        (([16, 3, 224, 224], [64, 3, 7, 7], 2, 3), "forward", H100, "by_phase.conv_wgmma"),
        (([16, 960, 32, 32], [256, 960, 3, 3], 1, 24, 24), "forward", H100, "conv_regions"),
    ],
)
def test_split_float32_is_among_three_candidates_and_runs_once_it_has_won(layer, direction, target, name):
    workload = ConvWorkload.create(*layer, dtype="float32", direction=direction)
    task = strategy.create_task(workload, target, externs=False)
    split = task.config_space.spaces[f"split.{name}.cuda"].default
    assert split in configs(workload, target, most=3)[1:]
    trial = autotvm.MeasureInput(task.device, workload.to_json(), split)
    with autotvm.apply_history_best([(trial, autotvm.MeasureResult.now([1e-6]))]):
        assert strategy.select_kernel(workload, target, externs=False)[1].config == split


def test_the_catch_all_is_listed_if_it_is_all_there_is():
    workload = ConvWorkload.create([2, 4, 9, 9], [4, 4, 3, 3], dtype="float64")
    task = strategy.create_task(workload, H100)
    alone = autotvm.task.Task(workload, H100, [task.templates["conv_general.cuda"]])
    assert {choice.config.implementation for choice in candidates(alone, 2)} == {"conv_general.cuda"}


def test_the_list_keeps_to_the_workspace_limit():
    task = strategy.create_task(DEPTHWISE.for_pass("backward_weight"), H100, externs=False)
    limit = max(task.workspace(choice.config) for choice in candidates(task, 3)) - 1
    old = strategy.set_workspace_limit(limit)
    try:
        assert max(task.workspace(choice.config) for choice in candidates(task, 3)) <= limit
    finally:
        strategy.set_workspace_limit(old)


def test_another_card_of_the_architecture_gets_the_records_as_candidates_only():
    records = [
        recorded_choice(strategy.create_task(RECORDED, cuda_target(90, name), externs=False)).config
        for name in (NAME, "NVIDIA H200")
    ]
    other = cuda_target(90, "NVIDIA GH200 480GB")
    assert set(records) <= set(configs(RECORDED, other, most=2))
    assert recorded_choice(strategy.create_task(RECORDED, other, externs=False)) is None


@pytest.mark.parametrize(
    ("name", "card", "nearest"),
    [("NVIDIA H200 NVL", Card(114, 2.0e12, 1.7e9), NAME), ("NVIDIA H100 80GB", Card(132, 4.9e12, 2e9), "NVIDIA H200")],
)
def test_the_nearest_card_goes_by_its_figures_and_not_its_name(monkeypatch, name, card, nearest):
    monkeypatch.setattr(shipped, "local_card", lambda target: card)
    assert shipped.nearest_devices(cuda_target(90, name))[0] == nearest


def test_the_floor_is_the_larger_of_the_bytes_and_the_flops(monkeypatch):
    monkeypatch.setattr(floor, "local_card", lambda target: Card(132, 3.352e12, 1.98e9))
    assert floor_seconds(DEPTHWISE, H100) == pytest.approx(DEPTHWISE.nbytes / 3.0e12, rel=0.01)
    for options, rate in (
        (dict(dtype="bfloat16"), 790e12),
        (dict(dtype="float32", tf32=True), 395e12),
        (dict(dtype="float32", tf32=False), 198e12),
    ):
        workload = ConvWorkload.create([64, 256, 14, 14], [256, 256, 3, 3], 1, 1, **options)
        assert floor_seconds(workload, H100) == pytest.approx(workload.flops / rate, rel=0.01)


def test_a_card_that_is_elsewhere_has_no_floor():
    assert floor_seconds(DENSE, cuda_target(90, "Elsewhere")) == floor_seconds(DENSE, local_target("llvm")) == 0


def test_the_switch_is_read_at_each_use_and_refuses_other_values(monkeypatch):
    for text, is_on in (("", True), ("0", False), ("1", True), ("Off", False), ("true", True)):
        monkeypatch.setenv("TOPI_EXT_MEASURE", text)
        assert measuring_is_on() is is_on
    monkeypatch.setenv("TOPI_EXT_MEASURE", "2")
    with pytest.raises(ValueError, match=r"TOPI_EXT_MEASURE must be 0 or 1.*'2'"):
        measuring_is_on()


def test_an_old_driver_is_named_as_the_cause(monkeypatch):
    old = SimpleNamespace(cuDriverGetVersion=lambda version: setattr(version._obj, "value", 12080))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: old)
    with pytest.raises(MachineError, match=r"driver is too old: it supports CUDA 12\.8, and topi_ext needs CUDA 13"):
        targets.local_target.__wrapped__("cuda")


@pytest.mark.gpu
def test_an_unknown_card_gets_right_kernels_that_need_no_hopper():
    workload = ConvWorkload.create([2, 64, 20, 20], [64, 64, 3, 3], 1, 1, dtype="float16")
    real = local_target("cuda")
    with unknown_card():
        task = strategy.create_task(workload, "cuda", externs=False)
        assert task.declined["conv_wgmma.cuda"] == "needs sm_90a"
        assert 1e11 < local_card(task.target).bytes_per_second < 2e13
        assert 1e-8 < floor_seconds(workload, task.target) < 1e-4
        assert recorded_choice(strategy.create_task(RECORDED, "cuda", externs=False)) is None
        found = candidates(task, 2)
        assert len(found) == 2
        for choice in found:
            check("gpu", task, choice.config)
    assert str(local_target("cuda")) == str(real)
