import copy
import os
import sys
from functools import partial

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import topi_ext
from topi_ext import autotvm, strategy
from topi_ext.autotvm import MeasureErrorNo
from topi_ext.autotvm.implementation import Template
from topi_ext.autotvm.shipped import shipped_model
from topi_ext.autotvm.task import Task
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.runtime.faults import MachineError
from topi_ext.runtime.target import local_target

FAULTS = {
    "compile": MeasureErrorNo.COMPILE_ERROR,
    "wrong": MeasureErrorNo.WRONG_ANSWER,
    "unwritten": MeasureErrorNo.WRONG_ANSWER,
    "crash": MeasureErrorNo.RUNTIME_ERROR,
    "hang": MeasureErrorNo.RUN_TIMEOUT,
    "builder dies": MeasureErrorNo.COMPILE_ERROR,
}


@pytest.fixture(scope="module")
def measure():
    option = autotvm.measure_option(autotvm.LocalBuilder(n_parallel=1), autotvm.LocalRunner(timeout=10))
    yield option
    option.close()


def test_faulty_candidates_are_failed_trials_and_tuning_goes_on(measure, tmp_path):
    @autotvm.template("test/faulty")
    def faulty(length):
        cfg = autotvm.get_config()
        cfg.define_knob("fault", ["none", *FAULTS, "none again"])
        fault, a = cfg["fault"].val, te.placeholder((length,), "float32")
        if fault == "builder dies":
            os._exit(1)
        if fault == "unwritten":
            b = te.extern(a.shape, [a], lambda *_: tirx.Evaluate(0), dtype="float32")
        elif fault in ("crash", "hang", "compile"):
            call = {"crash": ("abort",), "hang": ("pause",), "compile": ("abs", te.var("unbound"))}[fault]
            b = te.compute(a.shape, lambda i: a[i] + tirx.call_extern("int32", *call).astype("float32"))
        else:
            b = te.compute(a.shape, lambda i: a[i] * (2.01 if fault == "wrong" else 2))
        return autotvm.create_schedule(b, [a, b]), [a, b]

    tuner = autotvm.GridSearchTuner(autotvm.task.create("test/faulty", (16,), "llvm"))
    seen_so_far = []
    count_lines = lambda *_: seen_so_far.append(len((tmp_path / "log").read_text().splitlines()))  # noqa: E731
    tuner.tune(100, measure, callbacks=[autotvm.callback.log_to_file(tmp_path / "log"), count_lines])
    found = {
        inp.config["fault"].val: result.error_no for inp, result in autotvm.record.load_from_file(tmp_path / "log")
    }
    assert found == {"none": 0, **FAULTS, "none again": 0}
    assert seen_so_far == list(range(1, 9))  # Each trial is on disk before the next one runs.
    assert tuner.best_config["fault"].val.startswith("none")


