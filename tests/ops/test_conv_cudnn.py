"""The cuDNN extern: its logic against a stand-in on the CPU, and the real one on a GPU."""

import dataclasses
import json

import numpy as np
import pytest
import tvm
import tvm_ffi
from support import fake_cudnn
from support.running import check, default_config, run, task_at
from support.workloads import random_conv
from tvm import te

import topi_ext
from topi_ext import autotvm, strategy
from topi_ext.autotvm.task import Task
from topi_ext.contrib import cudnn
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.cuda_by_group import ByGroup
from topi_ext.ops.conv.cuda_cudnn import Cudnn
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.target import cuda_target, local_target

NAME = "conv_cudnn.cuda"
SITES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def forget_plans():
    for cached in (cudnn._handle, cudnn._plans, cudnn._prepared):
        cached.cache_clear()


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(cudnn, "_frontend", lambda: fake_cudnn)
    monkeypatch.setattr(cudnn, "current_device", lambda: 0)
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


def test_the_workspace_limit_picks_a_leaner_engine(fake):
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
