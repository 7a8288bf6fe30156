import dataclasses
import itertools
import re

import pytest
from tvm import te
from tvm.target import Target

from topi_ext import autotvm, strategy
from topi_ext.autotvm import ConfigEntity, MeasureInput, MeasureResult
from topi_ext.autotvm.dispatch import DispatchContext
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.deform_conv import DeformWorkload
from topi_ext.ops.normalisation import NormWorkload
from topi_ext.runtime.target import cuda_target, local_target

H100 = cuda_target(90, "NVIDIA H100 80GB HBM3")


def layer(batch=64, dtype="float16", taps=3):
    return ConvWorkload.create([batch, 144, 56, 56], [144, 1, taps, taps], 1, 1, 1, 144, dtype=dtype)


def logged(workload, threads=64, version=1, microseconds=1000, target=H100):
    config = ConfigEntity({"threads": threads}, "conv_general.cuda", version)
    device = strategy.create_task(workload, target).device
    return MeasureInput(device, workload.to_json(), config), MeasureResult.now([microseconds / 1e6])


def choice(workload, target=H100):
    return strategy.select_implementation(workload, target)[1]


def test_look_up_goes_from_own_log_to_the_shipped_one_to_a_near_record_to_the_model_to_the_default():
    with autotvm.apply_history_best([logged(layer())]):
        assert choice(layer()).config.implementation == "conv_general.cuda"
    for dtype in ("float16", "bfloat16"):
        shipped, near = (choice(layer(batch, dtype)) for batch in (64, 48))
        assert shipped.reason.startswith("recorded in the shipped logs")
        assert near.reason.startswith("adapted from the nearest record")
        assert near.config == shipped.config
    assert choice(layer(taps=11)).reason.startswith("ranked first by the model")
    assert choice(layer(taps=15), "llvm").config.is_fallback


def test_a_norm_takes_no_record_of_another_shape():
    def norm(batch, side):
        vectors = dict.fromkeys(("weight_dtype", "bias_dtype", "running_dtype"), "float32")
        return NormWorkload.create("batch", (batch, 256, side, side), "bfloat16", "channels_first", **vectors)

    assert choice(norm(48, 56)).reason.startswith("adapted from the nearest record")
    assert choice(norm(2, 400)).config.is_fallback


def test_the_users_own_log_needs_no_context(tmp_path, monkeypatch):
    autotvm.record.append(tmp_path / "mine", [logged(layer())])
    monkeypatch.setenv("TOPI_EXT_LOG", str(tmp_path / "mine"))
    monkeypatch.setattr(DispatchContext, "current", DispatchContext())
    assert choice(layer()).config == logged(layer())[0].config


def test_stale_illegal_and_other_devices_records_are_passed_over():
    unusable = [logged(layer(), 128, version=0), logged(layer(), 4096), logged(layer(), target=cuda_target(80, "A100"))]
    with autotvm.apply_history_best([*unusable, logged(layer(), 256, microseconds=2000)]):
        assert choice(layer()).config["threads"].val == 256


def test_contexts_nest_and_answer_queries():
    with autotvm.apply_history_best([logged(layer(1))]) as outer, autotvm.apply_history_best([logged(layer(2), 128)]):
        assert [choice(layer(batch)).config["threads"].val for batch in (1, 2)] == [64, 128]
        assert outer.query(H100, layer(1))["threads"].val == 64
        assert outer.query(H100, layer(2)).is_fallback


def test_the_workspace_limit_is_respected():
    workload, target = layer().for_pass("backward_weight"), cuda_target(80)
    task, (config, _) = strategy.select_implementation(workload, target)
    try:
        strategy.set_workspace_limit(task.workspace(config) - 1)
        assert task.workspace(choice(workload, target).config) < task.workspace(config)
        strategy.set_workspace_limit(0)
        with pytest.raises(ValueError, match="workspace limit of 0 bytes is too low"):
            choice(workload, target)
    finally:
        strategy.set_workspace_limit(None)


def test_choices_are_distinct_and_end_with_the_defaults():
    task = strategy.create_task(layer(), H100)
    with autotvm.apply_history_best(
        [logged(layer(), 64, microseconds=2), logged(layer(), 128, microseconds=1)]
    ) as logs:
        configs = [config for config, _ in logs.choices(task)]
    assert [config["threads"].val for config in configs[:2]] == [128, 64]
    assert len(set(configs)) == len(configs)
    assert set(task.defaults()) <= set(configs)


def test_a_context_keeps_one_cache_of_a_kind_until_the_choices_change():
    context = DispatchContext()
    context.cache(list).append(1)
    assert (context.cache(list), context.cache(dict), DispatchContext().cache(list)) == ([1], {}, [])
    strategy.set_workspace_limit(None)
    assert context.cache(list) == []