def test_a_users_implementation_of_a_built_in_operator_competes_and_is_dispatched(measure, monkeypatch):
    monkeypatch.setattr(strategy, "_extenders", copy.deepcopy(strategy._extenders))

    def compute(cfg, workload, data):
        cfg.define_knob("unused", [0])
        return te.compute(workload.outputs[0].shape, lambda n, c, w: data[n, c, w // 2], "repeat")

    @strategy.register("resize", "llvm")
    def extend(op_strategy, workload, target):
        if workload.method == "nearest":
            op_strategy.add_implementation(compute, lambda cfg, outs: autotvm.create_schedule(outs), "mine", plevel=20)

    args, target = (te.placeholder((1, 2, 4), "float32"), 8, "NCW", "nearest", "asymmetric"), local_target("llvm")
    tuner = autotvm.XGBTuner(autotvm.task.create("resize", args, target))
    tuner.tune(2, measure)
    assert {config.implementation for config, seconds in tuner.measured.items() if seconds < 1} == {
        "mine",
        "resize.cpu",
    }
    with target:
        s = topi_ext.cuda.schedule_resize(topi_ext.cuda.resize(*args))
    assert "repeat" in s.mod.script()
    out = tvm.runtime.empty((1, 2, 8), "float32")
    tvm.compile(s.mod, target)["main"](tvm.runtime.tensor(np.arange(8, dtype="float32").reshape(1, 2, 4)), out)
    assert out.numpy().ravel().tolist() == np.arange(8).repeat(2).tolist()


class Bowl(Template):
    """A space whose times are a formula, so that searches can be compared without noise."""

    def __init__(self, name, floor):
        self.name, self.floor = name, floor

    def define_knobs(self, cfg, workload, target):
        for knob in "abcd":
            cfg.define_knob(knob, range(12))

    def features(self, cfg, workload, target):
        if cfg["a"].val == 3:
            raise autotvm.InstantiationError("is illegal")
        return {}

    def seconds(self, cfg):
        return self.floor * (1 + sum((cfg[knob].val - best) ** 2 for knob, best in zip("abcd", (7, 2, 9, 5))) / 50)


def search(kind, seed, trials=80):
    workload = ResizeWorkload.create([1, 1, 4], 8, "linear", dtype="float32")
    tuner = kind(Task(workload, local_target("llvm"), [Bowl("slow", 2.0), Bowl("fast", 1.0)]), seed=seed)
    while len(tuner.measured) < trials:
        for config in tuner.next_batch(8):
            assert config["a"].val != 3
            assert config not in tuner.measured
            tuner.update(config, tuner.task.templates[config.implementation].seconds(config))
    return tuner


@pytest.mark.parametrize(
    "learner",
    [autotvm.XGBTuner, partial(autotvm.XGBTuner, loss_type="rank"), partial(autotvm.GATuner, pop_size=16)],
    ids=["regression", "ranking", "genetic"],
)
def test_a_tuner_learns_the_implementation_and_the_knobs_faster_than_random_search(learner):
    learnt, drawn = ([search(kind, seed) for seed in range(3)] for kind in (learner, autotvm.RandomTuner))
    assert {tuner.best_config.implementation for tuner in learnt} == {"fast"}
    assert sum(tuner.best_seconds - 1 for tuner in learnt) < sum(tuner.best_seconds - 1 for tuner in drawn) / 2


class Engines(Template):
    name, library = "engines", "Engines"

    def define_knobs(self, cfg, workload, target):
        cfg.define_knob("engine", range(6))


@pytest.mark.parametrize(
    ("lag", "is_default", "tried"),
    [(0.9, False, True), (1.4, False, True), (3.0, False, False), (3.0, True, True), (5.0, True, False)],
)
def test_an_externs_other_engines_come_next_unless_its_first_is_far_behind(lag, is_default, tried):
    templates, engines = [Bowl("own", 1.0), Engines()][:: -1 if is_default else 1], [1, 2, 3, 4, 5] * tried
    workload = ResizeWorkload.create([1, 1, 4], 8, "linear", dtype="float32")
    tuner = autotvm.XGBTuner(Task(workload, local_target("llvm"), templates), seed=0)
    for config in tuner.next_batch(2):
        tuner.update(config, lag if config.implementation == "engines" else 1.0)
    assert [config["engine"].val for config in tuner.next_batch(5) if config.implementation == "engines"] == engines


def test_a_runner_changes_its_process_before_too_many_libraries_are_loaded(measure, monkeypatch):
    task = strategy.create_task(ResizeWorkload.create([1, 1, 64], 128, "linear", dtype="float32"), "llvm")
    before = measure.runner._call(60, os.getpid)
    monkeypatch.setattr(measure.runner, "_runs", autotvm.measure.RUNS_PER_PROCESS - 2)
    finalists = measure.measure_in_turns(task, [task.config_space.get(0), task.config_space.get(1)])
    assert [(result.error_no, result.finalist) for _, result in finalists] == [(0, True)] * 2
    assert measure.runner._call(60, os.getpid) != before


def test_history_is_not_measured_again_and_early_stopping_stops(measure):
    task = strategy.create_task(ResizeWorkload.create([1, 1, 64], 128, "linear", dtype="float32"), "llvm")
    known = autotvm.MeasureInput(task.device, task.workload.to_json(), task.defaults()[0])
    tuner = autotvm.XGBTuner(task)
    tuner.load_history([(known, autotvm.MeasureResult.now([1e-12]))])
    tried = []
    tuner.tune(10, measure, early_stopping=2, callbacks=[lambda _, inputs, results: tried.extend(inputs)])
    assert len(tried) == 2
    assert known not in tried


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("disk", "No space left"), ("memory", "out of memory"), ("builder", "SIGKILL"), ("runner", "SIGKILL")],
)
def test_a_fault_of_the_machine_stops_the_search_and_logs_nothing(fault, cause, measure, tmp_path):
    (broken := tmp_path / "broken").touch()

    @autotvm.template("test/machine")
    def doubling(length):
        autotvm.get_config().define_knob("step", [0, 1])
        a, is_second = te.placeholder((length,), "float32"), autotvm.get_config()["step"].val
        if is_second and broken.exists() and fault != "runner":
            if fault == "builder":
                os.kill(os.getpid(), 9)
            raise OSError(28, os.strerror(28)) if fault == "disk" else MemoryError
        call = ("raise", 9) if is_second and broken.exists() else ("abs", 0)
        b = te.compute(a.shape, lambda i: a[i] * 2 + tirx.call_extern("int32", *call).astype("float32"))
        return autotvm.create_schedule(b, [a, b]), [a, b]

    def search():
        tuner = autotvm.GridSearchTuner(autotvm.task.create("test/machine", (1,), "llvm"))
        tuner.load_history(autotvm.record.load_destination(tmp_path / "log"))
        tuner.tune(2, measure, callbacks=[autotvm.callback.log_to_file(tmp_path / "log")])

    with pytest.raises(MachineError, match=cause):
        search()
    broken.unlink()
    search()
    trials = autotvm.record.load_from_file(tmp_path / "log")
    assert [(inp.config["step"].val, result.error_no) for inp, result in trials] == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("message", "again"),
    [
        ("TypeError: expected str, bytes or os.PathLike object, not NoneType", True),
        ("Command line: /usr/bin/g++ -shared -fPIC -o a.so lib0.o", True),
        ("OSError: [Errno 28] No space left on device", True),
        ("Subprocess terminated", True),
        ("CUDA: out of memory", True),
        ("the worker process crashed: Segmentation fault", False),
    ],
)
def test_a_logged_fault_of_the_machine_counts_as_no_trial(message, again):
    task = strategy.create_task(ResizeWorkload.create([1, 1, 64], 128, "linear", dtype="float32"), "llvm")
    inp = autotvm.MeasureInput(task.device, task.workload.to_json(), task.config_space.get(0))
    failure = autotvm.MeasureResult.now((), MeasureErrorNo.COMPILE_ERROR, message)
    (tuner := autotvm.GridSearchTuner(task)).load_history([(inp, failure)])
    assert (tuner.next_batch(1) == [inp.config]) == again
    with autotvm.apply_history_best(
        [(inp, autotvm.MeasureResult.now([1.0])), (inp, failure._replace(finalist=True))]
    ) as logs:
        assert logs.query("llvm", task.workload).is_fallback != again


def test_without_xgboost_a_search_says_so_and_goes_by_the_shipped_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    task = strategy.create_task(ResizeWorkload.create([8, 64, 32, 32], 64, "linear", dtype="float16"), "sm_90")
    tuner = autotvm.XGBTuner(task, seed=0)
    with pytest.warns(UserWarning, match="XGBoost is not available.* shipped model") as caught:
        for _ in range(3):
            for config in tuner.next_batch(6):
                tuner.update(config, 1.0)
    configs, (model, _) = list(tuner.measured)[-6:], shipped_model(task.target)
    speeds = model.speeds([tuner.extractor.all_features(config) for config in configs])
    assert (len(caught), len(tuner.measured)) == (1, 18)
    assert tuner.cost_model.predict(tuner.extractor, configs) == pytest.approx(speeds)
