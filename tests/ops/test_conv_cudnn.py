"""The cuDNN extern: its logic against a stand-in on the CPU, and the real one on a GPU."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from support import fake_cudnn
from support.running import check, default_config, run, task_at
from support.workloads import random_conv
from tvm import te

import topi_ext
from topi_ext import autotvm, strategy
from topi_ext.autotvm.candidates import candidates, library_candidates, recorded_choice
from topi_ext.autotvm.dispatch import DispatchContext
from topi_ext.autotvm.task import Task
from topi_ext.contrib import cudnn, cudnn_timing
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.cuda_by_group import ByGroup
from topi_ext.ops.conv.cuda_cudnn import Cudnn
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.target import cuda_target, local_target
from topi_ext.runtime.workload import relative_error

NAME = "conv_cudnn.cuda"
SITES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def forget_plans():
    for cached in (cudnn._handle, cudnn._plans, cudnn._prepared, cudnn_timing._fastest):
        cached.cache_clear()


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(cudnn, "_frontend", lambda: fake_cudnn)
    for module in (cudnn, cudnn_timing):
        monkeypatch.setattr(module, "current_device", lambda: 0)
        monkeypatch.setattr(module, "is_capturing", lambda device: False)
    monkeypatch.setattr(cudnn_timing, "Stopwatch", fake_cudnn.Stopwatch)
    monkeypatch.setattr(fake_cudnn, "SECONDS", {"plain": 0.5})
    monkeypatch.setattr(cudnn, "why_unavailable", lambda target: None)
    monkeypatch.setattr(fake_cudnn, "runs", [])
    forget_plans()
    yield fake_cudnn
    forget_plans()


@pytest.fixture
def site(request):
    if request.param == "cpu":
        request.getfixturevalue("fake")
    return request.param


def extern_task(site, workload, template=None):
    return Task(workload, local_target("cuda" if site == "gpu" else "llvm"), [template or Cudnn()])


def dense(**options):
    return ConvWorkload.create([2, 16, 9, 9], [16, 16, 3, 3], **{"dtype": "float16", **options})


def engine(name):
    return autotvm.ConfigEntity({"engine": name}, NAME)


@pytest.mark.parametrize("site", SITES, indirect=True)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("draw", range(6))
def test_matches_the_reference(site, direction, draw):
    workload = random_conv(draw, direction, dtypes=["float32", "float16", "bfloat16"], tf32=draw % 3 == 0)
    padding = tuple((max(pair),) * 2 for pair in workload.padding)
    task = extern_task(site, dataclasses.replace(workload, padding=padding, out_dtype=None, deterministic=True))
    check(site, task, task.config_space.get(min(draw % 2, len(task.config_space) - 1)))


@pytest.mark.parametrize("site", SITES, indirect=True)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_runs_each_group_in_turn(site, direction):
    workload = ConvWorkload.create([1, 96, 5], [96, 32, 3], groups=3, dtype="float32", direction=direction)
    task = extern_task(site, workload, ByGroup(Cudnn()))
    check(site, task, task.defaults()[0], repeatable=False)


@pytest.mark.parametrize("site", SITES, indirect=True)
def test_int8_gives_exact_int32(site):
    rng, target = np.random.default_rng(0), local_target("cuda" if site == "gpu" else "llvm")
    arrays = [rng.integers(-128, 128, shape, "int8") for shape in ((2, 9, 8, 32), (16, 3, 3, 32))]
    with target:
        out = topi_ext.cuda.conv2d_cudnn(*(te.placeholder(a.shape, "int8") for a in arrays), 1, 1, 1, layout="NHWC")
        module = tvm.compile(topi_ext.cuda.schedule_conv2d_cudnn([out]).mod, target)
    device = tvm.cuda() if site == "gpu" else tvm.cpu()
    got = tvm.runtime.empty((2, 9, 8, 16), "int32", device)
    module["main"](*(tvm.runtime.tensor(array, device) for array in arrays), got)
    same = ConvWorkload.create(
        [2, 32, 9, 8], [16, 32, 3, 3], 1, 1, dtype="int8", layout="channels_last", kernel_layout="OKI"
    )
    np.testing.assert_array_equal(got.numpy(), same.reference(*arrays)[0])


def test_int8_in_nchw_says_to_use_nhwc():
    with pytest.raises(ValueError, match="use NHWC"):
        topi_ext.cuda.conv2d_cudnn(te.placeholder((1, 4, 5, 5), "int8"), te.placeholder((4, 4, 3, 3), "int8"))


@pytest.mark.parametrize(
    ("options", "asked", "used"),
    [
        (dict(), "heuristic", "atomic"),
        (dict(), "plain", "plain"),
        (dict(), "gone in this version", "atomic"),
        (dict(deterministic=True), "atomic", "tensor"),
        (dict(deterministic=True, dtype="float32"), "tensor", "plain"),
        (dict(deterministic=True, dtype="float32", tf32=True), "heuristic", "tensor"),
    ],
)
def test_the_recorded_engine_runs_if_it_may_and_else_the_heuristics(fake, options, asked, used):
    task = extern_task("cpu", dense(**options))
    assert task.is_legal(engine(asked))
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cpu"), 1234):
        check("cpu", task, engine(asked))
    assert set(fake.runs) == {(used, 1234)}


def test_the_workspace_limit_picks_an_engine_that_needs_less(fake):
    task = extern_task("cpu", dense())
    assert [task.within(engine("heuristic"), limit)["engine"].val for limit in (5000, 3000, 9)] == [
        "heuristic",
        "tensor",
        "plain",
    ]


def test_a_failure_names_the_workload_or_moves_on_with_a_log_line(fake, monkeypatch, caplog):
    monkeypatch.setattr(fake, "ENGINES", [("broken", 0, None)])
    task = extern_task("cpu", dense())
    with pytest.raises(RuntimeError, match=r"cuDNN failed on .*\[2, 16, 9, 9\].*EXECUTION_FAILED"):
        run("cpu", task, engine("heuristic"), dense().sample_inputs(np.random.default_rng(0)))
    monkeypatch.setattr(fake, "ENGINES", [])
    monkeypatch.setattr(DispatchContext, "guesses", lambda *_: ())  # Else the shipped records would choose.
    assert strategy.select_implementation(dense(stride=2), cuda_target(80))[1].config.implementation == "conv_mma.cuda"
    assert "moving on to the next implementation" in caplog.text


def test_it_is_the_default_for_dense_layers_unless_a_neighbour_shows_that_ours_wins(fake):
    def chosen(workload, target):
        return strategy.select_implementation(workload, target)[1].config.implementation

    target, depthwise = cuda_target(80), ConvWorkload.create([2, 16, 9, 9], [16, 1, 3, 3], groups=16, dtype="float16")
    assert (chosen(dense(), target), chosen(depthwise, target)) == (NAME, "conv_direct.cuda")
    assert chosen(depthwise, tvm.target.Target({**json.loads(str(target)), "libs": ["cudnn"]})) == NAME
    task = strategy.create_task(dense(padding=1), target)
    ours = autotvm.MeasureInput(task.device, task.workload.to_json(), default_config(task, "conv_mma.cuda"))
    for seconds, winner in ((1e-6, "conv_mma.cuda"), (3e-6, NAME)):
        theirs = (ours._replace(config=engine("plain")), autotvm.MeasureResult.now([2e-6]))
        with autotvm.apply_history_best([(ours, autotvm.MeasureResult.now([seconds])), theirs]):
            assert chosen(dense(), target) == winner


def test_it_declines_asymmetric_padding_plainly(fake):
    assert task_at("emulated", dense(padding=(0, 0, 1, 1))).declined[NAME] == "takes no asymmetric padding"


def test_without_the_extra_it_is_passed_over_with_the_reason(monkeypatch):
    monkeypatch.setattr(cudnn.importlib.util, "find_spec", lambda name: None)
    assert task_at("emulated", dense()).declined[NAME] == "needs the `cudnn` extra"


def test_a_frontend_with_no_cudnn_under_it_is_passed_over_with_the_reason(monkeypatch):
    def missing():
        raise RuntimeError("Unable to find symbol cudnnGetVersion")

    monkeypatch.setattr(cudnn, "_frontend", lambda: SimpleNamespace(backend_version=missing))
    assert cudnn._why_frontend_fails.__wrapped__().startswith("needs cuDNN 9, which comes with PyTorch")


def chosen_engine(task):
    return DispatchContext.current.choose(task).config["engine"].val


def history(task, name, workload=None):
    logged = autotvm.MeasureInput(task.device, (workload or task.workload).to_json(), engine(name))
    return autotvm.apply_history_best([(logged, autotvm.MeasureResult.now([1e-6]))])


def loaded_call(site, task, config):
    """A call of the loaded function on PyTorch's tensors, and what gives its error."""
    device, (out,) = "cuda" if site == "gpu" else "cpu", task.workload.outputs
    arrays = task.workload.sample_inputs(np.random.default_rng(0))
    function, scratch = task.load(config)
    # Copies, since built code takes 64-byte alignment for granted, and NumPy gives only 16.
    written = [torch.from_numpy(spec.poison()).to(device, copy=True) for spec in (out, *scratch)]
    tensors = [*(torch.from_numpy(array).to(device, copy=True) for array in arrays), *written]
    assert isinstance(function, tvm_ffi.Function) or not task.loads_at_once(config)
    return lambda: function(*tensors), lambda: relative_error(
        [written[0].cpu().numpy()], task.workload.reference(*arrays)
    )