HERE = local_target("llvm")
SPELLINGS = [
    "llvm",
    Target("llvm"),
    {"kind": "llvm", "mcpu": str(HERE.attrs["mcpu"])},
    {"kind": "llvm", "mcpu": "native"},
    {"kind": "llvm", "num-cores": 2},
    Target("llvm", host="llvm"),
]


def best_of(task):
    config = task.config_space.get(1)
    return config, (MeasureInput(task.device, task.workload.to_json(), config), MeasureResult.now([1.0]))


@pytest.mark.filterwarnings("error")
def test_every_spelling_of_this_cpu_takes_the_records_of_every_other():
    for tuned_for, used_for in itertools.product(SPELLINGS, repeat=2):
        config, trial = best_of(strategy.create_task(layer(), tuned_for))
        with autotvm.apply_history_best([trial]) as logs:
            assert choice(layer(), used_for).config == logs.query(used_for, layer()) == config


@pytest.mark.filterwarnings("error")
def test_a_users_template_tuned_for_llvm_is_dispatched_under_a_bare_target(tmp_path):
    @autotvm.template("test/scale")
    def scale(length):
        autotvm.get_config().define_knob("factor", [2, 3])
        a = te.placeholder((length,), "float32")
        b = te.compute(a.shape, lambda i: a[i] * autotvm.get_config()["factor"].val)
        return autotvm.create_schedule(b), [a, b]

    autotvm.record.append(tmp_path / "log", [best_of(autotvm.task.create("test/scale", (4,), "llvm"))[1]])
    with autotvm.apply_history_best(tmp_path / "log"), Target("llvm"):
        assert "T.float32(3.0)" in scale(4)[0].mod.script()


def test_a_gpu_and_its_bare_architecture_take_each_others_records():
    bare = Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
    for tuned_for, used_for in ((H100, bare), (bare, H100)):
        with autotvm.apply_history_best([logged(layer(), target=tuned_for)]):
            assert choice(layer(), used_for).config == logged(layer())[0].config


def test_each_named_log_that_serves_no_look_up_warns_once(tmp_path):
    for name, trial in (("exact", logged(layer())), ("other", logged(layer(), target=cuda_target(80, "A100")))):
        autotvm.record.append(tmp_path / name, [trial])
    logs = autotvm.apply_history_best([tmp_path / "exact", tmp_path / "other"])
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            with logs:
                choice(layer())
    (warning,) = caught
    assert re.search(r"other served no look-up: .*H100.* its records are for \['A100'\]", str(warning.message))
    with pytest.warns(UserWarning, match="no kernel was chosen"), autotvm.apply_history_best(tmp_path / "exact"):
        pass


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_record_serves_both_modes_of_determinism_unless_the_mode_has_its_own(deterministic):
    wanted, tuned = (dataclasses.replace(layer(3), deterministic=flag) for flag in (deterministic, not deterministic))
    with autotvm.apply_history_best([logged(tuned)]) as logs:
        task, (config, reason) = strategy.select_kernel(wanted, H100)
        assert (task.workload, config, logs.query(H100, wanted)) == (wanted, *[logged(tuned)[0].config] * 2)
        assert reason.startswith("recorded")
    with autotvm.apply_history_best([logged(tuned), logged(wanted, 128, microseconds=2000)]):
        assert choice(wanted).config["threads"].val == 128


def test_a_record_of_a_kernel_with_atomics_does_not_serve_deterministic_mode():
    plain = DeformWorkload.create([2, 64, 9, 9], [64, 64, 3, 3], dtype="float16").deformed(1, True)
    free = dataclasses.replace(plain, direction="backward_data")
    task, fixed = strategy.create_task(free, H100), strategy.create_task(free.twin(), H100)
    assert task.templates.keys() - fixed.templates.keys() == set(free.NONDETERMINISTIC)
    for config in task.defaults():
        trial = MeasureInput(task.device, free.to_json(), config), MeasureResult.now([1.0])
        with autotvm.apply_history_best([trial]) as logs:
            assert logs.is_logged(H100, fixed.workload) == (config.implementation in fixed.templates)
            assert logs.choose(fixed).config.implementation in fixed.templates


@pytest.mark.gpu
def test_every_spelling_of_this_gpu_takes_the_records_of_every_other():
    spellings = ["cuda", Target("cuda"), Target("cuda", host="llvm"), Target.from_device("cuda")]
    for tuned_for, used_for in itertools.product(spellings, repeat=2):
        with autotvm.apply_history_best([logged(layer(), target=tuned_for)]):
            assert choice(layer(), used_for).config == logged(layer())[0].config