@pytest.mark.parametrize("site", SITES, indirect=True)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layouts", [{}, dict(layout="channels_last", kernel_layout="OKI")])
def test_the_engines_load_with_no_build(site, direction, layouts, monkeypatch):
    monkeypatch.setattr(Task, "program", lambda *_: pytest.fail("lowered a program"))
    task = extern_task(site, dense(direction=direction, **layouts))
    found = library_candidates(task, 3)
    assert found
    for config, _ in found:
        assert task.loads_at_once(config)
        call, error = loaded_call(site, task, config)
        call()
        assert error() <= task.workload.tolerance


def test_a_kernel_that_must_be_rearranged_needs_a_build(fake):
    task = extern_task("cpu", dense(layout="channels_last", kernel_layout="OIK"))
    assert not task.loads_at_once(engine("plain"))
    assert library_candidates(task, 3) == []
    call, error = loaded_call("cpu", task, engine("plain"))
    call()
    assert error() <= task.workload.tolerance


def test_each_device_has_its_own_handle_and_plans(fake, monkeypatch):
    task = extern_task("cpu", dense())
    for device in (0, 1, 0):
        monkeypatch.setattr(cudnn, "current_device", lambda device=device: device)
        task.load(engine("plain"))
    assert cudnn._handle.cache_info().currsize == cudnn._plans.cache_info().currsize == 2


def test_a_capture_makes_no_handle_and_times_nothing_but_runs_what_is_ready(fake, monkeypatch):
    def capture(is_on):
        for module in (cudnn, cudnn_timing):
            monkeypatch.setattr(module, "is_capturing", lambda device: is_on)

    task = extern_task("cpu", dense())
    capture(True)
    assert library_candidates(task, 3) == []
    with pytest.raises(cudnn.CudnnError, match="graph is being captured"):
        task.load(engine("plain"))
    capture(False)
    call, _ = loaded_call("cpu", task, engine("tensor"))
    capture(True)
    assert chosen_engine(task) == "heuristic"
    call()
    assert [name for name, _ in fake.runs] == ["tensor"]
    capture(False)
    assert chosen_engine(task) == "plain"


@pytest.mark.parametrize("recorded", ["heuristic", "gone in this version"])
def test_an_engine_that_no_record_vouches_for_is_timed_once(fake, recorded):
    task = extern_task("cpu", dense())
    assert chosen_engine(task) == "plain"
    fake.runs.clear()
    with history(task, recorded):
        assert recorded_choice(task) is None
        assert chosen_engine(task) == "plain"
    with history(task, "tensor", dense(padding=1)):
        assert chosen_engine(task) == "plain"
    assert not fake.runs


def test_each_groups_engine_is_timed_too(fake):
    workload = ConvWorkload.create([1, 96, 5], [96, 32, 3], groups=3, dtype="float32")
    assert chosen_engine(extern_task("cpu", workload, ByGroup(Cudnn()))) == "plain"


def test_a_tensor_expression_runs_the_timed_engine(fake):
    arrays = dense().sample_inputs(np.random.default_rng(0))
    with local_target("llvm") as target:
        out = topi_ext.cuda.conv2d_cudnn(*(te.placeholder(array.shape, "float16") for array in arrays))
        module = tvm.compile(topi_ext.cuda.schedule_conv2d_cudnn([out]).mod, target)
    fake.runs.clear()
    module["main"](*map(tvm.runtime.tensor, arrays), tvm.runtime.empty((2, 16, 7, 7), "float16"))
    assert [name for name, _ in fake.runs] == ["plain"]


def test_nothing_is_timed_for_a_record_determinism_a_front_end_or_with_the_switch_off(fake, monkeypatch):
    task = extern_task("cpu", dense())
    with history(task, "tensor"):
        assert chosen_engine(task) == recorded_choice(task).config["engine"].val == "tensor"
    assert chosen_engine(extern_task("cpu", dense(deterministic=True))) == "heuristic"
    everything = strategy.create_task(dense(), cuda_target(80))
    assert library_candidates(everything, 3)
    assert NAME not in {choice.config.implementation for choice in candidates(everything, 3)}
    monkeypatch.setenv("TOPI_EXT_MEASURE", "0")
    assert chosen_engine(task) == "heuristic"
    assert not fake.runs


@pytest.mark.parametrize(("name", "workspace"), [("wrong", 0), ("idle", 0), ("broken", 0), ("greedy", 1 << 40)])
def test_an_engine_that_errs_or_lacks_memory_does_not_win(fake, monkeypatch, name, workspace):
    monkeypatch.setattr(fake, "ENGINES", [(name, workspace, None), *fake.ENGINES])
    fake.SECONDS[name] = 0.1
    assert chosen_engine(extern_task("cpu", dense())) == "plain"


def test_only_engines_within_the_workspace_limit_are_offered_or_timed(fake):
    fake.SECONDS.update(atomic=0.1, tensor=0.2)
    task, old = extern_task("cpu", dense()), strategy.set_workspace_limit(3000)
    try:
        assert [config["engine"].val for config, _ in library_candidates(task, 2)] == ["tensor", "plain"]
        assert chosen_engine(task) == "tensor"
    finally:
        strategy.set_workspace_limit(old)


def test_a_full_gpu_leaves_the_engine_to_the_heuristic(fake, monkeypatch):
    monkeypatch.setattr(fake, "MEMORY", 100)
    assert chosen_engine(extern_task("cpu", dense())) == "heuristic"


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_timed_engine_is_right_and_runs_in_a_graph(direction):
    task = extern_task("gpu", dense(direction=direction, padding=1))
    config, reason = DispatchContext.current.choose(task)
    assert "fastest when timed here" in reason
    call, error = loaded_call("gpu", task, config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert cudnn.is_capturing(0)
        call()
    graph.replay()
    assert error() <= task.workload.tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("size", [3, 7, 100])
def test_the_stopwatch_repeats_values_up_to_the_end_and_no_further(size):
    values, got = np.arange(7, dtype="uint8"), np.empty(size + 1, "uint8")
    with cudnn_timing.Stopwatch(0) as watch, watch.memory(got.nbytes) as pointer:
        watch.poison(pointer, got.nbytes)
        watch.fill(pointer, size, values)
        watch.download(pointer, got)
    assert got.tolist() == [*np.resize(values, size), 0xFF]
